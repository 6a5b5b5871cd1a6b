"""What a function's bytecode names and does, the functions within it included."""

import bisect
import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from gpupickle.objects.code import within
from gpupickle.stored_code.absent import is_absent, left_behind
from gpupickle.stored_code.credentials import is_credential
from gpupickle.stored_code.load import PYTHON

_GLOBALS = (
    "LOAD_GLOBAL",
    "STORE_GLOBAL",
    "DELETE_GLOBAL",
    "LOAD_NAME",
    "LOAD_FROM_DICT_OR_GLOBALS",
)
_LOADS = ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
# The compiler adds or drops these by what surrounds a function, and how its lines are broken.
_FILLERS = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Facts(NamedTuple):
    globals: tuple[str, ...]
    names: tuple[str, ...]  # of globals and attributes
    whole: frozenset[Any]  # the variables that it uses otherwise than for an attribute
    stores: frozenset[str]  # the globals, attributes and outer variables that it assigns to
    imports: tuple[tuple[str, int, tuple[str, ...]], ...]  # a module, its dots, and names from it


@functools.lru_cache(maxsize=4096)
def facts_of(code: CodeType) -> Facts:
    steps = [step for each in within(code) for step in _steps(each)]
    imports = [
        (step.argval, level.argval, names.argval if type(names.argval) is tuple else ())
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False)
        if step.opname == "IMPORT_NAME"
    ]
    return Facts(
        tuple(dict.fromkeys(step.argval for step in steps if step.opname in _GLOBALS)),
        tuple(dict.fromkeys(name for each in within(code) for name in each.co_names)),
        frozenset(
            step.argval
            for step, after in itertools.pairwise(steps)
            if step.opname.startswith(_LOADS) and after.opname not in ("LOAD_ATTR", "LOAD_METHOD")
        ),
        frozenset(step.argval for step in steps if step.opname in _STORES),
        tuple(imports),
    )


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]


def behaviour(code: CodeType) -> tuple[Any, ...]:
    """What is equal for two compilations of one function, wherever it was in its file."""
    steps = _steps(code)
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in _JUMPS:
            return bisect.bisect_left(offsets, step.argval)
        if type(step.argval) is CodeType:
            return behaviour(step.argval)
        return _constant(
            code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        )

    # A call of what a module has imported is compiled without LOAD_METHOD.
    done = [(step.opname.replace("_METHOD", "_ATTR"), argument(step)) for step in steps]
    return _parameters(code), done


def _parameters(code: CodeType) -> tuple[Any, ...]:
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return *counts, code.co_varnames


def _constant(value: Any) -> str:
    if is_absent(value):
        return "absent"
    if type(value) is tuple:
        return repr(list(map(_constant, value)))
    if type(value) is frozenset:
        return repr(sorted(map(_constant, value)))
    if type(value) is str:  # a nested definition's name begins with those around it
        value = value.rpartition("<locals>")[2]
    return repr(value)


def raw(code: CodeType) -> str:
    """A text that is quick to make, and equal only for equal bytecode of one Python."""
    parts = []
    for each in within(code):
        constants = tuple(value for value in each.co_consts if type(value) is not CodeType)
        names = each.co_names, each.co_freevars, _parameters(each)
        parts.append((each.co_code, names, _constant(constants)))
    return f"{PYTHON} {parts}"


def credentials_in(code: CodeType) -> dict[Any, str]:
    """The constants that are credentials, each with the name that it is assigned to, if any."""
    found: dict[Any, str] = {}
    for each in within(code):
        found |= {value: "" for value in _flat(each.co_consts) if is_credential("", value)}
        steps = _steps(each)
        for first, second in itertools.pairwise(steps):
            if second.opname.startswith("STORE_"):
                pair = second.argval, first.argval if first.opcode in dis.hasconst else None
            else:  # a key and its value, or the last keyword of a call
                both = first.opcode in dis.hasconst and second.opcode in dis.hasconst
                after: Any = each.co_consts[second.arg or 0] if both else None
                is_keyword = type(after) is tuple and after
                pair = (after[-1], first.argval) if is_keyword else (first.argval, after)
            if is_credential(*pair):
                found[pair[1]] = str(pair[0])
    return found


def _flat(constants: Any) -> Iterator[Any]:
    for value in constants:
        yield from _flat(value) if type(value) in (tuple, frozenset) else [value]


def without(code: CodeType, secrets: dict[Any, str], function: str) -> CodeType:
    """A copy of a code object in which those constants have stayed behind."""

    def replaced(value: Any) -> Any:
        if type(value) is CodeType:
            return without(value, secrets, function)
        if type(value) in (tuple, frozenset):
            return type(value)(map(replaced, value))
        if type(value) in (str, bytes) and value in secrets:
            return left_behind(secrets[value] or f"a text in {function}", keep=function)
        return value

    return code.replace(co_consts=replaced(code.co_consts))
