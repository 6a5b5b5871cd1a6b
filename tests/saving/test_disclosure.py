"""A file holds no byte that its object cannot reach."""

import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import gpupickle
from tests.support.savers import torch_saved

SECRET = b"PRIVATE!"


def table(rows=100):
    values = np.arange(rows * 4.0).reshape(rows, 4)
    values[:, 0] = np.frombuffer(SECRET)[0]
    return values


def in_background(obj, folder):
    gpupickle.dump_async(obj, folder / "saved").result()
    return (folder / "saved").read_bytes()


def converted(obj, folder):
    gpupickle.convert(io.BytesIO(torch_saved(obj)), folder / "new.pkl")
    return (folder / "new.pkl").read_bytes()


ROUTES = {
    "dump": lambda obj, _: gpupickle.dumps(obj),
    "dump_async": in_background,
    "protocol 4": lambda obj, _: gpupickle.dumps(obj, 4),
    "pickle_module": lambda obj, _: torch_saved(obj, pickle_module=gpupickle),
    "convert": converted,
}
VIEWS = {
    "side by side": lambda t: [t[:, 1:3], t[:, 3]],
    "overlapping": lambda t: [t[:, 1:3], t[:, 2:], t[5, 1:]],
    "windows": lambda t: [t[:, 1].unfold(0, 20, 1)],
    "every column but one": lambda t: [t[row::80, 1 + row % 3] for row in range(80)] * 4,
}


@pytest.mark.parametrize("save", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)
def test_the_other_columns_of_a_tensor_stay_behind(take, save, tmp_path):
    import torch

    views = take(torch.from_numpy(table()))
    data = save(views, tmp_path)
    assert SECRET not in data
    assert [view.tolist() for view in gpupickle.loads(data)] == [view.tolist() for view in views]


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_nor_do_they_leave_a_gpu(one_gpu, library):
    import torch

    def save():
        values = torch.from_numpy(table()).cuda()
        if library == "cupy":
            values = pytest.importorskip("cupy").asarray(table())
        return gpupickle.dumps([values[:, 1:3], values[:, 2:]])

    data = one_gpu(save)
    assert SECRET not in data
    assert gpupickle.loads(data)[1].tolist() == table()[:, 2:].tolist()


def test_views_that_overlap_still_share_across_many_pieces():
    values = table(200_000)
    data = gpupickle.dumps([values[:, 1:3], values[::-1, 2:]])
    assert SECRET not in data
    for first, second in gpupickle.loads(data), pickle.loads(data):
        assert np.array_equal(first, values[:, 1:3])
        assert np.array_equal(second, values[::-1, 2:])
        first[0, 1] = -1
        assert second[-1, 0] == -1


def test_they_share_after_an_ordinary_pickle_too():
    import torch

    values = torch.from_numpy(table())
    first, second = gpupickle.loads(gpupickle.dumps([values[:, 1:3], values[:, 2:]], 4))
    first[0, 1] = -1
    assert second[0, 0] == -1


def test_two_columns_of_a_wide_table_make_a_small_file():
    values = np.zeros((1000, 500))
    assert len(gpupickle.dumps([values[:, 1], values[:, 2]])) < 20_000


def test_a_window_that_is_too_large_to_expand_hides_what_it_steps_over():
    windows = sliding_window_view(table(30_000)[:, 1], 100)
    data = gpupickle.dumps(windows)
    assert SECRET not in data
    assert np.array_equal(gpupickle.loads(data), windows)


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, 2)])
def test_the_fields_that_were_not_chosen_stay_behind(rows):
    chosen = table().view([(name, "f8") for name in "abcd"])[rows, 0][["b", "d"]]
    data = gpupickle.dumps(chosen)
    assert SECRET not in data
    assert gpupickle.loads(data).tolist() == chosen.tolist()


def test_the_rest_of_a_buffer_that_holds_an_rnns_weights_stays_behind():
    import torch

    rnn, flat, start = torch.nn.RNN(4, 4).double(), torch.from_numpy(table(12)[:, 0].copy()), 0
    flat = flat.repeat(4)
    for weight in rnn.parameters():
        weight.data = flat[start : start + weight.numel()].view_as(weight).copy_(weight.data)
        start += weight.numel()
    data = gpupickle.dumps(rnn)
    assert SECRET not in data
    x = torch.ones(1, 4).double()
    assert torch.equal(gpupickle.loads(data)(x)[0], rnn(x)[0])


AXES = st.lists(st.tuples(st.integers(1, 6), st.integers(-40, 40)), min_size=1, max_size=3)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.integers(600, 640), AXES), min_size=1, max_size=4))
def test_any_views_keep_their_values_and_ties_and_nothing_else(specifications):
    memory = np.full(1300, np.frombuffer(SECRET)[0])
    views = [
        as_strided(memory[start:], [n for n, _ in axes], [8 * step for _, step in axes])
        for start, axes in specifications
    ]
    for view in views:
        view[...] = np.arange(view.size).reshape(view.shape)
    data = gpupickle.dumps(views)
    assert SECRET not in data
    loaded = gpupickle.loads(data)
    for each in loaded, views:
        each[0][...] = -1
    assert [view.tolist() for view in loaded] == [view.tolist() for view in views]
