"""A load imports the readers that its file needs, and no others."""

import pickle

import pytest
import torch

import gpupickle
from tests.support.workers import script

LOAD = "import sys, gpupickle; gpupickle.load(sys.argv[1]); print(*sys.modules)"
READERS = {"native", "pickles", "archives", "members", "array_files", "hdf5", "folder_kinds"}


@pytest.mark.parametrize(
    ("dumps", "obj", "reader"),
    [(gpupickle.dumps, torch.nn.Linear(2, 2), "native"), (pickle.dumps, [1], "pickles")],
)
def test_only_the_reader_of_the_file_is_imported(tmp_path, dumps, obj, reader):
    (path := tmp_path / "model").write_bytes(dumps(obj))
    modules = script(LOAD, path).stdout.split()
    assert {name for name in READERS if f"gpupickle.loading.{name}" in modules} == {reader}


def test_a_state_dict_needs_neither_the_opcode_loop_nor_the_rules_for_models(tmp_path):
    gpupickle.dump(torch.nn.Linear(2, 2).state_dict(), path := tmp_path / "weights")
    modules = {name.removeprefix("gpupickle.") for name in script(LOAD, path).stdout.split()}
    assert "backends.torch.storage" in modules
    assert not modules & {"backends.torch.rules", "backends.numpy", "unpickling.loop", "files.disk"}
    assert not modules & {"unpickling.follow", "loading.folder", "arrays.lazy"}
