"""Time one action, and find the most memory that it took. The latter needs Linux."""

import ctypes
import gc
import mmap
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.contenders import SAVERS, loaders
from benchmarks.workloads import tensors_of

PAGE = 4096


class Result(NamedTuple):
    seconds: float
    peak_bytes: int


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


def _settle(path, cold):
    """Let the disk catch up, so that one contender's writes do not slow the next."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if cold:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(obj, nbytes, folder, rounds, cold):
    """The median of each contender at each kind of work. They take turns within each round."""
    is_plain = isinstance(obj, dict)
    savers = {name: save for name, save in SAVERS.items() if is_plain or name != "safetensors"}
    results = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for name, save in savers.items():
            results["save"][name].append(measure(nbytes, save, obj, folder / name))
            (folder / name).unlink()
    for name, save in savers.items():
        save(obj, folder / name)
        _settle(folder / name, cold)
    for _ in range(rounds):
        for name, load in loaders(obj).items():
            if (path := folder / name.partition(",")[0]).exists():
                _settle(path, cold)
                results["load"][name].append(measure(nbytes, load_and_touch, load, path))
    for _ in range(min(rounds, 3)):  # these wait for the disk
        for name, save in savers.items():
            results["overwrite"][name].append(measure(nbytes, save, obj, folder / name))
            _settle(folder / name, cold)
    for name in savers:
        (folder / name).unlink()
    return {
        work: {
            name: Result(*map(statistics.median, zip(*r, strict=True))) for name, r in row.items()
        }
        for work, row in results.items()
    }


def import_seconds(rounds, folder):
    source = "import time; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
    # As after an installation, the modules have been compiled.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
    times = defaultdict(list)
    for _ in range(3 * rounds):
        for line in "import numpy", "import gpupickle", "from gpupickle import dump, load":
            command = [sys.executable, "-c", source.format(line)]
            times[line].append(float(subprocess.check_output(command, env=env)))
    return {line: statistics.median(seconds) for line, seconds in times.items()}
