"""Save a kernel or a ufunc as its function and its decorator. Numba itself would store bytecode."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from gpupickle.imports import import_name, ours
from gpupickle.objects.recipes import Call
from gpupickle.registry import TYPE_RULES

DECLARED = "declared_signatures"  # the attribute of a kernel that has been left uncompiled
DECORATORS = "numba.np.ufunc.decorators"

_KERNEL = "numba.cuda.dispatcher.CUDADispatcher"
_UFUNC = "numba.cuda.vectorizers.CUDAUFuncDispatcher"
_GUFUNC = "numba.cuda.vectorizers.CUDAGeneralizedUFunc"


def declared(kernel: Any) -> list[Any]:
    """The signatures that a kernel's author gave it, to which its arguments are converted."""
    compiled = [] if kernel._can_compile else kernel.nopython_signatures
    return list(vars(kernel).get(DECLARED, compiled))


TYPE_RULES.add("decorated", _KERNEL)(operator.attrgetter("py_func"))


@TYPE_RULES.add("reduce", _KERNEL)
def reduce_kernel(kernel: Any) -> Any:
    jit = functools.partial(import_name("numba.cuda", "jit"), **kernel.targetoptions)
    return jit, (kernel.py_func,), {DECLARED: declared(kernel)}


def _cores(ufunc: Any) -> list[Any]:
    """A ufunc's device functions, which are one function under each of its signatures."""
    loops = vars(ufunc).get("functions") or ufunc.kernelmap
    return [kernel.py_func.__globals__["__core__"] for _, kernel in loops.values()]


TYPE_RULES.add("decorated", _UFUNC, _GUFUNC)(lambda ufunc: _cores(ufunc)[0])


@TYPE_RULES.add("reduce", _UFUNC, _GUFUNC)
def reduce_ufunc(ufunc: Any) -> Any:
    cores = _cores(ufunc)
    args: list[Any] = [[declared(core)[0] for core in cores]]
    if engine := vars(ufunc).get("engine"):
        sides = (",".join(f"({','.join(x)})" for x in side) for side in (engine.sin, engine.sout))
        args.append("->".join(sides))
    decorator = import_name(DECORATORS, "guvectorize" if engine else "vectorize")
    return Call(functools.partial(decorator, target="cuda"), *args), (cores[0].py_func,)


@functools.cache
def decorator_for_loads(name: str) -> Callable[..., Any]:
    """One of the `DECORATORS` as a load has it. Numba's own compiles at once, for a GPU."""

    def decorator(*args: Any, **options: Any) -> Any:
        made = import_name(DECORATORS, name)(*args, **options)
        return ours("redirecting.api.redirect")()(made) if options.get("target") == "cuda" else made

    return decorator
