"""`open_weights`, and the options that it shares with `weights`."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import fsspec
import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from fsspec.implementations.memory import MemoryFileSystem

import gpupickle
from tests.loading.test_checkpoint import CHECKED, EVERY, Counting
from tests.loading.test_other_files import written
from tests.support.checkpoints import X, bits, listed, net, training_checkpoint
from tests.support.savers import torch_saved

RANDOM = np.random.default_rng(0)
ARRAYS = {name: RANDOM.random((700, 1000), np.float32) for name in "abcdefgh"}


def hdf5(**options):
    def write(arrays, file):
        with h5py.File(file, "w") as root:
            for name, array in arrays.items():
                root.create_dataset(name, data=array, **options)

    return written(write)


LAZY = EVERY | {
    "HDF5": hdf5(),
    "chunked HDF5": hdf5(chunks=(64, 300), fletcher32=True),
    "compressed npz": written(lambda arrays, file: np.savez_compressed(file, **arrays)),
}


@pytest.mark.parametrize("dumps", LAZY.values(), ids=LAZY)
def test_a_url_is_read_by_ranges_and_only_where_asked(dumps, monkeypatch):
    fsspec.filesystem("memory").pipe("lazy", data := dumps(ARRAYS))
    fetched, cat_file = [], MemoryFileSystem.cat_file

    def counted(*args, **kwargs):
        fetched.append(len(block := cat_file(*args, **kwargs)))
        return block

    monkeypatch.setattr(MemoryFileSystem, "cat_file", counted)
    with gpupickle.open_weights("memory://lazy") as arrays:
        assert list(arrays) == list(ARRAYS)
        assert "c" in arrays
        assert arrays.shapes["c"] == (700, 1000)
        assert arrays.dtypes["c"] == np.float32
        assert sum(fetched) < len(data) / 10
        assert np.array_equal(arrays["c"], ARRAYS["c"])
        assert sum(fetched) < len(data) / 2
    fsspec.filesystem("memory").rm("lazy")


@pytest.mark.parametrize("kind", [*CHECKED, "chunked HDF5", "compressed npz"])
def test_damage_shows_when_its_array_is_read(kind):
    data = bytearray(LAZY[kind](ARRAYS))
    data[len(data) * 9 // 16] ^= 1
    with gpupickle.open_weights(io.BytesIO(data)) as arrays:
        for _ in range(2):
            with pytest.raises(gpupickle.DamagedFileError, match=r"'/?e(\.npy)?'"):
                arrays["e"]
        assert np.array_equal(arrays["a"], ARRAYS["a"])
    with pytest.raises(gpupickle.DamagedFileError):
        gpupickle.verify(io.BytesIO(data))


def test_a_slice_of_a_storage_is_checked_too():
    flat = torch.arange(1000.0)
    data = bytearray(torch_saved({"head": flat[:10], "tail": flat[10:]}))
    data[data.index(flat[:10].numpy().tobytes()) + 5] ^= 1
    with pytest.raises(gpupickle.DamagedFileError, match="'head'"):
        gpupickle.open_weights(io.BytesIO(data))["head"]


@pytest.mark.parametrize("dumps", [pickle.dumps, lambda x: gpupickle.dumps(x, compress="lz4")])
def test_a_file_that_cannot_be_read_in_parts_works_alike(dumps):
    arrays = gpupickle.open_weights(io.BytesIO(dumps({"w": np.ones(3)})))
    arrays["w"][:] = 0
    assert listed(arrays) == {"w": [1, 1, 1]}


def test_threads_may_share_it():
    with gpupickle.open_weights(io.BytesIO(EVERY["torch zip"](ARRAYS))) as arrays:
        found = list(ThreadPoolExecutor(4).map(arrays.get, ARRAYS))
    assert np.array_equal(found, list(ARRAYS.values()))


def test_a_closed_mapping_says_so():
    with gpupickle.open_weights(io.BytesIO(pickle.dumps({"w": np.ones(1)}))) as arrays:
        assert arrays.get("absent") is None
    with pytest.raises(gpupickle.GPUPickleError, match="closed"):
        arrays["w"]


@pytest.mark.parametrize("call", [gpupickle.weights, gpupickle.open_weights])
@pytest.mark.parametrize("dumps", [torch_saved, gpupickle.dumps, safetensors.torch.save])
def test_tensors_are_ready_for_load_state_dict(call, dumps):
    model = net(1).bfloat16()
    tensors = call(io.BytesIO(dumps(net().bfloat16().state_dict())), library="torch")
    assert tensors["0.weight"].dtype is torch.bfloat16
    model.load_state_dict(tensors)
    assert model(X.bfloat16()).equal(net().bfloat16()(X.bfloat16()))


def test_tensors_go_where_they_were_or_all_to_one_device(two_gpus):
    def devices(**options):
        data = torch_saved({"host": torch.ones(2), "gpu": torch.ones(2).to("cuda:1")})
        found = gpupickle.weights(io.BytesIO(data), library="torch", **options)
        assert found["gpu"].tolist() == [1, 1]
        return [str(tensor.device) for tensor in found.values()]

    assert two_gpus(devices) == ["cpu", "cuda:1"]
    assert two_gpus(devices, device="cpu") == ["cpu", "cpu"]
    assert two_gpus(devices, device="cuda:0") == ["cuda:0", "cuda:0"]


def test_cupy_and_jax_get_their_own_arrays(one_gpu):
    def made(library, device):
        array = gpupickle.weights({"w": np.ones(2, "f4")}, library=library, device=device)["w"]
        return type(array).__module__.partition(".")[0], array.tolist()

    assert one_gpu(made, "cupy", "cuda") == ("cupy", [1, 1])
    assert one_gpu(made, "jax", "cpu") == ("jaxlib", [1, 1])


@pytest.mark.parametrize("options", [{"library": "theano"}, {"device": "cuda"}, {"key": 3}])
def test_an_option_that_makes_no_sense_is_refused(options):
    with pytest.raises(ValueError, match=r"library|key"):
        gpupickle.weights(net(), **options)


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.bits8])
def test_a_dtype_that_numpy_lacks_is_kept_or_warned_of(dtype):
    live = {"q": torch.arange(4, dtype=torch.uint8).view(dtype)}
    for source in lambda: live, lambda: io.BytesIO(torch_saved(live)):
        assert bits(gpupickle.weights(source(), library="torch")["q"]) == bits(live["q"])
        with pytest.warns(gpupickle.GPUPickleWarning, match="'q'.*raw bits"):
            gpupickle.weights(source())
        gpupickle.set_weights(model := {"q": torch.empty(4, dtype=dtype)}, source())
        assert bits(model["q"]) == bits(live["q"])
        with pytest.raises(gpupickle.GPUPickleError, match=r"q: holds (float4|bits8)"):
            gpupickle.set_weights({"q": torch.ones(4)}, source())


def checkpoint():
    prefixed = {f"net.{name}": tensor for name, tensor in net().state_dict().items()}
    whole = torch.nn.ModuleDict({"inner": net()})
    return {**training_checkpoint(net()), "lightning": prefixed, "whole": whole, "again": [whole]}


@pytest.mark.parametrize("key", ["state_dict", "lightning.net", "whole.inner", "again.0.inner."])
def test_a_key_is_a_path_or_a_prefix(key):
    expected = listed(net().state_dict())
    assert listed(gpupickle.weights(io.BytesIO(torch_saved(checkpoint())), key=key)) == expected
    assert listed(gpupickle.weights(checkpoint(), key=key)) == expected


def test_an_absent_key_lists_those_there_are():
    with pytest.raises(ValueError, match=r"'lightning.nt'; lightning has 'lightning.net' \(9 arr"):
        gpupickle.weights(io.BytesIO(torch_saved(checkpoint())), key="lightning.nt")


def test_only_the_part_at_the_key_is_read():
    file = Counting(gpupickle.dumps({"model": {"w": np.ones(3)}, "optimizer": ARRAYS}))
    assert listed(gpupickle.weights(file, key="model")) == {"w": [1, 1, 1]}
    assert file.count < 1 << 20


def test_several_paths_are_not_taken_for_an_object(tmp_path):
    for source in ["a.bin", "b.bin"], (tmp_path / "a",), tmp_path.glob("*"):
        with pytest.raises(ValueError, match="pass their folder"):
            gpupickle.weights(source)
