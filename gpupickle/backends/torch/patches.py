"""What `portable()` and `redirect()` change in torch, and a load for a nested ``torch.load``."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from gpupickle.arrays.library import ACCELERATORS, kind_of, normalize
from gpupickle.backends.torch.storage import import_torch
from gpupickle.errors import UnsafeError
from gpupickle.format.framing import begins_ours
from gpupickle.imports import import_ours, ours, package_of
from gpupickle.loading.api import first_bytes, load_and_follow, load_instead
from gpupickle.objects.recipes import remembered
from gpupickle.registry import BACKENDS, TYPE_RULES
from gpupickle.unpickling.session import Session, active_session, current_session

_TRUE = ("1", "y", "yes", "true")
_PLAIN_UNPICKLERS = ("pickle", "_pickle", "dill", "gpupickle")  # which `load` can stand for
# The modules of the names by which a file of ours makes tensors. Safe mode narrows those further.
_TENSOR_MODULES = ("torch", "torch.nn", "_operator")


@BACKENDS.add("resolve", "torch")
def resolve(module: str, qualname: str) -> Any:
    return ours("backends.torch.rebuilding.resolve")(module, qualname)


@BACKENDS.add("redirect", "torch")
def redirect(patcher: Any) -> None:
    from gpupickle.backends import cuda_c
    from gpupickle.backends.torch.redirect import (
        cuda,
        groups,
        helpers,
        mode,
        precision,
        scripts,
        tensor_types,
        workers,
    )

    for part in (mode, cuda, tensor_types, helpers, precision, scripts, cuda_c, groups, workers):
        part.install(patcher)


@TYPE_RULES.add("count_as_on_gpu", "torch.nn.modules.module.Module")
def count_as_on_gpu(module: Any) -> None:
    from gpupickle.backends.torch.redirect import transfers

    transfers.count_as_on_gpu(module)


@BACKENDS.add("attach", "torch")
def attach() -> None:
    from gpupickle.backends.torch.redirect import compiling, groups

    compiling.install()
    groups.install_for_models()


@BACKENDS.add("patch", "torch")
def patch(patcher: Any) -> None:
    torch = import_torch()
    patcher.wrap(torch.jit, "load", _jit_load)
    patcher.reduce(torch.device, _reduce_device)
    for cls in torch.TypedStorage, torch.UntypedStorage:
        patcher.reduce(cls, _reduce_storage)


def _reduce_device(device: Any) -> Any:
    if device.type not in ACCELERATORS:
        return None
    return remembered(import_torch().device("cpu"), "torch.device", str(device))


def _reduce_storage(storage: Any) -> Any:
    untyped = getattr(storage, "_untyped_storage", storage)
    if untyped.device.type not in ACCELERATORS:
        return None
    rebuild, (payload,) = storage.__reduce__()
    for_the_host = ours("backends.torch.rebuilding.for_the_host")
    return rebuild, (for_the_host(payload, import_torch().serialization.location_tag(untyped)),)


def _jit_load(original: Any, f: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
    if active_session() and map_location is not None:  # which a load of ours has chosen
        return original(f, map_location, *args, **options)

    def load(session: Session) -> Any:
        script = import_ours("backends.torch.script")
        saved = script.gpus_in_archive(f) or ["cpu"]
        return original(f, script.one_target(saved, session) or map_location, *args, **options)

    return load_and_follow(load, saved_on=_saved_on(map_location))


def patch_load(patcher: Any) -> None:
    patcher.wrap_everywhere(import_torch().serialization, "load", _load)


def _load(
    original: Any, f: Any, map_location: Any = None, pickle_module: Any = None, **options: Any
) -> Any:
    """Do what ``torch.load`` was asked to. Its own unpickler keeps the jobs that only it can do."""
    targets = map_location.values() if isinstance(map_location, dict) else [map_location]
    if "meta" in map(str, targets) or (options.get("weights_only") and pickle_module):
        return original(f, map_location, pickle_module, **options)
    is_restricted = _is_weights_only(options.get("weights_only"), pickle_module)
    is_ours, saved_on = begins_ours(first_bytes(f)), _saved_on(map_location)
    is_plain = not pickle_module or package_of(pickle_module.Unpickler) in _PLAIN_UNPICKLERS
    if is_ours or (is_plain and not is_restricted):
        narrowed = _weights_only_options() if is_restricted else {}
        mmap, encoding = bool(options.get("mmap")), options.get("encoding")
        return load_instead(f, saved_on=saved_on, mmap=mmap, encoding=encoding, **narrowed)

    def load(session: Session) -> Any:
        def place(storage: Any, location: str) -> Any:
            if kind_of(location) not in ("cpu", *ACCELERATORS):
                return None
            _, target = session.placer.locate("torch", location)
            return import_torch().serialization.default_restore_location(storage, target)

        # Tensors from XLA have no storages, and torch cannot pass those to a function.
        is_named = map_location is not None and not (
            callable(map_location) or isinstance(map_location, dict)
        )
        location = session.placer.locate("torch", "cuda:0")[1] if is_named else place
        return original(f, location, pickle_module, **options)

    return load_and_follow(load, saved_on=saved_on)


def _is_weights_only(asked: bool | None, pickle_module: Any) -> bool:
    """Whether torch would use its restricted unpickler. In doubt, it is left to decide."""
    if os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in _TRUE:
        return True
    if asked is not None:
        return bool(asked)
    is_lifted = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in _TRUE
    return import_torch().__version__ >= "2.6" and pickle_module is None and not is_lifted


def _weights_only_options() -> dict[str, Any]:
    """The options that let a file of ours name only tensors and what torch would allow."""
    unpickler = import_torch()._weights_only_unpickler
    allowed = {
        *unpickler._get_allowed_globals(),
        *getattr(unpickler, "_get_user_allowed_globals", dict)(),
    }

    def find_class(module: str, qualname: str) -> Any:
        if module not in _TENSOR_MODULES and f"{module}.{qualname}" not in allowed:
            raise UnsafeError(
                f"Weights only load failed: it names {module}.{qualname}. If you trust the file, "
                "pass weights_only=False, or allow that name with torch.serialization.safe_globals"
            )
        return current_session().names.find(module, qualname)

    return {"safe": True, "trusted": allowed, "find_class": find_class}


def _saved_on(map_location: Any) -> Callable[[str], str]:
    """Where ``map_location`` sends each saved device. The placement rules then go on from there."""

    def sent_to(device: str) -> str:
        target = map_location
        if isinstance(map_location, dict):
            target = map_location.get(device)
        elif callable(map_location):
            target = None
            with contextlib.suppress(RuntimeError, AssertionError):  # it asked for an absent GPU
                storage = map_location(import_torch().UntypedStorage(0), device)
                target = None if storage is None else storage.device
        return device if target is None else normalize(str(target))

    return sent_to
