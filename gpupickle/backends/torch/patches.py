"""What `portable()` changes in torch."""

from typing import Any

from gpupickle.arrays.devices import ACCELERATORS, kind_of
from gpupickle.backends.torch.storage import import_torch
from gpupickle.registry import BACKENDS
from gpupickle.unpickling.session import running_or_new


@BACKENDS.add("patch", "torch")
def patch(patcher: Any) -> None:
    torch = import_torch()

    def tag(storage: Any) -> str | None:
        return "cpu" if patcher.is_active() and storage.device.type in ACCELERATORS else None

    def restore(storage: Any, location: str) -> Any:
        if not patcher.is_active() or kind_of(location) not in ("cpu", *ACCELERATORS):
            return None
        with running_or_new() as session:
            _, target = session.placer.locate("torch", location)
        return storage if target == "cpu" else storage.to(device=torch.device(target))

    # The list is replaced, not changed, since another thread may be going through it.
    module, entry = torch.serialization, (0, tag, restore)
    module._package_registry = [entry, *module._package_registry]
    patcher.undo.callback(
        lambda: setattr(
            module, "_package_registry", [e for e in module._package_registry if e is not entry]
        )
    )
    patcher.wrap_loader(torch, "load")
    patcher.reduce(
        torch.device, lambda d: (torch.device, ("cpu",)) if d.type in ACCELERATORS else None
    )
