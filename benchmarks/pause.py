"""How long training stands still for a checkpoint: ``python -m benchmarks.pause``."""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from torch.distributed import checkpoint

import gpupickle
from benchmarks.workloads import random_gpt2

SAVERS = {
    "gpupickle.dump_async": gpupickle.dump_async,
    "async_save": lambda weights, path: checkpoint.async_save(weights, checkpoint_id=path),
    "gpupickle.dump": gpupickle.dump,
    "torch.save": torch.save,
}
# Ours, theirs, and how many times as long theirs must take.
TARGETS = [
    ("gpupickle.dump_async", "torch.save", 8),
    ("gpupickle.dump_async", "async_save", 1),
    ("gpupickle.dump", "torch.save", 1),
]


def pause_of(save, weights, path):
    """The time until the call returns. The disk then catches up, as it would during training."""
    start = time.perf_counter()
    future = save(weights, path)
    seconds = time.perf_counter() - start
    if future:
        future.result()
    for file in path.iterdir() if path.is_dir() else [path]:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    return seconds


def measure(weights, folder, rounds):
    """Each saver's first pause, and then one for each overwrite. They take turns."""
    pauses = defaultdict(list)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `async_save` warns of one process, and of overwriting
        for _ in range(1 + rounds):
            for name, save in SAVERS.items():
                pauses[name].append(pause_of(save, weights, folder / name))
    return pauses


def report(device, rounds, parent=None):
    """Measure the pauses for GPT-2's weights on a device, and print them with their targets."""
    weights = {name: weight.to(device) for name, weight in random_gpt2().items()}
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        pauses = measure(weights, Path(folder), rounds)
    size = sum(weight.nbytes for weight in weights.values()) >> 20
    print(f"\nThe pause for a checkpoint of GPT-2 on {device}: {size} MiB, {rounds} overwrites")
    print(f"  {'ms':<22}{'first':>9}{'median':>9}{'least':>9}{'most':>9}")
    medians = {name: statistics.median(seconds[1:]) for name, seconds in pauses.items()}
    for name, (first, *later) in pauses.items():
        row = first, medians[name], min(later), max(later)
        print(f"  {name:<22}" + "".join(f"{1000 * seconds:>9.0f}" for seconds in row))
    for ours, theirs, target in TARGETS:
        ratio = medians[theirs] / medians[ours]
        verdict = "met" if ratio >= target else "MISSED"
        print(f"  {f'{ours} against {theirs}':<44}{ratio:>6.1f}x  >= {target}x  {verdict}")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.pause")
    parser.add_argument("--devices", nargs="+", choices=["cpu", "cuda"], default=["cpu"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    options = parser.parse_args()
    for device in options.devices:
        report(device, options.rounds, options.folder)


if __name__ == "__main__":
    main()
