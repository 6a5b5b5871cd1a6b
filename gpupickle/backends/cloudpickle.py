"""cloudpickle and dill, which store code by value."""

import builtins
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupickle.objects.device_fields import with_devices
from gpupickle.objects.stubs import is_stub
from gpupickle.registry import BACKENDS
from gpupickle.unpickling.session import current_session

# cloudpickle's own files, in which the device fields of stored code follow as they do in ours.

_SETTERS = ("_function_setstate", "_class_setstate")


@BACKENDS.add("resolve", "cloudpickle")
def resolve_cloudpickle(module: str, qualname: str) -> Any:
    session = current_session()
    if qualname not in _SETTERS or not session.runs_code:
        return NotImplemented
    setter = session.names.original(module, qualname)

    def set_state(code: Any, state: Any) -> Any:
        kept = state[0], dict(state[1])  # the setter takes its argument apart
        session.later(lambda: _follow(setter, code, kept))
        return setter(code, state)

    return set_state


def _follow(setter: Callable[[Any, Any], Any], code: Any, state: Any) -> None:
    """Set the state again if it names a device that has moved, which is known only at the end."""
    placement, moves = current_session().placer.placement, []

    def target(text: str) -> str:
        moves.append((placement.of_text(text) or text) != text)
        return placement.of_text(text) or text

    if placement.has_moved and not is_stub(code):
        followed = with_devices(code, state, target)
        if any(moves):
            setter(code, followed)


# dill. Its types and arrays load without it, and its bytecode is checked first.

_OLD_TYPES = {
    "ObjectType": "object",
    "TypeType": "type",
    "ClassType": "type",
    "DictType": "dict",
    "ListType": "list",
    "TupleType": "tuple",
    "SetType": "set",
    "SliceType": "slice",
    "IntType": "int",
    "FloatType": "float",
    "BooleanType": "bool",
    "StringType": "str",
}


def _load_type(name: str) -> Any:
    session = current_session()
    name = _OLD_TYPES.get(name, name)
    for module in builtins, types:
        if isinstance(vars(module).get(name), type):
            return session.names.find(module.__name__, name)
    return session.names.original("dill._dill", "_load_type")(name)


def _create_array(function: Any, args: Any, state: Any, attributes: Any = None) -> Any:
    session = current_session()
    array = session.build(session.call(function, tuple(args)), state)
    if attributes and isinstance(array, np.ndarray):
        session.check_change(array, attributes)
        vars(array).update(attributes)
    return array


def _create_code(*args: Any) -> Any:
    """Make code only of this Python's bytecode. dill's own takes any, which may then crash."""
    args = args if type(args[0]) is int else args[1:]  # 3.10 and later put a line table first
    return current_session().call(types.CodeType, args)


@BACKENDS.add("resolve", "dill")
def resolve_dill(module: str, qualname: str) -> Any:
    session = current_session()
    if module == "dill.dill":
        return session.names.find("dill._dill", qualname)
    found = {"_load_type": _load_type, "_create_array": _create_array}
    found |= {"_create_code": _create_code} if session.runs_code else {}
    return found.get(qualname, NotImplemented) if module == "dill._dill" else NotImplemented
