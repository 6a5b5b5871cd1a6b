"""What `redirect()` changes in torch. The modules here are imported only once torch has been."""

from gpupickle.redirecting.block import RedirectPatcher
from gpupickle.registry import BACKENDS


@BACKENDS.add("redirect", "torch")
def install(patcher: RedirectPatcher) -> None:
    from gpupickle.backends.torch.redirect import cuda, helpers, mode, scripts, tensor_types

    for part in (mode, cuda, tensor_types, helpers, scripts):
        part.install(patcher)
