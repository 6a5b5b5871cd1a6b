"""What a class or function refers to: its attributes, globals, defaults and imports."""

import ast
import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from gpupickle.imports import file_of
from gpupickle.objects.attributes import ATOMS
from gpupickle.objects.walk import reach
from gpupickle.stored_code.absent import Builtins, SavedModule, absolute
from gpupickle.stored_code.bytecode import facts_of
from gpupickle.stored_code.classes import parts_of
from gpupickle.stored_code.functions import cells_of, defaults_of, wrapping
from gpupickle.stored_code.own import (
    is_code,
    is_own_file,
    is_own_module,
    is_registered,
    is_written_by_user,
)

_DEFINING = (
    *(ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef),
    *(ast.Assign, ast.AnnAssign, ast.Try, ast.If),
)


class Use(NamedTuple):
    label: str  # a global's full name, or else what follows the name of the code that uses it
    name: str
    value: Any
    namespace: dict[str, Any] | None = None  # of a global
    is_named: bool = True  # False if the code could only look it up by a name that it works out


def is_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType | SavedModule)


def is_users_module(value: Any) -> bool:
    """Whether a value is a module of which a file is to hold what is reached."""
    if not issubclass(type(value), ModuleType):
        return type(value) is SavedModule
    name = str(vars(value).get("__name__"))
    return is_own_module(name) if is_named_module(value) else not is_a_stand_in(value)


def is_named_module(module: Any) -> bool:
    """Whether a module's name will do, for a program that has all of this one's modules."""
    name = str(vars(module).get("__name__"))
    return (sys.modules.get(name) is module and not is_registered(name)) or is_a_stand_in(module)


def is_a_stand_in(module: Any) -> bool:
    """Whether a module has a class of its own, as a library's or a redirect's may."""
    return type(module) not in (ModuleType, SavedModule)


def uses_of(code: Any) -> list[Use]:
    """All that is stored with a class, a function or a module, but for its annotations."""
    if is_module(code):
        return list(everything_in(vars(code))) if is_users_module(code) else []
    if wrapper := wrapping(code):
        inner = [*wrapper[1], *(wrapper[2] if type(wrapper[2]) is list else ())]
        return [Use(f".<wrapped {n}>", "", each) for n, each in enumerate(inner)]
    if isinstance(code, type):
        parts = parts_of(code)
        own = {**parts.members, **parts.attributes}.items()
        uses = [Use(f".{key}", key.partition("=")[0], value) for key, value in own]
        uses += [Use(f".<base {n}>", "", base) for n, base in enumerate(code.__bases__)]
        return [*uses, Use(".<metaclass>", "", type(code))]
    keywords = (code.__kwdefaults__ or {}).items()
    own = (*cells_of(code), *defaults_of(code), *keywords, *vars(code).items())  # type: ignore[assignment]
    uses = [Use(f".<{name}>", name, value) for name, value in own]
    return uses + globals_of(code) if is_written_by_user(code) else uses


def globals_of(function: FunctionType) -> list[Use]:
    """A function's globals, and what it takes from the user's modules."""
    facts, namespace = facts_of(function.__code__), function.__globals__
    uses = list(_found_in(namespace, facts.globals))
    if "globals" in facts.globals or "eval" in facts.globals:
        uses += (use for use in everything_in(namespace) if is_code(use.value))
    imported = [(name.rpartition(".")[2], module) for name, module in imports_of(function).items()]

    def take_from(entry: tuple[str, Any]) -> list[tuple[str, Any]]:
        variable, names = entry[0], vars(entry[1])
        taken = list(_found_in(names, facts.names))
        uses.extend([*(everything_in(names) if variable in facts.whole else ()), *taken])
        return _users_modules(taken)

    reach([*_users_modules(uses), *imported], take_from, key=lambda entry: id(entry[1]))
    return uses


def _users_modules(uses: list[Use]) -> list[tuple[str, Any]]:
    return [(use.name, use.value) for use in uses if is_users_module(use.value)]


def _found_in(namespace: dict[str, Any], names: tuple[str, ...]) -> Iterator[Use]:
    builtins = namespace.get("__builtins__")
    lacking = builtins.absent if type(builtins) is Builtins else {}
    for name in names:
        if name not in ("__builtins__", "__name__") and (name in namespace or name in lacking):
            value = namespace[name] if name in namespace else lacking[name]
            yield Use(f"{namespace.get('__name__')}.{name}", name, value, namespace)


def everything_in(namespace: dict[str, Any]) -> Iterator[Use]:
    """A module's public code and constants, any of which may be looked up in it."""
    for use in _found_in(namespace, tuple(namespace)):
        if not use.name.startswith("_") and (is_code(use.value) or type(use.value) in ATOMS):
            yield use._replace(is_named=False)


def imports_of(function: FunctionType) -> dict[str, Any]:
    """The user's modules that a function imports, and their packages, if they are loaded."""
    builtins = function.__globals__.get("__builtins__")
    saved = builtins.modules if type(builtins) is Builtins else {}
    found = {name: saved.get(name) or sys.modules.get(name) for name in imported_by(function)}
    return {name: module for name, module in found.items() if is_users_module(module)}


def imported_by(function: FunctionType) -> Iterator[str]:
    """The names that may be of modules which a function imports, each after its package's."""
    for name, level, taken in facts_of(function.__code__).imports:
        parts = absolute(name, level, function.__globals__).split(".")
        yield from (".".join(parts[: n + 1]) for n in range(len(parts)) if parts[0])
        yield from (".".join([*parts, each]) for each in taken)


def import_ahead(function: FunctionType, *, is_needed: bool) -> None:
    """Import the user's modules that a function would, so that they can be read.

    Unless predicting needs the function, a module that does more than define things is left alone.
    """
    if type(function.__globals__.get("__builtins__")) is Builtins:  # its modules came with it
        return
    for name in imported_by(function):
        package = name.rpartition(".")[0]
        if name in sys.modules or (package and not is_own_module(package)):
            continue
        with contextlib.suppress(Exception, SystemExit):  # as the function itself would find
            file = file_of(name)
            if (file is None or is_own_file(name, file)) and (is_needed or _only_defines(file)):
                importlib.import_module(name)


def _only_defines(file: str | None) -> bool:
    statements = ast.parse(Path(file).read_bytes()).body if file else []
    return all(
        isinstance(each, _DEFINING) or isinstance(getattr(each, "value", None), ast.Constant)
        for each in statements
    )
