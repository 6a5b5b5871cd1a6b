"""Tell which Python wrote the code that cloudpickle or dill stored, since neither records it.

Bytecode of another version is accepted by `CodeType`, and then crashes the interpreter.
"""

import dis
import opcode
import sys
from typing import Any

HERE = f"Python {sys.version_info[0]}.{sys.version_info[1]}"

# By the number of arguments that `CodeType` took, and from 3.11 on by the opcode RESUME: its
# number, and whether an inline cache follows it.
_OLD = {12: "Python 2", 14: "Python 2", 13: "Python 3.7 or older", 15: "Python 3.7 or older"}
_RESUMES = {
    (151, False): ("3.11", "3.12"),
    (149, False): ("3.13",),
    (128, False): ("3.14",),
    (128, True): ("3.15",),
}
_NEWEST = (3, 15)  # in that table. A later Python goes by whether the code fits it, and no more
_CODE, _LINES = 6, 13


def foreign_writer(args: tuple[Any, ...]) -> str | None:
    """The Python that gave `CodeType` these arguments, or None if this one can run the code."""
    if len(args) in _OLD or len(args) < _LINES:
        return _OLD.get(len(args), "an unknown Python")
    code = args[_CODE]
    if len(args) <= 16:  # 3.10's line table covers all of the code, and the older one did not
        writer = "Python 3.10" if sum(args[_LINES][::2]) == len(code) else "Python 3.8 or 3.9"
        return None if writer == HERE else writer
    writers = [f"Python {version}" for version in _writers_of(code[::2])]
    if (HERE in writers or sys.version_info[:2] > _NEWEST) and _fits(code):
        return None
    return " or ".join(writer for writer in writers if writer != HERE) or "a newer Python"


def function_name(args: tuple[Any, ...]) -> str:
    """The name of the function whose code `CodeType` was given as these arguments."""
    return next((arg for arg in reversed(args[8:13]) if type(arg) is str), "a function")


def _writers_of(opcodes: bytes) -> tuple[str, ...]:
    for (resume, has_cache), versions in _RESUMES.items():
        if resume in opcodes and opcodes.startswith(b"\0", opcodes.index(resume) + 1) == has_cache:
            return versions
    return ()


def _fits(code: bytes) -> bool:
    """Whether each opcode is one of ours, with room after it for just its own inline caches."""
    caches: Any = getattr(opcode, "_inline_cache_entries")  # noqa: B009 - from 3.11 on
    known = set(dis.opmap.values()) - {0}
    position = 0
    while position < len(code):
        number = code[position]
        count = caches[number] if isinstance(caches, list) else caches.get(dis.opname[number], 0)
        start, position = position + 2, position + 2 + 2 * count
        if number not in known or any(code[start:position:2]):
            return False
    return position == len(code)
