"""Tell an import that only probes for a package from one that the code cannot do without.

This reads bytecode, since a program need not have its source.
"""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType

from gpupickle.objects.walk import reach
from gpupickle.patching import callers, module_of

Steps = dict[int, tuple[dis.Instruction, int]]  # by offset: an instruction, and the next offset

_OF_IMPORTS = frozenset({"ImportError", "ModuleNotFoundError"})
_OF_ANYTHING = _OF_IMPORTS | {"Exception", "BaseException"}
_MATCHES = ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_IMPORTER = "<frozen importlib"  # the file of the code that runs a module
# A load has no other path. transformers tries a downloaded module's imports only to refuse it.
_INSISTING = ("gpupickle.unpickling.", "transformers.dynamic_module_utils")


def is_probing() -> bool:
    """Whether the running import is made by code that would go on without the package.

    That is so if it catches the error, and then neither raises nor exits. The same goes for what
    imports its module. Any other caller counts only if it names `ImportError`, since programs
    catch `Exception` around all that they do.
    """
    errors = _OF_ANYTHING
    for frame in callers():
        if (module := module_of(frame)).startswith(_INSISTING):
            break
        package = module.partition(".")[0]
        if package != "gpupickle" and package not in sys.stdlib_module_names:
            if _survives(frame.f_code, frame.f_lasti, errors):
                return True
            is_imported = frame.f_back and frame.f_back.f_code.co_filename.startswith(_IMPORTER)
            errors = errors if is_imported else _OF_IMPORTS
    return False


def callers_instruction() -> tuple[str, int]:
    """The instruction that has set off the special method which is asking, and its argument."""
    frame = next(callers(2))
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return dis.opname[operation], argument


@functools.lru_cache(maxsize=256)
def _survives(code: CodeType, offset: int, errors: frozenset[str]) -> bool:
    """Whether some code goes on if the instruction at `offset` raises one of `errors`."""
    found = list(dis.get_instructions(code))
    steps = {a.offset: (a, b.offset) for a, b in zip(found, [*found[1:], found[-1]], strict=True)}
    for start in _handlers(code, found, offset):
        first, after = steps[start]
        start = after if first.opname == "PUSH_EXC_INFO" else start
        kind = steps[start][0].opname
        if kind == "WITH_EXCEPT_START":
            if "suppress" in code.co_names and errors.intersection(code.co_names):
                return True
        elif kind == "POP_TOP":  # a bare `except`
            if errors is _OF_ANYTHING and _goes_on(steps, start):
                return True
        elif (clause := _clause_for(steps, start, errors)) and _goes_on(steps, clause):
            return True
    return False


def _handlers(code: CodeType, found: list[dis.Instruction], offset: int) -> Iterator[int]:
    """Where each block begins that would be given an error, from the innermost outwards."""
    if sys.version_info < (3, 11):
        blocks = (step for step in reversed(found) if step.opname.startswith("SETUP_"))
        yield from (step.argval for step in blocks if step.offset < offset < (step.argval or 0))
    else:
        entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        while entry := next((each for each in entries if each.start <= offset < each.end), None):
            yield (offset := entry.target)


def _clause_for(steps: Steps, offset: int, errors: frozenset[str]) -> int | None:
    """Where the ``except`` clause for one of `errors` begins, if this block has one."""
    is_named = False
    while True:
        step, offset = steps[offset]
        if step.opname in _MATCHES:
            while step.opcode not in _JUMPS:
                step, offset = steps[offset]
            if is_named:
                return offset
            offset = step.argval
        elif step.opname.startswith(("LOAD_", "BUILD_TUPLE", "DUP_TOP", "EXTENDED_ARG")):
            is_named |= type(step.argval) is str and step.argval in errors
        else:
            return offset if step.opname == "POP_TOP" and errors is _OF_ANYTHING else None


def _goes_on(steps: Steps, start: int) -> bool:
    """Whether there is a way through an ``except`` clause that neither raises nor exits."""

    def following(offset: int) -> list[int]:
        step, after = steps[offset]
        is_last = step.opname == "POP_EXCEPT" or "RAISE" in step.opname
        if is_last or step.argval in ("exit", "quit", "_exit"):
            return []
        is_sure = step.opname.startswith("JUMP") and "IF" not in step.opname
        return [step.argval] * (step.opcode in _JUMPS) + [after] * (not is_sure)

    return any(steps[each][0].opname == "POP_EXCEPT" for each in reach([start], following, key=int))
