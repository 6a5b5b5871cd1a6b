"""Subclasses that pass for their base, and of which the base is never told."""

import functools
from typing import Any

set_class = vars(object)["__class__"].__set__  # past a `__setattr__` of the object's own


def disguised_subclass(cls: type, members: dict[str, Any]) -> type:
    """A subclass with these members, to which an instance of `cls` can be changed.

    Neither the metaclass nor `__init_subclass__` runs, since they may keep a register of
    subclasses or need arguments.
    """
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace = {**members, **names, "__slots__": ()}
    subclass: type = type.__new__(_metaclass(type(cls)), cls.__name__, (cls,), namespace)
    type.__setattr__(subclass, "__disguised__", True)
    type.__setattr__(subclass, "__bases__", (cls,))  # which has `mro` asked again
    return subclass


def is_disguised(cls: object) -> bool:
    return isinstance(cls, _Disguised)


def original_of(cls: Any) -> Any:
    """The class that a subclass passes for. Anything else is returned as it is."""
    return cls.__bases__[0] if is_disguised(cls) else cls


class _Quiet:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


class _Disguised(type):
    def __new__(cls, name: str, bases: tuple[type, ...], *args: Any, **kwargs: Any) -> Any:
        """A class that other code derives from ``type(obj)`` derives from the original."""
        bases = tuple(map(original_of, bases))
        return type(bases[0])(name, bases, *args, **kwargs)

    def mro(cls) -> list[type]:
        quiet = [] if "__disguised__" in vars(cls) else [_Quiet]  # only while it is being made
        return [cls, *quiet, *original_of(cls).__mro__]

    def __eq__(cls, other: object) -> bool:
        return original_of(cls) is original_of(other)

    def __hash__(cls) -> int:
        return hash(original_of(cls))

    def __instancecheck__(cls, obj: object) -> bool:
        return isinstance(obj, original_of(cls))

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, original_of(cls))


@functools.cache
def _metaclass(base: type) -> Any:
    return _Disguised if base is type else type("_Disguised", (_Disguised, base), {})
