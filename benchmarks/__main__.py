import argparse
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import measuring, pause, redirecting, reporting, stored_code
from benchmarks.workloads import THEIR_FILES, WORKLOADS, tensors_of


def cases(names, devices):
    for name in names if "cpu" in devices else ():
        yield name, WORKLOADS[name](1)
        yield f"{name}, a tenth", WORKLOADS[name](0.1)
    for name in names if "cuda" in devices else ():
        if isinstance(weights := WORKLOADS[name](1), dict):
            title = f"{name} on {torch.cuda.get_device_name()}"
            yield title, {key: weight.cuda() for key, weight in weights.items()}


def main():
    # A simulated GPU is host memory, so its timings would mean nothing.
    has_gpu = torch.cuda.is_available() and "CUDASIM_GPUS" not in os.environ
    devices = ["cpu", "cuda"] if has_gpu else ["cpu"]
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--devices", nargs="+", choices=devices, default=devices)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cold", action="store_true", help="evict each file before loading it")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--chart", help="a PNG file to draw")
    parser.add_argument("--redirect", action="store_true", help="measure only what redirect costs")
    parser.add_argument("--code", action="store_true", help="measure only what storing code costs")
    options = parser.parse_args()

    libraries = ", ".join(f"{n} {version(n)}" for n in ("torch", "safetensors", "joblib", "numpy"))
    print(f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, {libraries}")
    if options.code:
        stored_code.report(options.folder)
        return
    if options.redirect:
        redirecting.report()
        return
    print(f"medians of {options.rounds} rounds, {'cold' if options.cold else 'warm'} page cache")
    print("save makes a new file; overwrite replaces one, which only gpupickle syncs")
    results, sizes = {}, {}
    is_whole = "cpu" in options.devices and options.only == list(WORKLOADS)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for title, obj in cases(options.only, options.devices):
            sizes[title] = sum(tensor.nbytes for tensor in tensors_of(obj))
            results[title] = measuring.compare(
                obj, sizes[title], Path(folder), options.rounds, options.cold
            )
            if title == "GPT-2":
                results[title] |= measuring.first_loads(
                    obj, sizes[title], Path(folder), options.rounds
                )
            reporting.print_results(
                f"{title}: {sizes[title] / reporting.MIB:,.1f} MiB", results[title]
            )
        for title, (make, tool) in THEIR_FILES.items() if is_whole else ():
            results[title] = measuring.compare_on_their_file(
                make(), tool, Path(folder), options.rounds
            )
            reporting.print_results(f"{title}, in a file of {tool}'s", results[title])
        imports = measuring.import_seconds(options.rounds, folder)
    reporting.print_targets(results, sizes, imports)
    for device in options.devices if "GPT-2" in options.only else ():
        pause.report(device, options.rounds, options.folder)
    if options.chart:
        reporting.draw(results, options.chart)
    if is_whole:
        stored_code.report(options.folder)
        redirecting.report()


main()
