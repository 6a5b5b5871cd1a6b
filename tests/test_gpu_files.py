"""Files that were written on a physical GPU, beside what their runs went on to predict there."""

import json
import pickle

import joblib
import numpy as np
import pytest

import gpupickle
from tests.hardware import runs
from tests.support.workers import ROOT

FOLDER = ROOT / "tests" / "data" / "gpu"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def assert_goes_on(name, run):
    np.testing.assert_allclose(runs.future(run)[:, :4], EXPECTED[name], atol=2e-4)


@pytest.mark.parametrize("name", EXPECTED)
def test_load_gives_a_run_that_goes_on_without_a_gpu(no_gpu, name):
    no_gpu(lambda: assert_goes_on(name, gpupickle.load(FOLDER / name)))


@pytest.mark.parametrize("name", [n for n in EXPECTED if "dump" in n or "Portable" in n])
def test_so_does_the_bare_loader_of_what_is_portable(no_gpu, name):
    load = joblib.load if name.endswith("joblib") else lambda path: pickle.loads(path.read_bytes())
    no_gpu(lambda: assert_goes_on(name, load(FOLDER / name)))


@pytest.mark.parametrize("name", EXPECTED)
def test_so_does_bare_pickle_after_convert(no_gpu, no_frameworks, tmp_path, name):
    no_frameworks(gpupickle.convert, FOLDER / name, tmp_path / "new.pkl")
    no_gpu(lambda: assert_goes_on(name, pickle.loads((tmp_path / "new.pkl").read_bytes())))


def test_cudnns_weights_are_read_from_their_flat_buffer_with_no_framework(no_frameworks):
    expected = gpupickle.load(FOLDER / "Torch.dump").model.state_dict()
    for saver in "dump", "pickle", "torch":
        found = no_frameworks(gpupickle.weights, FOLDER / f"Torch.{saver}")
        assert all(np.array_equal(found[f"model.{key}"], expected[key]) for key in expected)


@pytest.mark.parametrize("name", ["Torch.dump", "Torch.pickle", "PortableTorch.pickle"])
def test_cudnns_weights_stay_in_one_buffer(name):
    weights = gpupickle.load(FOLDER / name).model.rnn.parameters()
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == 1
