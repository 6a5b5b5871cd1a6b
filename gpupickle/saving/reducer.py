"""Take one object apart, as pickle would, but by the registry's reducers first."""

import copyreg
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpupickle.arrays.devices import device_attributes
from gpupickle.objects.recipes import DeviceText
from gpupickle.objects.stand_ins import Missing
from gpupickle.registry import REDUCERS, STATE_EDITS

PROTOCOL = 5


class _Way(NamedTuple):
    """What the registry has for one class."""

    reducers: list[Callable[[Any], Any]]
    edits: list[Callable[[Any, dict[str, Any]], dict[str, Any]]]


class Reducer:
    """The reductions of one save. `dispatch_table` is a pickler's, by exact type."""

    def __init__(self, dispatch_table: Mapping[type, Callable[[Any], Any]] | None = None) -> None:
        self._dispatch_table = dispatch_table or {}
        self.ways: dict[type, _Way] = {}

    def __call__(self, obj: Any) -> Any:
        """A reduce tuple or name, a form from `records`, or NotImplemented for pickle to try."""
        cls = type(obj)
        reducers, edits = self.ways.get(cls) or self._learn(cls)
        for reducer in reducers:
            reduced = reducer(obj)
            if reduced is not NotImplemented:
                break
        else:
            if isinstance(obj, type):
                return NotImplemented
            standard = copyreg.dispatch_table.get(cls)
            reduced = standard(obj) if standard else obj.__reduce_ex__(PROTOCOL)
        if type(reduced) is not tuple or len(reduced) < 3:
            return reduced
        return (*reduced[:2], edit_state(obj, reduced[2], edits), *reduced[3:])

    def _learn(self, cls: type) -> _Way:
        own = [self._dispatch_table[cls]] if cls in self._dispatch_table else []
        registered = [] if issubclass(cls, Missing) else REDUCERS.all_for(cls)  # despite its name
        self.ways[cls] = _Way(own + registered, STATE_EDITS.all_for(cls))
        return self.ways[cls]


def edit_state(obj: Any, state: Any, edits: list[Callable[..., dict[str, Any]]]) -> Any:
    """A state in which what names a device is marked as such. The original is left alone."""
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:  # with slots
        return edit_state(obj, state[0], edits), edit_state(obj, state[1], [])
    if type(state) is not dict:
        return state
    for edit in edits:
        state = edit(obj, dict(state))
    keys = device_attributes(state)
    return {**state, **{key: DeviceText(state[key]) for key in keys}} if keys else state
