"""What storing a model's code adds to a save, for a ResNet-50 that is written in a local module."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

REPEATED_TARGET, FIRST_TARGET = 0.05, 0.3

# The first save is by name, so that the second adds only what storing code does for the first time.
PROGRAM = """
import json, os, sys, time
sys.path.insert(0, sys.argv[1])
import gpupickle, local_resnet
model, path = local_resnet.resnet50(), os.path.join(sys.argv[1], "model.pkl")

def seconds(by_value):
    start = time.perf_counter(), time.process_time()
    gpupickle.dump(model, path, by_value=by_value)
    taken = time.perf_counter() - start[0], time.process_time() - start[1]
    os.remove(path)
    return taken

print(json.dumps([(seconds(False), seconds(True)) for _ in range(1 + int(sys.argv[2]))]))
"""


def measure(parent, pairs):
    """Pairs of saves in a new process, by name and then with code: each its wall and CPU time."""
    from torchvision.models import resnet

    with tempfile.TemporaryDirectory(dir=parent) as folder:
        local = Path(shutil.copy(resnet.__file__, Path(folder) / "local_resnet.py"))
        text = local.read_text().replace("from ..", "from torchvision.")
        text = text.replace("from .", "from torchvision.models.")
        local.write_text(text.replace("@register_model()", ""))  # torchvision has these names
        command = [sys.executable, "-c", PROGRAM, folder, str(pairs)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def report(parent=None, pairs=40):
    (_, first), *later = measure(parent, pairs)
    print(f"\nstored code: ResNet-50 in a local module, medians of {pairs} alternating saves")
    for clock, title in enumerate(("wall", "CPU")):
        plain = statistics.median(names[clock] for names, _ in later)
        added = statistics.median(code[clock] - names[clock] for names, code in later)
        at_first = first[clock] - plain
        verdict = "met" if added <= REPEATED_TARGET * plain else "MISSED"
        print(
            f"  {f'a repeated save, {title}':<24}{1000 * plain:>8.1f} ms{1000 * added:>+8.1f} ms"
            f"{added / plain:>+8.1%}  <= {REPEATED_TARGET:.0%}  {verdict}"
        )
        verdict = "met" if at_first <= FIRST_TARGET else "MISSED"
        print(
            f"  {f'the first save, {title}':<24}{1000 * at_first:>+19.1f} ms"
            f"{'':8}  <= {FIRST_TARGET} s  {verdict}"
        )
