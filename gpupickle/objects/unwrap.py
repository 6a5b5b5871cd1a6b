"""`unwrap`: take torch's DataParallel, DDP and `torch.compile` wrappers off."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.stubs import Missing, RuleFinder
from gpupickle.objects.walk import Holders, live_parts, replace_within
from gpupickle.registry import Part

PARALLEL, COMPILED = WRAPPER_NAMES = ("module", "_orig_mod")


def unwrap(obj: Any) -> Any:
    """`obj` without DataParallel, DDP and ``torch.compile`` wrappers, at any depth.

    State dicts lose the wrappers' ``module.`` and ``_orig_mod.``, unless a name beside that
    ``module`` shows it to be a real submodule. The result shares its weights with `obj`, which
    is not changed: only what holds a wrapper is copied.
    """
    rule_of = RuleFinder()

    def parts(value: Any) -> Iterable[Part]:
        if inner := rule_of(value).inner:
            return [Part("", inner(value))]
        return live_parts(value)

    def innermost(value: Any) -> Any:
        while inner := rule_of(value).inner:
            value = inner(value)
        return value

    holding = Holders(obj, parts, lambda v, _: bool(rule_of(v).inner or _new_keys(v))).holding()
    return replace_within(obj, holding, innermost, _clone)


def _clone(obj: Any) -> Any:
    """A shallow copy, made where possible without the object's own pickling methods."""
    if not isinstance(obj, dict | list | set | frozenset | deque | np.ndarray):
        clone = object.__new__(type(obj))
        for name, value in attributes_of(obj).items():
            object.__setattr__(clone, name, value)
        if isinstance(obj, Missing):
            clone.__made__, clone.__slotted__ = obj.__made__, obj.__slotted__
        return clone
    clone = copy.copy(obj)
    if rename := _new_keys(obj):
        clone.clear()  # type: ignore[union-attr]
        clone.update({rename(key, 1): value for key, value in obj.items()})  # type: ignore[union-attr]
        if metadata := getattr(obj, "_metadata", None):  # a wrapper's gives way to its module's
            clone._metadata = type(metadata)((rename(k, 0), v) for k, v in metadata.items())  # type: ignore[union-attr]
    return clone


def _new_keys(obj: Any) -> Callable[[str, int], str] | None:
    """For a state dict that has wrappers' prefixes, a function that takes them from a key.

    Its second argument is 1 if the key ends in a tensor's name, and 0 if in a module's.
    """
    if not isinstance(obj, dict) or not all(type(key) is str for key in obj):
        return None
    keys = [key for key, value in obj.items() if _is_tensor(value)]
    if not any(f"{name}." in key for key in keys for name in WRAPPER_NAMES):
        return None
    children = defaultdict(set)
    for key in (*keys, *filter(None, getattr(obj, "_metadata", None) or ())):
        steps = key.split(".")
        for depth, step in enumerate(steps):
            children[tuple(steps[:depth])].add(step)

    def rename(key: str, leaves: int) -> str:
        steps = key.split(".")
        return ".".join(
            step
            for depth, step in enumerate(steps)
            if depth >= len(steps) - leaves
            or not (step == COMPILED or children[tuple(steps[:depth])] == {step} == {PARALLEL})
        )

    renamed = {rename(key, 1) for key in obj}
    return rename if len(renamed) == len(obj) and renamed != obj.keys() else None


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Missing) or hasattr(type(value), "shape")
