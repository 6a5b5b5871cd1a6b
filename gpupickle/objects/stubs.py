"""Stubs for classes and functions that are absent, refused or not wanted."""

import copyreg
import functools
import reprlib
from collections.abc import Callable
from typing import Any

from gpupickle.errors import MissingCodeError, SaveError
from gpupickle.imports import dotted_name
from gpupickle.objects.attributes import has_slots, split_slots
from gpupickle.objects.recipes import IGNORE, Name
from gpupickle.registry import State, TypeRule, rule_for

# A stub's `__dict__` holds the attributes from the file, and where there are any, these.
PARTS = ("__args__", "__kwargs__", "__state__", "__items__", "__entries__", "__effects__")
ARGS, KWARGS, STATE, ITEMS, ENTRIES, EFFECTS = PARTS


class StubType(type):
    """The type of a stub for a name. Calling one gives a `Missing` that notes the call."""

    __saved_as__: Any  # what the pickler writes for this name

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return construct(cls, args, kwargs, "call")

    def __repr__(cls) -> str:
        return f"<missing {cls.__module__}.{cls.__qualname__}>"


class Missing(metaclass=StubType):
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
        raise MissingCodeError(f"{dotted_name(self)} is only a stub, and cannot be called")

    def __getitem__(self, key: Any) -> Any:
        for part in (ENTRIES, ITEMS):
            if part in self.__dict__:
                return self.__dict__[part][key]
        raise TypeError(f"this stub for {dotted_name(self)} has no items")

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        shown = ", ".join(f"{k}={_brief(v)}" for k, v in list(self.__dict__.items())[:24])
        return f"<missing {dotted_name(self)}({shown}{', ...' * (len(self.__dict__) > 24)})>"


def make_stub(module: str, qualname: str, saved_as: Any = None) -> StubType:
    """A new stub for a name."""
    name = qualname.rpartition(".")[2].encode(errors="replace").decode().replace("\0", "")
    namespace = {"__module__": module, "__qualname__": qualname, "__slots__": ()}
    cls = StubType(name, (Missing,), namespace)
    cls.__saved_as__ = Name(module, qualname) if saved_as is None else saved_as
    return cls


def is_stub(value: object) -> bool:
    """Whether `value` is a stub for a name or for an object."""
    return issubclass(type(value), Missing | StubType)


def construct(
    maker: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None, how: str, like: Any = None
) -> Missing:
    """Note a call of `maker`, or of its `__new__`. The result is named as `like` or `maker` is."""
    like = maker if like is None else like
    stub: Missing = object.__new__(like if isinstance(like, StubType) else type(like))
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
    """The reduce tuple that the stub was made from, with its attributes as they now are."""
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
        raise SaveError(f"this stub for {dotted_name(stub)} has two states, and room for one")
    return maker, args, effects, *contents, IGNORE


def _brief(value: Any) -> str:
    if is_stub(value):
        return f"<missing {dotted_name(value)}>"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"<{value.dtype} {tuple(value.shape)}>"
    return (
        f"<{type(value).__name__}>"
        if isinstance(value, dict | list | tuple)
        else reprlib.repr(value)
    )


# Tell from its state which library's class a stub's class derives from.
# A stub has no bases to ask. A live object has, and is never judged by its attributes.


def _is_module(state: State) -> bool:
    return all(isinstance(state.get(key), dict) for key in ("_parameters", "_buffers", "_modules"))


def is_optimizer_state(state: State) -> bool:
    """Whether these are the attributes of a torch optimizer, or its ``state_dict()``."""
    groups = state.get("param_groups")
    return (
        type(groups) is list
        and "state" in state
        and all(type(group) is dict and type(group.get("params")) is list for group in groups)
    )


def _is_link(state: State) -> bool:
    kinds = (list, set, Missing)  # a lazy load has only a stub for a set
    return all(isinstance(state.get(key), kinds) for key in ("_params", "_persistent"))


def _is_layer(state: State) -> bool:
    has_input = "input_layer" in state or "input_layers" in state
    return has_input and isinstance(state.get("params"), dict)


def is_packed(state: Any) -> bool:
    """Whether this is the device-free state of a `PortableNet`."""
    return type(state) is dict and state.keys() >= {"portable_net", "version", "params"}


_BASES: dict[str, Callable[[State], bool]] = {
    "gpupickle.mixin.PortableNet": is_packed,
    "torch.nn.modules.rnn.RNNBase": lambda state: "_all_weights" in state and _is_module(state),
    "torch.nn.modules.module.Module": _is_module,
    "torch.optim.optimizer.Optimizer": is_optimizer_state,
    "skorch.net.NeuralNet": lambda state: (
        "cuda_dependent_attributes_" in state or "__cuda_dependent_attributes__" in state
    ),
    "chainer.link.Link": _is_link,
    "lasagne.layers.base.Layer": _is_layer,
    "nolearn.lasagne.base.NeuralNet": lambda s: (
        "train_history_" in s and "batch_iterator_train" in s
    ),
}


class RuleFinder:
    """Gives the `TypeRule` of live objects and of stubs, and remembers it for one walk."""

    def __init__(self) -> None:
        self._rule_for = functools.cache(rule_for)

    def __call__(self, obj: Any, state: Any = None) -> TypeRule:
        """`state` is for a stub that has yet to be given it."""
        cls: Any = type(obj)
        if not issubclass(cls, Missing):
            return self._rule_for(cls)
        state = state if isinstance(state, dict) else vars(obj)
        return self._rule_for(cls, *(base for base, matches in _BASES.items() if matches(state)))
