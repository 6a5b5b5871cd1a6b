"""Threads that are the first to use the package do not deadlock over its imports."""

import pickle

import numpy as np

from tests.support.workers import script

# Each name is the first in a new copy of the package. Its thread dawdles just before it runs a
# package's `__init__`, while a thread for each other name may take the lock of a module within.
PAIRS = """
import sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import SourceFileLoader
import gpupickle

compiled, get_code = {}, SourceFileLoader.get_code
def slow_get_code(loader, name):
    if name.startswith("gpupickle.") and loader.is_package(name) and not started.is_set():
        started.set()
        time.sleep(0.1)
    return compiled.get(name) or compiled.setdefault(name, get_code(loader, name))
SourceFileLoader.get_code = slow_get_code

def first(name):
    try:
        return getattr(gpupickle, name)
    finally:
        started.set()

def second(name):
    started.wait()
    return getattr(gpupickle, name)

names = [names[0] for names in gpupickle._NAMES.values()] + ["keras"]
for one in names:
    for name in [name for name in sys.modules if name.partition(".")[0] == "gpupickle"]:
        del sys.modules[name]
    import gpupickle
    started = threading.Event()
    with ThreadPoolExecutor(len(names) + 1) as pool:
        for job in pool.submit(first, one), *(pool.submit(second, other) for other in names):
            job.result(60)
"""

CALLS = """
import io, pickle, sys, threading, gpupickle
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
data, folder = open(sys.argv[1], "rb").read(), sys.argv[2]
calls = [
    lambda: gpupickle.loads(data)["w"].sum(),
    lambda: gpupickle.weights(io.BytesIO(data))["w"].sum(),
    lambda: gpupickle.inspect(io.BytesIO(data))["arrays"][0]["shape"][0],
    lambda: gpupickle.loads(gpupickle.dumps(type("Net", (gpupickle.PortableNet,), {"n": 2})())).n,
    lambda: gpupickle.convert(io.BytesIO(data), folder + "/w.npz") or 2,
    lambda: pickle.loads(gpupickle.dumps(lambda: 2))(),
]
together = threading.Barrier(len(calls))
with ThreadPoolExecutor(len(calls)) as pool:
    assert list(pool.map(lambda call: (together.wait(), call())[1], calls)) == [2] * len(calls)
"""


def test_any_two_public_names_can_be_the_first():
    script(PAIRS)


def test_the_first_calls_can_come_at_once(tmp_path):
    (path := tmp_path / "w.pkl").write_bytes(pickle.dumps({"w": np.ones(2)}))
    script(CALLS, path, tmp_path)
