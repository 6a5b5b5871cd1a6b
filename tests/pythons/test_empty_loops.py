"""Whether a loop has started no workers is told from its bytecode, which differs by Python."""

import contextlib

import pytest

from gpupickle import DeviceError, redirect

LOOPS = [
    "for gpu in range(n):\n    Popen(gpu)",
    "for gpu in range(n): Popen(gpu)",
    "for gpu in range(\n    n\n):\n    Popen(gpu)",
    "for gpu in range(n):\n" + "    n += len('')\n" * 60 + "    Popen(gpu)",
    "[Popen(gpu) for gpu in range(n)]",
    "[\n    Popen(gpu)\n    for gpu in range(n)\n]",
    "list(Popen(gpu) for gpu in range(n))",
    "def main():\n    def one(gpu): Popen(gpu)\n    for gpu in range(n): one(gpu)\nmain()",
]


@pytest.mark.parametrize("count", [0, 1, 2])
@pytest.mark.parametrize("loop", LOOPS, ids=range(len(LOOPS)))
def test_a_loop_is_refused_only_if_it_is_empty(loop, count):
    source = f"import cupy\nn = cupy.cuda.runtime.getDeviceCount() or {count}\n{loop}"
    with contextlib.nullcontext() if count else pytest.raises(DeviceError), redirect():
        exec(source, {"__name__": "__main__", "Popen": int})
