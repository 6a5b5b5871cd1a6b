"""`PortableNet`."""

import contextlib
import contextvars
import copy
import functools
import inspect
from collections.abc import Collection, Iterator
from types import MethodType
from typing import Any

from gpupickle.errors import UnsafeError
from gpupickle.imports import frozen
from gpupickle.mixin import state as portable_state
from gpupickle.mixin.sharing import reduce_net
from gpupickle.objects import stubs
from gpupickle.objects.attributes import attributes_of, has_slots, split_slots
from gpupickle.objects.settings import loaded_parts
from gpupickle.objects.stubs import Missing, is_packed
from gpupickle.patching import Wrapped, caller
from gpupickle.registry import TYPE_RULES, rule_for
from gpupickle.stored_code.own import sends_to_workers
from gpupickle.unpickling.session import active_session, running_or_new

# The net whose state is wanted as it is, devices and all: by `dump`, or for a copy.
_AS_IT_IS: contextvars.ContextVar[object] = contextvars.ContextVar("net", default=None)
# The net that is being restored by an unpickler which leaves its arrays read-only.
_MAPPED: contextvars.ContextVar[object] = contextvars.ContextVar("mapped", default=None)
_METHODS = ("__getstate__", "__setstate__")


class PortableNet:
    """Makes a model load on any machine, whichever pickler saves it. List it as the first base.

    Its device arrays are pickled as NumPy arrays, and loading puts them back by the placement
    rules. A subclass need override nothing, and may override `__getstate__` and `__setstate__` as
    usual. Called directly, `__getstate__` returns the device-free state, with the arrays under
    ``"params"``.
    """

    __module__ = "gpupickle.mixin"  # by which files name it
    __slots__ = ()

    portable_exclude: Collection[str] = ()
    """Names of attributes to leave out of the state, such as compiled functions and handles."""

    portable_redirect: bool | None = None
    """As ``redirect=`` in `load`, for this class under any loader that was not given one."""

    def portable_rebuild(self) -> None:
        """Called after loading or copying, to make anew what was left out."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[: cls.__mro__.index(PortableNet)]:
            hidden = [name for name in _METHODS if name in vars(base)]
            if hidden and not issubclass(base, PortableNet):
                raise TypeError(
                    f"{base.__name__}.{hidden[0]} would hide PortableNet's. List PortableNet "
                    f"first: class {cls.__name__}(PortableNet, {_other_bases(cls)})"
                )
        _wrap_own_reduce(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        pickler = caller()
        is_copying = pickler == "copy"  # which keeps devices
        if is_copying and _AS_IT_IS.get() is not self:
            return _reduce_as_it_is(self)
        # An override that calls this may look into the result, and so gets an ordinary one.
        if _AS_IT_IS.get() is self or self.__reduce_ex__ != _mixins_reduce(self):
            return super().__reduce_ex__(protocol)
        # cloudpickle stores code itself, and is how joblib and others reach their workers.
        has_code = sends_to_workers(pickler) or pickler.startswith("cloudpickle.")
        reduce = functools.partial(_reduce_as_it_is, self)
        return reduce_net(self, reduce, restore_net, carries_code=not has_code)

    def __getstate__(self) -> Any:
        hooks = rule_for(type(self)).state_hooks
        state = hooks.get(self, _get_base_state) if hooks else _get_base_state(self)
        return state if _AS_IT_IS.get() is self else portable_state.pack(self, state)

    def __setstate__(self, state: Any) -> None:
        if not is_packed(state):
            _set_state(self, state, _MAPPED.get() is self)
            return
        unpacked = portable_state.unpack(self, state)
        with _redirecting(self, state):
            _set_state(self, unpacked, portable_state.is_mapped(state))

    def __copy__(self) -> Any:
        inherited = getattr(super(), "__copy__", None)
        return inherited() if inherited else _reconstruct(self, None, *_reduce_as_it_is(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        inherited = getattr(super(), "__deepcopy__", None)
        return inherited(memo) if inherited else _reconstruct(self, memo, *_reduce_as_it_is(self))


class _OwnReduce(Wrapped):
    """A subclass's ``__reduce_ex__``. A pickler gets the mixin's, which packs what this returns."""

    def __init__(self, method: Any) -> None:
        self.__wrapped__ = method

    def __get__(self, net: Any, cls: type | None = None) -> Any:
        if net is None or _AS_IT_IS.get() is net:
            return self.__wrapped__.__get__(net, cls)
        return _mixins_reduce(net)


def _wrap_own_reduce(cls: type) -> None:
    reduce = inspect.getattr_static(cls, "__reduce_ex__")
    if reduce is not PortableNet.__reduce_ex__ and type(reduce) is not _OwnReduce:
        type.__setattr__(cls, "__reduce_ex__", _OwnReduce(reduce))


@TYPE_RULES.add("after_load", "gpupickle.mixin.PortableNet")
def _wrap_stored_reduce(net: Any) -> None:
    """A class from stored code gets its methods after `__init_subclass__` has run."""
    if isinstance(net, PortableNet):
        _wrap_own_reduce(type(net))


def _mixins_reduce(net: PortableNet) -> Any:
    return MethodType(PortableNet.__reduce_ex__, net)


def _reconstruct(*args: Any) -> Any:
    return copy._reconstruct(*args)  # type: ignore[attr-defined]  # which a redirect may wrap


def _set_state(net: PortableNet, state: Any, is_mapped: bool) -> None:
    if hooks := rule_for(type(net)).state_hooks:
        hooks.set(net, state, _set_base_state)
    else:
        _set_base_state(net, state)
    if is_mapped:
        portable_state.make_writable(net)
    net.portable_rebuild()


@contextlib.contextmanager
def _redirecting(net: Any, packed: dict[str, Any]) -> Iterator[None]:
    """Under another unpickler, do for a net that is given its state what `load` would do."""
    session = None if active_session() else portable_state.session_of(packed)
    if session is None:
        yield
        return
    with contextlib.closing(session.need) as need:
        need.notice(type(net))
        yield
        need.finish(net, list(loaded_parts(net)))


@TYPE_RULES.add("reduce", "gpupickle.mixin.PortableNet")
def _reduce_as_it_is(net: PortableNet) -> Any:
    with _marking(_AS_IT_IS, net):
        return net.__reduce_ex__(4)


@frozen
def restore_net(net: Any, packed: dict[str, Any]) -> None:
    """Unpack a state that `reduce_net` gave, and only then show it to the net's `__setstate__`."""
    with running_or_new() as session:
        if not (session.runs_code or isinstance(net, PortableNet | Missing)):
            raise UnsafeError(
                f"it is not safe: it restores a {type(net).__name__} as a PortableNet"
            )
        _wrap_stored_reduce(net)
        state, _ = portable_state.unpack_sharing(net, packed)
        state = portable_state.own_state(net, state, session)
    if state is None:
        return
    with _redirecting(net, packed):
        if isinstance(net, Missing):
            stubs.set_state(net, state)
        elif hasattr(net, "__setstate__"):
            with _marking(_MAPPED, net if portable_state.is_mapped(packed) else None):
                net.__setstate__(state)
        else:  # its class has dropped the mixin since
            _set_default_state(net, state)


@contextlib.contextmanager
def _marking(variable: contextvars.ContextVar[object], net: object) -> Iterator[None]:
    token = variable.set(net)
    try:
        yield
    finally:
        variable.reset(token)


def _get_base_state(net: PortableNet) -> Any:
    """What the net would pickle without the mixin, less what it excludes."""
    excluded = net.portable_exclude
    excluded = {excluded} if isinstance(excluded, str) else set(excluded)
    getstate = getattr(super(PortableNet, net), "__getstate__", None)
    state = getstate() if getstate else _default_state(net)
    without = functools.partial(_without, excluded=excluded)
    # Never None, for which `__setstate__` would not be called.
    return (
        tuple(map(without, state)) if has_slots(state) else without({} if state is None else state)
    )


def _default_state(net: PortableNet) -> Any:
    """What `object.__getstate__` gives from Python 3.11 on."""
    plain = getattr(net, "__dict__", {})
    slots = {name: value for name, value in attributes_of(net).items() if name not in plain}
    return (plain, slots) if slots else plain


def _set_base_state(net: PortableNet, state: Any) -> None:
    setstate = getattr(super(PortableNet, net), "__setstate__", None)
    if setstate:
        setstate(state)
    else:
        _set_default_state(net, state)


def _set_default_state(net: Any, state: Any) -> None:
    plain, slots = split_slots(state)
    if plain:
        vars(net).update(plain)
    for name, value in slots.items():
        object.__setattr__(net, name, value)


def _without(state: Any, excluded: set[str]) -> Any:
    if type(state) is not dict:
        return state
    return {name: value for name, value in state.items() if name not in excluded}


def _other_bases(cls: type) -> str:
    return ", ".join(base.__name__ for base in cls.__bases__ if base is not PortableNet)
