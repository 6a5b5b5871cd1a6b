"""Stand-ins for classes and functions that are absent, refused or not wanted."""

import copyreg
import reprlib
from typing import Any

from gpupickle.errors import MissingCodeError, SaveError
from gpupickle.imports import dotted_name
from gpupickle.objects.attributes import has_slots, split_slots
from gpupickle.objects.recipes import IGNORE, Name

# A stand-in's `__dict__` holds the attributes from the file, and where there are any, these.
PARTS = ("__args__", "__kwargs__", "__state__", "__items__", "__entries__", "__effects__")
ARGS, KWARGS, STATE, ITEMS, ENTRIES, EFFECTS = PARTS


class StandIn(type):
    """The type of a stand-in for a name. Calling one gives a `Missing` that notes the call."""

    __saved_as__: Any  # what the pickler writes for this name

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return construct(cls, args, kwargs, "call")

    def __repr__(cls) -> str:
        return f"<missing {cls.__module__}.{cls.__qualname__}>"


class Missing(metaclass=StandIn):
    """The base of what ``load(missing="stub")`` gives for an object whose class is absent.

    It shows the attributes that the file gave it, does nothing, and is saved again under its
    original name. Constructor arguments are in ``__args__`` and ``__kwargs__``, a state that
    is not a dict in ``__state__``, and the contents of a list or dict subclass in
    ``__items__`` or ``__entries__``.
    """

    __slots__ = ("__dict__", "__made__", "__slotted__", "__weakref__")
    __made__: tuple[str, Any]  # "call" or "new", and what was called
    __slotted__: tuple[str, ...] | None  # the attributes that came as slots; None before a state

    def __new__(cls, /, *args: Any, **kwargs: Any) -> "Missing":
        return construct(cls, args, kwargs, "new")

    def __setstate__(self, state: Any) -> None:
        set_state(self, state)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return reduce(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise MissingCodeError(f"{dotted_name(self)} is only a stand-in, and cannot be called")

    def __getitem__(self, key: Any) -> Any:
        for part in (ENTRIES, ITEMS):
            if part in self.__dict__:
                return self.__dict__[part][key]
        raise TypeError(f"this stand-in for {dotted_name(self)} has no items")

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        shown = ", ".join(f"{k}={_brief(v)}" for k, v in list(self.__dict__.items())[:24])
        return f"<missing {dotted_name(self)}({shown}{', ...' * (len(self.__dict__) > 24)})>"


def stand_in(module: str, qualname: str, saved_as: Any = None) -> StandIn:
    """A new stand-in for a name."""
    name = qualname.rpartition(".")[2].encode(errors="replace").decode().replace("\0", "")
    namespace = {"__module__": module, "__qualname__": qualname, "__slots__": ()}
    cls = StandIn(name, (Missing,), namespace)
    cls.__saved_as__ = Name(module, qualname) if saved_as is None else saved_as
    return cls


def is_stand_in(value: object) -> bool:
    """Whether `value` stands in for a name or for an object."""
    return issubclass(type(value), Missing | StandIn)


def construct(
    maker: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None, how: str, like: Any = None
) -> Missing:
    """Note a call of `maker`, or of its `__new__`. The result is named as `like` or `maker` is."""
    like = maker if like is None else like
    stub: Missing = object.__new__(like if isinstance(like, StandIn) else type(like))
    stub.__made__, stub.__slotted__ = (how, maker), None
    stub.__dict__.update({key: part for key, part in ((ARGS, args), (KWARGS, kwargs)) if part})
    return stub


def set_state(stub: Missing, state: Any) -> None:
    plain, slots = split_slots(state) if has_slots(state) and state[1] else (state, {})
    if isinstance(plain, dict) and all(type(k) is str and k not in PARTS for k in (*plain, *slots)):
        stub.__dict__.update({**plain, **slots})
        stub.__slotted__ = tuple(slots)
    else:
        stub.__dict__[STATE] = state


def note_effect(discarded: Any) -> None:
    """A call whose result is discarded was made to modify its first argument, which keeps it."""
    args = vars(discarded).get(ARGS) if isinstance(discarded, Missing) else None
    if args and isinstance(args[0], Missing):
        vars(args[0]).setdefault(EFFECTS, []).append(discarded)


def reduce(stub: Missing) -> tuple[Any, ...]:
    """The reduce tuple that the stand-in was made from, with its attributes as they now are."""
    attributes = dict(stub.__dict__)
    args, kwargs, state, items, entries, effects = (attributes.pop(part, None) for part in PARTS)
    if state is None and (attributes or stub.__slotted__ is not None):
        slots = {key: attributes.pop(key) for key in stub.__slotted__ or () if key in attributes}
        state = (attributes or None, slots) if slots else attributes
    (how, maker), args = stub.__made__, args or ()
    if how == "new":
        name = "__newobj_ex__" if kwargs else "__newobj__"
        # A pickler turns these two into opcodes, which only an object's own class may go into.
        new = getattr(copyreg, name) if maker is type(stub) else Name("copyreg", name)
        maker, args = new, (maker, args, kwargs) if kwargs else (maker, *args)
    contents = items and iter(items), entries and iter(entries.items())
    if not effects:
        return maker, args, state, *contents
    if state is not None:
        raise SaveError(f"this stand-in for {dotted_name(stub)} has two states, and room for one")
    return maker, args, effects, *contents, IGNORE


def _brief(value: Any) -> str:
    if is_stand_in(value):
        return f"<missing {dotted_name(value)}>"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"<{value.dtype} {tuple(value.shape)}>"
    return (
        f"<{type(value).__name__}>"
        if isinstance(value, dict | list | tuple)
        else reprlib.repr(value)
    )
