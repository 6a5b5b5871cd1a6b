"""Archives of several files, and files of several objects."""

import gzip
import io
import pickle
import shutil
import subprocess
import tarfile
import zipfile

import numpy as np
import pytest

import gpupickle
from tests.support.savers import torch_saved


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def test_two_snapshots_of_an_unchanged_layer_are_independent():
    import torch

    data = pickle.dumps(model := torch.nn.Linear(2, 2))
    loaded = gpupickle.loads(zipped({"best.pkl": data, "last.pkl": data}))
    loaded["last.pkl"].weight.data.add_(1)
    assert loaded["best.pkl"].weight.equal(model.weight)
    arrays = gpupickle.weights(io.BytesIO(data + data))
    assert not np.shares_memory(arrays["0.weight"], arrays["1.weight"])


@pytest.mark.parametrize(
    "note", ["N.B. trained on x", "x^2 + y", 'see the ":serialized:" key', "BZh", "(t.b.d.) é"]
)
def test_a_note_beside_a_model_stays_text(note):
    members = {"text": pickle.dumps({"a": 1}, 0), "number": pickle.dumps(1, 0), "notes": note}
    assert gpupickle.loads(zipped(members)) == {"text": {"a": 1}, "number": 1, "notes": note}


def test_empty_tensors_that_share_a_storage_keep_their_dtypes():
    import torch

    empty = torch.empty(0)
    loaded = gpupickle.loads(torch_saved([empty, empty.view(torch.int32)]))
    assert [tensor.dtype for tensor in loaded] == [torch.float32, torch.int32]


ARRAYS = {f"l{n}": np.full(2, float(n)) for n in range(3)}


def saved(save):
    save(file := io.BytesIO(), **ARRAYS)
    return file.getvalue()


def values(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def torch_zip():
    import torch

    return torch_saved({"l0": torch.zeros(2), "l1": torch.ones(2)})


ZIPS = {
    "npz": lambda: saved(np.savez),
    "compressed npz": lambda: saved(np.savez_compressed),
    "torch": torch_zip,
    "other": lambda: zipped(
        {"a/": "", "a/o": pickle.dumps(ARRAYS), "a/n": pickle.dumps(np.ones(1))}
    ),
}


@pytest.mark.parametrize("make", ZIPS.values(), ids=ZIPS)
def test_a_flipped_bit_in_a_zips_directory_is_found_or_harmless(make):
    whole = make()
    expected = values(gpupickle.weights(io.BytesIO(whole)))
    for at in range(whole.index(b"PK\1\2"), len(whole)):
        for bit in {0, 1 + at % 7}:
            data = bytearray(whole)
            data[at] ^= 1 << bit
            try:
                gpupickle.verify(io.BytesIO(data))
            except gpupickle.LoadError:
                continue
            assert values(gpupickle.weights(io.BytesIO(data))) == expected, (at, bit)


@pytest.mark.parametrize("read", [gpupickle.load, gpupickle.weights, gpupickle.verify])
@pytest.mark.parametrize("name", [b"l0.npy", b"l2.npy", b"l3.npy", b"l1.np/"])
def test_a_name_that_is_damaged_in_the_directory_is_found(read, name):
    before, _, after = saved(np.savez).rpartition(b"l1.npy")
    with pytest.raises(gpupickle.DamagedFileError, match="header of its member"):
        read(io.BytesIO(before + name + after))


@pytest.fixture
def model_folder(tmp_path):
    (code := tmp_path / "model" / "code").mkdir(parents=True)
    gpupickle.dump(ARRAYS, code.parent / "m.pkl")
    (code.parent / "._m.pkl").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X        " + bytes(99))
    (code / "inference.py").write_text("import step1\n")
    (code / "__init__.py").touch()
    (code / "words.gz").write_bytes(gzip.compress(b"the\nof\n"))
    return code.parent


@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar"])
def test_a_packed_model_folder_opens(model_folder, kind):
    path = shutil.make_archive(model_folder.with_name("packed"), kind, model_folder)
    loaded = gpupickle.load(path)
    assert values(loaded.pop("./m.pkl")) == values(ARRAYS)
    assert gzip.decompress(loaded.pop("./code/words.gz")) == b"the\nof\n"
    assert loaded == {"./code/inference.py": "import step1\n", "./code/__init__.py": ""}
    assert [*values(gpupickle.weights(path)).values()] == [*values(ARRAYS).values()]


@pytest.mark.parametrize("layout", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("name", ["./m.pkl", "best.pkl", "data.pkl", "Model.pt", "Net.pt", "M12.p"])
def test_a_tars_first_name_is_not_taken_for_a_pickle(model_folder, layout, name):
    with tarfile.open(path := model_folder / "model.tar.gz", "w:gz", format=layout) as archive:
        archive.add(model_folder / "m.pkl", name)
    assert values(gpupickle.load(path)[name]) == values(ARRAYS)
    if name != "M12.p":  # "M12." is a whole pickle, and a stream may have no more to give
        with gzip.open(path) as stream:
            assert values(gpupickle.load(stream)[name]) == values(ARRAYS)


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar command")
def test_links_and_holes_in_a_tar_keep_their_values(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "u1", (1 << 20,))[-1] = 7
    (tmp_path / "b.npy").hardlink_to(tmp_path / "a.npy")
    subprocess.run(["tar", "czSf", "x.tgz", "./a.npy", "./b.npy"], cwd=tmp_path, check=True)
    for read in gpupickle.load, gpupickle.weights:
        assert [(x[-1], x.sum()) for x in read(tmp_path / "x.tgz").values()] == [(7, 7)] * 2


def test_a_tar_does_not_end_early_unseen(model_folder):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name in "first", "second":
            tar.add(model_folder / "m.pkl", name)
    before, _, after = file.getvalue().partition(b"second")
    for data in before, before + b"sekond" + after:
        with pytest.raises(gpupickle.DamagedFileError):
            gpupickle.loads(data)
