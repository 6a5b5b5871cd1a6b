"""One module or package for each library, imported when one of its names is first met.

A backend fills the tables in `gpupickle.registry`. It imports its library only inside
functions, since it also serves programs in which that library is absent.
"""

import importlib

# The top-level package of a name, and the backend that knows about it.
BACKENDS = {
    "numpy": "numpy",
    "ml_dtypes": "numpy",
    "torch": "torch",
    "torch_utils": "torch",
    "skorch": "skorch",
    "cupy": "cupy",
    "cupyx": "cupy",
    "jax": "jax",
    "jaxlib": "jax",
    "keras": "keras",
    "tf_keras": "keras",
    "tensorflow": "keras",
    "theano": "theano",
    "lasagne": "theano",
    "nolearn": "theano",
    "pygpu": "theano",
    "chainer": "chainer",
    "cuml": "cuml",
    "gnumpy": "gnumpy",
    "sklearn": "sklearn",
    "joblib": "joblib",
    "dill": "dill",
    "__builtin__": "python",
    "functools": "python",
    "pathlib": "python",
    "builtins": "python",
    "copyreg": "python",
    "collections": "python",
    "_codecs": "python",
    "_operator": "python",
    "gpupickle": "python",
}

# Keys that mark a state as a package's, whatever the class that holds it is called.
MARKERS = {
    "_parameters": "torch",
    "_all_weights": "torch",
    "param_groups": "torch",
    "cuda_dependent_attributes_": "skorch",
    "__cuda_dependent_attributes__": "skorch",
    "_persistent": "chainer",
    "input_layer": "lasagne",
    "input_layers": "lasagne",
    "train_history_": "nolearn",
    "portable_net": "gpupickle",
}

_imported: set[str] = set()


def activate(name: str) -> None:
    """Import the backend for a dotted name's package, if there is one."""
    backend = BACKENDS.get(name.partition(".")[0])
    if backend is not None and backend not in _imported:
        importlib.import_module(f"{__name__}.{backend}")
        _imported.add(backend)
