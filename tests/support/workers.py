"""Other processes, with so many GPUs, in which tests run functions.

Real GPUs are used where there are enough, and tests/cudasim otherwise.
"""

import contextlib
import functools
import os
import pickle
import platform
import shutil
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import cloudpickle
import pytest

ROOT = Path(__file__).parents[2]
CORPUS = Path(os.environ.get("GPUPICKLE_CORPUS", "absent")).absolute()
REAL_CORPUS = CORPUS / "real"  # other people's files, which are not ours to ship
HAS_CORPUS = "GPUPICKLE_CORPUS" in os.environ  # if that folder is not there, its tests fail
needs_corpus = pytest.mark.skipif(
    not HAS_CORPUS, reason="needs other people's files: set GPUPICKLE_CORPUS"
)
SIMULATOR = ROOT / "tests" / "cudasim" / "run"
# The tests' own process sees no GPU. This is what it would have seen.
VISIBLE = os.environ.setdefault("GPUPICKLE_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "*"))
MUST_RUN = bool(os.environ.get("CI") or os.environ.get("TOX_ENV_NAME"))
CPU_ONLY = "GPUPICKLE_TEST_CPU_ONLY" in os.environ
needs_gpus = pytest.mark.skipif(CPU_ONLY, reason="these libraries were built for the CPU only")


@functools.cache
def real_gpus():
    if VISIBLE != "*":
        return [gpu for gpu in VISIBLE.split(",") if gpu]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return [str(index) for index in range(listing.count("GPU "))]


def unavailable(reason):
    """Skip, except in CI and under tox, where everything must run."""
    (pytest.fail if MUST_RUN else pytest.skip)(reason)


def launcher(gpus=0, *, simulated=False, memory=None):
    """The start of a command, and the environment, for a process that sees `gpus` GPUs.

    `simulated` insists on the simulator, for its counters; so does a cap on device `memory`.
    """
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    if not gpus:
        return [], env
    if CPU_ONLY:
        pytest.skip(needs_gpus.kwargs["reason"])
    if len(real_gpus()) >= gpus and not (simulated or memory):
        return [], {**env, "CUDA_VISIBLE_DEVICES": ",".join(real_gpus()[:gpus])}
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("gcc"):
        unavailable(f"needs {gpus} GPUs, or for the simulator, Linux on x86-64 with gcc")
    del env["CUDA_VISIBLE_DEVICES"]
    cap = ["--memory", str(memory)] if memory else []
    return [str(SIMULATOR), "--gpus", str(gpus), *cap], env


class Worker:
    """A new process. Calling it with a function runs that there, and returns the result.

    Functions travel by cloudpickle, so they may be nested in a test. A GPUPickleWarning that a
    function does not expect is an error. The packages in `without` cannot be imported. If the
    process dies or a call is cut short, the next call starts another.
    """

    def __init__(self, gpus=0, *, without=(), env=None, python=sys.executable, **options):
        prefix, base = launcher(gpus, **options)
        command = [*prefix, python, "-m", "tests.support.workers", *without]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        env = {**base, **(env or {})}
        self._start = functools.partial(subprocess.Popen, command, env=env, **pipes)
        self._process = self._start()

    def __call__(self, function, *args, **kwargs):
        request = cloudpickle.dumps((function, args, kwargs))
        if self._process.returncode is not None:
            self._process = self._start()
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            pytest.fail(f"the process died with status {self._process.wait()}", pytrace=False)
        except BaseException:  # the test's time is up, and the next must not get this answer
            self.__exit__()
            raise
        failure, result = pickle.loads(answer)
        if failure:
            pytest.fail(failure, pytrace=False)
        return result

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process:
            pass


def fresh(function, *args, gpus=0, **options):
    """Run one function in a process of its own."""
    with Worker(gpus, **options) as worker:
        return worker(function, *args)


def script(source, *args, gpus=0, check=True, cwd=None, python=sys.executable):
    """Run source code as `__main__` in a process of its own."""
    prefix, env = launcher(gpus)
    command = [*prefix, python, "-c", source, *map(str, args)]
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done


class _Blocker:
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in self._packages:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def _serve(without):
    sys.meta_path.insert(0, _Blocker(without))
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while request := sys.stdin.buffer.peek(1) and pickle.load(sys.stdin.buffer):
        try:
            function, args, kwargs = pickle.loads(request)
            with warnings.catch_warnings():
                if "gpupickle" in sys.modules:
                    warnings.simplefilter("error", sys.modules["gpupickle"].GPUPickleWarning)
                answer = cloudpickle.dumps((None, function(*args, **kwargs)))
        except BaseException:
            answer = pickle.dumps((traceback.format_exc(), None))
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve(sys.argv[1:])
