"""Arrays come back tied only where a write to one would have reached the other."""

import importlib
import io
import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import gpupickle
from gpupickle.objects.recipes import Name


def converted(data, folder):
    gpupickle.convert(io.BytesIO(data), folder / "new.pkl", force=True)
    return gpupickle.load(folder / "new.pkl")


@pytest.fixture(params=["ours", "plain", "safe", "converted"])
def twin(request, tmp_path):
    loads = {
        "ours": gpupickle.loads,
        "plain": pickle.loads,
        "safe": lambda data: gpupickle.loads(data, safe=True),
        "converted": lambda data: converted(data, tmp_path),
    }[request.param]
    return lambda obj: loads(gpupickle.dumps(obj))


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.parametrize(
    "array", [np.broadcast_to(np.arange(3.0), (2, 3)), sliding_window_view(np.arange(8.0)[::2], 3)]
)
def test_each_element_of_a_broadcast_or_window_comes_back_on_its_own(twin, array):
    loaded, expected = twin(array), array.copy()
    loaded[0, 1] = expected[0, 1] = 99
    assert loaded.tolist() == expected.tolist()


def test_a_huge_broadcast_stays_compact_and_read_only(twin):
    loaded = twin(np.broadcast_to(np.arange(3.0), (10**9, 3)))
    assert loaded[-1].tolist() == [0, 1, 2]
    assert not loaded.flags.writeable


@pytest.mark.parametrize("dtype", ["f8", [("a", "f4")]])
def test_a_read_only_view_follows_its_base_and_cannot_change_it(twin, dtype):
    live = np.zeros(3, dtype)
    base, view, rows = twin([live, read_only(live), np.broadcast_to(live, (2, 3))])
    base[1] = 7
    assert view[1] == rows[1, 1] == base[1]
    assert not view.flags.writeable
    assert not rows.flags.writeable


def test_read_only_views_of_one_another_come_back_as_writable_copies(twin):
    live = read_only(np.zeros(4))
    whole, half = twin([live, live[:2]])
    whole[0] = 1
    assert half.tolist() == [0, 0]


def test_safe_mode_lets_no_file_make_an_array_writable():
    class Thaw:
        def __reduce__(self):
            return Name("numpy", "ndarray.setflags"), (np.ones(1), True)

    with pytest.raises(gpupickle.UnsafeError, match="setflags"):
        gpupickle.loads(gpupickle.dumps(Thaw()), safe=True)


class Staged:
    def __init__(self, value, stage):
        self.value, self.stage = value, stage

    def __getstate__(self):
        self.stage[:] = self.value
        return {"value": self.stage[:]}


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_staging_array_gives_each_object_its_own_values(library):
    stage = importlib.import_module(library).zeros(2)
    loaded = gpupickle.loads(gpupickle.dumps([Staged(value, stage) for value in (1, 2, 3, 3)]))
    loaded[3].value[0] = 9
    assert [each.value.tolist() for each in loaded] == [[1, 1], [2, 2], [3, 3], [9, 3]]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_objects_that_put_equal_values_in_it_are_independent(library):
    stage = importlib.import_module(library).zeros(2)
    first, second = gpupickle.loads(gpupickle.dumps([Staged(1, stage), Staged(1, stage)]))
    first.value[0] = 9
    assert second.value.tolist() == [1, 1]


class LastOnly(Staged):
    def __getstate__(self):
        self.stage[-1:] = self.value
        return {"value": self.stage[:]}


@pytest.mark.parametrize("length", [400_000, 3_000_000])
def test_a_staging_array_may_have_any_size(length):
    stage = np.zeros(length)
    loaded = gpupickle.loads(gpupickle.dumps([LastOnly(value, stage) for value in (1, 2, 3)]))
    assert [each.value[-1] for each in loaded] == [1, 2, 3]


@pytest.mark.parametrize("protocol", [None, 4])
@pytest.mark.parametrize("length", [4, 3_000_000])
def test_a_staging_array_may_be_on_a_gpu(one_gpu, length, protocol):
    import torch

    def save():
        stage = torch.empty(length).cuda()
        objects = [Staged(torch.full([length], float(n)).cuda(), stage) for n in range(3)]
        return gpupickle.dumps(objects, protocol)

    assert [each.value[-1] for each in gpupickle.loads(one_gpu(save))] == [0, 1, 2]


class Advancing(Staged):
    def __getstate__(self):
        self.value += 10
        return super().__getstate__()


def test_a_large_one_is_refused_if_its_values_cannot_be_had_again():
    stage = np.zeros(3_000_000)
    with pytest.raises(gpupickle.SaveError, match="return a copy"):
        gpupickle.dumps([Advancing(value, stage) for value in (1, 2)])


class Counting:
    def __init__(self, values):
        self.values, self.calls = values, 0

    def __getstate__(self):
        self.calls += 1
        return {"values": self.values}


def test_large_views_that_nothing_refills_stay_tied_and_are_asked_for_once():
    live = np.zeros(3_000_000)
    objects = [Counting(live), Counting(live[1:]), Counting(live[2:])]
    first, _, last = gpupickle.loads(gpupickle.dumps(objects))
    first.values[2] = 5
    assert last.values[0] == 5
    assert [each.calls for each in objects] == [1, 1, 1]


def test_views_beside_a_getstate_stay_tied():
    live = np.zeros(4)
    _, base, view = gpupickle.loads(gpupickle.dumps([Staged(1, np.zeros(1)), live, live[2:]]))
    base[2] = 5
    assert view.tolist() == [5, 0]
