"""DDP and sharded models, on two real gloo processes."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpupickle
from tests import models
from tests.support.docs import examples
from tests.support.workers import Worker


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Runs a function on both ranks, and gives both results."""
    store = tmp_path_factory.mktemp("gloo") / "store"

    def join(rank):
        import datetime

        options = {"rank": rank, "world_size": 2, "timeout": datetime.timedelta(seconds=120)}
        torch.distributed.init_process_group("gloo", f"file://{store}", **options)

    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with Worker(env=env) as first, Worker(env=env) as second, ThreadPoolExecutor(2) as pool:

        def run(function):
            return list(pool.map(lambda m, rank: m(function, rank), (first, second), (0, 1)))

        run(join)
        yield run


def sharded():
    from torch.distributed.fsdp import fully_shard

    model = models.Tied()
    fully_shard(model.body)
    fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    models.step(model, optimizer)
    return model, optimizer


def assert_close(found, expected):
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_ddp_loads_as_its_module_without_a_process_group(ranks, dumps):
    def save(rank):
        model = torch.nn.parallel.DistributedDataParallel(models.Tied())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        models.step(model, optimizer)
        assert type(gpupickle.unwrap([model])[0]) is models.Tied
        return dumps([model, optimizer, model])

    model, optimizer, again = gpupickle.loads(ranks(save)[0])
    assert type(model) is models.Tied and again is model
    assert_close(models.outputs(model, optimizer), models.outputs(*models.trained()))


def test_fsdp2_is_gathered_into_one_ordinary_file(ranks, tmp_path):
    def save(rank):
        model, optimizer = sharded()
        with torch.no_grad():
            model(models.TOKENS)  # which leaves the root unsharded
        gpupickle.dump((model, optimizer, model.state_dict()), tmp_path / f"{rank}", gather=True)
        return (tmp_path / "0").exists()

    assert ranks(save) == [True, True]
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    data = (tmp_path / "0").read_bytes()
    assert b"torch.distributed" not in data
    for model, optimizer, state in gpupickle.loads(data), pickle.loads(data):
        assert type(model) is models.Tied and model.head.weight is model.embed.weight
        assert state["body.0.weight"].equal(model.body[0].weight)
        assert_close(models.outputs(model, optimizer), models.outputs(*models.trained()))


def test_tensor_parallel_layers_are_gathered(ranks, tmp_path):
    def save(rank):
        from torch.distributed.tensor import init_device_mesh, parallel

        plan = {"layers.0": parallel.ColwiseParallel(), "layers.2": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(models.MLP(6), init_device_mesh("cpu", (2,)), plan)
        gpupickle.dump(model, tmp_path / "file", gather=True)

    ranks(save)
    assert gpupickle.load(tmp_path / "file")(models.FEATURES).equal(models.MLP(6)(models.FEATURES))


def test_without_gather_one_rank_is_refused_and_does_not_hang(ranks, tmp_path):
    def save(rank):
        model, _ = sharded()
        for obj in (model, model.state_dict()) if rank == 0 else ():
            with pytest.raises(gpupickle.SaveError, match="gather=True"):
                gpupickle.dump(obj, tmp_path / "file")

    ranks(save)
    assert not list(tmp_path.iterdir())


def test_a_failure_on_one_rank_is_raised_on_both(ranks, tmp_path):
    def save(rank):
        model, _ = sharded()
        errors = []
        for obj, path in (model, "absent/file"), (list(model.parameters())[rank:], "file"):
            with pytest.raises((OSError, gpupickle.SaveError)) as caught:
                gpupickle.dump(obj, tmp_path / path, gather=True)
            errors.append(str(caught.value))
        return errors

    for unwritable, unequal in ranks(save):
        assert "No such file" in unwritable and "must save the same object" in unequal


def test_the_manuals_example(ranks, tmp_path):
    def run(rank):
        names = dict(zip(("model", "optimizer"), sharded(), strict=True))
        exec(
            examples("checkpoints", "Sharded torch models"),
            {**names, "gpupickle": gpupickle, "path": tmp_path / "file"},
        )

    ranks(run)
    assert_close(
        models.outputs(**gpupickle.load(tmp_path / "file")), models.outputs(*models.trained())
    )
