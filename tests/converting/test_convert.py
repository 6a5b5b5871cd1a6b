"""`convert` to torch's own files, to another dtype, and to shards."""

import argparse
import collections
import io
import json
import pathlib
import pickle

import fsspec
import joblib
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

import gpupickle
from tests import configs, models
from tests.support.checkpoints import X, bits, damage, listed, net, peak_of, training_checkpoint
from tests.support.savers import torch_saved

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage|ComplexHalf|[sS]parse)")


@pytest.fixture
def converted(tmp_path):
    def convert(data, name, **options):
        gpupickle.convert(io.BytesIO(data), tmp_path / name, force=True, **options)
        return tmp_path / name

    return convert


def legacy_saved(obj):
    return torch_saved(obj, _use_new_zipfile_serialization=False)


SAVERS = [torch_saved, legacy_saved, pickle.dumps, gpupickle.dumps]


@pytest.mark.parametrize("dumps", SAVERS)
def test_a_gpu_checkpoint_opens_under_weights_only(one_gpu, no_frameworks, tmp_path, dumps):
    def others():
        plain = {"set": {1}, "bytes": b"\xff", "z": 1j, "big": 1 << 80, "size": torch.Size([2])}
        return {**plain, "counts": collections.Counter("aab"), "dtype": torch.float16}

    def save():
        state = {"state_dict": net().cuda().state_dict(), "device": torch.device("cuda")}
        (tmp_path / "gpu").write_bytes(dumps({**state, **others()}))

    one_gpu(save)
    no_frameworks(gpupickle.convert, tmp_path / "gpu", tmp_path / "cpu.ckpt")
    loaded = torch.load(tmp_path / "cpu.ckpt", weights_only=True, mmap=True)
    assert loaded["state_dict"]._metadata == net().state_dict()._metadata
    (model := net(1)).load_state_dict(loaded.pop("state_dict"))
    assert model(X).equal(net()(X))
    assert loaded == {**others(), "device": torch.device("cpu")}


@pytest.mark.parametrize("dumps", SAVERS)
def test_a_whole_gpu_model_works_on_the_cpu(two_gpus, converted, dumps):
    def save():
        settings = argparse.Namespace(device="cuda:1")
        return dumps([models.Tied().spread(), nn.DataParallel(net().cuda()), settings])

    path = converted(two_gpus(save), "cpu.pt")
    tied, parallel, settings = torch.load(path, weights_only=False)
    assert tied.head.weight is tied.embed.weight
    assert tied(models.TOKENS).equal(models.Tied()(models.TOKENS))
    assert parallel(X).equal(net()(X))
    assert settings.device == "cpu"
    assert b"gpupickle" not in path.read_bytes()


def odd_tensors():
    grid = torch.arange(6.0).reshape(2, 3)
    noted, parameter = grid.clone(), nn.Parameter(grid.clone())
    noted.note = parameter.note = "kept"
    raw = torch.arange(4, dtype=torch.uint8)
    return {
        "noted": noted,
        "parameter": parameter,
        "frozen": nn.Parameter(grid.clone(), False),
        "gradient": grid.clone().requires_grad_(),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(True),
        "transposed": grid.clone().t(),
        "broadcast": torch.ones(1).expand(5),
        "conjugate": (grid * 1j).conj(),
        "sparse": grid.to_sparse(),
        "meta": grid.to("meta"),
        "quantized": torch.quantize_per_tensor(grid, 0.5, 2, torch.qint8),
        "channels": torch.quantize_per_channel(grid, grid[1], torch.arange(3), 1, torch.quint8),
        "nibbles": torch.quantize_per_tensor(grid, 1.0, 1, torch.quint4x2),
        **{str(t): raw.clone().view(t) for t in (torch.bfloat16, torch.float8_e5m2, torch.uint16)},
    }


@pytest.mark.parametrize("dumps", [torch_saved, gpupickle.dumps])
def test_every_kind_of_tensor_comes_back_as_it_was(converted, dumps):
    loaded = torch.load(converted(dumps(odd_tensors()), "a.pth"), weights_only=True)
    for name, tensor in odd_tensors().items():
        assert repr(loaded[name]) == repr(tensor)
        assert vars(loaded[name]) == vars(tensor)


def test_views_of_one_storage_stay_tied_whatever_their_dtypes(converted):
    flat = torch.zeros(6)
    views = [flat, flat[2::2], flat.view(torch.int32)]
    flat, strided, integers = torch.load(converted(gpupickle.dumps(views), "a.pt"))
    flat[4] = 1
    assert strided.tolist() == [0, 1]
    assert integers.equal(flat.view(torch.int32))


@pytest.mark.parametrize("dumps", [torch_saved, gpupickle.dumps])
def test_numpy_values_in_an_object_stay_numpys(converted, dumps):
    obj = {"mean": np.eye(2, 3).T, "best": np.float32(2), "names": np.array(["a"]), "w": X}
    path = converted(dumps(obj), "a.pt")
    assert repr(torch.load(path, weights_only=False)) == repr(obj)
    assert gpupickle.weights(path)["mean"].tolist() == obj["mean"].tolist()


def test_a_file_of_bare_arrays_becomes_tensors(converted):
    np.savez(file := io.BytesIO(), w=np.asfortranarray(X.numpy()).astype(">f4"))
    for data in file.getvalue(), safetensors.numpy.save({"w": X.numpy()}):
        assert torch.load(converted(data, "a.pt"), weights_only=True)["w"].equal(X)


def test_a_name_cannot_smuggle_opcodes_into_a_torch_file(converted):
    with pytest.raises(gpupickle.SaveError, match="cannot hold the name"):
        converted(b"\x80\x04\x8c\x03a\nb\x8c\x01c\x93.", "a.pt")


def test_a_key_takes_one_part_of_the_object(converted):
    data = torch_saved({**training_checkpoint(net()), "model": net()})
    assert torch.load(converted(data, "a.pt", key="model"), weights_only=False)(X).equal(net()(X))
    for name in "a.pt", "a.pkl", "a.safetensors":
        loaded = gpupickle.load(converted(data, name, key="state_dict"))
        assert listed(loaded) == listed(net().state_dict())


@pytest.mark.parametrize("name", ["a.pkl", "a.pt"])
def test_a_windows_path_becomes_a_pure_one(converted, name):
    class Foreign:
        def __reduce__(self):
            return pathlib.WindowsPath, ("runs", "train")

    path = converted(torch_saved({"folder": Foreign()}), name)
    loaded = (
        torch.load(path, weights_only=False) if name == "a.pt" else pickle.loads(path.read_bytes())
    )
    assert loaded == {"folder": pathlib.PureWindowsPath("runs/train")}


@pytest.mark.parametrize("stored", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
def test_a_cast_gives_the_bits_that_torch_gives(converted, stored, dtype):
    generator = torch.Generator().manual_seed(0)
    spread = torch.randn(3000, generator=generator).double() * torch.logspace(-12, 8, 3000)
    halfway = [1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30, 464, 65520, float("inf"), -0.0]
    tensor = torch.cat([spread, torch.tensor(halfway, dtype=torch.float64)]).to(stored)
    fits = tensor.double().abs() <= torch.finfo(getattr(torch, dtype)).max
    tensor = tensor[fits | (tensor.isinf() & (dtype != "float8_e4m3fn"))]
    data = torch_saved({"w": tensor, "n": torch.arange(3), "z": torch.ones(1) * 1j})
    loaded = safetensors.torch.load_file(converted(data, "a.safetensors", dtype=dtype))
    assert bits(loaded["w"]) == bits(tensor.to(getattr(torch, dtype)))
    assert loaded["n"].dtype is torch.int64
    assert loaded["z"].dtype is torch.complex64


@pytest.mark.parametrize("name", ["a.pkl", "a.pt"])
def test_a_cast_model_keeps_its_ties_and_views(converted, name):
    model = models.Tied()
    data = torch_saved([model, model.embed.weight.detach()[1:, ::2]])
    loaded, view = gpupickle.load(converted(data, name, dtype=torch.bfloat16))
    assert loaded.head.weight is loaded.embed.weight
    assert loaded(models.TOKENS).equal(model.bfloat16()(models.TOKENS))
    assert view.data_ptr() == loaded.embed.weight[1].data_ptr()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.pt", {"dtype": "int8"}),
        ("a.pt", {"compress": "gzip"}),
        ("a.npz", {"max_shard_size": "1GB"}),
        ("a.safetensors", {"max_shard_size": "big"}),
        ("a.safetensors", {"max_shard_size": 0}),
    ],
)
def test_a_bad_option_is_refused_before_the_source_is_opened(tmp_path, name, options):
    with pytest.raises(ValueError, match=r"dtype|compressed|shard"):
        gpupickle.convert(tmp_path / "absent", tmp_path / name, **options)


def test_the_format_is_pt_only_where_that_is_true(converted):
    def metadata(data):
        with safetensors.safe_open(converted(data, "a.safetensors"), "np") as file:
            return file.metadata()

    assert metadata(torch_saved({"w": X})) == {"format": "pt"}
    assert metadata(pickle.dumps({"w": X.numpy()})) is None
    notes = {"format": "flax", "rank": "4"}
    assert metadata(safetensors.numpy.save({"w": X.numpy()}, notes)) == notes


@pytest.mark.parametrize("name", ["a.safetensors", "a.h5"])
def test_text_is_left_out_of_an_export_with_a_warning(converted, name):
    arrays = {"w": np.ones(1), "labels": np.array(["a"]), "columns": np.array(["b"], object)}
    with pytest.warns(gpupickle.GPUPickleWarning, match="left out: 'columns', 'labels'"):
        assert list(gpupickle.load(converted(pickle.dumps(arrays), name))) == ["w"]


@pytest.mark.parametrize(
    ("key", "name"), [("__metadata__", "a.safetensors"), ("a\0b", "a.npz"), ("a\0b", "a.h5")]
)
def test_a_name_that_the_target_cannot_have_is_refused(converted, key, name):
    with pytest.raises(gpupickle.SaveError, match="cannot hold the name"):
        converted(pickle.dumps({key: np.ones(2), "z": np.zeros(2)}), name)


def test_a_dtype_that_only_torch_has_is_kept_or_refused(converted):
    raw = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
    for dtype in torch.float4_e2m1fn_x2, torch.bits8:
        data = torch_saved({"q": raw.view(dtype)})
        for name in "a.pkl", "a.pt":
            assert bits(gpupickle.load(converted(data, name))["q"]) == bits(raw.view(dtype))
        with pytest.raises(gpupickle.SaveError, match=r"q \((float4|bits8)"):
            converted(data, "a.npz")
    float4 = raw.view(torch.float4_e2m1fn_x2)
    path = converted(torch_saved({"q": float4}), "a.safetensors")
    assert bits(safetensors.torch.load_file(path)["q"]) == bits(float4)
    assert bits(gpupickle.weights(path, library="torch")["q"]) == bits(float4)
    with pytest.raises(gpupickle.SaveError, match=r"quint4x2.*\.pt"):
        converted(torch_saved(odd_tensors()["nibbles"]), "a.pkl")


@pytest.mark.parametrize("extension", [".safetensors", ".bin"])
def test_shards_have_an_index_and_read_back(converted, tmp_path, extension):
    converted(torch_saved(net().state_dict()), f"model{extension}", max_shard_size="0.1KB")
    index = json.loads((tmp_path / f"model{extension}.index.json").read_text())
    assert index["metadata"] == {"total_parameters": 57, "total_size": 232}
    assert index["weight_map"]["2.bias"] == f"model-00003-of-00003{extension}"
    assert len(list(tmp_path.iterdir())) == 4
    assert listed(gpupickle.weights(tmp_path)) == listed(net().state_dict())


def test_shards_go_to_a_url():
    for seed in 1, 0:
        source = io.BytesIO(torch_saved(net(seed).state_dict()))
        gpupickle.convert(
            source, "memory://shards/model.safetensors", max_shard_size=100, force=True
        )
    assert listed(gpupickle.weights("memory://shards")) == listed(net().state_dict())
    fsspec.filesystem("memory").rm("shards", recursive=True)


def test_shards_replace_an_earlier_export_wholly_or_not_at_all(converted, tmp_path):
    (folder := tmp_path / "out").mkdir()
    target = folder / "model.safetensors"
    converted(torch_saved(net(1).state_dict()), target, max_shard_size="1GB")
    assert list(folder.iterdir()) == [target]
    converted(torch_saved(net(2).state_dict()), target, max_shard_size=100)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert target not in before

    torch.save(net().state_dict(), source := tmp_path / "new.pt")
    with pytest.raises(FileExistsError):
        gpupickle.convert(source, target, max_shard_size=100)
    with pytest.raises(ValueError, match="source itself"):
        gpupickle.convert(folder, target, max_shard_size=100, force=True)
    damage(source, net()[2].weight.detach())
    with pytest.raises(gpupickle.DamagedFileError, match=r"'2.weight'"):
        gpupickle.convert(source, target, max_shard_size=100, force=True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("extension", [".safetensors", ".npz", ".h5", ".pt", ".pkl"])
def test_large_arrays_are_converted_in_parts(tmp_path, extension):
    large = torch.arange(6e6).reshape(3, 2, -1)
    torch.save({"a": large, "b": -large}, source := tmp_path / "source")
    target = tmp_path / f"target{extension}"
    assert peak_of(lambda: gpupickle.convert(source, target, dtype="float64")) < large.nbytes
    assert np.array_equal(gpupickle.weights(target)["b"], -large)


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_progress_is_shown(converted, capsys, name):
    converted(torch_saved(net().state_dict()), name, progress=True)
    assert "232/232 bytes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "most"), [("a.pkl", None), ("a.pt", None), ("a.npz", None), ("a.safetensors", 4)]
)
def test_a_cast_that_overflows_is_refused_and_writes_nothing(converted, tmp_path, name, most):
    source = torch_saved({"a": torch.ones(2), "w": torch.tensor([1e5, 1]), "z": torch.ones(2)})
    with pytest.raises(gpupickle.SaveError, match="values of 'w' are too large for float16"):
        converted(source, name, dtype="float16", max_shard_size=most)
    assert not list(tmp_path.iterdir())


def test_a_large_value_that_no_array_reaches_is_no_overflow(converted):
    column = torch.tensor([[1, 1e5], [2, 1e5], [3, 1e5]])[:, 0]
    path = converted(torch_saved(column), "a.pt", dtype="float16")
    assert torch.load(path).tolist() == [1, 2, 3]


class Logits(nn.Linear):
    def forward(self, x):
        return (super().forward(x) + 8 - 8).float()


@pytest.mark.parametrize(("old", "new"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_cast_model_keeps_its_example(converted, old, new):
    torch.manual_seed(0)
    model, x = Logits(4, 4).to(getattr(torch, old)), X.to(getattr(torch, old))
    report = gpupickle.check(converted(gpupickle.dumps(model, example=x), "a.pkl", dtype=new))
    assert report["verdict"] == "it loads, and gives the recorded answers"


@pytest.mark.filterwarnings("error")
def test_shards_can_be_joined_in_their_own_folder(converted, tmp_path):
    converted(torch_saved(net().state_dict()), "model.safetensors", max_shard_size=100)
    gpupickle.convert(tmp_path, target := tmp_path / "model.safetensors")
    assert listed(gpupickle.weights(target)) == listed(net().state_dict())


def test_a_device_in_a_named_tuple_still_follows(converted, two_gpus):
    def swapped(path):
        settings, tensor = gpupickle.load(path, device={"cuda:0": "cuda:1", "cuda:1": "cuda:0"})
        return settings, str(tensor.device)

    data = two_gpus(lambda: torch_saved([configs.Named("cuda:0", "cuda:0"), torch.ones(1).cuda()]))
    path = converted(data, "model.pkl")
    assert gpupickle.load(path)[0] == ("cuda:0", "cpu")
    assert two_gpus(swapped, path) == (("cuda:0", "cuda:1"), "cuda:1")


PRIVATE = np.float32(1234.5678)
TARGETS = ["a.pkl", "a.pt", "a.safetensors", "a.npz", "a.h5"]


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize("dumps", [torch_saved, legacy_saved, pickle.dumps])
def test_no_byte_is_written_that_the_object_cannot_reach(converted, dumps, dtype, name):
    table = torch.full((20, 8), PRIVATE.item())
    table[:, 1:5] = torch.arange(80).reshape(20, 4)
    views = {"left": table[:, 1:3], "meets": table[5:, 2:4], "apart": table[:, 4]}
    path = converted(dumps({"views": views, "table": table}), name, dtype=dtype, key="views")
    assert PRIVATE.astype(dtype or "f4").tobytes() not in path.read_bytes()
    loaded = gpupickle.load(path)
    assert listed(loaded) == listed(views)
    loaded["left"][5, 1] = -1
    assert (loaded["meets"][0, 0] == -1) == (name in ("a.pkl", "a.pt"))


@pytest.mark.parametrize("name", ["a.pkl", "a.pt", "a.npz", "a.h5"])
@pytest.mark.parametrize("save", [joblib.dump, pickle.dump, torch.save])
def test_the_fields_that_a_view_leaves_out_are_not_written(converted, name, save):
    table = np.array([(1, PRIVATE, 2)] * 5, [("a", "f4"), ("private", "f4"), ("c", "f4")])
    save({"rows": table[["a", "c"]]}, file := io.BytesIO())
    path = converted(file.getvalue(), name)
    rows = gpupickle.load(path)["rows"]
    assert PRIVATE.tobytes() not in path.read_bytes() + rows.view("u1").tobytes()
    assert rows.tolist() == [(1, 2)] * 5
