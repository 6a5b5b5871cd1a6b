"""`inspect`, `convert` and `verify`, as commands and as functions."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import gpupickle
from gpupickle.cli import main
from tests import models
from tests.loading.test_other_files import WRITERS
from tests.support.workers import ROOT, unavailable


@pytest.fixture
def run(capsys):
    def run(*args):
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def files(two_gpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def save():
        for name in "pickle 4", "torch zip", "ours":
            (folder / name).write_bytes(WRITERS[name](models.Tied().spread()))
        torch.save(torch.nn.DataParallel(models.MLP().cuda()), folder / "parallel")

    two_gpus(save)
    return folder


@pytest.mark.parametrize("name", ["pickle 4", "torch zip", "ours"])
def test_inspect_needs_no_framework(files, no_frameworks, name):
    report = no_frameworks(gpupickle.inspect, files / name)
    assert [row["name"] for row in report["arrays"]] == list(models.Tied().state_dict())
    head = {"shape": [10, 6], "dtype": "float32", "bytes": 240, "tied_to": "embed.weight"}
    assert head.items() <= report["arrays"][-1].items()
    assert report["devices"] == {"cuda:0": 240, "cuda:1": 216}
    assert report["unsafe"] == ["tests.models.Tied"]
    assert "torch.nn.modules.linear.Linear" in report["missing"]


def test_inspect_prints_a_short_plain_report(run, files):
    status, out, err = run("inspect", files / "pickle 4", files / "ours")
    assert (status, err) == (0, "")
    verdict = "needs cuda:0, cuda:1; pickle.load will fail without a GPU; run gpupickle convert"
    assert verdict in " ".join(out.split())
    assert "its arrays load on any device" in out
    assert f"torch {torch.__version__}" in " ".join(out.split())
    assert max(map(len, out.splitlines())) <= 80 and out.isascii() and "\x1b" not in out
    assert json.loads(run("inspect", "--json", files / "ours")[1]) == gpupickle.inspect(
        files / "ours"
    )


def test_text_from_a_file_cannot_reach_the_terminal(run, tmp_path):
    hostile = "[red]\x1b]0;title\x07\u202e"
    many = {f"layer{number}": np.ones(1) for number in range(50)}
    (tmp_path / "a").write_bytes(pickle.dumps({hostile: np.ones(1), **many}))
    (tmp_path / "b").write_bytes(b"c\x1b[2J\nname\n.")
    _, out, _ = run("inspect", tmp_path / "a", tmp_path / "b")
    assert r"[red]\x1b]0;title\x07\u202e" in out and r"\x1b[2J" in out and "\x1b" not in out
    assert "and 39 more" in out and "layer49" in run("inspect", "--all", tmp_path / "a")[1]


class Counting(io.BytesIO):
    reads = nbytes = 0

    def read(self, size=-1):
        data = super().read(size)
        self.reads, self.nbytes = self.reads + 1, self.nbytes + len(data)
        return data

    def readinto(self, buffer):
        count = super().readinto(buffer)
        self.reads, self.nbytes = self.reads + 1, self.nbytes + count
        return count


def test_inspect_skips_the_payloads_and_load_makes_few_reads():
    data = gpupickle.dumps([np.ones(5000) for _ in range(1000)])
    gpupickle.inspect(file := Counting(data))
    assert file.nbytes < len(data) / 100
    gpupickle.load(file := Counting(data))
    assert file.reads < 15


@pytest.mark.parametrize("name", ["pickle 4", "torch zip", "ours"])
def test_a_converted_pickle_works_with_no_gpu_and_remembers(
    files, no_frameworks, two_gpus, tmp_path, name
):
    no_frameworks(gpupickle.convert, files / name, path := tmp_path / "new.pkl")
    model = pickle.loads(path.read_bytes())
    assert model.head.weight is model.embed.weight
    assert model(models.TOKENS).equal(models.Tied()(models.TOKENS))
    assert two_gpus(lambda: models.devices(gpupickle.load(path))) == {
        "embed": "cuda:0",
        "body": "cuda:1",
    }


def test_convert_can_unwrap_rename_and_compress(run, files, tmp_path):
    options = "--unwrap", "--rename", "tests.models=elsewhere", "--compress", "zstd"
    assert run("convert", files / "parallel", tmp_path / "new.pkl", *options)[0] == 0
    assert gpupickle.inspect(tmp_path / "new.pkl")["containers"] == ["zstd", "gpupickle"]
    model = gpupickle.load(tmp_path / "new.pkl", rename={"elsewhere.MLP": models.MLP})
    assert type(model) is models.MLP and model(models.FEATURES).equal(models.MLP()(models.FEATURES))


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("codec", [[], ["xz"]])
def test_compress_stands_anywhere_with_a_codec_or_without(run, tmp_path, place, codec):
    gpupickle.dump([1], tmp_path / "a")
    words = [tmp_path / "a", tmp_path / "b.pkl"]
    assert run("convert", *words[:place], "--compress", *codec, *words[place:])[0] == 0
    assert gpupickle.inspect(tmp_path / "b.pkl")["containers"][0] == (codec or ["gzip"])[0]
    assert "invalid choice: 'zz'" in run("convert", "--compress", "zz", *words)[2]


@pytest.mark.parametrize("extension", [".safetensors", ".npz", ".h5"])
def test_exported_weights_read_back(files, no_frameworks, tmp_path, extension):
    no_frameworks(gpupickle.convert, files / "torch zip", path := tmp_path / f"w{extension}")
    model = models.Tied()
    for parameter in model.parameters():
        parameter.detach().zero_()
    gpupickle.set_weights(model, path)
    assert models.outputs(model) == models.outputs(models.Tied())
    assert gpupickle.load(path).keys() == model.state_dict().keys()


@pytest.mark.parametrize("extension", [".safetensors", ".npz", ".h5"])
def test_strides_names_and_dtypes_are_exported_exactly(tmp_path, extension):
    grid = np.arange(6.0).reshape(2, 3) / 8
    arrays = {"file": grid.T, "a": grid[:, ::-2].astype(">f4"), "a/b": np.array(True)}
    arrays |= {"half": grid.astype(ml_dtypes.bfloat16), "nibble": grid.astype(ml_dtypes.int4)}
    gpupickle.convert(io.BytesIO(gpupickle.dumps(arrays)), path := tmp_path / f"w{extension}")
    assert {k: v.tolist() for k, v in gpupickle.load(path).items()} == {
        k: v.tolist() for k, v in arrays.items()
    }
    if extension == ".safetensors":
        assert safetensors.torch.load_file(path)["half"].dtype == torch.bfloat16


def test_a_dtype_that_the_target_lacks_is_refused(tmp_path):
    source = io.BytesIO(pickle.dumps({"z": np.ones(1, complex), "t": np.zeros(1, "M8[s]")}))
    with pytest.raises(gpupickle.SaveError, match=r"z \(complex128\), t \(datetime64"):
        gpupickle.convert(source, tmp_path / "w.safetensors")
    assert not list(tmp_path.iterdir())


def test_javascript_reads_the_same_numbers(files, tmp_path):
    if not shutil.which("node"):
        unavailable("needs Node.js")
    gpupickle.convert(files / "pickle 4", tmp_path / "w.safetensors")
    command = ["node", ROOT / "examples" / "read_safetensors.js", tmp_path / "w.safetensors"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    expected = models.Tied().state_dict().items()
    assert found == {
        k: {"shape": list(v.shape), "values": v.flatten().tolist()} for k, v in expected
    }


def test_nothing_is_overwritten_without_force_and_never_the_source(run, tmp_path):
    (src := tmp_path / "src.pkl").write_bytes(data := pickle.dumps(np.ones(2)))
    (dst := tmp_path / "dst.pkl").write_bytes(b"old")
    os.link(src, tmp_path / "same.pkl")
    status, _, err = run("convert", src, dst)
    assert (status, dst.read_bytes()) == (1, b"old") and "--force" in err
    assert run("convert", src, dst, "--force")[0] == 0 and gpupickle.load(dst).tolist() == [1, 1]
    assert "source itself" in run("convert", src, tmp_path / "same.pkl", "--force")[2]
    assert src.read_bytes() == data


@pytest.mark.parametrize(("name", "kind"), [("ours", "xxh3"), ("torch zip", "CRC-32")])
def test_verify_names_the_damaged_array(run, files, tmp_path, name, kind):
    assert run("verify", files / name)[:2] == (0, f"{files / name}: ok ({kind})\n")
    data = bytearray((files / name).read_bytes())
    data[data.index(models.Tied().body[0].bias.detach().numpy().tobytes())] ^= 1
    (tmp_path / "bad").write_bytes(data)
    status, out, err = run("verify", tmp_path / "bad", files / name)
    assert status == 1 and "ok" in out and "array 'body.0.bias' fails its checksum" in err
    with pytest.raises(gpupickle.DamagedFileError):
        gpupickle.load(tmp_path / "bad")


def test_verify_says_when_there_are_no_checksums(run, files):
    status, out, _ = run("verify", files / "pickle 4")
    assert status == 0 and "no checksums" in out
    with pytest.warns(gpupickle.GPUPickleWarning, match="no checksums"):
        assert gpupickle.verify(files / "pickle 4") == []


def test_exit_codes_and_messages(run, files, tmp_path):
    status, out, err = run("inspect", tmp_path / "absent")
    assert (status, out, err.count("\n")) == (1, "", 1) and "No such file" in err
    assert run()[0] == run("convert", "a")[0] == run("convert", files / "ours", "a.txt")[0] == 2
    assert "examples:" in run("--help")[1] and "--unwrap checkpoint.pt" in run("convert", "-h")[1]
    version = subprocess.check_output([sys.executable, "-m", "gpupickle", "--version"], text=True)
    assert version == f"gpupickle {gpupickle.__version__}\n"


@pytest.mark.parametrize("name", ["pickle 4", "joblib", "ours"])
def test_an_array_keeps_its_subclass_through_convert(tmp_path, name):
    gpupickle.convert(io.BytesIO(WRITERS[name]({"m": np.matrix([[1, 2]])})), tmp_path / "new.pkl")
    assert repr(pickle.loads((tmp_path / "new.pkl").read_bytes())["m"]) == "matrix([[1, 2]])"
    assert gpupickle.weights(tmp_path / "new.pkl")["m"].tolist() == [[1, 2]]
