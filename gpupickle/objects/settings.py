"""Find the settings by which a model's own code will ask for a GPU, such as ``use_cuda=True``.

They are data, and are never edited. `load` redirects for them, and `inspect` lists them.
"""

import functools
import re
import reprlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from gpupickle.arrays.library import ACCELERATORS, DEVICE_NAME, kind_of
from gpupickle.imports import package_of
from gpupickle.objects.attributes import ATOMS, OPAQUE, named_values
from gpupickle.objects.recipes import DeviceText
from gpupickle.objects.stubs import PARTS, Missing
from gpupickle.objects.walk import Step, walk

LARGEST = 2000  # a container with more items is data, such as a vocabulary
_CONTAINERS = {dict, OrderedDict, list, tuple, set}
_WORDS = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])"
PREDICTING = ("forward", "predict", "predict_proba", "transform", "generate", "__call__")
_GPU_WORDS = {"cuda", "gpu", "gpus", "ngpu", "ngpus", "gpuid", "usecuda", "usegpu"}
_DEVICE_WORDS = {"device", "devices", "dev", "accelerator", "location", "ctx", *_GPU_WORDS}
_VOCABULARIES = {"vocab", "vocabulary", "stoi"}  # in which "gpu" is a word, with its number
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


class Held(NamedTuple):
    """A part of an object, as `loaded_parts` gives it."""

    key: Any  # the attribute, key or index under which its holder has it
    value: Any
    is_attribute: bool
    is_in_model: bool = False


def path_of(step: Step) -> str:
    """The way from the root, with a torch module's children written as its attributes."""
    names, is_module_table = ["obj"], False
    for key, _, is_attribute, _ in (each.part for each in step.trail()):
        if not (is_attribute or is_module_table):
            names.append(f"[{reprlib.repr(key)}]")
        elif key not in ("_modules", *PARTS):
            names.append(f".{key}")
        is_module_table = is_attribute and key == "_modules"
    return "".join(names)


def loaded_parts(root: Any, apart_from: Iterable[Any] = ()) -> Iterator[Step]:
    """List the objects in `root`, nearest first, and a model's plain values that may be settings.

    This runs after every load, so it passes over large containers, and runs no code of theirs.
    """
    predicts: Callable[[Any], bool] = functools.cache(is_model)

    def children(step: Step) -> Iterable[Held]:
        groups = () if issubclass(type(step.value), OPAQUE) else _items(step.value)
        return held_in(step, groups) if groups else ()

    def held_in(step: Step, groups: Iterable[tuple[bool, Any]]) -> Iterator[Held]:
        inside = (step.holder and step.part.is_in_model) or predicts(type(step.value))
        for is_attribute, items in groups:
            for key, value in items:
                if type(value) in ATOMS:
                    is_set = inside and value is not None and value is not False
                    if is_set and _is_about_devices(step.key if type(key) is int else key):
                        yield Held(key, value, is_attribute, True)
                elif not (type(value) in _CONTAINERS and not value):
                    yield Held(key, value, is_attribute, inside)

    return walk(root, children, seen={id(obj): obj for obj in apart_from if obj is not root})


def _items(obj: Any) -> list[tuple[bool, Iterable[tuple[Any, Any]]]]:
    """An object's items and then its attributes, each after whether they are attributes."""
    cls = type(obj)
    attributes = {} if cls in _CONTAINERS else named_values(obj)
    found: list[tuple[bool, Any]] = [(True, attributes.items())] if attributes else []
    if issubclass(cls, dict) and dict.__len__(obj) <= LARGEST:
        return [(False, list(dict.items(obj))), *found]
    return [(False, enumerate(obj))] if cls in {list, tuple} and len(obj) <= LARGEST else found


def is_model(cls: type) -> bool:
    """Whether a class predicts. Of a stub, all that is known is where its class came from."""
    if issubclass(cls, Missing):
        return package_of(cls) not in (*sys.stdlib_module_names, "gpupickle")
    is_standard = package_of(cls) in sys.stdlib_module_names
    return not (is_standard or all(vars(x).keys().isdisjoint(PREDICTING) for x in cls.__mro__))


def gpu_named_by(step: Step) -> str | None:
    """The GPU that a value asks for, such as "cuda" or "cuda:1", if it is a model's setting."""
    value, holder = step.value, step.holder
    if not (holder and step.part.is_in_model and type(value) in (str, DeviceText, bool, int)):
        return None
    is_listed = type(step.key) is int and not isinstance(holder.value, dict)
    name = holder.key if is_listed else step.key
    if not _is_about_devices(name) or name == "is-cuda":  # cuDF's note of where a buffer was
        return None
    words = _words_of(name)
    if type(holder.key) is str and _words_of(holder.key) & _VOCABULARIES:
        return None
    if isinstance(value, str):
        text = re.sub("^gpu", "cuda", value.lower())
        return text if DEVICE_NAME.fullmatch(text) and kind_of(text) in ACCELERATORS else None
    if value is True:
        return "cuda" if words & _GPU_WORDS and words <= _SWITCHES else None
    is_index = words <= _INDICES or (is_listed and words == {"devices"})  # as Lightning has them
    if not is_index or not 0 <= value < 64:
        return None
    if words & _COUNTS and not is_listed:
        return "cuda" if value and words & _GPU_WORDS else None
    return f"cuda:{value}"


def _is_about_devices(name: Any) -> bool:
    return type(name) is str and not _words_of(name).isdisjoint(_DEVICE_WORDS)


@functools.lru_cache(maxsize=1024)
def _words_of(name: str) -> frozenset[str]:
    return frozenset(map(str.lower, re.findall(_WORDS, name)))
