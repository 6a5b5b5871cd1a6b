"""Round trips of whatever Hypothesis thinks of."""

import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import gpupickle

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=150)

LOADERS = st.sampled_from([gpupickle.loads, pickle.loads, lambda d: gpupickle.loads(d, safe=True)])

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)

DTYPES = st.one_of(
    arrays.scalar_dtypes(),
    arrays.unicode_string_dtypes(),
    arrays.array_dtypes(allow_subarrays=True),
)


@st.composite
def views(draw, base):
    view = base[(*(draw(st.slices(length)) for length in base.shape), ...)]
    return view.transpose(draw(st.permutations(range(view.ndim))))


@QUICK
@given(st.data(), arrays.arrays(DTYPES, SHAPES), LOADERS)
def test_any_dtype_and_strides(data, base, loads):
    view = data.draw(views(base))
    loaded = loads(gpupickle.dumps(view))
    assert (loaded.dtype, loaded.shape, loaded.tobytes()) == (
        view.dtype,
        view.shape,
        view.tobytes(),
    )


@QUICK
@given(st.data(), SHAPES, LOADERS, st.booleans())
def test_a_write_shows_in_just_the_views_that_it_did_before(data, shape, loads, as_tensors):
    import torch

    base = np.arange(np.prod(shape), dtype="int32").reshape(shape)
    live = data.draw(st.lists(views(base), min_size=1, max_size=4))
    if as_tensors:
        live = [torch.from_numpy(view) for view in live if min(view.strides, default=0) >= 0]
    loaded = loads(gpupickle.dumps(live))
    for number, pair in enumerate(zip(live, loaded, strict=True)):
        assert [view.tolist() for view in loaded] == [view.tolist() for view in live]
        for view in pair:
            view[...] = -1 - number
    assert [view.tolist() for view in loaded] == [view.tolist() for view in live]


ATOMS = st.none() | st.integers() | st.text() | st.binary() | arrays.arrays("i2", SHAPES)

NESTS = st.recursive(
    ATOMS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@QUICK
@given(NESTS, LOADERS)
def test_any_nesting(obj, loads):
    loaded, again = loads(gpupickle.dumps([obj, obj]))
    assert repr(loaded) == repr(obj)
    assert again is loaded or not isinstance(obj, list | dict | np.ndarray)
