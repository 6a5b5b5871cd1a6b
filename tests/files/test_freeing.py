"""A replaced file is freed after the save, and nothing keeps it."""

import contextlib
import errno
import itertools
import os
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

import gpupickle
from gpupickle.files import freeing, temporary
from tests.support.interrupts import is_interrupted

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds the old file")


def make_large(path):
    with open(path, "wb") as file:
        file.truncate(16 << 20)
    return path


def held_in(folder):
    """The files of a folder that this process has open."""
    names = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.append(link.readlink())
    return [name.name for name in names if name.parent == folder]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "major", lambda _: 8)  # the temporary folder may be on no real disk
    yield make_large(tmp_path / "model")
    freeing.wait_until_freed()


@pytest.fixture
def slow_disk(monkeypatch):
    """A file is freed only a little after this event is set."""
    may_free, run = threading.Event(), freeing._Closer.run

    def run_later(thread):
        may_free.wait(30)
        time.sleep(0.1)
        run(thread)

    monkeypatch.setattr(freeing._Closer, "run", run_later)
    yield may_free
    may_free.set()


@pytest.mark.parametrize("fsync", [None, False])
def test_a_save_returns_before_the_old_file_is_freed(path, slow_disk, fsync):
    gpupickle.dump("new", path, fsync=fsync)
    assert held_in(path.parent) == ["model (deleted)"]
    assert gpupickle.load(path) == "new" and list(path.parent.iterdir()) == [path]
    slow_disk.set()
    freeing.wait_until_freed()
    assert held_in(path.parent) == []


def test_the_next_save_has_the_space_before_it_writes(path, slow_disk, monkeypatch):
    gpupickle.dump("new", path)
    held, name_for = [], temporary.name_for

    def look_first(target):
        held.append(held_in(path.parent))
        return name_for(target)

    monkeypatch.setattr(temporary, "name_for", look_first)
    slow_disk.set()
    gpupickle.dump("other", path.with_name("other"))
    assert held == [[]]


def test_a_fork_neither_waits_for_the_old_file_nor_keeps_it(path, slow_disk):
    gpupickle.dump("new", path)
    if not (child := os.fork()):
        os._exit(len(held_in(path.parent)))
    assert os.waitpid(child, 0)[1] == 0
    assert held_in(path.parent) == ["model (deleted)"]


def test_a_file_on_a_network_mount_is_not_held(path, slow_disk, monkeypatch):
    monkeypatch.setattr(os, "major", lambda _: 0)
    gpupickle.dump("new", path)
    assert held_in(path.parent) == []


def test_a_small_file_is_freed_at_once(path, slow_disk):
    path.write_bytes(b"small")
    gpupickle.dump("new", path)
    assert held_in(path.parent) == []


def test_with_no_thread_to_be_had_the_save_frees_the_file(path, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError))
    gpupickle.dump("new", path)
    assert held_in(path.parent) == [] and gpupickle.load(path) == "new"


def test_a_failed_rename_lets_go_of_the_old_file_and_keeps_it(path, monkeypatch):
    old = path.read_bytes()
    monkeypatch.setattr(os, "replace", mock.Mock(side_effect=OSError(errno.EIO, "I/O error")))
    with pytest.raises(OSError, match="could not be replaced"):
        gpupickle.dump("new", path)
    assert held_in(path.parent) == [] and path.read_bytes() == old


def test_ctrl_c_at_each_line_lets_go_of_the_old_file(path):
    def save():
        gpupickle.dump("new", path, fsync=False)

    for moment in itertools.count():
        make_large(path)
        if not is_interrupted(save, moment, package=freeing.__name__):
            break
        freeing.wait_until_freed()
        assert held_in(path.parent) == [] and list(path.parent.iterdir()) == [path]
    assert moment > 5
