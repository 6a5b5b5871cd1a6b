"""A program that starts one worker for each of no GPUs fails, and one that probes does not."""

import pickle
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

import gpupickle
from gpupickle import DeviceError, redirect
from tests.support.workers import launcher

# Every kind of worker is a thread here, or an imitation of one, so that no process is started.
LIBRARY = """
    import threading, torch
    from multiprocessing.dummy import Pool, Process

    done = []

    def work(rank=0):
        done.append(rank)

    def train(rank=0, net=None):
        torch.nn.Linear(1, 1)(torch.ones(1)).backward()
        work()

    def start(rank, task=work):
        (worker := Process(target=task, args=[rank])).start()
        worker.join()

    def launch(config):
        for rank in range(config.world_size):
            start(rank)

    def Popen(rank):
        work(rank)

    class Worker(threading.Thread):
        run = work

    class Launcher:
        def one(self, rank):
            start(rank)

        def each(self, count):
            for rank in range(count):
                self.one(rank)
"""
START = """
import argparse, concurrent.futures as futures, json, joblib, subprocess, sys, torch
import launching
from launching import *
"""
COUNT = "n = torch.cuda.device_count()\n"
IDLE = {
    "a loop": "for rank in range(n):\n    (p := Process(target=work)).start()\n    p.join()",
    "a loop that counts": "for rank in range(torch.cuda.device_count()):\n    start(rank)",
    "a config, in another file": "launch(argparse.Namespace(world_size=2 * n))",
    "a count that has been through JSON": "launching.Launcher().each(json.loads(json.dumps(n)))",
    "a list of Popens": "gpus = list(range(n))\nps = [Popen(g) for g in gpus]\nprint(ps)",
    "a module's function": "for i, gpu in enumerate(\n    range(n)\n):\n    launching.start(gpu)",
    "a subclass": "for w in [Worker() for _ in range(n)]:\n    w.start()\n    w.join()",
    "an inner loop": "for seed in 1, 2:\n    for gpu in range(n):\n        start(gpu)",
    "a sweep": (
        "for seed in [1]:\n    n = torch.cuda.device_count()\n    print(subprocess.PIPE)\n"
        "    Launcher().each(n)"
    ),
    "an outer loop": "for gpu in range(n):\n    [Popen(each) for each in (1, 2)]",
    "after a probe": "if n > 1 or not torch.cuda.is_available(): print(n)\nLauncher().each(n)",
    "with an exit": "Launcher().each(n)\nsys.exit(0)",
    "a model that is then tested": (
        "net = torch.nn.Linear(1, 1).share_memory()\n"
        "for rank in range(n):\n    start(rank, train)\nnet(torch.ones(1))"
    ),
    "a pool of that size": "with Pool(n) as pool: pool.map(work, [0])",
    "a pool's map": "with Pool(1) as pool: pool.map(work, range(n))",
    "a pool's starmap": "with Pool(1) as pool: pool.starmap(work, zip(range(n)))",
    "a pool's imap": "with Pool(1) as pool: list(pool.imap_unordered(work, range(n)))",
    "an executor of that size": "futures.ThreadPoolExecutor(n).submit(work).result()",
    "an executor's map": "list(futures.ThreadPoolExecutor().map(work, range(n)))",
    "an executor's tasks": (
        "with futures.ThreadPoolExecutor() as pool:\n"
        "    tasks = {pool.submit(work): rank for rank in range(n)}"
    ),
    "joblib": "joblib.Parallel(1)(joblib.delayed(work)(rank) for rank in range(n))",
}
BUSY = {
    "the count is printed": "print(n)",
    "the GPUs are listed": "for i in range(n):\n    print(torch.cuda.get_device_name(i))",
    "the driver is asked of each": (
        "for i in range(n):\n    subprocess.run(['nvidia-smi', '-i', str(i)])\nprint(n)"
    ),
    "a function asks it": (
        "def used(i):\n    return subprocess.getoutput(f'nvidia-smi -i {i}')\n"
        "print([used(i) for i in range(n)])"
    ),
    "each is seeded": "for i in range(n):\n    torch.cuda.manual_seed(i)\nwork()",
    "a branch for the CPU": "if n > 1:\n    Launcher().each(n)\nelse:\n    work()",
    "at least one": "Launcher().each(max(n, 1))",
    "the first rank is this process": "for r in range(1, n):\n    Process(target=work)\nwork()",
    "it trains by itself": "for rank in range(n):\n    start(rank, train)\ntrain()",
    "another worker takes over": "ps = [Popen(g) for g in range(n)]\nps = ps or [Popen(0)]",
    "a monitor for each": "Launcher().each(n)\ntorch.ones(2).sum()",
    "nothing to download": "for url in []:\n    subprocess.run(url)\ntrain()",
    "a long loop": "for i in [1]:\n" + "    n += len('')\n" * 60 + "    if n: start(i)\nprint(n)",
    "a list from which all are left out": "[Popen(gpu) for gpu in range(2) if gpu < n]",
    "it compiles": "torch.compile(lambda x: -x, backend='eager', fullgraph=True)(torch.ones(1))",
    "nothing to retry": "Launcher().each(2)\nfor job in []:\n    start(job)",
    "a pool with tasks": "with Pool(n or 1) as pool: pool.map(work, [0]); pool.map(work, [])",
    "nothing to upload": "train()\nfor file in []:\n    subprocess.run(file)",
}


@pytest.fixture
def run(no_gpu, tmp_path):
    """Runs a program in a scope. Gives its error, or else whether any work was done."""
    (tmp_path / "launching.py").write_text(textwrap.dedent(LIBRARY))

    def run(source, pretend_gpu):
        sys.path.insert(0, str(tmp_path))
        space = {"__name__": "__main__"}
        try:
            with redirect(pretend_gpu=pretend_gpu):
                exec(START + COUNT * ("device_count" not in source) + source, space)
        except (DeviceError, KeyError) as error:
            return str(error)
        except SystemExit:
            pass
        finally:
            del sys.path[0], sys.modules["launching"]
            assert sys.gettrace() is None
        return bool(space["done"])

    return lambda source, pretend_gpu=False: no_gpu(run, source, pretend_gpu)


@pytest.mark.parametrize("name", IDLE)
def test_a_program_that_would_do_nothing_fails_and_works_as_advised(run, name):
    assert "--pretend-gpu" in str(run(IDLE[name]))
    assert run(IDLE[name], pretend_gpu=True) is True


@pytest.mark.parametrize("name", BUSY)
def test_a_program_that_can_do_without_gpus_is_left_alone(run, name):
    assert type(run(BUSY[name])) is bool


def test_a_programs_own_error_is_not_hidden(run):
    assert run("Launcher().each(n)\n{}['own']") == "'own'"


def test_torchs_launcher_refuses_at_once(run):
    assert "--pretend-gpu" in run("torch.multiprocessing.spawn(work, nprocs=n)\n{}['later']")
    launch = "from torch.distributed import run\nrun.determine_local_world_size(str(n))"
    assert "--pretend-gpu" in run(launch)


class Model:
    def fit(self):
        for _ in range(torch.cuda.device_count()):
            threading.Thread(target=print).start()


def test_a_loaded_model_fails_in_the_call_that_does_nothing(no_gpu):
    def run():
        model = gpupickle.loads(pickle.dumps(Model()), redirect=True)
        for _ in range(2):
            with pytest.raises(DeviceError, match="--pretend-gpu"):
                model.fit()

    no_gpu(run)


def test_a_whole_program_has_the_status_of_a_failure(tmp_path):
    (tmp_path / "launching.py").write_text(
        "import os\ndef each(count):\n    for gpu in range(count): os.system('true')"
    )
    (tmp_path / "cupy.py").write_text("raise ImportError")
    (tmp_path / "main.py").write_text(
        "import cupy\nn = cupy.cuda.runtime.getDeviceCount()\n"
        "import launching\nlaunching.each(n)\nprint('done')"
    )
    command = [sys.executable, "-m", "gpupickle", "run", tmp_path / "main.py"]
    done = subprocess.run(command, env=launcher()[1], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("done\n", 1) and "--pretend-gpu" in done.stderr
