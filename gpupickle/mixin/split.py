"""Divide a net's parts between our graph and the pickler that is saving the net.

Only what a plain pickler would get wrong goes into the graph. The rest is handed over as it is,
and so keeps its identity with whatever is pickled beside the net.
"""

from collections.abc import Collection, Iterable
from types import CodeType, FunctionType
from typing import Any

from gpupickle.arrays.library import is_host
from gpupickle.arrays.record import Record
from gpupickle.imports import imported
from gpupickle.objects.pickled import container_parts, pickled_parts
from gpupickle.objects.recipes import Call, DeviceText, DeviceValue, Name
from gpupickle.objects.walk import Holders
from gpupickle.registry import has_stand_in
from gpupickle.saving.reducer import BEYOND_PICKLE, Reducer

RECIPES = {DeviceValue, Call, DeviceText, Name, Record}  # which only our pickler can write

_DEEPEST = 100  # a part that lies deeper than this might overflow the outer pickler's stack
_DEEPEST_NET = 20  # which takes that much more of the stack


class Split:
    """The objects under `root`, which holds what `net` is to be saved as.

    The outer pickler already has those in `left`, and the graphs of other nets those in `made`.
    With `stops_at_nets`, no other net is looked into. Those in `code` are ours in any case.
    """

    def __init__(
        self,
        net: Any,
        root: Any,
        left: Collection[int] = (),
        made: Collection[int] = (),
        *,
        stops_at_nets: bool = False,
        code: Collection[int] = (),
    ) -> None:
        self._net, self._root = net, root
        reducer = Reducer()
        self.unopened: list[int] = []  # the nets that it stopped at
        unopened = self.unopened

        def parts_within(obj: Any) -> Iterable[tuple[str, Any]]:
            if obj is net or id(obj) in left or id(obj) in made:
                return ()
            if stops_at_nets and is_net(obj):
                unopened.append(id(obj))
                return ()
            return pickled_parts(obj, reducer.peek)

        def within_containers(obj: Any) -> Iterable[tuple[str, Any]]:
            return () if id(obj) in left else container_parts(obj)

        def is_sought(obj: Any, depth: int) -> bool:
            is_outside = obj is net or id(obj) in left
            is_ours = id(obj) in made or id(obj) in code
            return not is_outside and (is_ours or _needs_us(obj, depth, reducer))

        self._holders = Holders(root, parts_within, is_sought)
        self.seen = self._holders.seen
        self.ours = self._holders.holding()
        # The containers that were copied to be edited hold recipes, even on the host.
        copies = Holders(root, within_containers, lambda obj, _: type(obj) in RECIPES)
        self.ours |= copies.holding()

    def is_outside(self, obj: Any) -> bool:
        """Whether this is for the outer pickler."""
        return id(obj) in self.seen and id(obj) not in self.ours and type(obj) not in RECIPES

    def owners(self) -> list[Any]:
        """What holds both the net and others, and needs us only for their sake."""
        of_others = self._holders.holding(self.unopened)
        own = {id(self._net), id(self._root), *map(id, self._root), *self.ours}
        holding = self._holders.holding([id(self._net)])
        return [obj for key, obj in holding.items() if key in of_others and key not in own]

    def holding_net(self) -> Collection[int]:
        """The ids of the objects in the graph that hold the net."""
        return self._holders.holding([id(self._net)]).keys() & self.ours.keys()


def is_net(obj: Any) -> bool:
    return issubclass(type(obj), imported("gpupickle.mixin", "PortableNet"))


def _needs_us(obj: Any, depth: int, reducer: Reducer) -> bool:
    """Whether a plain pickler would fail on this very object, or tie it to a device."""
    cls = type(obj)
    if depth > _DEEPEST or (depth > _DEEPEST_NET and is_net(obj)):
        return True
    if cls is Record:
        return obj.library not in ("numpy", "torch") or obj.device != "cpu"
    if cls is DeviceValue:
        return not (obj.kind.startswith("torch.") and is_host(obj.device))
    if cls is DeviceText:
        return not is_host(obj)
    if callable(obj) and _is_a_gpus_own(str(getattr(obj, "__module__", ""))):
        return True
    if cls is FunctionType or issubclass(cls, type):
        return imported(obj.__module__, obj.__qualname__) is not obj
    return cls in BEYOND_PICKLE or cls is CodeType or reducer.rule(cls).is_users


def _is_a_gpus_own(module: str) -> bool:
    """Whether a load may put something else in the place of a module's classes and functions."""
    return module == "torch.cuda" or has_stand_in(module.partition(".")[0])
