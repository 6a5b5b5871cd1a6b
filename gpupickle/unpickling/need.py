"""Whether what a load makes needs a redirect here, and giving it one. Every route asks this."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

from gpupickle.arrays.library import ACCELERATORS, DEVICE_NAME, kind_of
from gpupickle.errors import DeviceError
from gpupickle.imports import is_present, ours, package_of
from gpupickle.objects.attributes import ATOMS
from gpupickle.objects.settings import gpu_named_by, is_model, loaded_parts
from gpupickle.objects.stubs import RuleFinder, is_stub
from gpupickle.objects.walk import Step
from gpupickle.packages import REDIRECTED_PACKAGES, is_cuda_extension
from gpupickle.patching import Scope, Wrapped, original_of
from gpupickle.registry import (
    DATA_PACKAGES,
    DEVICE_LIBRARIES,
    has_stand_in,
    is_stock,
    library_named,
)
from gpupickle.unpickling.options import LoadOptions
from gpupickle.unpickling.placement import Placement

# The `redirect=` of the `portable()` scope that this thread is in.
SCOPE_REDIRECT: ContextVar[bool | None] = ContextVar("redirect", default=None)

_RESTORING = ("__setstate__", "__reduce__", "__reduce_ex__", "__new__", "portable_rebuild")
_CODE = (type, FunctionType, MethodType, functools.partial)
_HALVES = ("torch.float16", "torch.bfloat16")


class Need:
    """What one load has learnt of its model's need for a redirect.

    Unless the caller insists, the load itself enters one only for the steps that need it. A
    library that it imports for the first time would otherwise find CuPy, and keep it for good.
    """

    def __init__(self, options: LoadOptions, placement: Placement) -> None:
        self._device, self._placement = options.device, placement
        self._choice = options.redirect
        if self._choice is None:
            self._choice = SCOPE_REDIRECT.get() if options.runs_code else False
        if self._choice is None and placement.is_chained:
            self._choice = False  # a redirect would map again each device that has been placed
        self.is_met = False  # whether a model has been given one
        self._is_certain = False  # whether a step of the load could not do without it
        self._packages: set[str] = set()  # those whose stand-ins the load has used
        self._offers: list[tuple[str, Any, Callable[[Any], Any]]] = []
        self._scope: Scope | None = None

    @functools.cached_property
    def _redirection(self) -> Any:
        return ours("redirecting.scope.Redirection")(self._device, is_asked_for=bool(self._choice))

    # While the file is read

    def notice(self, code: Any) -> None:
        """Redirect the rest of the load, if that was asked for or a class will need it to load."""
        if self._scope is None and (self._choice or self._restores_on_gpu(code)):
            self._scope = self._redirection.scope()
            self._scope.open()

    def close(self) -> None:
        if self._scope:
            self._scope.close()
        self._scope = None

    def _restores_on_gpu(self, code: Any) -> bool:
        if self._choice is False or not isinstance(code, type):
            return False
        bases = [base for base in code.__mro__ if not is_stock(package_of(base))]
        hooks = [vars(base)[name] for base in bases for name in _RESTORING if name in vars(base)]
        if not hooks or has_opted_out(code) or ours("objects.gpu_code.is_installed")(code):
            return False
        # Which device a setting names is not known yet.
        return ours("objects.gpu_code.MOVES") in _signs_in(*hooks) or self._asks(_signs_in(code))

    def standing_in(self, module: str) -> contextlib.AbstractContextManager[Any]:
        """The scope in which to look up a name, which may be in a package that has a stand-in."""
        package = module.partition(".")[0]
        if self._choice is False or not (has_stand_in(package) and self._asks({package})):
            return contextlib.nullcontext()
        self._packages.add(package)
        scope: contextlib.AbstractContextManager[Any] = self._redirection.resume()
        return scope

    def importing(self, find: Callable[..., Any], module: str, *args: Any) -> Any:
        """Call a function that imports a module. If it fails for want of a GPU, redirect it."""
        try:
            with self.standing_in(module):
                return find(module, *args)
        except Exception as error:
            if self._choice is False or self._scope or not _is_for_want_of_a_gpu(error):
                raise
        with self._redirection.resume():
            found = find(module, *args)
        self._is_certain = True
        return found

    def importer(self, function: Callable[..., Any]) -> Any:
        """What a load has for a function such as `import_module`."""
        return function if self._choice is False else _Importer(function, self)

    def offer(self, package: str, value: Any, stand_in: Callable[[Any], Any]) -> None:
        """Note a value that is to become `stand_in(value)` if the model's code uses `package`."""
        if self._choice is not False:
            self._offers.append((package, value, stand_in))

    def learn_from(self, nested: "Need") -> None:
        self._is_certain |= nested._is_certain
        self._packages |= nested._packages
        self._offers += nested._offers

    # When it has been read

    def finish(self, root: Any, parts: list[Step]) -> Any:
        """Return the loaded object, redirected if it needs to be. `parts` are its own."""
        offers, self._offers = self._offers, []
        if self._choice is False:
            return root
        kinds = {id(type(step.value)): type(step.value) for step in parts}.values()
        apart = []
        if not self._choice and any(map(has_opted_out, kinds)):
            apart = [step.value for step in parts if has_opted_out(type(step.value))]
            if any(each is root for each in apart):
                return root
            parts = list(loaded_parts(root, apart_from=apart))
        code = _own_code(parts)
        signs, modules = ours("objects.gpu_code.signs_and_modules")(*code) if code else (set(), ())
        signs |= self._packages | {"cuda" for kind in kinds if _trains_only_on_gpus(kind)}
        for module in modules:
            ours("redirecting.fallbacks.supply")(module, lambda: self._redirection.resume())
        if not (self._choice or self._is_needed(parts, code, signs)):
            return root
        if ours("objects.gpu_code.CUPY_METHOD") in signs:
            signs.add("cupy")
        others = {id(value): make(value) for package, value, make in offers if package in signs}
        root = ours("unpickling.follow.with_others")(root, others)
        root = ours("redirecting.models.attach")(self._redirection, root, apart)
        ours("redirecting.api.count_as_on_gpu")(root, self._redirection)
        self.is_met = bool(code or self._choice)
        return root

    def _is_needed(self, parts: list[Step], code: list[Any], signs: set[str]) -> bool:
        if any(_choice_of(each) for each in code):
            return True
        saved = self._placement.saved_gpus
        gpus = [each for each in saved if each[1].package in REDIRECTED_PACKAGES]
        if code:
            settings = (gpu_named_by(step) for step in parts if type(step.value) in ATOMS)
            if self._is_certain or self._asks({*signs, *filter(None, settings)}):
                return True
        elif "cuda" in signs and self._asks({"cuda"}):
            return True
        elif not (gpus and _has_work_for_a_redirect(parts)):
            return False
        return any(self._goes_elsewhere(*each) for each in gpus)

    def _asks(self, signs: set[str]) -> bool:
        """Whether some signs name a GPU that this load does not give, or a package for one."""
        imported = [
            name for name in DEVICE_LIBRARIES if name in REDIRECTED_PACKAGES and name in sys.modules
        ]
        for sign in signs:
            if has_stand_in(sign):
                if not is_present(sign, "__name__"):  # whatever GPUs are here
                    return True
                gpu, names = "cuda", [sign] if library_named(sign) else imported
            elif DEVICE_NAME.fullmatch(sign) and kind_of(sign) in ACCELERATORS:
                gpu, names = sign, imported
            else:
                continue
            if all(self._goes_elsewhere(gpu, library_named(name)) for name in names):
                return True
        return False

    def _goes_elsewhere(self, gpu: str, library: Any) -> bool:
        with contextlib.suppress(DeviceError):  # the caller wants that GPU or nothing
            return Placement(self._device).of_value(gpu, library) != gpu
        return False


class _Importer(Wrapped):
    def __init__(self, function: Callable[..., Any], need: Need) -> None:
        self.__wrapped__, self._need = function, need

    def __call__(self, name: str, *args: Any) -> Any:
        return self._need.importing(self.__wrapped__, name, *args)


def _is_for_want_of_a_gpu(error: BaseException) -> bool:
    """A module may have caught the first error, and raised one in its own words."""
    if error.__context__ and _is_for_want_of_a_gpu(error.__context__):
        return True
    lacked = str(error.name).partition(".")[0] if isinstance(error, ImportError) else ""
    signs = r"cuda|nvidia|\bgpus?\b|active drivers"  # the last is Triton's
    says_so = re.search(signs, f"{type(error).__name__} {error}", re.IGNORECASE)
    return bool(says_so) or has_stand_in(lacked) or is_cuda_extension(lacked)


def has_opted_out(cls: type) -> bool:
    return _choice_of(cls) is False


def _choice_of(code: Any) -> Any:
    """The `portable_redirect` of a class."""
    for base in code.__mro__ if isinstance(code, type) else ():
        if "portable_redirect" in vars(base):
            return vars(base)["portable_redirect"]
    return None


def _own_code(parts: list[Step]) -> list[Any]:
    """The classes and functions among a model's parts, apart from the stock ones."""
    found: dict[int, Any] = {}
    for step in parts:
        value = original_of(step.value)
        code = value if issubclass(type(value), _CODE) else type(value)
        found[id(code)] = code
    return [code for code in found.values() if not (is_stock_code(code) or is_stub(code))]


def is_stock_code(code: Any) -> bool:
    """Whether a class or a function is from a package that asks for no GPU of its own accord."""
    while type(code) is functools.partial:
        code = code.func
    return is_stock(str(getattr(code, "__module__", None) or "builtins").partition(".")[0])


def _trains_only_on_gpus(cls: type) -> bool:
    return any(base.__name__ == "SyncBatchNorm" for base in cls.__mro__)


def _has_work_for_a_redirect(parts: list[Step]) -> bool:
    """Whether a model of stock classes has compiled code, or weights that a CPU is slow with."""
    rule_of = RuleFinder()
    for step in parts:
        is_inside, cls = step.holder and step.part.is_in_model, type(step.value)
        if package_of(cls) not in DATA_PACKAGES and (is_inside or is_model(cls)):
            rule = rule_of(step.value)
            is_weight = rule.accessor and is_inside
            if rule.compiled_methods or (is_weight and str(step.value.dtype) in _HALVES):
                return True
    return False


def _signs_in(*code: Any) -> set[str]:
    found: set[str] = ours("objects.gpu_code.signs_in")(*code)
    return found
