"""Read a model's classes and functions for signs that they will ask for a GPU.

Nothing is run. A wrong yes costs a redirect that does nothing, so in doubt the answer is yes.
"""

import dis
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from gpupickle.imports import dotted_name, package_of
from gpupickle.objects.attributes import attributes_of, vars_of
from gpupickle.objects.code import names_in, within
from gpupickle.objects.settings import LARGEST, PREDICTING
from gpupickle.objects.walk import Step, reach, walk
from gpupickle.patching import original_of
from gpupickle.registry import has_backend, has_stand_in, is_stock

MOVES = "to"  # the sign of code that sends something to a device, which a setting may name
CUPY_METHOD = "get()"  # the sign of code that may take an array for CuPy's without importing it

_GPU = re.compile(r"(?:torch\.)?(cuda(?::\d+)?)(?::|:\{.*\}|:%d|\.[\w.]+)?")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_KERNELS = ("triton.runtime.", "numba.cuda.")  # the modules that are of use only with a GPU
_ON_GPU = ("cuda", "pin_memory", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "FLASH_ATTENTION")
_MOST_STEPS = 50_000


def signs_in(*code: Any) -> set[str]:
    """The GPUs that some code names, the packages with a stand-in that it uses, and the two above.

    The user's own code is followed into the globals that it names. An installed package speaks
    of CUDA in many places that a CPU never reaches, so only its predicting methods count.
    """
    return signs_and_modules(*code)[0]


def signs_and_modules(*code: Any) -> tuple[set[str], set[str]]:
    """The same, and the modules of the functions that were read."""
    values = [step.value for step in itertools.islice(walk(code, _parts), _MOST_STEPS)]
    read = (x for x in values if type(x) is FunctionType and not _is_known(_package(x)))
    return {sign for value in values for sign in _signs(value)}, set(map(_module, read))


def is_installed(code: Any) -> bool:
    """Whether a function, a class or a module comes from an installed package."""
    module = sys.modules.get(code.__module__) if isinstance(code, type) else code
    file = vars_of(module).get("__file__")
    return "-packages" in str(code.__code__.co_filename if type(code) is FunctionType else file)


def _is_known(package: str) -> bool:
    return is_stock(package) or has_backend(package)


def _parts(step: Step) -> Iterable[tuple[Any, Any]]:
    value, cls = step.value, type(step.value)
    if issubclass(cls, type):
        bases = (base for base in value.__mro__ if not _is_known(package_of(base)))
        return enumerate(each for base in bases for each in _members(base))
    if cls is FunctionType:
        return enumerate(_named_by(value))
    if issubclass(cls, ModuleType):  # the function that names it has listed what it uses of it
        return ()
    if _is_for_kernels(value):
        return ()
    if issubclass(cls, dict):
        return list(dict.items(value)) if dict.__len__(value) <= LARGEST else ()
    if cls in (list, tuple):
        return enumerate(value) if len(value) <= LARGEST else ()
    if cls in (MethodType, staticmethod, classmethod):
        return [("", value.__func__), ("", value.__self__ if cls is MethodType else None)]
    if cls is property:
        return enumerate((value.fget, value.fset))
    if cls is functools.partial:
        return enumerate((value.func, value.args, value.keywords))
    if original_of(value) is not value:
        return [("", original_of(value))]
    return [("", cls), *attributes_of(value).items()]


def _members(cls: type) -> Iterable[Any]:
    if not is_installed(cls):
        return list(vars(cls).values())
    members = map(original_of, vars(cls).values())
    return [each for each in members if type(each) is FunctionType]


def _named_by(function: FunctionType) -> Iterator[Any]:
    """The values that a function has or names, and what it names of the user's modules."""
    for cell in function.__closure__ or ():  # in which a decorator keeps the function
        try:
            value = cell.cell_contents
        except ValueError:
            continue
        if type(value) is FunctionType or not is_installed(function):
            yield value
    if is_installed(function) or _is_known(_package(function)):
        return
    yield function.__defaults__
    yield function.__kwdefaults__
    names = names_in(function.__code__)

    def named_in(space: dict[str, Any]) -> list[Any]:
        return [space[name] for name in names if name in space]

    def modules_in(space: dict[str, Any]) -> Iterable[dict[str, Any]]:
        return map(vars, filter(_is_users_module, named_in(space)))

    for space in reach([function.__globals__], modules_in):
        yield from named_in(space)


def _is_users_module(value: Any) -> bool:
    return type(value) is ModuleType and not (is_installed(value) or _is_known(_package(value)))


def _signs(value: Any) -> Iterator[str]:
    if type(value) is FunctionType and not _is_known(_package(value)):
        yield from _signs_of_function(value)
    elif issubclass(type(value), str) or dotted_name(type(value)) == "torch.device":
        yield from _gpus(str(value))
    elif issubclass(type(value), type):
        yield from _gpus(str(value.__module__))
    if _is_for_kernels(value):
        yield "cuda"
    if has_stand_in(package := _package(value)):
        yield package


def _signs_of_function(function: FunctionType) -> Iterator[str]:
    names = names_in(function.__code__)
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    yield from filter(has_stand_in, map(_package, used))
    if is_installed(function) and function.__name__ not in PREDICTING:
        return
    yield from filter(has_stand_in, (name.partition(".")[0] for name in names))
    if names & {"to", "device"}:
        yield MOVES
    has_cpu_path = "is_available" in names
    for code in within(function.__code__):
        texts = (each for each in code.co_consts if type(each) is str)
        if {"get", *_ON_GPU}.isdisjoint(code.co_names) and not any(map(_gpus, texts)):
            continue  # since reading the instructions is slow
        for this, then in itertools.pairwise(dis.get_instructions(code)):
            is_attribute = this.opname in _ATTRIBUTE
            if is_attribute and this.argval == "get" and "CALL" in then.opname:
                yield CUPY_METHOD
            elif has_cpu_path or then.opname == "COMPARE_OP":
                continue
            elif is_attribute and this.argval in _ON_GPU:
                yield "cuda"
            elif this.opname == "LOAD_CONST" and type(this.argval) is str:
                yield from _gpus(this.argval)


def _gpus(text: str) -> list[str]:
    return [match[1]] if (match := _GPU.fullmatch(text)) else []


def _is_for_kernels(value: Any) -> bool:
    return f"{_module(value)}.".startswith(_KERNELS)


def _package(value: Any) -> str:
    """The package that a value is from or, for a part of a stand-in, that it stands in for."""
    return _module(value).removeprefix("gpupickle.backends.").partition(".")[0]


def _module(value: Any) -> str:
    if issubclass(type(value), ModuleType):
        name = object.__getattribute__(value, "__dict__").get("__name__")
    else:
        is_code = issubclass(type(value), type | FunctionType)
        name = (value if is_code else type(value)).__module__
    return str(name)
