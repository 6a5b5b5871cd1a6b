"""Other tools' files, told by their content."""

import base64
import bz2
import gzip
import io
import json
import lzma
import pickle
import struct
import sys
import tarfile
import zipfile
import zlib

import cloudpickle
import dill
import joblib
import lz4.frame
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import zstandard

import gpupickle
from tests import models
from tests.support.savers import torch_saved, zipped
from tests.support.workers import ROOT

DATA = ROOT / "tests" / "data"
GRID = np.arange(6.0).reshape(2, 3)


def written(save):
    def dumps(obj):
        save(obj, file := io.BytesIO())
        return file.getvalue()

    return dumps


def tarred(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


npy = written(lambda array, file: np.save(file, array))
CODECS = [gzip, bz2, lzma, zlib, lz4.frame, zstandard]
WRITERS = {
    **{f"pickle {n}": lambda obj, n=n: pickle.dumps(obj, n) for n in range(6)},
    **{f"CRLF {n}": lambda o, n=n: pickle.dumps(o, n).replace(b"\n", b"\r\n") for n in range(3)},
    **{codec.__name__: lambda o, c=codec: c.compress(pickle.dumps(o)) for codec in CODECS},
    "torch zip": torch_saved,
    "torch zip, gzipped": lambda obj: gzip.compress(torch_saved(obj)),
    "torch legacy": written(lambda o, f: torch.save(o, f, _use_new_zipfile_serialization=False)),
    "torch with dill": written(lambda obj, file: torch.save(obj, file, pickle_module=dill)),
    "joblib": written(joblib.dump),
    **{
        f"joblib {codec}": written(lambda obj, file, c=codec: joblib.dump(obj, file, (c, 3)))
        for codec in ("zlib", "gzip", "bz2", "xz", "lzma", "lz4")
    },
    "dill": dill.dumps,
    "cloudpickle": cloudpickle.dumps,
    "ours": gpupickle.dumps,
    "ours, compressed": lambda obj: gpupickle.dumps(obj, compress="zstd"),
}


def checkpoint():
    objects = np.array([None, None])
    objects[0] = torch.ones(2).cuda()
    return {
        "model": models.MLP().cuda(),
        "grid": np.asfortranarray(GRID),
        "objects": objects,
        "note": "é\r\n",
    }


@pytest.fixture(scope="module", params=WRITERS)
def data(request, one_gpu):
    return one_gpu(lambda name: WRITERS[name](checkpoint()), request.param)


def check(loaded):
    assert loaded["model"](models.FEATURES).equal(models.MLP()(models.FEATURES))
    assert np.array_equal(loaded["grid"], GRID) and loaded["grid"].flags.writeable
    assert (loaded["objects"][0].tolist(), loaded["note"]) == ([1, 1], "é\r\n")


class Stream(io.RawIOBase):
    """A file that cannot seek, and gives a little at a time."""

    def __init__(self, data):
        self._file = io.BytesIO(data)

    def readinto(self, buffer):
        return self._file.readinto(memoryview(buffer)[:100])


def test_a_gpu_model_works_from_a_path_or_a_stream(data, tmp_path):
    (tmp_path / "misleading.txt").write_bytes(data)
    check(gpupickle.load(tmp_path / "misleading.txt"))
    check(gpupickle.load(Stream(data)))


def test_it_loads_safely_and_converts(data, tmp_path, no_frameworks):
    check(gpupickle.loads(data, safe=True, trusted=[models.MLP]))
    no_frameworks(lambda: gpupickle.convert(io.BytesIO(data), tmp_path / "new.pkl"))
    check(pickle.loads((tmp_path / "new.pkl").read_bytes()))
    assert list(gpupickle.weights(io.BytesIO(data)))[:2] == [
        "model.layers.0.weight",
        "model.layers.0.bias",
    ]


@pytest.mark.parametrize(
    "data",
    ["pickle 0", "CRLF 2", "gzip", "torch zip", "torch legacy", "joblib", "ours, compressed"],
    indirect=True,
)
def test_a_file_object_yields_each_object_and_a_path_warns(data, tmp_path):
    (path := tmp_path / "two").write_bytes(data * 2)
    with open(path, "rb") as file:
        check(gpupickle.load(file))
        check(gpupickle.load(file))
        with pytest.raises(EOFError):
            gpupickle.load(file)
    with pytest.warns(gpupickle.GPUPickleWarning, match="holds more"):
        check(gpupickle.load(path))
    assert {"0.grid", "1.grid"} <= gpupickle.weights(path).keys()


def test_a_truncated_file_is_an_error_of_ours(data):
    for size in 40, len(data) // 2, len(data) - 6:
        with pytest.raises(gpupickle.LoadError, match=r"truncated|damaged|not a pickle"):
            gpupickle.load(io.BytesIO(data[:size]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (pickle.dumps(GRID)[:-9], "it is truncated"),
        (b"class Net:\n    pass\n", "not a pickle"),
        (b"Not Found", "not a pickle"),
        (b'{"error": 404}', "not a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>\n<html>", "HTML"),
    ],
)
def test_what_is_not_a_model_is_named(data, message):
    with pytest.raises(gpupickle.GPUPickleError, match=message):
        gpupickle.loads(data)


def test_a_keras_file_says_what_opens_it():
    with pytest.raises(gpupickle.LoadError, match=r"gpupickle\.keras\.load_model"):
        gpupickle.load(DATA / "keras" / "k224_mlp.h5")


def test_npy_and_npz_with_objects(one_gpu):
    def save():
        arrays = {"objects": checkpoint()["objects"], "grid": np.asfortranarray(GRID)}
        return npy(arrays["objects"]), written(lambda a, f: np.savez_compressed(f, **a))(arrays)

    single, several = map(gpupickle.loads, one_gpu(save))
    assert single[0].tolist() == several["objects"][0].tolist() == [1, 1]
    assert np.array_equal(several["grid"], GRID)


def test_safetensors():
    tensors = {"b": torch.tensor(GRID).bfloat16(), "a": torch.tensor(True), "e": torch.empty(0, 2)}
    loaded = gpupickle.loads(safetensors.torch.save(tensors, {"format": "pt"}))
    assert {k: v.tolist() for k, v in loaded.items()} == {k: v.tolist() for k, v in tensors.items()}
    assert loaded["b"].dtype == ml_dtypes.bfloat16


def test_a_zip_of_checkpoints_is_a_dict_by_member(one_gpu):
    blob = {":serialized:": base64.b64encode(pickle.dumps(GRID)).decode()}
    policy = one_gpu(lambda: torch_saved({"w": torch.ones(1).cuda()}))
    members = {"policy.pth": policy, "data": json.dumps({"low": blob}), "version": "2.6.0"}
    loaded = gpupickle.loads(zipped({**members, "icon": b"\xff\x00"}))
    assert (loaded["policy.pth"]["w"].tolist(), loaded["data"]["low"].tolist()) == (
        [1],
        GRID.tolist(),
    )
    assert (loaded["version"], loaded["icon"]) == ("2.6.0", b"\xff\x00")


def test_torchs_oldest_tar():
    """As torch 0.1 wrote it, with a view of a storage."""
    kind = b"ctorch\nFloatStorage\n"
    storages = b"I1\n.(I7\nS'cuda:0'\n%st.%s%s" % (
        kind,
        struct.pack("<q", 7),
        np.arange(7, dtype="f4").tobytes(),
    )
    geometry = struct.pack("<i4x5q", 2, 2, 3, 3, 1, 0)
    members = {
        "storages": storages + pickle.dumps([(8, 7, 1, 6)]),
        "tensors": b"I1\n.(I9\nI8\nctorch.cuda\nFloatTensor\nt." + geometry,
        "pickle": b"(dS'w'\nP9\ns.",
    }
    assert gpupickle.loads(tarred(members))["w"].tolist() == (GRID + 1).tolist()


def test_a_big_endian_torch_saved():
    with zipfile.ZipFile(io.BytesIO(torch_saved(torch.tensor(GRID)))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members |= {"archive/byteorder": b"big", "archive/data/0": GRID.astype(">f8").tobytes()}
    assert gpupickle.loads(zipped(members)).tolist() == GRID.tolist()


def test_a_torch_zip_can_be_mapped(tmp_path):
    torch.save(torch.ones(100_000), path := tmp_path / "file")
    gpupickle.load(path, mmap=True).zero_()
    assert gpupickle.load(path, mmap=True).sum() == 100_000


def test_theanos_and_blocks_archives():
    theano = {"pkl": b"(Pcuda_ndarray.l.W\nPcuda_ndarray.l.W\nPgpuarray.b\nl.", "l.W": npy(GRID)}
    first, again, bias = gpupickle.loads(zipped({**theano, "b": pickle.dumps(None) + npy(GRID[0])}))
    assert first is again and (first.tolist(), bias.tolist()) == (GRID.tolist(), [0, 1, 2])
    blocks = {
        "_pkl": b"P#1cuda_ndarray.None./l.W\n.",
        "_parameters": zipped({"/l.W.npy": npy(GRID)}),
    }
    assert gpupickle.loads(tarred(blocks)).tolist() == GRID.tolist()


@pytest.mark.parametrize("name", ["../outside.npy", "/etc/hostname", "link.npy"])
def test_a_companion_file_must_be_in_the_same_folder(tmp_path, name):
    (tmp_path / "outside.npy").write_bytes(npy(GRID))
    (folder := tmp_path / "model").mkdir()
    (folder / "link.npy").symlink_to(tmp_path / "outside.npy")
    (folder / "inside.npy").write_bytes(npy(GRID))
    wrapper = "cjoblib.numpy_pickle\nNDArrayWrapper\n)\x81(dVfilename\nV%s\nsb."
    (folder / "good").write_bytes((wrapper % "inside.npy").encode("latin-1"))
    (folder / "bad").write_bytes((wrapper % name).encode("latin-1"))
    assert gpupickle.load(folder / "good").tolist() == GRID.tolist()
    with pytest.raises(gpupickle.LoadError, match="outside its own folder"):
        gpupickle.load(folder / "bad")


@pytest.mark.parametrize("path", sorted((DATA / "python2").glob("*.pkl")), ids=lambda p: p.stem)
def test_files_from_python_2_need_no_encoding(path):
    loaded = gpupickle.load(path)
    assert (loaded["text"], loaded["scalar"], loaded["grid"].tolist()) == (
        "café",
        2.5,
        GRID.tolist(),
    )
    assert loaded["large"].tolist() == list(range(1000))
    assert loaded["when"].isoformat() == "2016-05-04T03:02:01.000200"


@pytest.mark.parametrize("path", sorted((DATA / "bytecode").glob("*.pkl")), ids=lambda p: p.stem)
def test_bytecode_of_another_python_is_refused_by_version(path):
    version, here = path.stem.partition("-")[2], "{}.{}".format(*sys.version_info)
    if version == here:
        assert gpupickle.load(path)["function"](2) == [4, "2"]
        return
    with pytest.raises(gpupickle.MissingCodeError, match=rf"{version}.*Python {here} cannot run"):
        gpupickle.load(path)
    loaded = gpupickle.load(path, missing="stub")
    assert isinstance(loaded["function"], gpupickle.Missing) and loaded["array"].tolist() == [1, 2]


@pytest.mark.parametrize("dumps", [cloudpickle.dumps, dill.dumps])
def test_code_of_this_python_runs_and_survives_convert(dumps, tmp_path):
    offset = np.ones(2)

    class Shift:
        def __call__(self, x):
            try:
                return [x + value for value in offset]
            finally:
                del x

    gpupickle.convert(io.BytesIO(dumps(Shift())), tmp_path / "new.pkl")
    assert gpupickle.loads(dumps(Shift()))(1) == gpupickle.load(tmp_path / "new.pkl")(1) == [2, 2]


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("one_pickler", [True, False])
def test_an_unpickler_reads_pickles_that_share_a_memo_or_do_not(protocol, one_pickler):
    first, second, file = [torch.ones(1)], torch.zeros(1), io.BytesIO()
    pickler = pickle.Pickler(file, protocol)
    for obj in first, [first], [second, second]:
        (pickler if one_pickler else pickle.Pickler(file, protocol)).dump(obj)
    file.seek(0)
    unpickler = gpupickle.Unpickler(file)
    a, (b,), (c, d) = (unpickler.load() for _ in range(3))
    assert (a, b, c.tolist(), a is b, c is d) == (first, first, [0], one_pickler, True)
    assert gpupickle.weights(io.BytesIO(file.getvalue()))["2.1"].tolist() == [0]


@pytest.mark.parametrize("dtype", [">f4", "<f4", ">i2,>f8", ">i2,<f8", ">i2,u1", "u1"])
def test_joblibs_arrays_have_the_byte_order_that_joblib_gives_them(tmp_path, dtype):
    joblib.dump(np.asfortranarray(np.arange(6).reshape(2, 3).astype(dtype)), tmp_path / "file")
    found, expected = gpupickle.load(tmp_path / "file"), joblib.load(tmp_path / "file")
    assert found.dtype == expected.dtype
    assert found.strides == expected.strides
    assert found.tolist() == expected.tolist()
