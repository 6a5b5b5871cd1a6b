"""The functions by which stored code builds itself. Files depend on each: see docs/format.rst."""

import typing
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpupickle.stored_code import classes, functions
from gpupickle.stored_code.absent import SavedModule
from gpupickle.unpickling.session import current_session


def import_module(name: str, *submodules: str) -> Any:
    """A module that stored code names: the program's, or else the one in the file."""
    program = current_session().names.program
    try:
        module = program.module(name)
    except Exception as error:
        return program.lacking(f"it uses {name}, which is missing ({error})", (name, ""))
    for each in submodules if isinstance(module, ModuleType) else ():
        program.imported(each)
    return module


def make_type_variable(name: str, constraints: Any, bound: Any, co: bool, contra: bool) -> Any:
    return typing.TypeVar(name, *constraints, bound=bound, covariant=co, contravariant=contra)


def make_union(*members: Any) -> Any:
    return typing.Union[members]  # noqa: UP007 (a member may be a string)


def itself(value: Any) -> Any:
    return value


MAKERS: dict[str, Callable[..., Any]] = {  # by their persistent ids
    "class": classes.make_class,
    "fill class": classes.fill_class,
    "function": functions.make_function,
    "fill function": functions.fill_function,
    "wrapper": functions.make_wrapper,
    "hints": functions.make_hints,
    "global": functions.bind,
    "import statement": functions.bind_import,
    "import": import_module,
    "module": SavedModule,
    "type variable": make_type_variable,
    "union": make_union,
    "value": itself,
}
