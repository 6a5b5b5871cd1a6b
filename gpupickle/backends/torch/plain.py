"""torch in ordinary pickles, among them those of ``torch.save(pickle_module=gpupickle)``."""

from typing import Any

from gpupickle.arrays.devices import ACCELERATORS, kind_of
from gpupickle.arrays.reach import Reached, is_gapless, reaches_of
from gpupickle.backends.torch.storage import bytes_of, import_torch, record_of
from gpupickle.registry import TYPE_RULES, PlainSave
from gpupickle.unpickling.session import current_session

_STORAGES = ("torch.storage.UntypedStorage", "torch.storage.TypedStorage")


@TYPE_RULES.add("reduce_plainly", "torch.Tensor")
def reduce_tensor(tensor: Any, save: PlainSave) -> Any:
    """Reduce a tensor as torch does, but over a copy of its storage on the CPU."""
    reduced = tensor.__reduce_ex__(save.protocol)
    is_strided = tensor.layout is import_torch().strided and not tensor.is_nested
    return _on_cpu(reduced, save, tensor if is_strided and not tensor.is_quantized else None)


@TYPE_RULES.add("reduce_plainly", *_STORAGES)
def reduce_storage(storage: Any, save: PlainSave) -> Any:
    return _on_cpu(storage, save).__reduce__()


def _on_cpu(part: Any, save: PlainSave, tensor: Any = None) -> Any:
    """Replace the storages in nested tuples. `tensor` is the one that they belong to."""
    torch = import_torch()
    if type(part) is tuple:
        return tuple(_on_cpu(item, save, tensor) for item in part)
    if isinstance(part, torch.TypedStorage):
        untyped = _on_cpu(part._untyped_storage, save, tensor)
        return torch.TypedStorage(wrap_storage=untyped, dtype=part.dtype, _internal=True)
    if not isinstance(part, torch.UntypedStorage) or part.device.type == "meta":
        return part
    is_its_own = tensor is not None and tensor.untyped_storage()._cdata == part._cdata
    return _copy_of(part, tensor if is_its_own else bytes_of(part), save)


def _copy_of(storage: Any, view: Any, save: PlainSave) -> Any:
    """A storage on the CPU that all the views share. Each adds its bytes; the rest are zeros."""
    record, nbytes = record_of(view), storage.nbytes()
    start = storage.data_ptr() if view.is_cpu else 0
    reaches = reaches_of(record)
    if storage._cdata not in save.copies:
        is_whole = view.is_cpu and is_gapless(reaches, start, start + nbytes)
        save.copies[storage._cdata] = storage, storage if is_whole else _zeros(nbytes)
    _, copy = save.copies[storage._cdata]
    if copy is not storage:
        record.memory.synchronize()
        Reached(record.memory, reaches).read_over(start, copy.data_ptr(), nbytes)
    return copy


def _zeros(nbytes: int) -> Any:
    return import_torch().UntypedStorage(nbytes).fill_(0)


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
