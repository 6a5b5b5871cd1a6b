"""Compiled functions. One is kept as its inputs and outputs, and is compiled anew on loading."""

import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpupickle.backends.theano.graphs import is_usable, upgrade_nodes
from gpupickle.imports import import_name
from gpupickle.objects.find_arrays import parts_of
from gpupickle.objects.recipes import Name
from gpupickle.objects.stand_ins import Missing, construct, is_stand_in, name_of, stand_in
from gpupickle.registry import NAMERS, REDUCERS, REPLACEMENTS, Part
from gpupickle.unpickling.session import current_session

_MODULE = "theano.compile.function_module"
_PENDING = "Theano functions"
_STACK_BYTES = 512 << 20
_DEEPEST = 200_000


def _arguments(maker: dict[str, Any]) -> tuple[Any, ...]:
    """For `orig_function`. The mode is left out, since it names the writer's GPU and compiler."""
    outputs = None if maker.get("return_none") else maker["outputs"]
    outputs = maker["outputs"][0] if maker.get("unpack_single") else outputs
    inplace = maker.get("accept_inplace", False)
    return maker["inputs"], outputs, None, inplace, None, None, "ignore", maker.get("output_keys")


@REDUCERS.add(f"{_MODULE}.Function")
def reduce_function(function: Any) -> Any:
    return Name(_MODULE, "orig_function"), _arguments(vars(function.maker))


@NAMERS.add(
    *(f"{_MODULE}.{name}" for name in ("Function", "_constructor_Function", "orig_function"))
)
def name_function(function: Any) -> Iterator[Part]:
    return (part._replace(aside=True) for part in parts_of(function))


@REPLACEMENTS.add(f"{_MODULE}._constructor_FunctionMaker")
def rebuild_maker(arguments: dict[str, Any]) -> Any:
    session = current_session()
    if is_usable(session):
        return arguments
    return construct(_absent("_constructor_FunctionMaker"), (arguments,), None, "call")


@REPLACEMENTS.add(f"{_MODULE}._constructor_Function")
def rebuild_function(maker: Any, *rest: Any) -> Any:
    """An empty function, which is compiled once every graph has been repaired."""
    session = current_session()
    if not is_usable(session):
        return construct(_absent("_constructor_Function"), (maker, *rest), None, "call")
    function = object.__new__(import_name(_MODULE, "Function"))
    pending = session.notes.setdefault(_PENDING, set())
    pending.add(id(function))

    def compile_it() -> None:
        upgrade_nodes()
        if id(function) in pending:
            _compile_into(function, maker if type(maker) is dict else vars(maker))

    session.later(compile_it)
    return function


def discard(function: Any) -> None:
    """Do not compile a function of this load: its owner will make another."""
    current_session().notes.get(_PENDING, set()).discard(id(function))


def _absent(qualname: str) -> Any:
    current_session().lack_code(_MODULE, qualname, "")
    return stand_in(_MODULE, qualname)


def _compile_into(function: Any, maker: dict[str, Any]) -> None:
    theano, session = importlib.import_module("theano"), current_session()
    outputs = maker["outputs"] if isinstance(maker["outputs"], list | tuple) else [maker["outputs"]]
    ends = [getattr(output, "variable", output) for output in outputs if output is not None]
    ends += [spec.update for spec in maker["inputs"] if getattr(spec, "update", None) is not None]
    owners = (variable.owner for variable in theano.gof.graph.ancestors(ends) if variable.owner)
    lacking = {name_of(node.op) for node in owners if is_stand_in(node.op)}
    for name in lacking:
        module, _, qualname = name.rpartition(".")
        session.lack_code(module, qualname, "a compiled function uses it, and it has no CPU form")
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
    """Theano walks graphs by recursion. One that is too deep for that gets a stack of its own."""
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
