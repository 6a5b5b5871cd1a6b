"""Time one action, and find the most memory that it took. The latter needs Linux."""

import ctypes
import gc
import inspect
import mmap
import os
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import gpupickle
from benchmarks.contenders import SAVERS, THEIR_LOADERS, loaders
from benchmarks.workloads import tensors_of

PAGE = 4096
PAUSE = 4  # seconds before a first load; Linux reports free pages to a host after two
_FIRST_LOAD = """
import mmap, time, numpy as np, torch, {module}
PAGE = {page}
{helpers}
{before}
_read_through({path!r})
start = time.perf_counter()
loaded = {module}.load({path!r})
print(time.perf_counter() - start)
"""


class Result(NamedTuple):
    """One run, or the medians of several."""

    seconds: float
    peak_bytes: int = 0
    fastest: float = 0
    slowest: float = 0


def summary(runs):
    seconds = [run.seconds for run in runs]
    peak = statistics.median(run.peak_bytes for run in runs)
    return Result(statistics.median(seconds), peak, min(seconds), max(seconds))


def _summaries(results):
    return {
        work: {name: summary(runs) for name, runs in row.items()} for work, row in results.items()
    }


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def _reclaim(nbytes):
    """Touch and free some memory, in pages of both sizes.

    A virtual machine may hand free pages back to its host. Whoever got those next would pay
    several times the usual price for them, by chance and through no fault of its own.
    """
    with (
        mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE) as huge,
        mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE) as small,
    ):
        huge.madvise(mmap.MADV_HUGEPAGE)
        for region in huge, small:
            np.frombuffer(region, np.uint8)[::PAGE] = 1


def measure(nbytes, action, *args):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or one contender would inherit another's warm pages
    _reclaim(nbytes)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _status("VmRSS"), time.perf_counter()
    kept = action(*args)
    result = Result(time.perf_counter() - start, _status("VmHWM") - before)
    del kept  # only now, since freeing is not loading
    return result


def load_and_touch(load, path):
    """A mapped file is not loaded until each of its pages has been read."""
    obj = load(path)
    for tensor in tensors_of(obj):
        if tensor.is_cuda:
            torch.cuda.synchronize()
            break
        if (nbytes := tensor.nbytes) <= PAGE:
            ctypes.string_at(tensor.data_ptr(), nbytes)
        else:
            memory = (ctypes.c_char * nbytes).from_address(tensor.data_ptr())
            np.frombuffer(memory, np.uint8)[::PAGE].max()
    return obj


def _read_through(path):
    """Have all of a file in the page cache. A virtual machine may trim that at any moment."""
    buffer = bytearray(1 << 18)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _settle(path, cold):
    """Let the disk catch up, so that one write does not slow the next. Empty or fill the cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if cold:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            _read_through(path)


def _turns(names, rounds):
    """The contenders, in a new order each round, since each finds memory as the last one left it.

    The first round's order is that of the report.
    """
    for number in range(rounds):
        yield from random.Random(number).sample(list(names), len(names)) if number else names


def compare(obj, nbytes, folder, rounds, cold):
    """The median of each contender at each kind of work."""
    is_plain = isinstance(obj, dict)
    savers = {name: save for name, save in SAVERS.items() if is_plain or name != "safetensors"}
    results = defaultdict(lambda: defaultdict(list))
    for name in _turns(savers, rounds):
        save = savers[name]
        results["save"][name].append(measure(nbytes, save, obj, path := folder / name))
        for title, load in loaders(obj).items():
            if title.partition(",")[0] == name:
                _settle(path, cold)
                results["load"][title].append(measure(nbytes, load_and_touch, load, path))
        _settle(path, cold)
        results["overwrite"][name].append(measure(nbytes, save, obj, path))
        _settle(path, cold)
        path.unlink()
    return _summaries(results)


def compare_on_their_file(obj, tool, folder, rounds):
    """`load` against another tool's own loader, on a file that the tool wrote."""
    SAVERS[tool](obj, path := folder / tool)
    nbytes, results = path.stat().st_size + (100 << 20), defaultdict(list)
    loads = {"gpupickle": gpupickle.load, tool: THEIR_LOADERS[tool]}
    for name in _turns(loads, rounds):
        _settle(path, cold=False)
        results[name].append(measure(nbytes, loads[name], path))
    path.unlink()
    return _summaries({"load": results})


def _compiled(folder):
    """An environment in which modules are compiled only once, as after an installation."""
    cache = {"PYTHONPYCACHEPREFIX": str(folder)} if sys.dont_write_bytecode else {}
    return {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **cache}


def first_loads(obj, nbytes, folder, rounds):
    """Time each load as the only one of a new process, which has imported torch.

    Memory that was freed a moment ago is much cheaper than any other on some virtual machines. So
    one kind of process waits first, and another frees some, which stands for any other machine.
    The time includes whatever a loader imports when it is first used.
    """
    loads = {name: (name, name) for name in ("gpupickle", "torch", "joblib")}
    loads["torch, by gpupickle"] = "gpupickle", "torch"
    works = {
        "first load": f"time.sleep({PAUSE})",
        "first load, cheap pages": f"_reclaim({nbytes})",
    }
    helpers = "".join(map(inspect.getsource, (_read_through, _reclaim)))

    def run(module, saver, before):
        source = _FIRST_LOAD.format(
            module=module, page=PAGE, helpers=helpers, before=before, path=str(folder / saver)
        )
        return Result(
            float(subprocess.check_output([sys.executable, "-c", source], env=_compiled(folder)))
        )

    savers = {saver for _, saver in loads.values()}
    for saver in savers:
        SAVERS[saver](obj, folder / saver)
        _settle(folder / saver, cold=False)
    for module, saver in loads.values():
        run(module, saver, "")
    results = {work: defaultdict(list) for work in works}
    for work, before in works.items():
        for name in _turns(loads, rounds):
            results[work][name].append(run(*loads[name], before))
    for saver in savers:
        (folder / saver).unlink()
    return _summaries(results)


def import_seconds(rounds, folder):
    source = "import time; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
    times = defaultdict(list)
    for _ in range(3 * rounds):
        for line in "import numpy", "import gpupickle", "from gpupickle import dump, load":
            command = [sys.executable, "-c", source.format(line)]
            times[line].append(float(subprocess.check_output(command, env=_compiled(folder))))
    return {line: statistics.median(seconds) for line, seconds in times.items()}
