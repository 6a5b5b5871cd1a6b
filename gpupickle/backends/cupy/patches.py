"""What `portable()` changes in CuPy."""

import importlib
import sys
from typing import Any

import numpy as np

from gpupickle.backends.cupy.arrays import record_of
from gpupickle.registry import BACKENDS
from gpupickle.unpickling.session import running_or_new


@BACKENDS.add("patch", "cupy")
def patch(patcher: Any) -> None:
    def rebuild(original: Any, host: Any, *args: Any, **options: Any) -> Any:
        """Only unpicklers look the function up here: CuPy's own code has it from elsewhere."""
        if args or options or not isinstance(host, np.ndarray):
            return original(host, *args, **options)
        with running_or_new() as session:
            return session.placer.array(host, "cupy")

    cupy = importlib.import_module("cupy")
    patcher.wrap(sys.modules["cupy._core.core"], "array", rebuild)
    patcher.reduce(cupy.ndarray, lambda array: (np.asarray, (record_of(array).to_numpy(),)))
    patcher.reduce(cupy.cuda.Device, lambda device: (str, ("cpu",)))
