"""torch in ordinary pickles, among them those of ``torch.save(pickle_module=gpupickle)``."""

from typing import Any

from gpupickle.arrays.devices import ACCELERATORS, kind_of
from gpupickle.backends.torch.storage import import_torch
from gpupickle.registry import BACKENDS, TYPE_RULES, PlainSave
from gpupickle.unpickling.session import current_session

_STORAGES = ("torch.storage.UntypedStorage", "torch.storage.TypedStorage")


@TYPE_RULES.add("reduce_plainly", "torch.Tensor")
def reduce_tensor(tensor: Any, save: PlainSave) -> Any:
    """Reduce a tensor as torch does, but over a copy of its storage on the CPU."""
    return _on_cpu(tensor.__reduce_ex__(save.protocol), save)


@TYPE_RULES.add("reduce_plainly", *_STORAGES)
def reduce_storage(storage: Any, save: PlainSave) -> Any:
    return _on_cpu(storage, save).__reduce__()


def _on_cpu(part: Any, save: PlainSave) -> Any:
    """Replace the storages in nested tuples. Each is copied once, so its views still share it."""
    torch = import_torch()
    if type(part) is tuple:
        return tuple(_on_cpu(item, save) for item in part)
    if isinstance(part, torch.TypedStorage):
        untyped = _on_cpu(part._untyped_storage, save)
        return torch.TypedStorage(wrap_storage=untyped, dtype=part.dtype, _internal=True)
    if not isinstance(part, torch.UntypedStorage) or part.device.type not in ACCELERATORS:
        return part
    if part._cdata not in save.copies:
        save.copies[part._cdata] = part, part.cpu()
    return save.copies[part._cdata][1]


@BACKENDS.add("place_persistent_id", "torch")
def place_storage(pid: Any) -> Any:
    """Have ``torch.load`` put a storage where the placement rules say, not where it was."""
    match pid:
        case ("storage", kind, key, str(location), *rest) if kind_of(location) in (
            "cpu",
            *ACCELERATORS,
        ):
            _, target = current_session().placer.locate("torch", location)
            return "storage", kind, key, target, *rest
    return pid
