"""A real Dask cluster on loopback. Its workers have a GPU; its scheduler has none."""

import contextlib
import functools
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import gpupickle
from tests import models
from tests.support.docs import examples
from tests.support.workers import CPU_ONLY, Worker, launcher, needs_gpus


@contextlib.contextmanager
def process(*command, gpus=0):
    prefix, env = launcher(gpus)
    with subprocess.Popen(
        [*prefix, sys.executable, "-m", "dask", *map(str, command)], env=env
    ) as started:
        try:
            yield
        finally:
            started.kill()


def worker(scheduler_file, name):
    options = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"
    options += "--no-nanny", "--nthreads", 1, "--local-directory", scheduler_file.parent
    gpus = 0 if CPU_ONLY else 1
    return process(
        "worker", "--scheduler-file", scheduler_file, "--name", name, *options, gpus=gpus
    )


@pytest.fixture(scope="module")
def scheduler_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("dask") / "scheduler.json"
    options = "--host", "127.0.0.1", "--port", 0, "--dashboard-address", "127.0.0.1:0"
    with (
        process("scheduler", "--scheduler-file", path, "--no-dashboard", *options),
        worker(path, "first"),
    ):
        yield path


def connected(machine, scheduler_file):
    """Runs a function of a client on `machine`."""

    def run(function):
        import distributed

        with distributed.Client(scheduler_file=scheduler_file, timeout=120) as client:
            gpupickle.dask.setup(client)
            client.wait_for_workers(1, timeout=120)
            return function(client)

    return lambda function: machine(run, function)


@pytest.fixture(scope="module")
def laptop(scheduler_file):
    with Worker(without=["cupy", "cupyx"]) as machine:
        yield connected(machine, scheduler_file)


def train(cls=models.Tied):
    model, optimizer = models.trained(cls)
    if CPU_ONLY:
        return model, optimizer
    model.cuda().device = torch.device("cuda:0")
    models.follow_parameters(optimizer)
    return model, optimizer


def arrays():
    import cupy

    tensor = torch.ones(4).bfloat16().cuda()
    return [tensor, tensor[2:], cupy.asarray(np.arange(3)), torch.ones(1)]


def describe(model, optimizer):
    return str(model.embed.weight.device), str(model.device), models.outputs(model, optimizer)


def expected(device):
    return device, device, models.outputs(*models.trained())


@pytest.mark.parametrize("cls", [models.Tied, models.PortableTied])
def test_a_model_reaches_a_client_with_no_gpu(laptop, cls):
    def gather(client):
        alone = client.submit(lambda: train(cls)[0]).result()
        assert alone.head.weight is alone.embed.weight
        return describe(*client.submit(train, cls).result())

    assert laptop(gather) == expected("cpu")


@needs_gpus
def test_arrays_keep_their_ties_and_cupys_become_numpys(laptop):
    def gather(client):
        tensor, view, array, _ = client.submit(arrays).result()
        view.zero_()
        array += 1
        return tensor.tolist(), array, client.submit(lambda: arrays()[2]).result()

    values, array, alone = laptop(gather)
    assert (values, array.tolist(), type(alone)) == ([1, 1, 0, 0], [1, 2, 3], np.ndarray)


@needs_gpus
def test_a_worker_that_joins_later_gets_and_sends_models_on_its_gpu(laptop, scheduler_file):
    def relay(client):
        client.wait_for_workers(2, timeout=120)
        pair, parts = client.submit(train, workers="late"), client.submit(arrays, workers="first")
        devices = client.submit(lambda parts: [str(p.device) for p in parts], parts, workers="late")
        gathered = describe(*pair.result())
        moved = client.submit(lambda pair: describe(*pair), pair, workers="first")
        return moved.result(), devices.result(), gathered

    laptop(id)
    with worker(scheduler_file, "late"):
        moved, devices, gathered = laptop(relay)
        laptop(lambda client: client.retire_workers(names=["late"]) and None)
    assert (moved, gathered) == (expected("cuda:0"), expected("cpu"))
    assert devices == ["cuda:0", "cuda:0", "<CUDA Device 0>", "cpu"]


def test_gpu_arguments_cross_a_scheduler_that_has_none(one_gpu, scheduler_file):
    def send(client):
        import dask

        model, optimizer = train()
        number = client.submit(abs, -1)
        futures = [
            client.submit(describe, model, optimizer=optimizer),
            client.submit(lambda n, m, o: describe(m, o), number, model, optimizer),
            client.submit(lambda pair: describe(*pair), *client.scatter([(model, optimizer)])),
            client.compute(dask.delayed(describe)(model, optimizer)),
        ]
        mixed = client.submit(lambda items: (items[0], str(items[1].device)), [number, arrays()[0]])
        return client.gather(futures), mixed.result()

    assert connected(one_gpu, scheduler_file)(send) == ([expected("cuda:0")] * 4, (1, "cuda:0"))


def test_map_takes_gpu_arguments_across_a_scheduler_that_has_none(one_gpu, scheduler_file):
    async def where(model):
        return str(model.device)

    def send(client):
        model, optimizer = train()
        futures = [
            *client.map(describe, [model] * 2, [optimizer] * 2),
            *client.map(describe, [model], optimizer=optimizer, pure=False),
            *client.map(functools.partial(describe, model), [optimizer]),
        ]
        return client.gather(futures), client.gather(client.map(where, [model]))

    found, awaited = connected(one_gpu, scheduler_file)(send)
    assert found == [expected("cuda:0")] * 4
    assert awaited == ["cuda:0"]


def test_collections_take_gpu_arguments_and_keep_their_annotations(one_gpu, scheduler_file):
    def on_gpu(block, model):
        return block * 0 + model.embed.weight.is_cuda

    def send(client):
        import dask.array
        import dask.bag

        model, _ = train()
        blocks = dask.array.zeros(4, chunks=2).map_blocks(on_gpu, model=model, dtype=float) + 1
        bag = dask.bag.from_sequence([0, 0], npartitions=2).map(on_gpu, model=model)
        with dask.annotate(retries=7):
            future = client.compute(dask.delayed(on_gpu)(0, model))
        values = [*blocks.compute(), *bag.compute(), client.get({"k": (on_gpu, 0, model)}, "k")]
        future.result()
        key = future.key
        return values, client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.tasks[key].retries
        )

    values, retries = connected(one_gpu, scheduler_file)(send)
    assert values == [2, 2, 2, 2, 1, 1, 1]
    assert retries == 7


def predict(batch, model, number):
    return model(batch).sum().item() + len(model.words) + number


def test_what_tasks_share_is_sent_once(laptop):
    def send(client):
        import dask

        model = torch.nn.Linear(512, 512)
        model.words = [f"word {number}" for number in range(50_000)]
        batches = [torch.rand(1 + number % 7, 512) for number in range(30)]
        tasks = [(batch, model, number) for number, batch in enumerate(batches)]
        limit = {"distributed.admin.large-graph-warning-threshold": "4 MiB"}
        with dask.config.set(limit), warnings.catch_warnings():
            warnings.filterwarnings("error", "Sending large graph")
            delayed = dask.compute(*(dask.delayed(predict)(*task) for task in tasks))
            mapped = client.gather(client.map(predict, *zip(*tasks, strict=True)))
        return list(delayed), mapped, [predict(*task) for task in tasks]

    delayed, mapped, direct = laptop(send)
    assert delayed == pytest.approx(direct, abs=1e-3)
    assert mapped == pytest.approx(direct, abs=1e-3)


@pytest.mark.parametrize("version", ["2024.12.1", "2099.1.0"])
def test_an_untested_version_is_refused(monkeypatch, version):
    monkeypatch.setattr("distributed.__version__", version)
    with pytest.raises(gpupickle.GPUPickleError, match=f"not with {version}: pip install"):
        gpupickle.dask.setup(None)


def test_a_newer_version_can_be_tried(laptop):
    def run(client):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("distributed.__version__", "2099.1.0")
            patch.setenv("GPUPICKLE_UNTESTED", "1")
            return list(gpupickle.dask.setup(client).values())

    assert laptop(run) == [{"status": "OK"}]


def test_the_manuals_example(laptop):
    def run(client):
        exec(
            examples("checkpoints", "Dask"),
            names := {"gpupickle": gpupickle, "train": train, "client": client},
        )
        return describe(*names["model"])

    assert laptop(run) == expected("cpu")
