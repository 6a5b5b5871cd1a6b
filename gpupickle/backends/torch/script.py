"""TorchScript: its archives, and its modules within other objects.

It is code, which only torch can read. Like stored bytecode, it never runs in safe mode.
"""

import copy
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from gpupickle.arrays.library import normalize
from gpupickle.backends.torch.storage import import_torch
from gpupickle.files.open import is_path
from gpupickle.objects.recipes import IGNORE, Call, Name
from gpupickle.objects.stubs import ARGS, EFFECTS
from gpupickle.registry import NAME_RULES, TYPE_RULES, Part
from gpupickle.unpickling.session import Session

_LOAD = Name("torch.jit", "load")
_SUBMODULE = Name("torch.nn", "Module.get_submodule")
_SAVED_DEVICE = rb"X[\x04-\x09]\0\0\0((?:cuda|mps|xpu)(?::\d+)?)"  # a pickled string

NAME_RULES.add("check_call", "torch.jit.load", "torch.jit._serialization.load")(lambda *args: False)


def gpus_in_archive(file: Any) -> list[str]:
    """The GPUs that the tensors of an archive were on. An open file is left where it is."""
    start = None if is_path(file) else file.tell()
    try:
        with zipfile.ZipFile(file) as archive:
            names = [n for n in archive.namelist() if n.endswith(("/data.pkl", "/constants.pkl"))]
            return [
                gpu.decode() for n in names for gpu in re.findall(_SAVED_DEVICE, archive.read(n))
            ]
    except (OSError, zipfile.BadZipFile):  # torch will say what is wrong
        return []
    finally:
        if start is not None:
            file.seek(start)


def one_target(saved: list[str], session: Session) -> str | None:
    """Where all tensors are to go, or None if they stay. torch can do no more than that."""
    targets = {normalize(old): session.placer.locate("torch", old)[1] for old in saved}
    return next((new for old, new in targets.items() if new != old), None)


@TYPE_RULES.add("reduce", "torch.jit._script.ScriptModule")
def reduce_script(module: Any) -> Any:
    """Save the code as an archive, and the weights as any others, with their ties and devices."""
    weights = [
        (path, name, value)
        for path, part in module.named_modules()
        for name, value in _weights_of(part._c).items()
    ]
    tensors = [value for _, _, value in weights if not isinstance(value, list)]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
    archive = Name("io", "BytesIO")(_without_weights(module._c).save_to_buffer())
    calls = [Call(setattr, _SUBMODULE(module, path), name, value) for path, name, value in weights]
    return _LOAD, (archive, device), calls, None, None, IGNORE


TYPE_RULES.add("compiled_methods", "torch.jit._script.RecursiveScriptModule")(
    lambda module: [name for name in module._c._method_names() if not name.startswith("__")]
)


@TYPE_RULES.add("reduce", "torch.jit.ScriptFunction", "torch.jit.torch.jit.ScriptFunction")
def reduce_function(function: Any) -> Any:
    """Save a function as torch does. It loads as a module that is called in the same way."""
    return _LOAD(Name("io", "BytesIO")(function.save_to_buffer()), "cpu")


def _weights_of(compiled: Any) -> dict[str, Any]:
    """The parameters and buffers of one module, and the list in which an RNN has them again."""
    c = import_torch()._C
    found = dict(c.ParameterDict(compiled).items() + c.BufferDict(compiled).items())
    if compiled.hasattr("_flat_weights"):
        found["_flat_weights"] = compiled.getattr("_flat_weights")
    return {name: value for name, value in found.items() if value is not None}


def _without_weights(compiled: Any) -> Any:
    """Copy a compiled module, with an empty tensor in place of each weight."""
    if compiled._has_method("__getstate__"):  # which may need them
        return compiled
    torch, twin = import_torch(), copy.copy(compiled)
    for name, value in _weights_of(compiled).items():
        twin.setattr(name, [] if isinstance(value, list) else torch.empty(0, device="cpu"))
    for name, child in torch._C.ModuleDict(compiled).items():
        twin.setattr(name, _without_weights(child))
    return twin


@TYPE_RULES.add("parts", "torch.jit.load")
def name_stored_script(stub: Any) -> Iterator[Part]:
    """Name the weights that `reduce_script` saved."""
    for effect in vars(stub).get(EFFECTS, ()):
        for call in vars(effect)[ARGS][1]:
            submodule, name, value = vars(call)[ARGS]
            path = vars(submodule)[ARGS][1]
            yield Part(f"{path}.{name}".lstrip("."), value, not_a_weight=isinstance(value, list))
