"""dill. Its spellings of types and arrays load without it, and its bytecode is checked first."""

import builtins
import types
from typing import Any

import numpy as np

from gpupickle.registry import RESOLVERS, STANDS_FOR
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


@STANDS_FOR.add("dill._dill._load_type")
def _load_type(name: str) -> Any:
    session = current_session()
    name = _OLD_TYPES.get(name, name)
    for module in builtins, types:
        if isinstance(vars(module).get(name), type):
            return session.find(module.__name__, name)
    return session.original("dill._dill", "_load_type")(name)


@STANDS_FOR.add("dill._dill._create_array")
def _create_array(function: Any, args: Any, state: Any, attributes: Any = None) -> Any:
    machine = current_session().machine
    array = machine.build(machine.call(function, tuple(args)), state)
    if attributes and isinstance(array, np.ndarray):
        machine.check_state(array, attributes)
        vars(array).update(attributes)
    return array


def _create_code(*args: Any) -> Any:
    """dill's own would make another version's bytecode fit, and it would then crash."""
    args = args if type(args[0]) is int else args[1:]  # 3.10 and later put a line table first
    return current_session().machine.call(types.CodeType, args)


@RESOLVERS.add("dill")
def resolve(module: str, qualname: str) -> Any:
    session = current_session()
    if module == "dill.dill":
        return session.find("dill._dill", qualname)
    found = {"_load_type": _load_type, "_create_array": _create_array}
    found |= {"_create_code": _create_code} if session.runs_code else {}
    return found.get(qualname, NotImplemented) if module == "dill._dill" else NotImplemented
