"""Write the golden files of what release 0.3.0 added, after make.py and make_source.py.

python -m tests.data.golden.make_0_3
"""

import pickle
from pathlib import Path

import gpupickle
from gpupickle.stored import CalibratedScores
from tests.libraries.test_boosters import MODELS, X
from tests.sklearn_sweep import sweep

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
