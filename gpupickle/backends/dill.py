"""dill. Its types and arrays load without it, and its bytecode is checked first."""

import builtins
import types
from typing import Any

import numpy as np

from gpupickle.registry import BACKENDS
from gpupickle.unpickling.session import current_session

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
def resolve(module: str, qualname: str) -> Any:
    session = current_session()
    if module == "dill.dill":
        return session.names.find("dill._dill", qualname)
    found = {"_load_type": _load_type, "_create_array": _create_array}
    found |= {"_create_code": _create_code} if session.runs_code else {}
    return found.get(qualname, NotImplemented) if module == "dill._dill" else NotImplemented
