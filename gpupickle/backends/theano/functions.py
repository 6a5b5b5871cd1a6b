"""Compiled functions. One is kept as its inputs and outputs, and is compiled anew on loading."""

import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpupickle.backends.theano.graphs import is_usable, upgrade_nodes
from gpupickle.imports import dotted_name, import_name
from gpupickle.objects.recipes import Name
from gpupickle.objects.stand_ins import Missing, construct, is_stand_in, stand_in
from gpupickle.objects.walk import parts_of
from gpupickle.registry import NAME_RULES, TYPE_RULES, Part
from gpupickle.unpickling.session import current_session

_MODULE = "theano.compile.function_module"
_STACK_BYTES = 512 << 20
_DEEPEST = 200_000


class _Pending(set[int]):
    """The ids of the functions that this load is to compile."""


def _arguments(maker: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments for `orig_function`, without the mode, which names the writer's GPU."""
    outputs = None if maker.get("return_none") else maker["outputs"]
    outputs = maker["outputs"][0] if maker.get("unpack_single") else outputs
    inplace = maker.get("accept_inplace", False)
    return maker["inputs"], outputs, None, inplace, None, None, "ignore", maker.get("output_keys")


@TYPE_RULES.add("reduce", f"{_MODULE}.Function")
def reduce_function(function: Any) -> Any:
    return Name(_MODULE, "orig_function"), _arguments(vars(function.maker))


@TYPE_RULES.add(
    "parts",
    *(f"{_MODULE}.{name}" for name in ("Function", "_constructor_Function", "orig_function")),
)
def name_function(function: Any) -> Iterator[Part]:
    return (part._replace(not_a_weight=True) for part in parts_of(function))


@NAME_RULES.add("use", f"{_MODULE}._constructor_FunctionMaker")
def rebuild_maker(arguments: dict[str, Any]) -> Any:
    session = current_session()
    if is_usable(session):
        return arguments
    return construct(_absent("_constructor_FunctionMaker"), (arguments,), None, "call")


@NAME_RULES.add("use", f"{_MODULE}._constructor_Function")
def rebuild_function(maker: Any, *rest: Any) -> Any:
    """Make an empty function, which is compiled once every graph has been repaired."""
    session = current_session()
    if not is_usable(session):
        return construct(_absent("_constructor_Function"), (maker, *rest), None, "call")
    function = object.__new__(import_name(_MODULE, "Function"))
    pending = session.local(_Pending)
    pending.add(id(function))

    def compile_it() -> None:
        upgrade_nodes()
        if id(function) in pending:
            _compile_into(function, maker if type(maker) is dict else vars(maker))

    session.later(compile_it)
    return function


def discard(function: Any) -> None:
    """Do not compile a function of this load: its owner will make another."""
    current_session().local(_Pending).discard(id(function))


def _absent(qualname: str) -> Any:
    current_session().names.note_missing(f"{_MODULE}.{qualname}")
    return stand_in(_MODULE, qualname)


def _compile_into(function: Any, maker: dict[str, Any]) -> None:
    theano, session = importlib.import_module("theano"), current_session()
    outputs = maker["outputs"] if isinstance(maker["outputs"], list | tuple) else [maker["outputs"]]
    ends = [getattr(output, "variable", output) for output in outputs if output is not None]
    ends += [spec.update for spec in maker["inputs"] if getattr(spec, "update", None) is not None]
    owners = (variable.owner for variable in theano.gof.graph.ancestors(ends) if variable.owner)
    lacking = {dotted_name(node.op) for node in owners if is_stand_in(node.op)}
    for name in lacking:
        session.names.note_missing(name, "a compiled function uses it, and it has no CPU form")
    if lacking:
        function.__class__ = _Uncompiled
        vars(function).update(maker)
    else:
        compiled = deeply(lambda: import_name(_MODULE, "orig_function")(*_arguments(maker)))
        vars(function).update(vars(compiled))


class _Uncompiled:
    """A function that cannot be compiled here, with the inputs and outputs that it had."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Missing.__call__(stand_in(_MODULE, "Function")())


def deeply(compile_it: Callable[[], Any]) -> Any:
    """Compile a graph, on a stack of its own if it is too deep for Theano's recursion."""
    try:
        return compile_it()
    except RecursionError:
        pass
    from concurrent.futures import ThreadPoolExecutor

    limit, size = sys.getrecursionlimit(), threading.stack_size(_STACK_BYTES)
    try:
        sys.setrecursionlimit(_DEEPEST)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(compile_it).result()
    finally:
        sys.setrecursionlimit(limit)
        threading.stack_size(size)
