"""fsspec URLs that need no server."""

import datetime
import importlib
import itertools
import os
import stat
import uuid
import zipfile

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

import gpupickle
from gpupickle.files import atomic
from tests.support.interrupts import is_interrupted

MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def folder():
    return f"/{uuid.uuid4().hex}"


@pytest.mark.parametrize(
    "name", ["b*.pkl", "b?.pkl", "b[1].pkl", "run[lr=0.1]/model.pkl", "b1.pkl::best"]
)
def test_a_name_is_not_a_pattern(folder, name):
    gpupickle.dump("neighbour", f"memory://{folder}/b1.pkl")
    for value in 1, 2:
        gpupickle.dump(value, f"memory://{folder}/{name}")
    assert gpupickle.load(f"memory://{folder}/{name}") == 2
    assert gpupickle.load(f"memory://{folder}/b1.pkl") == "neighbour"
    assert len(MEMORY.find(folder)) == 2


@pytest.mark.parametrize("scheme", ["memory", "file"])
@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_does_not_give_the_file_that_was_replaced(tmp_path, cache, scheme):
    url = f"{cache}::{scheme}://{tmp_path}/model.pkl"
    for value in 1, 2:
        gpupickle.dump(value, url)
        assert gpupickle.load(url) == value
    assert len(fsspec.filesystem(scheme).find(str(tmp_path))) == 1


@pytest.mark.parametrize("scheme", ["memory", "file"])
def test_a_folder_is_refused(tmp_path, scheme):
    (system := fsspec.filesystem(scheme)).mkdir(f"{tmp_path}/out")
    with pytest.raises(IsADirectoryError):
        gpupickle.dump(1, f"{scheme}://{tmp_path}/out")
    assert system.find(str(tmp_path)) == []


def test_a_file_url_keeps_modes_and_symlinks(tmp_path):
    gpupickle.dump(1, f"file://{tmp_path}/target")
    (target := tmp_path / "target").chmod(0o640)
    (link := tmp_path / "link").symlink_to(target)
    gpupickle.dump(2, f"file://{link}")
    assert link.is_symlink()
    assert gpupickle.load(f"file://{target}") == 2
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_a_file_url_makes_its_folder_when_asked_to(tmp_path):
    gpupickle.dump(1, f"file://{tmp_path}/new/model.pkl", storage_options={"auto_mkdir": True})
    assert os.listdir(tmp_path / "new") == ["model.pkl"]


def test_a_file_in_an_archive_is_reached_by_a_chain(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("model.pkl", gpupickle.dumps(1))
    for outer in path, f"file://{path}":
        assert gpupickle.load(f"zip://model.pkl::{outer}") == 1


def test_ctrl_c_at_each_step_of_a_save_leaves_only_a_whole_file(folder):
    url, found = f"memory://{folder}/model.pkl", set()
    for moment in itertools.count():
        gpupickle.dump("old", url)
        if not is_interrupted(lambda: gpupickle.dump("new", url), moment, package=atomic.__name__):
            break
        assert MEMORY.find(folder) == [f"{folder}/model.pkl"]
        found.add(gpupickle.load(url))
    assert found == {"old", "new"}


def test_ctrl_c_in_the_middle_of_a_move_by_copying_leaves_a_whole_file(folder, monkeypatch):
    def copy_half(system, source, target, **options):
        monkeypatch.undo()
        system.pipe_file(target, system.cat_file(source)[:5])
        raise KeyboardInterrupt

    gpupickle.dump("old", url := f"memory://{folder}/model.pkl")
    monkeypatch.setattr(type(MEMORY), "cp_file", copy_half)
    with pytest.raises(KeyboardInterrupt):
        gpupickle.dump("new", url)
    assert gpupickle.load(url) == "new"
    assert MEMORY.find(folder) == [f"{folder}/model.pkl"]


class ZonalFile(MemoryFile):
    """As gcsfs's class of this name: it ends the old object at its first write, and has no undo."""

    def write(self, data):
        self.fs.store[self.path] = self
        return super().write(data)

    closed = False


class ZonalBucket(MemoryFileSystem):
    protocol = "gs"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))

    def _open(self, path, mode, **options):
        return ZonalFile(self, path)

    def mv_file(self, source, target):
        self.store[target] = self.store.pop(source)


def test_a_failed_save_to_a_zonal_bucket_leaves_the_old_object(folder, monkeypatch):
    monkeypatch.setitem(importlib.import_module("fsspec.registry")._registry, "gs", ZonalBucket)
    gpupickle.dump("old", url := f"gs:/{folder}/model.pkl")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("gpupickle.format.framing.trailer", lambda *_: 1 / 0)
        gpupickle.dump(np.ones(9999), url)
    assert gpupickle.load(url) == "old"
    assert MEMORY.find(folder) == [f"{folder}/model.pkl"]


def grow_old(path):
    MEMORY.store[path].modified -= datetime.timedelta(days=2)


def test_an_old_temporary_file_is_removed(folder):
    MEMORY.touch(left := f"{folder}/{atomic.temporary_name('step-1.pkl')}")
    grow_old(left)
    gpupickle.dump(2, f"memory://{folder}/step-2.pkl")
    assert MEMORY.find(folder) == [f"{folder}/step-2.pkl"]


def test_a_finished_file_that_cannot_be_moved_is_kept(folder, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="The new file") as raised:
        patch.setattr(type(MEMORY), "mv", lambda *paths: 1 / 0)
        gpupickle.dump(np.ones(3), f"memory://{folder}/model.pkl")
    grow_old(kept := str(raised.value).split()[-1])
    gpupickle.dump(2, f"memory://{folder}/other.pkl")
    assert gpupickle.load(f"memory://{kept}").tolist() == [1, 1, 1]
