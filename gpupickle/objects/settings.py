"""Find the settings by which a model's own code will ask for a GPU, such as ``use_cuda=True``.

They are data, and are never edited. `load` warns of them, and `inspect` lists them.
"""

import functools
import re
import reprlib
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

from gpupickle.arrays.devices import ACCELERATORS, DEVICE_NAME, kind_of
from gpupickle.imports import package_of
from gpupickle.objects.attributes import ATOMS, OPAQUE
from gpupickle.objects.device_fields import is_device_name, is_device_text, named_values
from gpupickle.objects.recipes import DeviceText
from gpupickle.objects.stand_ins import PARTS, Missing

_LARGEST = 2000  # a container with more items is data, such as a vocabulary
_CONTAINERS = {dict, OrderedDict, list, tuple, set}
_METHODS = ("forward", "predict", "predict_proba", "transform", "generate", "__call__")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_GPU_WORDS = {"cuda", "gpu", "gpus", "ngpu", "ngpus", "gpuid", "usecuda", "usegpu"}
_DEVICE_WORDS = {"device", "devices", "dev", "accelerator", "location", "ctx", *_GPU_WORDS}
_SWITCHES = {
    "use",
    "is",
    "on",
    "has",
    "with",
    "enable",
    "enabled",
    "available",
    "flag",
    "mode",
    "train",
    "run",
    "to",
    *_GPU_WORDS,
}
_COUNTS = {"n", "num", "count", "ngpu", "ngpus", "gpus"}
_INDICES = {"device", "id", "ids", "idx", "index", "no", "num", "use", *_COUNTS, *_GPU_WORDS}


class Place(NamedTuple):
    """A value in an object, and the way to it."""

    value: Any
    key: Any  # the attribute, key or index under which its holder has it
    is_attribute: bool
    holder: "Place | None"
    is_in_model: bool

    @property
    def path(self) -> str:
        """The way from the root, with a torch module's children written as its attributes."""
        steps, place = [], self
        while holder := place.holder:
            if not (place.is_attribute or (holder.is_attribute and holder.key == "_modules")):
                steps.append(f"[{reprlib.repr(place.key)}]")
            elif place.key not in ("_modules", *PARTS):
                steps.append(f".{place.key}")
            place = holder
        return "obj" + "".join(reversed(steps))


def places(root: Any, apart_from: Iterable[Any] = ()) -> Iterator[Place]:
    """List the objects in `root`, nearest first, and the plain values that are inside a model.

    This runs after every load, so it passes over large containers, and runs no code of theirs.
    """
    queue, seen = deque([Place(root, None, False, None, False)]), {id(root), *map(id, apart_from)}
    is_model: Callable[[Any], bool] = functools.cache(_is_model)
    while queue:
        yield (place := queue.popleft())
        obj = place.value
        if type(obj) in ATOMS or issubclass(type(obj), OPAQUE):
            continue
        inside = place.is_in_model or is_model(type(obj))
        for is_attribute, items in _items(obj):
            for key, value in items:
                if type(value) in ATOMS:
                    if inside and value is not None and value is not False:
                        queue.append(Place(value, key, is_attribute, place, True))
                elif id(value) not in seen and not (type(value) in _CONTAINERS and not value):
                    seen.add(id(value))
                    queue.append(Place(value, key, is_attribute, place, inside))


def _items(obj: Any) -> Iterator[tuple[bool, Iterable[tuple[Any, Any]]]]:
    cls = type(obj)
    if issubclass(cls, dict) and dict.__len__(obj) <= _LARGEST:
        yield False, list(dict.items(obj))
    elif cls in {list, tuple} and len(obj) <= _LARGEST:
        yield False, enumerate(obj)
    if cls not in _CONTAINERS:
        yield True, named_values(obj).items()


def _is_model(cls: type) -> bool:
    """Whether a class predicts. Of a stand-in, all that is known is where its class came from."""
    if issubclass(cls, Missing):
        return package_of(cls) not in (*sys.stdlib_module_names, "gpupickle")
    is_standard = package_of(cls) in sys.stdlib_module_names
    return not is_standard and any(name in vars(base) for base in cls.__mro__ for name in _METHODS)


def gpu_named_by(place: Place) -> str | None:
    """The GPU that a value asks for, such as "cuda" or "cuda:1", if it is a model's setting."""
    value, holder = place.value, place.holder
    if not (place.is_in_model and holder and type(value) in (str, DeviceText, bool, int)):
        return None
    is_listed = type(place.key) is int and not isinstance(holder.value, dict)
    name = holder.key if is_listed else place.key
    words = _words_of(name) if type(name) is str else frozenset()
    if not words & _DEVICE_WORDS:
        return None
    if isinstance(value, str):
        text = re.sub("^gpu", "cuda", value.lower())
        return text if DEVICE_NAME.fullmatch(text) and kind_of(text) in ACCELERATORS else None
    if value is True:
        return "cuda" if words & _GPU_WORDS and words <= _SWITCHES else None
    if not words <= _INDICES or not 0 <= value < 64:
        return None
    if words & _COUNTS and not is_listed:
        return "cuda" if value and words & _GPU_WORDS else None
    return f"cuda:{value}"


@functools.lru_cache(maxsize=1024)
def _words_of(name: str) -> frozenset[str]:
    return frozenset(map(str.lower, _WORDS.findall(name)))


def gpu_settings(root: Any, followed: Container[str] = ()) -> Iterator[tuple[str, Any]]:
    """Give the path and the value of each setting that names a GPU, live or in stand-ins.

    `followed` has the kinds of device, such as "cuda", that hold arrays in the same file. A device
    field of such a kind goes where the arrays go, and so is no setting.
    """
    for place in places(root):
        if gpu := gpu_named_by(place):
            is_named = place.is_attribute and is_device_name(place.key)
            is_field = type(place.value) is DeviceText or (is_named and is_device_text(place.value))
            if not (is_field and kind_of(gpu) in followed):
                yield place.path, str(place.value) if isinstance(place.value, str) else place.value
