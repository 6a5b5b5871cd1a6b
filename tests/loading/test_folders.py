"""Checkpoints that are folders. tests/libraries has those of transformers and MLflow themselves."""

import json
import os
import pickle
import subprocess
import sys

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch

import gpupickle
from gpupickle.cli import main
from gpupickle.loading.folder import Folder
from tests.support.checkpoints import X, bits, damage, listed, net
from tests.support.workers import launcher

STATE = net().state_dict()


def write_index(path, weight_map):
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def sharded(folder, name="pytorch_model.bin", save=torch.save, state=STATE):
    weight_map = {key: f"part{key[0]}" for key in state}
    for shard in {*weight_map.values()}:
        save({key: state[key] for key in state if weight_map[key] == shard}, folder / shard)
    write_index(index := folder / f"{name}.index.json", weight_map)
    return index


@pytest.mark.parametrize("by_index", [False, True])
@pytest.mark.parametrize(
    "options", [(), ("model.safetensors", safetensors.torch.save_file), ("other.pt",)]
)
@pytest.mark.filterwarnings("ignore:.*no checksums")
def test_every_reader_takes_a_folder_of_shards_or_its_index(tmp_path, options, by_index):
    index = sharded(tmp_path, *options)
    path, size = index if by_index else tmp_path, sum(p.stat().st_size for p in tmp_path.iterdir())
    for call in gpupickle.load, gpupickle.weights, gpupickle.open_weights:
        assert listed(call(path)) == listed(STATE)
    gpupickle.set_weights(model := net(1), path)
    assert model(X).equal(net()(X))
    report = gpupickle.inspect(path)
    assert {row["name"] for row in report["arrays"]} == STATE.keys()
    assert report["containers"][0] == "Hugging Face folder"
    assert report["bytes"] == size
    assert main(["verify", str(path)]) == 0
    gpupickle.convert(path, tmp_path / "one.pt")
    assert listed(torch.load(tmp_path / "one.pt", weights_only=True)) == listed(STATE)


def test_shards_from_a_gpu_need_no_framework(one_gpu, no_frameworks, tmp_path):
    one_gpu(lambda: sharded(tmp_path, state=net().cuda().state_dict()))
    assert listed(no_frameworks(gpupickle.weights, tmp_path)) == listed(STATE)


def test_a_folder_behind_a_url_is_read(tmp_path):
    sharded(tmp_path)
    (system := fsspec.filesystem("memory")).put(f"{tmp_path}/", "folder", recursive=True)
    for url in "memory://folder", "memory://folder/pytorch_model.bin.index.json":
        assert listed(gpupickle.weights(url)) == listed(STATE)
    system.rm("folder", recursive=True)


def test_what_is_missing_or_damaged_is_named(tmp_path):
    index = sharded(tmp_path)
    damage(tmp_path / "part2", STATE["2.bias"])
    with pytest.raises(gpupickle.DamagedFileError, match=r"array '2.bias' fails"):
        gpupickle.verify(tmp_path)
    (tmp_path / "part2").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(gpupickle.LoadError, match=r"file 'part2'.*git lfs pull"):
        gpupickle.weights(tmp_path)
    (tmp_path / "part2").unlink()
    with pytest.raises(gpupickle.DamagedFileError, match="lacks 'part2'"):
        gpupickle.weights(tmp_path)
    write_index(index, {"0.bias": "part0", "9.bias": "part1"})
    with pytest.raises(gpupickle.DamagedFileError, match=r"'part1' lacks '9.bias'"):
        gpupickle.weights(tmp_path)


@pytest.mark.parametrize("name", ["../outside", "{outside}", "link", "sub/../../outside", "..\\x"])
def test_an_index_cannot_reach_outside_its_folder(tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    torch.save(STATE, outside := tmp_path / "outside")
    (folder / "link").symlink_to(outside)
    name = name.format(outside=outside)
    write_index(folder / "model.safetensors.index.json", dict.fromkeys(STATE, name))
    with pytest.raises(gpupickle.LoadError, match="outside its folder"):
        gpupickle.load(folder)
    flavors = {"flavors": {"sklearn": {"pickled_model": name}}}
    (folder / "MLmodel").write_text(json.dumps(flavors))
    with pytest.raises(gpupickle.LoadError, match="outside its folder"):
        gpupickle.load(folder)


def test_a_cache_of_links_is_followed(tmp_path):
    for name in "blobs", "snapshot":
        (tmp_path / name).mkdir()
    sharded(tmp_path / "blobs")
    for blob in (tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / blob.name).symlink_to(f"../blobs/{blob.name}")
    assert listed(gpupickle.weights(tmp_path / "snapshot")) == listed(STATE)


def test_a_shard_that_is_replaced_meanwhile_is_not_mixed_in(tmp_path):
    sharded(tmp_path, "model.safetensors", safetensors.torch.save_file)
    with gpupickle.open_weights(tmp_path) as arrays:
        os.utime(tmp_path / "part0", (0, 0))
        with pytest.raises(gpupickle.LoadError, match="'part0' has changed"):
            arrays["0.weight"]


@pytest.mark.parametrize("by_index", [False, True])
def test_an_index_in_upper_case_opens(tmp_path, by_index):
    index = sharded(tmp_path).rename(tmp_path / "PYTORCH_MODEL.BIN.INDEX.JSON")
    assert listed(gpupickle.weights(index if by_index else tmp_path)) == listed(STATE)


@pytest.mark.parametrize("call", [gpupickle.load, gpupickle.weights])
def test_a_shard_that_is_written_over_while_it_is_read_is_refused(tmp_path, monkeypatch, call):
    def open_and_spoil(folder, name, open=Folder.open):
        source = open(folder, name)
        if name == "part2":
            (tmp_path / name).write_bytes(safetensors.torch.save(other))
            os.utime(tmp_path / name, (0, 0))
        return source

    sharded(tmp_path, "model.safetensors", safetensors.torch.save_file)
    other = {key: x for key, x in net(1).state_dict().items() if key[0] == "2"}
    monkeypatch.setattr(Folder, "open", open_and_spoil)
    with pytest.raises(gpupickle.LoadError, match="'part2' has changed"):
        call(tmp_path)


def test_any_other_folder_gets_a_clear_error(tmp_path):
    (tmp_path / "last.pkl").touch()
    for call in gpupickle.load, gpupickle.weights, gpupickle.inspect:
        with pytest.raises(gpupickle.LoadError, match=r"is a folder.*'last.pkl'") as info:
            call(tmp_path)
        assert isinstance(info.value, IsADirectoryError)


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["shard", "MLflow", "distributed"])
def test_a_folder_runs_no_code_unless_it_is_trusted(tmp_path, kind):
    (folder := tmp_path / "model").mkdir()
    data = pickle.dumps({"w": np.ones(1), "x": Touch(tmp_path / "ran")})
    (folder / (".metadata" if kind == "distributed" else "part")).write_bytes(data)
    if kind == "shard":
        write_index(folder / "pytorch_model.bin.index.json", {"w": "part"})
    elif kind == "MLflow":
        (folder / "MLmodel").write_text("flavors:\n  sklearn:\n    pickled_model: part\n")
    with pytest.raises(gpupickle.LoadError, match=r"safe mode|damaged"):
        gpupickle.load(folder, safe=True)
    assert main(["inspect", str(folder)]) == (kind == "distributed")
    assert not (tmp_path / "ran").exists()


_TWO_RANKS = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from tests.loading.test_folders import distributed_state

folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=2)
mesh, state = init_device_mesh("cpu", (2,)), distributed_state()
for name, axis in ("rows", 0), ("columns", 1), ("single", 0):
    state[name] = distribute_tensor(state[name], mesh, [Shard(axis)])
dcp.save(state, checkpoint_id=folder)
dist.barrier()
dist.destroy_process_group()
"""


def distributed_state():
    return {
        "model": dict(STATE),
        "rows": torch.arange(15.0).reshape(5, 3).bfloat16(),
        "columns": torch.arange(7e5).reshape(700, 1000),
        "single": torch.ones(1, 2),
        "groups": [{"lr": 0.1, "moment": torch.ones(2)}],
        "step": 3,
    }


@pytest.fixture(scope="module")
def distributed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed") / "checkpoint"
    env = {**launcher()[1], "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = ([sys.executable, "-c", _TWO_RANKS, folder, rank] for rank in "01")
    ranks = [subprocess.Popen(command, env=env) for command in commands]
    assert [rank.wait() for rank in ranks] == [0, 0]
    return folder


@pytest.mark.parametrize("safe", [False, True])
def test_a_distributed_checkpoint_loads_whole(distributed, safe):
    loaded, expected = gpupickle.load(distributed, safe=safe), distributed_state()
    assert loaded.keys() == expected.keys()
    assert listed(loaded["model"]) == listed(STATE)
    assert loaded["columns"].equal(expected["columns"])
    for name in "rows", "single":
        assert bits(loaded[name]) == bits(expected[name])
    assert loaded["groups"][0]["lr"] == 0.1
    assert loaded["step"] == 3


def test_a_distributed_checkpoint_converts_without_torch(distributed, no_frameworks, tmp_path):
    no_frameworks(gpupickle.convert, distributed, tmp_path / "one.pt")
    loaded = torch.load(tmp_path / "one.pt", weights_only=True)
    assert loaded["columns"].equal(distributed_state()["columns"])
    assert loaded["step"] == 3
    gpupickle.set_weights(model := net(1), distributed)
    assert model(X).equal(net()(X))


def test_a_ranks_file_that_is_damaged_or_missing_is_found(distributed, tmp_path):
    for path in distributed.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    assert gpupickle.verify(tmp_path) == ["CRC-32"]
    damage(tmp_path / "__1_0.distcp", distributed_state()["columns"][9, 500:])
    with pytest.raises(gpupickle.DamagedFileError, match="array 'columns' fails"):
        gpupickle.verify(tmp_path)
    with pytest.raises(gpupickle.DamagedFileError, match="checksum"):
        gpupickle.load(tmp_path)
    (tmp_path / "__1_0.distcp").unlink()
    with pytest.raises(gpupickle.DamagedFileError, match=r"lacks '__1_0.distcp'"):
        gpupickle.weights(tmp_path)
