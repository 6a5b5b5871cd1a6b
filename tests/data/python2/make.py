# -*- coding: utf-8 -*-
"""Run with Python 2.7, NumPy 1.16 and each of joblib 0.9.4, 0.10.3 and 0.14.1, in this folder."""

import datetime
import pickle

import joblib
import numpy as np

obj = {
    "text": "café",
    "scalar": np.float32(2.5),
    "grid": np.arange(6.0).reshape(2, 3),
    "large": np.arange(1000, dtype="int16"),
    "when": datetime.datetime(2016, 5, 4, 3, 2, 1, 200),
}
for protocol in range(3):
    with open("protocol" + str(protocol) + ".pkl", "wb") as file:
        pickle.dump(obj, file, protocol)
name = "joblib" + joblib.__version__
joblib.dump(obj, name + ".pkl")
joblib.dump(obj, name + "-compressed.pkl", compress=3)
if joblib.__version__.startswith("0.9"):
    joblib.dump(obj, name + "-companions.pkl", compress=3, cache_size=0)
