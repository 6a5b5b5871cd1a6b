import os
from pathlib import Path

import pytest

from tests.support.workers import Worker, unavailable
from tests.theano import stack

stack.theano_shims()
stack.nolearn_shims()


@pytest.fixture(scope="session")
def gpu(tmp_path_factory):
    """A process whose shared variables are real pygpu arrays, on PoCL's OpenCL device.

    Functions run on the host, since PoCL has no BLAS. See pygpu-env for how it is installed.
    """
    prefix = Path(os.environ.get("GPUPICKLE_PYGPU", "absent"))
    if not (prefix / "bin" / "python").exists():
        unavailable("needs pygpu, which tests/theano/pygpu-env installs with micromamba")
    cache = tmp_path_factory.mktemp("theano")
    env = {
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        "OCL_ICD_VENDORS": str(prefix / "etc" / "OpenCL" / "vendors"),
        "THEANO_FLAGS": f"floatX=float32,blas.ldflags=,mode=FAST_COMPILE,base_compiledir={cache}",
    }

    def start():
        stack.theano_shims()
        stack.nolearn_shims()
        import theano.gpuarray

        theano.gpuarray.use("opencl0:0", force=True, default_to_move_computation_to_gpu=False)

    with Worker(python=prefix / "bin" / "python", env=env) as machine:
        machine(start)
        yield machine
