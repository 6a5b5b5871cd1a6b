"""Loaded arrays lie side by side, and yet each lives and dies on its own."""

import gc
import mmap
import pickle
import re
import sys

import numpy as np
import pytest

import gpupickle
from gpupickle.arrays.allocate import _Pace
from gpupickle.arrays.memory import address_of
from tests.support.workers import fresh, script

MIB = 1 << 20
SIZES = [100_001, 3 * MIB + 7, 65_536, 70_000, 5 * MIB, 90_003]


def saved():
    return gpupickle.dumps([np.full(n, i + 1, np.uint8) for i, n in enumerate(SIZES)])


@pytest.mark.parametrize("kept", range(len(SIZES)))
@pytest.mark.parametrize("view", [np.ravel, memoryview, np.frombuffer, lambda a: a.view(np.matrix)])
def test_any_view_outlives_its_array_and_the_neighbours(kept, view):
    array = gpupickle.loads(saved())[kept]
    assert address_of(array) % 64 == 0
    survivor = view(array[: array.size // 8 * 8])
    del array
    gc.collect()
    assert set(survivor.tobytes()) == {kept + 1}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_array_does_not_keep_the_others_memory():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * 4096

    def run():
        arrays = gpupickle.loads(gpupickle.dumps([np.ones(MIB, np.uint8) for _ in range(100)]))
        before = resident()
        del arrays[1:]
        return before - resident(), int(arrays[0].sum())

    freed, total = fresh(run)
    assert freed > 90 * MIB and total == MIB


def test_an_exit_handler_can_still_save_them(tmp_path):
    (tmp_path / "in").write_bytes(saved())
    source = """
import atexit, sys
atexit.register(lambda: gpupickle.dump(arrays, sys.argv[2]))
import gpupickle
arrays = gpupickle.load(sys.argv[1])
"""
    script(source, tmp_path / "in", tmp_path / "out")
    again = pickle.loads((tmp_path / "out").read_bytes())
    assert [set(array.tobytes()) for array in again] == [{i + 1} for i in range(len(SIZES))]


def advice_for(array):
    with open("/proc/self/smaps") as file:
        regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", file.read(), re.M | re.S)
    (flags,) = (f for low, high, f in regions if int(low, 16) <= address_of(array) < int(high, 16))
    return {"hg", "nh"} & set(flags.split())


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(
    ("milliseconds", "prefers_huge"),
    [
        ([0.1] * 9, True),
        ([4, 4, 0.1, 4, 4], True),
        ([4, 4, 4], False),
        ([4, 4, 4, 2, 2, 2, 2], False),
        ([4, 4, 4, 6, 6, 6], True),
        ([4, 4, 4, 6, 6, 6, 4, 4, 4], True),
    ],
)
def test_the_faster_size_of_page_is_preferred(clock, milliseconds, prefers_huge):
    pace = _Pace()
    for each in milliseconds:
        pace.note(each / 1000)
    assert pace.prefers_huge() is prefers_huge
    clock[0] += 1
    assert pace.prefers_huge()


@pytest.mark.parametrize(("slow_parts", "prefers_huge"), [(4, False), (11, False), (12, True)])
def test_small_pages_are_judged_over_as_much_memory_as_huge_ones(clock, slow_parts, prefers_huge):
    pace = _Pace()
    for _ in range(3):
        pace.note(0.004)
    for _ in range(slow_parts):
        pace.note(0.0015, MIB // 2)
    assert pace.prefers_huge() is prefers_huge


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs huge pages")
@pytest.mark.parametrize(("seconds", "advice"), [(60, "nh"), (0, "hg")])
def test_huge_pages_are_given_up_where_they_are_slow(monkeypatch, clock, seconds, advice):
    pace = _Pace()
    monkeypatch.setattr(pace, "note", lambda *_: _Pace.note(pace, seconds))
    monkeypatch.setattr("gpupickle.arrays.allocate._PACE", pace)
    values = np.arange(2 * MIB)
    loaded = gpupickle.loads(gpupickle.dumps(values))
    assert advice_for(loaded) == {advice}
    assert np.array_equal(loaded, values)


@pytest.fixture
def small_pages(monkeypatch):
    """In which each piece is filled in several parts."""
    monkeypatch.setattr(_Pace, "prefers_huge", lambda _: False)


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("save", [gpupickle.dump, lambda obj, path: np.savez(path, **obj)])
def test_the_parts_of_an_array_join_up(tmp_path, small_pages, save, dtype):
    values = {"a": np.arange(MIB + 3.0), "b": -np.arange(MIB / 3)}
    save(values, tmp_path / "file")
    (path,) = tmp_path.iterdir()
    loaded = gpupickle.load(path, dtype=dtype)
    for name, array in values.items():
        assert loaded[name].dtype == (dtype or array.dtype)
        assert np.array_equal(loaded[name], array)


@pytest.mark.parametrize("part", range(4))
def test_the_checksum_covers_every_part(small_pages, part):
    data = bytearray(gpupickle.dumps(np.arange(MIB)))
    data[2 * MIB + part * MIB // 2 + 1000] ^= 1
    with pytest.raises(gpupickle.DamagedFileError, match="checksum"):
        gpupickle.loads(data)


def test_each_of_a_files_many_objects_takes_no_huge_page_of_its_own(tmp_path):
    with open(tmp_path / "log", "wb") as file:
        for _ in range(100):
            np.save(file, np.ones(10_000))
    with open(tmp_path / "log", "rb") as file:
        base = gpupickle.load(file)
    while getattr(base, "base", None) is not None:
        base = base.base
    assert memoryview(base).nbytes < 100_000
