import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

import gpupickle
from tests.support.workers import ROOT

SAMPLES = ROOT / "tests" / "data" / "cupy"
GRID = np.arange(24.0).reshape(4, 6)
VIEWS = {
    "c": lambda xp: xp.asarray(GRID),
    "fortran": lambda xp: xp.asarray(np.asfortranarray(GRID)),
    "gaps": lambda xp: xp.asarray(GRID)[1::2, ::3],
    "reversed": lambda xp: xp.asarray(GRID)[::-1],
    "empty": lambda xp: xp.empty((0, 3)),
    "0-d": lambda xp: xp.asarray(GRID)[1, 1, ...],
}


def cupy():
    import cupy

    return cupy


@pytest.mark.parametrize("name", VIEWS)
def test_any_view_comes_back_as_cupy_or_numpy(one_gpu, no_frameworks, no_gpupickle, name):
    expected = VIEWS[name](np)
    data = one_gpu(lambda: gpupickle.dumps(VIEWS[name](cupy())))

    def on_gpu():
        array = gpupickle.loads(data)
        assert type(array) is cupy().ndarray
        assert array.flags.f_contiguous == expected.flags.f_contiguous
        return gpupickle.weights(array)["array"]

    for loaded in one_gpu(on_gpu), no_frameworks(gpupickle.loads, data), pickle.loads(data):
        assert type(loaded) is np.ndarray and np.array_equal(loaded, expected)
    assert gpupickle.loads(data).flags.f_contiguous == expected.flags.f_contiguous


def test_devices_and_sharing_are_remembered(two_gpus):
    def save():
        with cupy().cuda.Device(1) as device:
            base = cupy().asarray(GRID)
        return gpupickle.dumps(SimpleNamespace(base=base, row=base[1], device=device))

    def load(data):
        model = gpupickle.loads(data)
        with model.device:
            model.row.set(np.zeros(6))
        return model.base.device.id, model.device.id, model.base.get()[1].sum()

    data = two_gpus(save)
    assert two_gpus(load, data) == (1, 1, 0)
    with gpupickle.loads(data).device as device:
        assert device == pickle.loads(data).device == "cpu"


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
@pytest.mark.parametrize("form", ["csr_matrix", "csc_matrix"])
def test_sparse_goes_to_and_from_scipy(one_gpu, no_gpu, form, dumps):
    host = getattr(scipy.sparse, form)(GRID % 3)

    def save():
        import cupyx.scipy.sparse

        return dumps(getattr(cupyx.scipy.sparse, form)(host))

    def on_gpu():
        matrix = gpupickle.loads(data)
        assert type(matrix).__module__.startswith("cupyx")
        return matrix.get()

    data = one_gpu(save)
    for loaded in no_gpu(gpupickle.loads, data), one_gpu(on_gpu):
        assert type(loaded) is type(host) and np.array_equal(loaded.toarray(), GRID % 3)


@pytest.mark.parametrize(
    "module",
    ["cupy._core.core", "cupy.core.core", "cupy.creation.from_data", "cupy._creation.from_data"],
)
def test_every_module_path_loads(module):
    data = b"c%s\narray\n(%stR." % (module.encode(), pickle.dumps(GRID, 0)[:-1])
    assert np.array_equal(gpupickle.loads(data), GRID)


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("cupy_*.pkl")), ids=lambda path: path.stem)
def test_plain_pickles_give_their_recorded_values(path, no_gpu):
    def load():
        sys.path.append(str(SAMPLES))
        loaded = gpupickle.load(path)
        return vars(loaded) if type(loaded).__name__ == "Model" else loaded

    loaded = no_gpu(load)
    if scipy.sparse.issparse(loaded):
        loaded = {"dense": loaded.toarray()}
    for name, expected in np.load(path.with_suffix(".npz")).items():
        found = loaded if name == "array" else loaded[name]
        assert found.dtype == expected.dtype and np.array_equal(found, expected)


@pytest.mark.parametrize("kind", ["Stream", "Event"])
def test_a_handle_is_refused_by_name(one_gpu, kind):
    def save():
        with pytest.raises(gpupickle.SaveError, match=r"obj\.handle.*CUDA handle"):
            gpupickle.dumps(SimpleNamespace(handle=getattr(cupy().cuda, kind)()))

    one_gpu(save)


def test_the_array_function_as_a_value_can_still_be_called(two_gpus):
    def call(data):
        array = gpupickle.loads(data)(GRID, dtype="float32")
        return type(array).__module__, str(array.dtype), array.tolist()

    data = two_gpus(lambda: pickle.dumps(cupy().array))
    assert call(data) == ("numpy", "float32", GRID.tolist())
    assert two_gpus(call, data) == ("cupy", "float32", GRID.tolist())
