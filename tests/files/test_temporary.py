"""What killed saves leave is removed by later saves, and nothing else is."""

import os
import time

import pytest

import gpupickle
from gpupickle.files import atomic
from tests.support.workers import script

KILLED = """
import os, sys, gpupickle
os.replace = lambda *paths: os._exit(1)
gpupickle.dump("lost", sys.argv[1])
"""
HOUR = 60 * 60
ANOTHER_MACHINES = ".step-1.pkl.gpupickle-00000000-999999999-0123456789ab.tmp"


def test_a_killed_saves_file_goes_with_the_next_save_to_its_folder(tmp_path):
    script(KILLED, tmp_path / "step-1.pkl", check=False)
    assert len(os.listdir(tmp_path)) == 1
    gpupickle.dump(2, tmp_path / "step-2.pkl")
    assert os.listdir(tmp_path) == ["step-2.pkl"]


@pytest.mark.parametrize(
    ("name", "hours", "stays"),
    [
        pytest.param(atomic.temporary_name("step-1.pkl"), 1, True, id="a live process's"),
        pytest.param(ANOTHER_MACHINES, 23, True, id="another machine's"),
        pytest.param(ANOTHER_MACHINES, 25, False, id="another machine's, old"),
        pytest.param(".notes.txt.0123456789ab.tmp", 1000, True, id="another program's"),
        pytest.param("model.pkl.tmp", 1000, True, id="the user's"),
    ],
)
def test_which_files_stay(tmp_path, name, hours, stays):
    (file := tmp_path / name).touch()
    os.utime(file, (time.time() - hours * HOUR,) * 2)
    gpupickle.dump(1, tmp_path / "model.pkl")
    assert file.exists() == stays
