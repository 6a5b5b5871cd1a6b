"""Open a model that was pickled on a GPU, predict with it, and save it for any machine."""

import pickle
from pathlib import Path

import numpy as np

import gpupickle

SOURCE = Path(__file__).with_name("gpu_model.pkl")
PORTABLE = Path("portable_model.pkl")
POINTS = [(0.5, 3.0), (5.0, 1.0), (-1.0, -3.0)]


def predict(model, points):
    x = np.asarray(points, like=model["weight"])  # NumPy or CuPy, whichever the weights are
    scores = x @ model["weight"] + model["bias"]
    return [model["labels"][best] for best in scores.argmax(axis=1).tolist()]


print(f"1. pickle.load({SOURCE.name})")
try:
    pickle.loads(SOURCE.read_bytes())
except Exception as error:
    print(f"   fails: {type(error).__name__}: {error}")
else:
    print("   works here, because this machine has CuPy and a GPU")

print(f"2. gpupickle.load({SOURCE.name})")
model = gpupickle.load(SOURCE)
print(f"   predicts {predict(model, POINTS)}")

print(f"3. gpupickle.dump(model, {PORTABLE}), and then plain pickle.load")
gpupickle.dump(model, PORTABLE)
print(f"   predicts {predict(pickle.loads(PORTABLE.read_bytes()), POINTS)}")
