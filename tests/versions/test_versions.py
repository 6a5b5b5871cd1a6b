"""Files go between the oldest Python and NumPy that we support and the newest, both ways."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import gpupickle
from tests.support.workers import script, unavailable

VALUES = """
import numpy as np, ml_dtypes
grid = np.arange(6.0).reshape(2, 3)
values = [
    grid, grid.T, grid[:, ::-2], grid.astype(ml_dtypes.bfloat16), grid > 2, np.array([{"a": 1}]),
    np.array(["é"]), np.array(["2020"], "M8[Y]"), np.ones(2, [("a", "i2"), ("b", "f4", 2)]),
    np.float32(1.5), np.bool_(True), np.str_("a"), np.int64(3), np.ma.masked_less(grid, 2),
]
def describe(values):
    return [(str(value.dtype), value.shape, repr(value.tolist())) for value in values]
"""
WRITE = f"""{VALUES}
import gpupickle, pickle, sys
gpupickle.dump([values, np.random.RandomState(0)], sys.argv[1] + "/ours")
for protocol in 2, 5:
    with open(f"{{sys.argv[1]}}/{{protocol}}", "wb") as file:
        pickle.dump(values, file, protocol)
gpupickle.dump(eval("lambda: 2"), sys.argv[1] + "/code")
class Net:
    def predict(self, x):
        return [2 * each for each in x]
gpupickle.dump(Net(), sys.argv[1] + "/source")
print(np.__version__, "%d.%d" % sys.version_info[:2])
"""
READ = f"""{VALUES}
import gpupickle, pickle, sys
def read(name, loads, **options):
    with open(f"{{sys.argv[1]}}/{{name}}", "rb") as file:
        return loads(file.read(), **options)
for loaded, random in read("ours", pickle.loads), read("ours", gpupickle.loads, safe=True):
    assert describe(loaded) == describe(values)
    assert random.rand() == np.random.RandomState(0).rand()
for protocol in 2, 5:
    assert describe(read(protocol, gpupickle.loads)) == describe(values)
assert read("source", gpupickle.loads).predict([1]) == [2]
try:
    read("code", gpupickle.loads)
except gpupickle.MissingCodeError as error:
    print(error)
"""


@pytest.mark.parametrize("writer", ["old", "new"])
def test_a_file_from_the_other_end_loads(tmp_path, writer):
    pythons = {"old": sys.executable, "new": os.environ.get("GPUPICKLE_NEWEST", "absent")}
    if not Path(pythons["new"]).exists():
        unavailable("needs tox's environment named newest")
    versions = script(WRITE, tmp_path, python=pythons.pop(writer)).stdout.split()
    assert (versions[0][:2], versions[1]) == {"old": ("1.", "3.10"), "new": ("2.", "3.15")}[writer]
    refusal = script(READ, tmp_path, python=pythons.popitem()[1]).stdout
    assert "3.10" in refusal and "3.15" in refusal


def test_this_is_the_oldest_numpy():
    assert np.__version__.startswith("1.22")
    assert pickle.loads(gpupickle.dumps(np.arange(3))).tolist() == [0, 1, 2]
