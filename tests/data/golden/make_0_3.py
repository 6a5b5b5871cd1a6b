"""Write the golden files of what release 0.3.0 added, after make.py and make_source.py.

python -m tests.data.golden.make_0_3
"""

import importlib
import pickle
import sys
from pathlib import Path

import numpy as np
from sklearn.svm import LinearSVC

import gpupickle
from gpupickle.stored import CalibratedScores
from tests.backends import test_cuml
from tests.libraries.test_boosters import MODELS, X
from tests.sklearn_sweep import sweep
from tests.support import releases

HERE = Path(__file__).parent / "0.3.0"
RELEASE = "1.5.2"
CASES = [
    "three: AdaBoostClassifier()",
    'three: LR(solver="liblinear", penalty="l1")',
    'two: LR(multi_class="multinomial")',
    'three: LogisticRegressionCV(solver="liblinear", penalty="l1")',
    "three: OneVsRestClassifier(KNeighborsClassifier(2))",
]

boosters = {name: make() for name, (make, _) in MODELS.items()}
answers = {name: model.predict_proba(X) for name, model in boosters.items()}
gpupickle.dump((boosters, answers), HERE / "boosters.pkl.xz", compress="xz")

upgraded = {case: gpupickle.loads(sweep.stored()[RELEASE][case][0]) for case in CASES}
scores = CalibratedScores(upgraded[CASES[1]])  # which a load makes only under scikit-learn 1.10
saved = RELEASE, {case: pickle.dumps(model) for case, model in upgraded.items()}, scores
gpupickle.dump(saved, HERE / "upgraded.pkl.xz", compress="xz")

machine = LinearSVC().fit(test_cuml.X, test_cuml.Y)
scales = {"probScale_": np.array([[2.0, 1], [0.5, 3], [1, -2]])}
twin = test_cuml.loaded(test_cuml.linear_machine(machine, 24.10, arrays=scales))
gpupickle.dump((twin, test_cuml.X[::9], twin.predict_proba(test_cuml.X[::9])), HERE / "twin.pkl")

old = gpupickle.loads(releases.data("torchvision-0.9.1.pkl"))
transforms = [old[case, "image"] for case in ("T.GaussianBlur(3)", "T.RandomPerspective(p=1)")]
transforms = [(gpupickle.loads(data), answer) for data, answer in transforms]
gpupickle.dump(transforms, HERE / "transforms.pkl.xz", compress="xz")

names = (f"transformers-4.46.3/{case}.pt" for case in ("DebertaForMaskedLM", "BioGptForCausalLM"))
hooked = [gpupickle.loads(releases.data(name)) for name in names]
gpupickle.dump(hooked, HERE / "hooked.pkl.xz", compress="xz")

names = (f"transformers-4.46.3/{case}.pt" for case in ("pooled-lora", "generate-beams"))
calls = [gpupickle.loads(releases.data(name)) for name in names]
gpupickle.dump(calls, HERE / "calls.pkl.xz", compress="xz")

sys.path.append(str(HERE.parents[2] / "backends"))  # under names that a later load cannot import
with gpupickle.redirect():
    gpupickle.dump(importlib.import_module("numba_kernels").Model(), HERE / "numba.pkl")
    gpupickle.dump(importlib.import_module("triton_kernels").Net(16, 3), HERE / "triton.pkl")
