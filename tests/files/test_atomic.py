"""A failed save leaves the old file whole."""

import errno
import fcntl
import gc
import itertools
import os
import random
import signal
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import gpupickle
from tests.support.interrupts import is_interrupted, keeping_interrupts
from tests.support.workers import script

SAVE_FOR_EVER = """
import sys, numpy, gpupickle
array = numpy.empty(4 << 20)
try:
    for epoch in range(1, 10**6):
        array[:] = epoch
        gpupickle.dump({"epoch": epoch, "w": array}, sys.argv[1], fsync=False)
        if epoch == 1:
            print(flush=True)
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "Ctrl-C"])
def test_a_save_stopped_at_any_moment_leaves_a_whole_file(tmp_path, how):
    path, moments = tmp_path / "checkpoint", random.Random(0)

    def allow_ctrl_c():  # a shell makes the jobs that it starts in the background ignore it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    for _ in range(8):
        command = [sys.executable, "-c", SAVE_FOR_EVER, path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=allow_ctrl_c) as saver:
            saver.stdout.readline()
            time.sleep(moments.uniform(0, 0.1))
            saver.send_signal(how)
            try:
                saver.wait(20)
            except subprocess.TimeoutExpired:  # Python drops a Ctrl-C that comes in a finalizer
                saver.send_signal(how)
        loaded = gpupickle.load(path)
        assert (loaded["w"] == loaded["epoch"]).all()
    assert how == signal.SIGKILL or list(tmp_path.iterdir()) == [path], saver.returncode


@pytest.mark.parametrize("scheme", ["", "file://"], ids=["path", "URL"])
@pytest.mark.parametrize(
    ("step", "package"), [("line", "gpupickle.files"), ("call", "contextlib")], ids=["line", "with"]
)
def test_ctrl_c_at_each_step_of_a_save_leaves_only_a_whole_file(tmp_path, scheme, step, package):
    if scheme:
        pytest.importorskip("fsspec")
    path, found = tmp_path / "checkpoint", set()
    with keeping_interrupts(lambda: gpupickle.dump("new", f"{scheme}{path}", fsync=False)) as save:
        save()  # so that the imports are done
        for moment in itertools.count():
            gpupickle.dump("old", path, fsync=False)
            if not is_interrupted(save, moment, step, package):
                break
            assert list(tmp_path.iterdir()) == [path] and gc.isenabled()
            found.add(gpupickle.load(path))
    assert found == {"old", "new"}


@pytest.mark.parametrize("compress", [None, "gzip"])
def test_a_full_disk_is_reported_and_leaves_nothing(tmp_path, compress):
    source = f"""
import resource, sys, numpy, gpupickle
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
gpupickle.dump(numpy.random.rand(1 << 20), sys.argv[1], compress={compress!r})
"""
    gpupickle.dump("old", path := tmp_path / "checkpoint")
    assert "File too large" in script(source, path, check=False).stderr
    assert gpupickle.load(path) == "old" and list(tmp_path.iterdir()) == [path]


def test_an_error_in_a_reducer_leaves_nothing(tmp_path):
    class Fails:
        def __reduce__(self):
            raise KeyboardInterrupt

    gpupickle.dump("old", path := tmp_path / "checkpoint")
    with pytest.raises(KeyboardInterrupt):
        gpupickle.dump([np.ones(3), Fails()], path)
    assert gpupickle.load(path) == "old" and list(tmp_path.iterdir()) == [path]


def test_writers_and_readers_of_one_path_see_only_whole_files(tmp_path):
    def work(number):
        gpupickle.dump(np.full(1 << 20, number), path, fsync=False)
        return len(np.unique(gpupickle.load(path)))

    path = tmp_path / "checkpoint"
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(24))) == {1}
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_taken_during_training_verifies(tmp_path):
    weights, stop = np.zeros(4 << 20), threading.Event()

    def train():
        while not stop.is_set():
            np.add(weights, 1, out=weights)

    (trainer := threading.Thread(target=train)).start()
    try:
        for _ in range(5):
            gpupickle.dump(weights, tmp_path / "file", fsync=False)
            assert gpupickle.verify(tmp_path / "file") == ["xxh3"]
    finally:
        stop.set()
        trainer.join()


def test_permissions_and_symlinks_survive(tmp_path):
    gpupickle.dump(1, target := tmp_path / "target")
    target.chmod(0o640)
    (link := tmp_path / "link").symlink_to(target)
    gpupickle.dump(2, link)
    assert link.is_symlink() and gpupickle.load(target) == 2
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_a_fifo_and_standard_output_are_written_to(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(gpupickle.load, fifo)
        gpupickle.dump([1, 2], fifo)
    assert reading.result() == [1, 2] and fifo.is_fifo()

    command = [sys.executable, "-c", "import gpupickle; gpupickle.dump([3], '/dev/stdout')"]
    with open(tmp_path / "out", "w+b") as redirected:
        subprocess.run(command, stdout=redirected, check=True)
        redirected.seek(0)
        assert (
            gpupickle.load(redirected) == gpupickle.loads(subprocess.check_output(command)) == [3]
        )


@pytest.mark.parametrize(
    ("fsync", "exists", "syncs"),
    [(None, False, 0), (None, True, 2), (True, False, 2), (False, True, 0)],
)
def test_the_file_and_its_folder_are_synced_when_one_is_replaced(
    tmp_path, monkeypatch, fsync, exists, syncs
):
    calls = []
    if exists:
        (tmp_path / "file").touch()
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "fsync", calls.append)
    gpupickle.dump(1, tmp_path / "file", fsync=fsync)
    assert len(calls) == syncs


@pytest.mark.parametrize(
    ("refusal", "plain"), [(None, 0), (OSError(errno.ENOTSUP, ""), 3)], ids=["drive", "network"]
)
def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch, refusal, plain):
    gpupickle.dump(1, path := tmp_path / "file")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control := mock.Mock(side_effect=refusal))
    monkeypatch.setattr(os, "fsync", fsync := mock.Mock())
    gpupickle.dump(2, path)
    with path.open("wb") as file:
        gpupickle.dump(3, file, fsync=True)
    assert [call.args[1] for call in control.mock_calls] == [51] * 3
    assert fsync.call_count == plain
