"""Undo what a call does to a model, without copying the model."""

import contextlib
import functools
import math
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from gpupickle.errors import SaveError
from gpupickle.imports import imported
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.markers import RuleFinder
from gpupickle.registry import Accessor
from gpupickle.replay.reach import reachable

# Arrays are copied smallest first, up to this many elements. What a call changes in place, such
# as a counter or a running mean, is small beside the weights.
_MOST_ELEMENTS = 1 << 25
# A subclass's own methods may refuse a change, or act on it.
_FILLERS: dict[Any, Callable[[Any, list[Any]], object]] = {
    OrderedDict: lambda obj, items: _fill(OrderedDict, obj, items),
    dict: lambda obj, items: _fill(dict, obj, items),
    list: list.extend,
    set: set.update,
    deque: deque.extend,
}


@contextlib.contextmanager
def left_as_it_was(root: Any) -> Iterator[None]:
    """After the block, put back the attributes, items, generators and arrays under `root`."""
    rule_of, arrays = RuleFinder(), []
    unbuilt = imported("torch", "nn.parameter.UninitializedTensorMixin") or ()
    with ExitStack() as undo:
        for obj in reachable(root):
            if issubclass(type(obj), unbuilt):
                raise SaveError("the call would build its lazy layers, so call it once first")
            accessor = rule_of(obj).accessor
            if accessor and accessor.assign:
                arrays.append((math.prod(accessor.shape(obj)), obj, accessor))
            _keep_contents(obj, undo)
            _keep_slots(obj, undo)
            _keep_generator(obj, undo)
        room = _MOST_ELEMENTS
        for count, array, accessor in sorted(arrays, key=operator.itemgetter(0)):
            if (room := room - count) >= 0 and not accessor.refusal(array):
                with contextlib.suppress(ValueError):  # one that has no values of its own
                    undo.callback(_put_values_back, array, accessor, accessor.get(array))
        yield


def _keep_contents(obj: Any, undo: ExitStack) -> None:
    if base := next((base for base in _FILLERS if issubclass(type(obj), base)), None):
        undo.callback(_put_contents_back, base, obj, _contents(base, obj))


def _contents(base: Any, obj: Any) -> list[Any]:
    if issubclass(base, dict):
        return [part for item in base.items(obj) for part in item]
    return list(base.__iter__(obj))


def _fill(base: Any, obj: Any, items: list[Any]) -> None:
    for key, value in zip(items[::2], items[1::2], strict=True):
        base.__setitem__(obj, key, value)


def _put_contents_back(base: Any, obj: Any, before: list[Any]) -> None:
    now = _contents(base, obj)
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        base.clear(obj)
        _FILLERS[base](obj, before)


def _keep_slots(obj: Any, undo: ExitStack) -> None:
    if getattr(type(obj), "__slots__", None):
        undo.callback(_put_slots_back, obj, attributes_of(obj))


def _put_slots_back(obj: Any, before: dict[str, Any]) -> None:
    now = attributes_of(obj)
    for name in now.keys() - before.keys():
        object.__delattr__(obj, name)
    for name, value in before.items():
        if name not in now or now[name] is not value:
            object.__setattr__(obj, name, value)


def _keep_generator(obj: Any, undo: ExitStack) -> None:
    is_a = functools.partial(issubclass, type(obj))
    if is_a(random.Random) and not is_a(random.SystemRandom):
        undo.callback(obj.setstate, obj.getstate())
    elif is_a(np.random.RandomState):
        undo.callback(obj.set_state, obj.get_state(legacy=False))
    elif is_a(np.random.BitGenerator):
        undo.callback(setattr, obj, "state", obj.state)
    elif is_a(imported("torch", "Generator") or ()):
        undo.callback(obj.set_state, obj.get_state())


def _put_values_back(array: Any, accessor: Accessor, before: Any) -> None:
    if accessor.assign and accessor.get(array).tobytes() != before.tobytes():
        accessor.assign(array, before)
