"""Save a model with an example, and have the file prove that it still gives the same answers."""

import numpy as np

import gpupickle


class Scorer:
    def __init__(self):
        self.weight, self.scale = np.array([0.5, -1.0, 2.0]), 1.0

    def predict(self, x):
        return self.scale * (x @ self.weight)


class ForgetfulScorer(Scorer):
    """Loads without an error, but has lost the scale that training gave it."""

    def __getstate__(self):
        return {"weight": self.weight, "scale": 1.0}


for model in Scorer(), ForgetfulScorer():
    model.scale = 0.8
    gpupickle.dump(model, "scorer.pkl", example=np.eye(3))

    report = gpupickle.check("scorer.pkl")
    print(f"{type(model).__name__}: {report['verdict']}")
    print("  the largest difference is {size:.2g}, at {at}".format(**report["difference"]))
    print(f"  it needs {', '.join(report['requirements'])}")
