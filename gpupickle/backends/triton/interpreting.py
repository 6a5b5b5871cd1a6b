"""Launch a kernel in Triton's interpreter, and mend where that differs from the compiler."""

import ast
import builtins
import contextlib
import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction

from gpupickle.backends.triton import numerics
from gpupickle.backends.triton.patches import ConfigRefusedError
from gpupickle.errors import DeviceError, NeedsGPUError
from gpupickle.imports import import_name
from gpupickle.redirecting.kernels import KernelGlobals, note_slowness
from gpupickle.unpickling.upgrades import release

_OLDEST = "3.5"
_FOR_CUDA = import_name("triton.language.extra.cuda", "libdevice")
_LOCK = threading.RLock()  # for the length of a launch the interpreter changes all of `tl`


def launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if release(triton.__version__) < release(_OLDEST):
        raise NeedsGPUError(f"without a GPU, a kernel needs Triton {_OLDEST} or later")
    if kernel.is_gluon():
        raise NeedsGPUError.of("a Gluon kernel")
    note_slowness("Triton")
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    # The other keywords, such as `num_warps`, are for the compiler.
    bound = kernel.signature.bind(*args, **{k: kwargs[k] for k in kernel.arg_names if k in kwargs})
    bound.apply_defaults()
    sizes = tuple(map(operator.index, grid(bound.arguments) if callable(grid) else grid))
    arguments = {each.name: _argument(each, bound.arguments[each.name]) for each in kernel.params}
    with _LOCK, _changes_undone(), np.errstate(all="ignore"):
        run = _Launch()
        for change in (*run.changes(), *numerics.changes()):
            setattr(*change)
        try:
            interpreter.GridExecutor(run.function(kernel), kernel.arg_names, sizes)(**arguments)
        except InterpreterError as error:
            if isinstance(cause := error.__cause__, DeviceError | ConfigRefusedError):
                raise cause from None
            raise


@contextlib.contextmanager
def _changes_undone() -> Iterator[None]:
    """Undo ours and the interpreter's own, which not every release undoes."""
    owners = (
        *(tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base),
        *(libdevice, _FOR_CUDA, JITFunction),
        *(interpreter, interpreter.interpreter_builder, interpreter.ReduceOps),
    )
    saved = [(owner, dict(vars(owner))) for owner in owners]
    try:
        yield
    finally:
        for owner, before in saved:
            for name, value in list(vars(owner).items()):
                if name not in before:
                    delattr(owner, name)
                elif value is not before[name]:
                    setattr(owner, name, before[name])


def _argument(parameter: Any, value: Any) -> Any:
    """A number gets the type that it would on a GPU. The interpreter leaves floats as Python's."""
    if parameter.is_constexpr or not isinstance(value, int | float):
        return value
    name = parameter.annotation_type or ("fp32" if isinstance(value, float) else "")
    return numerics.scalar(value, tl.str_to_ty(name, None)) if name else value


class _Launch:
    def __init__(self) -> None:
        self._functions: dict[int, FunctionType] = {}  # by the id of the kernel

    def function(self, kernel: Any) -> FunctionType:
        """A kernel, or a function that one calls, as the interpreter is to run it."""
        if id(kernel) not in self._functions:
            module = kernel.get_capture_scope()
            names = KernelGlobals(module, _as_patched)
            names.update({name: each for name, each in _BUILTINS.items() if name not in module})
            code = _rewritten(kernel.src, kernel.fn.__code__.co_filename, _line_of(kernel))
            made = FunctionType(code, names, None, kernel.fn.__defaults__)
            made.__annotations__ = kernel.fn.__annotations__
            self._functions[id(kernel)] = made
        return self._functions[id(kernel)]

    def changes(self) -> Iterator[tuple[Any, str, Any]]:
        def call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self.function(kernel)(*args, **kwargs)

        def bind(kernel: Any, obj: Any, cls: Any = None) -> Any:  # as in ``x.sum()``
            return MethodType(kernel, obj) if isinstance(obj, tl.core.base_value) else kernel

        yield JITFunction, "__call__", call
        yield JITFunction, "__get__", bind
        yield interpreter, "_patch_lang", functools.partial(_patch_lang, interpreter._patch_lang)


def _line_of(kernel: Any) -> int:
    heads = (n for n, line in enumerate(kernel.raw_src) if line.lstrip().startswith("def "))
    return int(kernel.starting_line_number + next(heads))


def _patch_lang(original: Callable[..., Any], function: Any) -> Any:
    result = original(function)
    tl.static_assert, tl.range = _static_assert, _range
    tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())  # as new NumPy needs
    # The functions of `libdevice` are empty. The compiler puts those for its GPU in their place.
    for name, each in inspect.getmembers(_FOR_CUDA, tl.core.is_builtin):
        setattr(
            _FOR_CUDA, name, functools.partial(each, _semantic=interpreter.interpreter_semantic)
        )
    for name, _ in inspect.getmembers(libdevice, inspect.isfunction):
        refusal = functools.partial(numerics.refuse, f"libdevice.{name}")
        setattr(libdevice, name, getattr(_FOR_CUDA, name, refusal))
    return result


def _as_patched(value: Any) -> Any:
    """A part of the language that a module has imported by name, as the interpreter has it now."""
    is_code = isinstance(value, FunctionType | type)
    if not (is_code and value.__module__.startswith("triton.language.")):
        return value
    module = tl if value.__name__ in ("range", "static_assert") else sys.modules[value.__module__]
    return getattr(module, value.__name__, value)


# Python's own words


class _Logic(ast.NodeTransformer):
    """Has ``and``, ``or`` and ``not`` act on each element. To the interpreter a block is true."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = (ast.Lambda(nothing, each) for each in node.values)
        return self._call("__join__", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return self._call("__not__", node.operand) if isinstance(node.op, ast.Not) else node

    def _call(self, name: str, *args: ast.expr) -> ast.AST:
        return ast.Call(ast.Name(name, ast.Load()), list(args), [])


@functools.lru_cache(maxsize=1024)
def _rewritten(source: str, file: str, line: int) -> CodeType:
    tree = ast.increment_lineno(ast.parse(source), line - 1)
    tree = ast.fix_missing_locations(interpreter.ASTTransformer().visit(_Logic().visit(tree)))
    constants = compile(tree, file, "exec").co_consts
    return [each for each in constants if type(each) is CodeType][-1]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, tl.tensor)


def _join(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """As in the compiler, only a constant cuts it short."""
    tensors = []
    for operand in operands:
        if _is_tensor(value := operand()):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    combine = tl.tensor.logical_and if is_and else tl.tensor.logical_or
    return functools.reduce(combine, tensors) if tensors else value


def _extreme(name: str, of_tensors: str) -> Callable[..., Any]:
    def extreme(*args: Any) -> Any:
        if any(map(_is_tensor, args)):
            return functools.reduce(getattr(tl, of_tensors), args)
        return getattr(builtins, name)(*args)

    return extreme


def _range(arg1: Any, arg2: Any = None, step: Any = None, **hints: Any) -> Iterator[Any]:
    """A loop's variable is a tensor, with a tensor's methods and its way to divide."""
    bounds: Any = (0, arg1) if arg2 is None else (arg1, arg2)
    steps = range(bounds[0], bounds[1], 1 if step is None else step)
    is_wide = any(_is_tensor(each) and each.dtype.primitive_bitwidth > 32 for each in bounds)
    return (numerics.scalar(each, tl.int64 if is_wide else tl.int32) for each in steps)


def _static_assert(cond: Any, msg: str = "") -> None:
    if not cond:
        raise ConfigRefusedError(msg or "a static_assert failed")


_BUILTINS = {
    "__language__": tl,  # the interpreter patches whichever of these two it finds
    "__core__": tl.core,
    "interpreter_semantic": getattr(interpreter, "interpreter_semantic", None),
    "__join__": _join,
    "__not__": lambda value: value == 0 if _is_tensor(value) else not value,
    "min": _extreme("min", "minimum"),
    "max": _extreme("max", "maximum"),
    "range": _range,
}
