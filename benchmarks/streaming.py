"""The memory and time that large checkpoints take. It needs Linux.

    python -m benchmarks.streaming

Each figure comes from a new process. At 5 GiB that process may allocate only 1 GiB more than it
had when its imports were done.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import safetensors.torch
import torch

import gpupickle
from benchmarks.measuring import _reclaim, _status

MIB = 1 << 20
SHAPE = 4096, 4096  # of each array, which has 64 MiB
LARGEST = 4 * SHAPE[0] * SHAPE[1]
ALLOWANCE = 64 * MIB
CAP = 1024 * MIB


def state_of(mebibytes, make):
    return {f"layers.{n}.weight": make(SHAPE) for n in range(mebibytes * MIB // LARGEST)}


def converter(target, **options):
    return lambda path, _: lambda: gpupickle.convert(path, path.parent / "out" / target, **options)


def by_torch(path, _):
    out = path.parent / "out" / "model.safetensors"
    return lambda: safetensors.torch.save_file(torch.load(path), out)


def filler(path, mebibytes):
    """The model lies in a mapped file, so that one larger than the cap can be filled."""
    scratch = path.parent / "out" / "model"
    flat = torch.from_file(str(scratch), shared=True, size=mebibytes * MIB // 4).zero_()
    parts = iter(flat.view(-1, *SHAPE))
    model = state_of(mebibytes, lambda _: next(parts))
    return lambda: gpupickle.set_weights(model, path)


def reader(path, _):
    def read():
        with gpupickle.open_weights(path) as arrays:
            for name in arrays:
                arrays[name]

    return read


OURS, THEIRS = "convert to .safetensors", "torch.load and save_file"
# Each prepares its work, and returns what is to be measured.
WORK = {
    THEIRS: by_torch,
    OURS: converter("model.safetensors"),
    "the same, in bfloat16 shards": converter(
        "model.safetensors", dtype="bfloat16", max_shard_size="200MB"
    ),
    **{f"convert to {end}": converter(f"model{end}") for end in (".pt", ".pkl", ".npz", ".h5")},
    "verify": lambda path, _: lambda: gpupickle.verify(path),
    "open_weights, each array": reader,
    "set_weights": filler,
}


def measure(name, path, mebibytes, cap):
    """Run in a process of its own. Returns the seconds, and the growth of its peak memory."""
    for module in "convert", "verify", "open_weights", "set_weights":
        getattr(gpupickle, module)
    action = WORK[name](path, mebibytes)
    _reclaim(min(mebibytes * MIB, CAP))
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (_status("VmData") + cap,) * 2)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _status("VmRSS"), time.perf_counter()
    action()
    return time.perf_counter() - start, _status("VmHWM") - before


def in_new_process(name, path, mebibytes, cap):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "safetensors.torch", "h5py"])
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(measure, name, path, mebibytes, cap).result()
        finally:
            for written in (path.parent / "out").iterdir():
                written.unlink()


def report(folder, mebibytes, rounds):
    path, cap = folder / "source.pt", CAP if mebibytes * MIB > CAP else 0
    values = torch.randn(SHAPE).numpy()  # each tensor has a storage of its own over these
    torch.save(state_of(mebibytes, lambda _: torch.from_numpy(values)), path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    names = [name for name in WORK if not (cap and name == THEIRS)]
    results = {name: [] for name in names}
    for number in range(1 if cap else rounds):
        for name in (THEIRS, OURS) if number else names:
            results[name].append(in_new_process(name, path, mebibytes, cap))
    print(f"\n{mebibytes:,} MiB" + (f", under a cap of {cap // MIB:,} MiB" if cap else ""))
    seconds = {name: statistics.median(s for s, _ in results[name]) for name in names}
    for name in names:
        peak = max(nbytes for _, nbytes in results[name])
        verdict = "" if name == THEIRS else "met" if peak <= LARGEST + ALLOWANCE else "MISSED"
        print(f"  {name:30}{seconds[name]:7.2f} s{peak / MIB:7.0f} MiB  {verdict}")
    if not cap:
        ratio = seconds[THEIRS] / seconds[OURS]
        print(
            f"  convert is {ratio:.2f} times as fast as torch: {'met' if ratio >= 1 else 'MISSED'}"
        )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.streaming")
    parser.add_argument("--sizes", nargs="+", type=int, default=[512, 5120], metavar="MIB")
    parser.add_argument("--rounds", type=int, default=7, help="of convert beside torch")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    options = parser.parse_args()
    print(f"The source is a torch.save file of {LARGEST // MIB} MiB arrays.")
    print(f"The target is at most {ALLOWANCE // MIB} MiB of memory beyond one of them.")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        Path(folder, "out").mkdir()
        for mebibytes in options.sizes:
            report(Path(folder), mebibytes, options.rounds)


if __name__ == "__main__":
    main()
