"""Run in this folder with each Python from 3.7 on, and NumPy, cloudpickle and dill.

dill cannot save code on 3.15.
"""

import sys

import cloudpickle
import dill
import numpy as np

obj = {"function": lambda x: [abs(x).real * 2, str(x)], "array": np.array([1, 2])}
for module in cloudpickle, dill:
    with open(f"{module.__name__}-{sys.version_info[0]}.{sys.version_info[1]}.pkl", "wb") as file:
        module.dump(obj, file)
