"""What `portable()` changes in torch."""

from typing import Any

from gpupickle.arrays.devices import ACCELERATORS, kind_of
from gpupickle.backends.torch.modules import DATA_PARALLEL, parallel_devices
from gpupickle.backends.torch.storage import import_torch
from gpupickle.backends.torch.tensors import reduce_device
from gpupickle.objects.recipes import Bound
from gpupickle.registry import FOLLOWERS, PATCHES
from gpupickle.unpickling.session import running_or_new


@PATCHES.add("torch")
def patch(patcher: Any) -> None:
    torch = import_torch()

    def tag(storage: Any) -> str | None:
        return "cpu" if patcher.is_active() and storage.device.type in ACCELERATORS else None

    def restore(storage: Any, location: str) -> Any:
        if not patcher.is_active() or kind_of(location) not in ("cpu", *ACCELERATORS):
            return None
        with running_or_new() as session:
            _, target = session.locate("torch", location)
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


@FOLLOWERS.add("torch.device")
def follow_device(device: Any) -> Any:
    bound = reduce_device(device)
    return bound if isinstance(bound, Bound) else {}


FOLLOWERS.builtin[DATA_PARALLEL] = lambda wrapper: parallel_devices(vars(wrapper))
