"""The names of ours that a file may contain, as docs/format.rst lists them."""

import pickle
import re
import warnings

import pytest

import gpupickle
from gpupickle import LoadError, dump, load
from gpupickle.interop.transport import pack
from tests.support.savers import torch_saved
from tests.support.workers import ROOT

MODULES = re.compile(rb"gpupickle\.[a-z_.]*[a-z]")
FROZEN = {b"gpupickle.stored", b"gpupickle.mixin"}
STORED_FILES = [
    path
    for pattern in ("gpu/*.pkl", "gpu/*.pt", "cupy/*.pkl", "theano-chainer/*.pkl", "seeds/*")
    for path in sorted((ROOT / "tests" / "data").glob(pattern))
]


def modules_in(data):
    return set(MODULES.findall(data))


def test_stored_code_names_no_internal_module():
    class Net(gpupickle.PortableNet):
        def save(self, path):
            gpupickle.dump(self.files, path)  # cloudpickle takes these for submodules
            dump(self.objects, path)

        @staticmethod
        def restore(path):
            try:
                return load(path)
            except LoadError:
                return None

    assert modules_in(gpupickle.dumps(Net())) == {*FROZEN, b"gpupickle.dump"}


@pytest.mark.parametrize("dumps", [pickle.dumps, gpupickle.dumps])
def test_a_public_name_is_stored_by_the_package(dumps):
    values = [getattr(gpupickle, name) for name in gpupickle.__all__]
    assert modules_in(dumps(values)) == {b"gpupickle.mixin"}
    assert gpupickle.loads(dumps(values)) == values


def test_what_travels_through_a_cluster():
    import torch

    assert modules_in(pickle.dumps(pack(torch.ones(1), ()))) == {b"gpupickle.stored"}


def test_a_torch_file_that_is_saved_again_without_torch_keeps_torchs_names(no_frameworks):
    import torch

    from tests import models

    data = torch_saved({"run": models.trained(), "kind": torch.nn.Parameter})
    again = no_frameworks(lambda: gpupickle.dumps(gpupickle.loads(data, missing="stub")))
    assert not modules_in(again)
    assert (
        gpupickle.loads(
            again,
            missing="stub",
            rename={"tests": "absent", "torch.nn.modules": "absent", "torch.optim": "absent"},
        )["kind"]
        is torch.nn.Parameter
    )


@pytest.mark.slow
def test_no_stored_file_gains_an_internal_name_when_it_is_saved_again(no_frameworks, tmp_path):
    def names_after(path):
        gpupickle.convert(path, tmp_path / "new.pkl", force=True)
        loaded = gpupickle.load(path, missing="stub")
        return set(MODULES.findall((tmp_path / "new.pkl").read_bytes() + gpupickle.dumps(loaded)))

    def all_names():
        warnings.simplefilter("ignore")
        return {path.name: names_after(path) - FROZEN for path in STORED_FILES}

    found = no_frameworks(all_names)
    assert len(found) > 30
    assert not {name: names for name, names in found.items() if names}
