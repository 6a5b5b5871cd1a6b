"""Make what a net holds the same objects as those that are pickled beside it, as by an optimizer.

The other pickler never sees the objects in a net's graph. So once the graph is written, it is
shown each of them. If it has not met one, it asks for its reduction, and gets a reference into
the graph, which it then remembers. If it has, it writes its own copy's number, and on loading that
copy takes the place of the graph's.
"""

import copyreg
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from types import FrameType
from typing import Any

from gpupickle.errors import SaveError
from gpupickle.imports import dotted_name, imported
from gpupickle.mixin.division import Division, is_net
from gpupickle.objects.attributes import OPAQUE, attributes_of
from gpupickle.objects.pickled import CONTAINERS, container_parts, pickled_parts
from gpupickle.objects.walk import Holders
from gpupickle.patching import Patcher
from gpupickle.saving.reducer import Reducer

_IMMUTABLE, _HEAP_TYPE = 1 << 8, 1 << 9  # among a class's flags


class Claims:
    """From `begin` to `end`, this thread's picklers reduce each of some objects once by `refer`."""

    def __init__(self, objects: list[Any], refer: Callable[[Any], Any]) -> None:
        unmet = self._unmet = {id(obj): obj for obj in objects}
        classes, thread = set(map(type, objects)) - CONTAINERS, threading.get_ident()

        def reduce(original: Callable[..., Any], obj: Any, protocol: int = 2) -> Any:
            if threading.get_ident() != thread or id(obj) not in unmet:
                return original(obj, protocol)
            return refer(unmet.pop(id(obj)))

        def install(patcher: Patcher) -> None:
            table = copyreg.dispatch_table
            for cls in classes:
                if _is_mutable(cls):
                    patcher.wrap(cls, "__reduce_ex__", reduce)
                else:
                    patcher.undo.append(lambda cls=cls: table.pop(cls, None))  # type: ignore[misc]
                    table[cls] = lambda obj: reduce(type(obj).__reduce_ex__, obj)

        self._patcher = Patcher(install, everywhere=True)

    def begin(self) -> None:
        self._patcher.hold(None)

    def end(self) -> list[Any]:
        """Return the objects that the pickler has written in its own way."""
        self._patcher.release(None)
        return list(self._unmet.values())

    __del__ = end  # if the pickler fails in between


def claimable(
    net: Any, objects: list[Any], division: Division, owners: Collection[int]
) -> list[Any]:
    """Those of a graph's objects that can be shown to the pickler without its saving them anew.

    `owners` has the ids of the objects that hold the net.
    """
    sent = _sent_to_another_process()
    found, exported = {}, set(map(id, objects))
    for obj in objects:
        cls = type(obj)
        if cls in CONTAINERS or issubclass(cls, OPAQUE) or is_net(obj) or _is_intercepted(cls):
            continue
        if sent is not None and id(obj) not in sent and isinstance(obj, _tensors()):
            continue
        if _is_mutable(cls) or id(obj) in owners:
            found[id(obj)] = obj
    for name, value in attributes_of(net).items():
        if id(value) not in owners or id(value) not in exported:
            continue
        if _is_intercepted(type(value)):
            raise SaveError(
                f"cannot save {type(net).__name__}.{name}, which holds the net, depends on a "
                "device and has a reducer in copyreg: it might load as two objects. List it in "
                "portable_exclude, or use gpupickle.dump"
            )
        if type(value) in CONTAINERS and all(
            id(item) in found or is_net(item) for item in _ours_in(value, division)
        ):
            found[id(value)] = value  # which any pickler can write, given its items
    return list(found.values())


def _is_mutable(cls: type) -> bool:
    return cls.__flags__ & (_IMMUTABLE | _HEAP_TYPE) == _HEAP_TYPE


def _is_intercepted(cls: type) -> bool:
    """Whether a pickler may save a class's instances without asking them."""
    return cls in copyreg.dispatch_table or dotted_name(cls).startswith("torch.storage.")


def _tensors() -> Any:
    return imported("torch", "Tensor") or ()


def _ours_in(container: Any, division: Division) -> Iterable[Any]:
    parts = Holders(container, container_parts).seen.values()
    return (obj for obj in parts if id(obj) in division.ours and type(obj) not in CONTAINERS)


def _sent_to_another_process() -> dict[int, Any] | None:
    """If the pickler is multiprocessing's, what it is sending apart from nets, by id.

    It shares a tensor with the other process without asking it, which fails once the sender has
    ended. So it is shown only the tensors that it will meet anyway.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals["__name__"].startswith("gpupickle."):
        frame = frame.f_back
    if frame is None or frame.f_globals["__name__"] != "multiprocessing.reduction":
        return None
    root, peek = frame.f_locals["obj"], Reducer().peek
    return Holders(root, lambda obj: () if is_net(obj) else pickled_parts(obj, peek)).seen
