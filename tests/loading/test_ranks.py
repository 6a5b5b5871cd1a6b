"""The files that each rank writes for itself. tests/data/ranks has those of four real ranks."""

import io
import shutil
import tarfile

import fsspec
import pytest
import torch

import gpupickle
from tests.data.ranks.make import filled, net
from tests.support.checkpoints import bits, damage, listed
from tests.support.workers import ROOT, fresh

ARCHIVES = sorted((ROOT / "tests" / "data" / "ranks").glob("*.tar.xz"))
WAYS = ["fsdp", "hybrid", "tensor_parallel", "pipeline", "sharded_tensor", "replicated"]
X = filled(2, 3)
STATE = listed(net().state_dict())


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def saved(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("way", WAYS)
def test_every_reader_takes_the_folder_as_the_whole_model(saved, way):
    for call in gpupickle.load, gpupickle.weights, gpupickle.open_weights:
        assert listed(call(saved / way)) == STATE
    assert listed(gpupickle.load(saved / way, safe=True)) == STATE
    gpupickle.set_weights(model := net().to("meta"), saved / way)
    assert model(X).equal(net()(X))
    rows = gpupickle.inspect(saved / way)["arrays"]
    assert {row["name"]: row["shape"] for row in rows}["1.weight"] == [7, 7]
    for name in "one.pt", "one.pkl", "one.safetensors":
        gpupickle.convert(saved / way, saved / name)
        assert listed(gpupickle.load(saved / name, safe=True)) == STATE


def test_joining_needs_no_torch(saved, no_frameworks):
    assert listed(no_frameworks(gpupickle.weights, saved / "tensor_parallel")) == STATE


def test_objects_parameters_and_ties_are_kept(saved):
    loaded = gpupickle.load(saved / "nested")
    assert type(loaded["args"].w) is torch.nn.Parameter and loaded["args"].lr == 0.1
    assert loaded["args"].w.equal(filled(9))
    first, second = loaded["tied"]
    assert bits(first) == bits(filled(5, 3).bfloat16())
    first.zero_()
    assert not second.any()


def test_an_optimizers_files_open_in_a_folder_of_their_own(saved):
    for path in (saved / "fsdp").glob("model_*"):
        path.unlink()
    model = net()
    state = gpupickle.load(saved / "fsdp")
    torch.optim.Adam(model.parameters()).load_state_dict(state)
    torch.testing.assert_close(state["state"][2]["exp_avg"], model[1].weight / 10)


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("fsdp/model_world_size_4_rank_0.pt", r"'model\w+_1.pt', '\w+_2.pt', '\w+_3.pt'$"),
        ("sharded_tensor/ba10-rank3.pt", r"'ba10-rank0.pt', '\S+', 'ba10-rank2.pt'$"),
    ],
)
def test_one_ranks_file_is_refused_and_the_others_are_named(saved, name, others):
    for call in (
        *(gpupickle.load, gpupickle.weights, gpupickle.open_weights, gpupickle.inspect),
        lambda path: gpupickle.set_weights(net(), path),
        lambda path: gpupickle.convert(path, saved / "one.pkl"),
        lambda path: gpupickle.convert(path, saved / "one.pt"),
    ):
        with pytest.raises(gpupickle.LoadError, match=f"one rank's part.*others are {others}"):
            call(saved / name)
        with pytest.raises(gpupickle.LoadError, match="one rank's part"):
            call(io.BytesIO((saved / name).read_bytes()))
    assert not list(saved.glob("one.*"))
    assert gpupickle.verify(saved / name) == ["CRC-32"]


def test_a_rank_that_has_everything_opens_alone(saved):
    for call in gpupickle.load, gpupickle.weights:
        assert listed(call(saved / "replicated" / "rank_2.pt")) == STATE


def test_a_program_that_expects_a_ranks_part_gets_it(saved):
    def parts(path):
        with gpupickle.portable():
            taken_over = torch.load(path, weights_only=False)
        torch.distributed.init_process_group("gloo", f"file://{path}.store", rank=0, world_size=1)
        return [x["0.bias"]._local_tensor.tolist() for x in (taken_over, gpupickle.load(path))]

    path = saved / "hybrid" / "rank1.pt"
    assert fresh(parts, path, env={"GLOO_SOCKET_IFNAME": "lo"}) == [STATE["0.bias"][4:]] * 2


@pytest.mark.parametrize(
    "name",
    [
        "fsdp/model_world_size_4_rank_0.pt",
        "sharded_tensor/ba10-rank3.pt",
        "tensor_parallel/shard-00004-of-00004.bin",
    ],
)
def test_a_missing_rank_is_named(saved, name):
    (path := saved / name).unlink()
    with pytest.raises(gpupickle.DamagedFileError, match=f"lacks '{path.name}', so"):
        gpupickle.load(path.parent)


def test_a_missing_replica_does_no_harm(saved):
    (saved / "hybrid" / "rank0.pt").unlink()
    assert listed(gpupickle.weights(saved / "hybrid")) == STATE


def test_files_of_different_saves_are_not_mixed(saved):
    shutil.copy(saved / "hybrid" / "rank1.pt", saved / "fsdp" / "model_world_size_4_rank_1.pt")
    with pytest.raises(gpupickle.DamagedFileError, match="out of place"):
        gpupickle.weights(saved / "fsdp")
    shutil.copytree(saved / "hybrid", saved / "sharded_tensor", dirs_exist_ok=True)
    with pytest.raises(gpupickle.LoadError, match=r"several sets.*'rank\*.pt', 'ba10-rank\*.pt'"):
        gpupickle.weights(saved / "sharded_tensor")


def test_parts_that_are_yet_to_be_summed_are_refused(saved):
    with pytest.raises(gpupickle.LoadError, match="placed as Partial"):
        gpupickle.weights(saved / "partial")


def test_damage_to_one_rank_is_found(saved):
    damage(saved / "fsdp" / "model_world_size_4_rank_2.pt", net()[1].weight.detach()[4:6])
    for call in gpupickle.verify, gpupickle.weights:
        with pytest.raises(gpupickle.DamagedFileError, match=r"'1.weight' fails"):
            call(saved / "fsdp")
    with pytest.raises(gpupickle.DamagedFileError, match="checksum"):
        gpupickle.load(saved / "fsdp")


def test_ranks_behind_a_url_are_read(saved):
    (system := fsspec.filesystem("memory")).put(f"{saved}/fsdp/", "ranks", recursive=True)
    assert listed(gpupickle.weights("memory://ranks")) == STATE
    with pytest.raises(gpupickle.LoadError, match=r"others are 'model_world_size_4_rank_0.pt'"):
        gpupickle.weights("memory://ranks/model_world_size_4_rank_1.pt")
    system.rm("ranks", recursive=True)


def test_numbered_files_of_plain_tensors_are_no_model(tmp_path):
    for rank in 0, 1:
        torch.save({"w": X[rank]}, tmp_path / f"mp_rank_{rank}.pt")
    with pytest.raises(IsADirectoryError, match="Name one of"):
        gpupickle.load(tmp_path)
