"""What `portable()` changes in CuPy."""

import sys
from typing import Any

import numpy as np

from gpupickle.backends.cupy.arrays import record_of, reduce_device
from gpupickle.imports import import_real
from gpupickle.objects.recipes import remembered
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

    cupy = import_real("cupy")
    patcher.wrap(sys.modules["cupy._core.core"], "array", rebuild)
    patcher.reduce(cupy.ndarray, _reduce_array)
    patcher.reduce(cupy.cuda.device.Device, lambda device: remembered(*reduce_device(device)[:3]))


def _reduce_array(array: Any) -> tuple[Any, ...]:
    record = record_of(array)
    return remembered(record.to_numpy(), record.library, record.device)
