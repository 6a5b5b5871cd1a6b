"""Files of several pickles, which share a memo if one `Pickler` wrote them."""

import gzip
import io
import pickle
import warnings

import joblib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpupickle

LOG = [{"epoch": 1, "loss": 0.5}, {"name": "x", "tag": "y", "epoch": 2, "loss": 0.25}]


def written(objects, protocol=4, *, one_pickler=True):
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol)
    for obj in objects:
        (pickler if one_pickler else pickle.Pickler(file, protocol)).dump(obj)
    return file.getvalue()


def read(file, count):
    unpickler = gpupickle.Unpickler(file)
    return [unpickler.load() for _ in range(count)]


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("one_pickler", [True, False])
def test_a_log_is_read_and_converted(tmp_path, protocol, one_pickler):
    data = written(LOG, protocol, one_pickler=one_pickler)
    assert read(io.BytesIO(data), 2) == LOG
    assert read(gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data))), 2) == LOG
    gpupickle.convert(io.BytesIO(data), tmp_path / "new.pkl")
    with open(tmp_path / "new.pkl", "rb") as file:
        assert read(file, 2) == LOG


def test_separate_joblib_files_in_one_stream_are_read():
    file = io.BytesIO()
    for number in range(3):
        joblib.dump({"w": np.full(2, number)}, file)
    loaded = read(gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(file.getvalue()))), 3)
    assert [each["w"].tolist() for each in loaded] == [[0, 0], [1, 1], [2, 2]]


def test_what_could_be_either_is_read_as_pickle_does_and_is_not_converted(tmp_path):
    data = written(objects := [["first"], ["second", "first"]])
    assert read(io.BytesIO(data), 2) == objects
    with pytest.raises(gpupickle.LoadError, match="written by one Pickler"):
        gpupickle.convert(io.BytesIO(data), tmp_path / "new.pkl")


WORDS = st.sampled_from(["epoch", "loss", "name", "tag", "a"])
RECORDS = st.recursive(
    WORDS | st.integers(0, 9) | st.just(1j),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(RECORDS, min_size=2, max_size=4))
def test_an_unpickler_reads_whatever_one_pickler_wrote(objects):
    with warnings.catch_warnings(action="error"):
        assert read(io.BytesIO(written(objects)), len(objects)) == objects
