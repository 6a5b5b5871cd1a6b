import pickle

import numpy as np
import pytest

import gpupickle
from tests.support.workers import Worker


@pytest.fixture(scope="module")
def four_devices():
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    with Worker(env=env) as machine:
        yield machine


@pytest.fixture(scope="module")
def data(four_devices):
    def save():
        import jax
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        sharding = NamedSharding(Mesh(jax.devices()[2:], ("x",)), PartitionSpec("x"))
        places = {"first": jax.devices()[0], "last": jax.devices()[3], "sharded": sharding}
        arrays = {name: jax.device_put(np.arange(4.0), place) for name, place in places.items()}
        return gpupickle.dumps({**arrays, "key": jax.random.key(5), "weak": jax.numpy.asarray(2.0)})

    return four_devices(save)


def places(data):
    import jax

    loaded = gpupickle.loads(data)
    assert jax.random.uniform(loaded.pop("key")) == jax.random.uniform(jax.random.key(5))
    assert loaded.pop("weak").weak_type
    assert all(array.tolist() == [0, 1, 2, 3] for array in loaded.values())
    return {name: sorted(d.id for d in array.devices()) for name, array in loaded.items()}


def test_each_array_returns_to_its_own_devices(four_devices, data):
    assert four_devices(places, data) == {"first": [0], "last": [3], "sharded": [2, 3]}


def test_one_device_takes_them_all(no_gpu, data):
    assert no_gpu(places, data) == {"first": [0], "last": [0], "sharded": [0]}


@pytest.mark.parametrize("loads", [gpupickle.loads, pickle.loads])
def test_without_jax_they_are_numpy(no_frameworks, data, loads):
    sharded = no_frameworks(lambda: loads(data)["sharded"])
    assert type(sharded) is np.ndarray and sharded.tolist() == [0, 1, 2, 3]


def test_jaxs_own_pickles_load_with_and_without_it(four_devices, no_frameworks):
    def save():
        import jax.numpy

        return pickle.dumps(jax.numpy.arange(3, dtype="bfloat16"))

    def load(data):
        array = gpupickle.loads(data)
        return type(array).__name__, str(array.dtype), array.tolist()

    data = four_devices(save)
    assert four_devices(load, data) == ("ArrayImpl", "bfloat16", [0, 1, 2])
    assert no_frameworks(load, data) == ("ndarray", "bfloat16", [0, 1, 2])


@pytest.mark.parametrize("algorithm", ["threefry2x32", "rbg"])
def test_a_pickled_key_survives_convert(four_devices, no_frameworks, tmp_path, algorithm):
    def save():
        import jax

        (tmp_path / "old").write_bytes(pickle.dumps(key := jax.random.key(5, impl=algorithm)))
        return jax.random.uniform(key).item()

    def draw():
        import jax

        return jax.random.uniform(gpupickle.load(tmp_path / "new.pkl")).item()

    expected = four_devices(save)
    no_frameworks(gpupickle.convert, tmp_path / "old", tmp_path / "new.pkl")
    assert four_devices(draw) == expected
    assert b"jax._src" not in (tmp_path / "new.pkl").read_bytes()
