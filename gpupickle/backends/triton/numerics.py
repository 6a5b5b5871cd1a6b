"""The arithmetic that Triton's interpreter lacks or gets wrong: narrow floats, and libdevice.

It holds a bfloat16 as the integer with the same bits, and would add and multiply those.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from gpupickle.errors import NeedsGPUError
from gpupickle.imports import import_name

Function = Callable[..., Any]

_NARROW: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}


def changes() -> Iterator[tuple[Any, str, Any]]:
    """What to set for the length of a launch."""
    builder = interpreter.interpreter_builder
    for owner, name, wrapper in (
        (interpreter, "_get_np_dtype", _storage_type),
        (builder, "create_atomic_rmw", _atomic),
    ):
        yield owner, name, functools.partial(wrapper, getattr(owner, name))
    yield interpreter.ReduceOps, "sum", functools.partialmethod(_sum, interpreter.ReduceOps.sum)
    yield interpreter, "_convert_float", _convert_float
    yield builder, "get_bf16", lambda value: scalar(value, tl.bfloat16).handle
    yield builder, "create_extern_elementwise", _extern
    yield builder, "create_inline_asm", functools.partial(refuse, "inline assembly")


def refuse(what: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NeedsGPUError.of(f"{what} in a Triton kernel")


def scalar(value: Any, dtype: Any) -> Any:
    data = np.array([value]).astype(_NARROW.get(dtype.name) or interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


# Narrow floats


def _storage_type(original: Function, dtype: Any) -> Any:
    return np.dtype(ml_dtypes.bfloat16) if dtype.scalar == tl.bfloat16 else original(dtype)


def _float_type(dtype: Any) -> Any:
    if dtype.is_fp8e4b15():
        refuse("float8e4b15")
    return _NARROW.get(dtype.name) or interpreter._get_np_dtype(dtype)


def _convert_float(data: Any, source: Any, target: Any, rounding: Any) -> Any:
    """The interpreter's own cuts bits off, or in rounding up may lose the carry."""
    kind = _float_type(target)
    values = data.view(_float_type(source)).astype(np.float64)
    if target.is_fp8():  # which a GPU saturates
        values = values.clip(float(ml_dtypes.finfo(kind).min), float(ml_dtypes.finfo(kind).max))
    rounded = values.astype(kind)
    bits = rounded.view(f"u{rounded.itemsize}")
    if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
        bits -= abs(rounded.astype(np.float64)) > abs(values)
    return bits


def _sum(reduction: Any, original: Function, block: Any) -> Any:
    """A GPU adds in a tree. One bfloat16 after another, a sum of ones would stop at 256."""
    if block.dtype != tl.bfloat16:
        return original(reduction, block)
    return original(reduction, block.to(tl.float32)).to(tl.bfloat16)


def _atomic(original: Function, op: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
    """The interpreter has no bfloat16 here. One program runs at a time, so plain steps will do."""
    if values.dtype.scalar != tl.bfloat16 or op != interpreter._ir.ATOMIC_OP.FADD:
        return original(op, pointers, values, mask, *rest)
    memory, old = interpreter._interpreter, np.zeros(values.data.shape, values.data.dtype)
    for index in map(tuple, np.argwhere(mask.data)):
        at, yes = np.array([pointers.data[index]]), np.array([True])
        found = memory.load(at, yes, np.zeros(1, old.dtype), old.dtype)
        memory.store(at, found + values.data[index], yes)
        old[index] = found[0]
    return interpreter.TensorHandle(old, tl.bfloat16)


# libdevice


def _from_torch(name: str) -> Function:
    def function(x: Any) -> Any:
        return import_name("torch", name)(import_name("torch", "from_numpy")(x)).numpy()

    return function


def _round(x: Any) -> Any:
    """Halves go away from zero."""
    return np.trunc(x) + np.copysign(abs(x - np.trunc(x)) >= 0.5, x)


_AS_IN_NUMPY = """
    cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isinf isnan ldexp log log10
    log1p log2 rint signbit sin sinh sqrt tan tanh trunc
"""
_LIBDEVICE: dict[str, Function] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "sin", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cosh", "sinh", "tanh")},
    **{name: _from_torch(f"special.{name}") for name in ("erf", "erfc", "erfcx", "erfinv")},
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("round", "llround"), _round),
    **dict.fromkeys(("nearbyint", "llrint", "float2int", "double2int", "float2ll"), np.rint),
    **dict.fromkeys(("fdivide", "fdiv", "ddiv"), np.divide),
    **dict.fromkeys(("fadd", "dadd"), np.add),
    **dict.fromkeys(("fsub", "dsub"), np.subtract),
    **dict.fromkeys(("fmul", "dmul"), np.multiply),
    **dict.fromkeys(("frcp", "drcp"), np.reciprocal),
    **dict.fromkeys(("fsqrt", "dsqrt"), np.sqrt),
    **dict.fromkeys(("rsqrt", "frsqrt"), lambda x: x**-0.5),
    "lgamma": _from_torch("lgamma"),
    "normcdf": _from_torch("special.ndtr"),
    "normcdfinv": _from_torch("special.ndtri"),
    "exp10": lambda x: 10.0**x,
    "sinpi": lambda x: np.sin(math.pi * x),
    "cospi": lambda x: np.cos(math.pi * x),
    "fma": lambda x, y, z: x * y + z,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "popc": lambda x: np.unpackbits(x[..., None].view(np.uint8), axis=-1).sum(-1),
}
_LIBDEVICE["popcll"] = _LIBDEVICE["popc"]
# A symbol may also say that it is fast, which type it is for, and that it rounds to the nearest.
_SYMBOL = re.compile(rf"__nv_(?:fast_)?({'|'.join(_LIBDEVICE)})[fd]?(?:_rn)?")


def _extern(library: str, path: str, symbol: str, args: Any, dtype: Any, is_pure: bool) -> Any:
    if not (match := _SYMBOL.fullmatch(symbol)):
        refuse(symbol.replace("__nv_", "libdevice."))
    values = (
        each.data.astype(float if each.dtype.is_floating() else each.data.dtype) for each in args
    )
    result = _LIBDEVICE[match[1]](*values).astype(interpreter._get_np_dtype(dtype))
    return interpreter.TensorHandle(result, dtype.scalar)
