"""Write the sweep with the scikit-learn that is installed, or count how its models fare here.

python -m tests.sklearn_sweep write FOLDER [--wide]
python -m tests.sklearn_sweep count [FILE ...] [--pickle] [--refit]
"""

import argparse
import pickle
import warnings
from collections import Counter
from pathlib import Path

from tests.sklearn_sweep import sweep

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("action", choices=["write", "count"])
parser.add_argument("paths", nargs="*", type=Path, help="to count: by default, the stored sweep")
parser.add_argument("--wide", action="store_true", help="also each option of each estimator")
parser.add_argument("--pickle", action="store_true", help="load with plain pickle")
parser.add_argument("--refit", action="store_true", help="also print, save, clone and refit")
arguments = parser.parse_args()
warnings.simplefilter("ignore")

if arguments.action == "write":
    sweep.write(*arguments.paths, arguments.wide)
else:
    import gpupickle

    loads = pickle.loads if arguments.pickle else gpupickle.loads
    given = {path.name: pickle.loads(path.read_bytes()) for path in arguments.paths}
    for version, models in (given or sweep.stored()).items():
        counts = Counter()
        for case, (data, answers) in models.items():
            outcome, detail = sweep.judge(version, case, data, answers, loads, arguments.refit)
            counts[outcome] += 1
            if outcome != "right":
                print(f"  {version} {outcome}: {case}: {detail!r}")
        print(version, dict(counts), flush=True)
