"""Saves on mounts that refuse something. The refusals are imitated, at the system call."""

import errno
import io
import os
import platform
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import gpupickle
from gpupickle.files import atomic, disk
from tests.support.workers import script

LARGE = np.arange(3 << 20)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_keeping_mounts", set())
    return tmp_path / "model.pkl"


@pytest.fixture
def refuse(monkeypatch):
    def refuse(code, *calls):
        for call in calls:
            monkeypatch.setattr(os, call, mock.Mock(side_effect=OSError(code, os.strerror(code))))

    return refuse


def warnings_of(path, *objects):
    """Save each object to `path`, and return the warnings that this gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for obj in objects:
            gpupickle.dump(obj, path)
    return caught


def kept_file(raised):
    return Path(str(raised.value).partition("The new file is ")[2].partition(". ")[0])


@pytest.mark.parametrize("exists", [False, True], ids=["new", "overwritten"])
@pytest.mark.parametrize("code", ["ENOSYS", "EOPNOTSUPP", "EBUSY", "EXDEV"])
def test_without_rename_the_file_is_copied_with_one_warning(path, refuse, code, exists):
    if exists:
        gpupickle.dump(np.zeros(4 << 20), path)
    refuse(getattr(errno, code), "replace", "rename")
    [warning] = warnings_of(path, "first", LARGE)
    assert "not atomic" in str(warning.message)
    assert warning.filename == __file__
    assert path.read_bytes() == gpupickle.dumps(LARGE)
    assert list(path.parent.iterdir()) == [path]


def test_a_warning_that_is_an_error_comes_after_the_save(path, refuse):
    refuse(errno.ENOSYS, "replace")
    with pytest.raises(gpupickle.GPUPickleWarning):
        gpupickle.dump("new", path)
    assert gpupickle.load(path) == "new"


def test_a_mount_that_cannot_delete_gets_only_one_temporary_file(path, refuse, monkeypatch):
    (elsewhere := path.parent / "elsewhere").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(elsewhere))
    refuse(errno.ENOSYS, "replace")
    refuse(errno.EPERM, "unlink")
    warnings_of(path, "first", "second")
    warnings_of(path.with_name("other.pkl"), "third")
    assert gpupickle.load(path) == "second"
    assert gpupickle.load(path.with_name("other.pkl")) == "third"
    assert len(list(path.parent.glob("*.tmp"))) == 1
    assert [file.stat().st_mode & 0o077 for file in elsewhere.glob("*.tmp")] == [0]


def test_a_writable_file_in_a_read_only_folder(path, refuse, monkeypatch):
    new_file = disk.NewFile

    def create(name, *options):
        if Path(name).parent == path.parent:
            raise OSError(errno.EROFS, "Read-only file system")
        return new_file(name, *options)

    gpupickle.dump("old", path)
    monkeypatch.setattr(disk, "NewFile", create)
    refuse(errno.EXDEV, "replace")
    assert len(warnings_of(path, "new")) == 1
    assert gpupickle.load(path) == "new"
    with pytest.raises(OSError, match=r"Read-only.*other\.pkl'"):
        gpupickle.dump("new", path.with_name("other.pkl"))


def test_without_fsync_the_file_is_replaced_with_one_warning(path, refuse):
    refuse(errno.EINVAL, "fsync")
    [warning] = warnings_of(path, 1, 2, 3)
    assert "cannot sync" in str(warning.message)
    assert gpupickle.load(path) == 3


def test_a_sync_that_fails_leaves_the_old_file(path, refuse):
    gpupickle.dump("old", path)
    refuse(errno.EIO, "fsync")
    with pytest.raises(OSError, match="Input/output"):
        gpupickle.dump("new", path)
    assert gpupickle.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_a_finished_file_that_cannot_be_put_in_place_is_kept(path, refuse, monkeypatch):
    gpupickle.dump("old", path)
    refuse(errno.EIO, "replace")
    with pytest.raises(OSError, match="could not be replaced") as raised:
        gpupickle.dump("new", path)
    monkeypatch.undo()
    os.utime(kept_file(raised), (0, 0))
    gpupickle.dump("other", path.with_name("other.pkl"))
    assert gpupickle.load(path) == "old"
    assert gpupickle.load(kept_file(raised)) == "new"


def test_a_finished_file_outlives_a_copy_that_fails(path, refuse, monkeypatch):
    refuse(errno.ENOSYS, "replace")
    monkeypatch.setattr("shutil.copyfileobj", mock.Mock(side_effect=OSError(errno.ENOSPC, "Full")))
    with pytest.raises(OSError, match="Full") as raised:
        gpupickle.dump("new", path)
    assert gpupickle.load(kept_file(raised)) == "new"


def convert(value, path):
    source = io.BytesIO(gpupickle.dumps({name: np.full(1, value) for name in "ab"}))
    gpupickle.convert(source, path, max_shard_size=8, force=True)


@pytest.mark.filterwarnings("ignore:.*not atomic")
@pytest.mark.parametrize("calls", [["link"], ["link", "replace"]], ids=["link", "rename"])
def test_without_hard_links_shards_are_still_replaced(tmp_path, refuse, calls):
    convert(0, target := tmp_path / "model.safetensors")
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    refuse(errno.ENOSYS, *calls)
    for value in 1, 2, 3:
        convert(value, target)
        arrays = gpupickle.weights(tmp_path)
        assert arrays["a"] == arrays["b"] == value
        assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600] * 3


def test_shards_outlive_a_copy_of_their_index_that_fails(tmp_path, monkeypatch):
    def replace(source, target, replace=os.replace):
        if target.endswith(".json"):
            raise OSError(errno.EBUSY, "Busy")
        replace(source, target)

    convert(0, target := tmp_path / "model.safetensors")
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr("shutil.copyfileobj", mock.Mock(side_effect=OSError(errno.ENOSPC, "Full")))
    with pytest.raises(OSError, match="Full") as raised:
        convert(1, target)
    kept_file(raised).rename(f"{target}.index.json")
    arrays = gpupickle.weights(tmp_path)
    assert arrays["a"] == arrays["b"] == 1


def test_a_file_that_is_held_for_a_moment_is_still_replaced_atomically(path, monkeypatch):
    held = [PermissionError(errno.EACCES, "Access is denied"), mock.DEFAULT]
    monkeypatch.setattr(os, "replace", mock.Mock(wraps=os.replace, side_effect=held))
    assert warnings_of(path, "new") == []
    assert gpupickle.load(path) == "new"


@pytest.mark.skipif(sys.platform != "linux", reason="imitates Windows by way of /proc")
@pytest.mark.parametrize("code", [errno.EACCES, errno.EBUSY], ids=["Windows", "bind mount"])
def test_a_mapped_file_is_not_written_over(path, monkeypatch, code):
    def replace(source, target, replace=os.replace):
        if target == str(path):
            raise OSError(code, os.strerror(code))
        replace(source, target)

    gpupickle.dump(LARGE, path)
    mapped = gpupickle.load(path, mmap=True)
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match="mmap=True") as raised:
        gpupickle.dump(mapped + 1, path)
    assert np.array_equal(mapped, LARGE)
    assert np.array_equal(gpupickle.load(kept_file(raised)), LARGE + 1)
    assert not kept_file(raised).name.startswith(".")


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EOPNOTSUPP, errno.ESPIPE])
def test_a_mount_that_refuses_a_write_out_of_order(path, monkeypatch, code):
    def pwrite(descriptor, data, position):
        if position > 8 << 20:
            raise OSError(code, os.strerror(code))
        return os.pwritev(descriptor, [b"x" * len(data)], position)

    if not hasattr(os, "pwrite"):
        pytest.skip("every write here is in order")
    monkeypatch.setattr(os, "pwrite", pwrite)
    gpupickle.dump(LARGE, path)
    assert path.read_bytes() == gpupickle.dumps(LARGE)


# A seccomp filter makes fallocate fail as it does on NFS 3 and most FUSE mounts, and makes any
# positioned write an input/output error.
WITHOUT_FALLOCATE = """
import ctypes, errno, struct, sys, numpy, gpupickle
LOAD, JUMP_IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
steps = [(LOAD, 0, 0, 0)]
for call, code in (285, errno.EOPNOTSUPP), (18, errno.EIO):
    steps += (JUMP_IF_EQUAL, 0, 1, call), (RETURN, 0, 0, FAIL | code)
steps.append((RETURN, 0, 0, ALLOW))
table = numpy.array(steps, "u2, u1, u1, u4")
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0
assert prctl(22, word(2), struct.pack("HP", len(table), table.ctypes.data)) == 0
gpupickle.dump(numpy.arange(3 << 20), sys.argv[1])
print(open("/proc/self/io").read().partition("syscw:")[2].split()[0])
"""


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="names calls by number"
)
def test_a_mount_that_cannot_reserve_gets_few_writes_and_in_order(path):
    writes = int(script(WITHOUT_FALLOCATE, path).stdout)
    assert writes < 1000
    assert np.array_equal(gpupickle.load(path), LARGE)


@pytest.mark.parametrize("fsync", [False, True])
def test_only_a_file_that_will_be_synced_starts_for_the_disk_early(path, monkeypatch, fsync):
    if disk._LIBC is None:
        pytest.skip("needs Linux")
    monkeypatch.setattr(disk, "_LIBC", libc := mock.Mock(wraps=disk._LIBC))
    gpupickle.dump(LARGE, path, fsync=fsync)
    sent = sum(call.args[2].value for call in libc.sync_file_range.mock_calls)
    assert sent / LARGE.nbytes == pytest.approx(float(fsync), abs=0.1)
