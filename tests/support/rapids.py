"""Write pickles as cuML and cuDF do, with neither installed.

The layouts follow those libraries' sources.
"""

import contextlib
import pickle
import sys
import types

import numpy as np

_CLASSES = {}


def host_deserialize(cls, header, frames):
    raise AssertionError("only the name of this is saved")


def named(name):
    """A class that is pickled under a dotted name."""
    if name not in _CLASSES:
        module, _, last = name.rpartition(".")
        methods = {"__module__": module, "host_deserialize": classmethod(host_deserialize)}
        _CLASSES[name] = type(last, (), methods)
    return _CLASSES[name]


def instance(name, **attributes):
    obj = named(name)()
    vars(obj).update(attributes)
    return obj


class Reduced:
    """Is pickled as this reduce tuple."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def serialized(name, header, frames):
    return Reduced(named(name).host_deserialize, (header, frames))


@contextlib.contextmanager
def importable():
    """Let a pickler find the classes that `named` has made."""
    modules = {}
    for name, cls in _CLASSES.items():
        parts = name.split(".")
        for end in range(1, len(parts)):
            module = ".".join(parts[:end])
            modules.setdefault(module, types.ModuleType(module))
        setattr(modules[module], parts[-1], cls)
    sys.modules.update(modules)
    try:
        yield
    finally:
        for module in modules:
            del sys.modules[module]


def saved(obj, dumps=pickle.dumps):
    with importable():
        return dumps(obj)


def cuml_array(values, release):
    """An array as cuML of a release, such as 22.04, pickles it."""
    values = np.asarray(values)
    options = {"dtype": values.dtype.str, "shape": values.shape}
    if release >= 23:
        return serialized(
            "cuml.internals.array.CumlArray", {"constructor-kwargs": options}, [values]
        )
    name = "cuml.common.array.CumlArray"
    header = {
        "type-serialized": saved(named(name)),
        "constructor-kwargs": {**options, "order": "F"},
    }
    return serialized(name, header, [np.frombuffer(values.tobytes("F"), "u1")])


def estimator(name, release, arrays=(), **attributes):
    """An estimator of a release, with `arrays` in that release's wrappers."""
    for key, values in dict(arrays).items():
        array = None if values is None else cuml_array(values, release)
        if release < 0.17:
            attributes[key if key.startswith("_") else f"_{key}"] = array
        else:
            meta = "cuml.common.array_descriptor.CumlArrayDescriptorMeta"
            attributes[key] = instance(meta, input_type=array and "cuml", input_value=array)
    if release < 25.12:
        attributes.setdefault("target_dtype", None)
    package = "pylibraft" if release >= 22.10 else "raft" if release >= 22.04 else "cuml.raft"
    handle = Reduced(named(f"{package}.common.handle.Handle"), (), 0)
    attributes["_verbose" if 25 < release < 26 else "verbose"] = 4
    return instance(f"cuml.{name}", handle=handle, output_type="input", **attributes)
