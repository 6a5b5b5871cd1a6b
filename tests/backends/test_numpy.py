import pickle
import pickletools

import ml_dtypes
import numpy as np
import pytest

import gpupickle
from tests.data.versions.make_fitted import answer_of
from tests.support import releases

GRID = np.arange(24.0).reshape(4, 6)
ARRAYS = {
    "fortran": np.asfortranarray(GRID),
    "reversed": GRID[::-1, ::-1],
    "gaps": GRID[1::2, ::3],
    "broadcast": np.broadcast_to(GRID[0], (3, 6)),
    "empty": np.empty((0, 3)),
    "0-d": np.array(2.5),
    "big-endian": GRID.astype(">i4"),
    "text": np.array(["a", "bcd"]),
    "dates": np.array(["2020-02-29"], "M8[D]"),
    "structured": np.array([(1, 2.5)], [("a", "i2"), ("b", "f8")]),
    "objects": np.array([{"a": 1}, None]),
    "bfloat16": GRID.astype(ml_dtypes.bfloat16),
    "masked": np.ma.masked_less(GRID, 3),
    "records": np.rec.array([(1, 2.5)], [("a", "i2"), ("b", "f8")]),
}
SCALARS = [np.float32(1.5), np.bool_(True), np.uint64(2**63), np.str_("a"), np.datetime64(1, "s")]


@pytest.mark.parametrize("loads", [gpupickle.loads, pickle.loads])
@pytest.mark.parametrize("value", [*ARRAYS.values(), *SCALARS], ids=[*ARRAYS, *map(repr, SCALARS)])
def test_round_trip(value, loads):
    loaded = loads(gpupickle.dumps(value))
    assert (type(loaded), loaded.dtype, loaded.shape) == (type(value), value.dtype, value.shape)
    assert loaded.tolist() == value.tolist()
    assert np.isscalar(value) or loaded.flags.writeable


def test_only_public_names_are_written():
    plain = [value for value in ARRAYS.values() if type(value) is np.ndarray]
    data = gpupickle.dumps([plain, SCALARS])
    texts = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("numpy")} == {"numpy"}
    assert not texts & {"getattr", "partial", "eval", "loads"}


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("name", ARRAYS)
def test_a_plain_pickle_loads_writable(name, protocol):
    array = ARRAYS[name].copy()
    array.flags.writeable = False
    loaded = gpupickle.loads(pickle.dumps(array, protocol))
    assert loaded.tolist() == array.tolist() and loaded.flags.writeable


@pytest.mark.parametrize("package", [b"numpy.core", b"numpy._core"])
def test_module_names_of_either_numpy_load(package):
    data = pickle.dumps([GRID, np.float32(2)], 0).replace(b"numpy._core", package)
    assert [value.tolist() for value in gpupickle.loads(data)] == [GRID.tolist(), 2]


@pytest.mark.parametrize("name", releases.names("numpy-*"))
@pytest.mark.parametrize("load", [gpupickle.loads, releases.load_safely])
def test_a_generator_of_numpy_1_or_2_goes_on_with_the_same_numbers(name, load):
    for case, data, answer in releases.cases(name):
        assert answer_of(load(data)).tolist() == pytest.approx(answer), case
