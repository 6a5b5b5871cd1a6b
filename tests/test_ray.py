"""A real Ray on loopback. Its actors have a GPU; its driver has none."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import gpupickle
from tests import models
from tests.support.docs import examples
from tests.support.workers import CPU_ONLY, Worker, launcher, needs_gpus
from tests.test_dask import arrays, describe, expected, train

GPUS = 0 if CPU_ONLY else 2
PRIVATE = {
    "RAY_AUTH_TOKEN": os.urandom(32).hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps every server on loopback
}


@contextlib.contextmanager
def cluster(home):
    # Without this file Ray asks the clouds' metadata services where it runs, reporting or not.
    (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    prefix, env = launcher(GPUS)
    command = [*prefix, Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
    command += ["--include-dashboard=false", "--disable-usage-stats", f"--temp-dir={home}"]
    command += ["--node-ip-address=127.0.0.1", f"--port={port}", "--num-cpus=3"]
    command += [f"--num-gpus={GPUS}", "--object-store-memory=200000000"]
    # Even with reporting off, Ray would send one report to say so. This port refuses it.
    sink = socket.socket()
    sink.bind(("127.0.0.1", 0))
    env["RAY_USAGE_STATS_REPORT_URL"] = "http://{}:{}".format(*sink.getsockname())
    env |= {**PRIVATE, "NO_PROXY": "127.0.0.1", "HOME": home, "PYTHONUNBUFFERED": "1"}
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with sink, subprocess.Popen(command, env=env, **options) as head:
        try:
            assert any("Ray runtime started" in line for line in head.stdout)
            yield f"127.0.0.1:{port}"
        finally:
            head.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                head.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def driver():
    """Runs a function of `ray` and of two actors, each of which calls what it is given."""

    def start(address):
        import ray

        ray.init(address, _node_ip_address="127.0.0.1", log_to_driver=False)
        gpupickle.ray.setup()

        @ray.remote(num_gpus=GPUS // 2)
        class Runner:
            def run(self, function, *args):
                return function(*args)

        sys.modules["__main__"].actors = Runner.remote(), Runner.remote()

    def run(function):
        return function(sys.modules["ray"], *sys.modules["__main__"].actors)

    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        cluster(home) as address,
        Worker(without=["cupy", "cupyx"], env=PRIVATE) as machine,
    ):
        machine(start, address)
        yield lambda function: machine(run, function)


@pytest.mark.parametrize("cls", [models.Tied, models.PortableTied])
def test_a_model_reaches_the_driver_and_trains_there(driver, cls):
    found = driver(lambda ray, actor, _: describe(*ray.get(actor.run.remote(train, cls))))
    assert found == expected("cpu")


@needs_gpus
def test_what_arrives_is_writable_and_tied(driver):
    def get(ray, actor, _):
        tensor, view, array, _ = ray.get(actor.run.remote(arrays))
        view.zero_()
        array += 1
        return tensor.tolist(), array

    values, array = driver(get)
    assert (values, array.tolist(), type(array)) == ([1, 1, 0, 0], [1, 2, 3], np.ndarray)


@needs_gpus
def test_another_actor_gets_it_on_its_gpu_and_host_tensors_stay(driver):
    def relay(ray, first, second):
        pair, parts = first.run.remote(train), first.run.remote(arrays)
        moved = second.run.remote(lambda pair: describe(*pair), pair)
        return ray.get([moved, second.run.remote(lambda ps: [str(p.device) for p in ps], parts)])

    assert driver(relay) == [expected("cuda:0"), ["cuda:0", "cuda:0", "<CUDA Device 0>", "cpu"]]


@needs_gpus
def test_a_receiver_can_opt_out_and_references_still_travel(driver):
    def fetch(parts):
        import ray

        with gpupickle.portable("cpu"):
            return str(ray.get(parts[0])[0].device), parts[1].tolist()

    def relay(ray, first, second):
        return ray.get(second.run.remote(fetch, [first.run.remote(arrays), models.TOKENS]))

    assert driver(relay) == ("cpu", models.TOKENS.tolist())


@pytest.mark.parametrize("version", ["2.9.3", "3.0.0.dev0"])
def test_an_untested_version_is_refused(monkeypatch, version):
    monkeypatch.setattr("ray.__version__", version)
    with pytest.raises(gpupickle.GPUPickleError, match=f"not with {version}: pip install"):
        gpupickle.ray.setup()


def test_the_manuals_example(driver):
    def run(ray, *_):
        names = {"gpupickle": gpupickle, "ray": ray, "train": models.trained, "gpus": 0}
        exec(examples("checkpoints", "Ray"), names)
        return describe(*names["model"])

    assert driver(run) == expected("cpu")
