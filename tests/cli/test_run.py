"""`gpupickle run`, which is compared with `python` where the two should agree."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.workers import launcher


@pytest.fixture(scope="module")
def no_frameworks_path(tmp_path_factory):
    """A folder that hides torch and CuPy, which take seconds to import."""
    folder = tmp_path_factory.mktemp("hidden")
    for name in "torch", "cupy":
        (folder / f"{name}.py").write_text("raise ImportError")
    return folder


@pytest.fixture
def python(tmp_path, no_frameworks_path):
    def run(*arguments, source=None, frameworks=False, **variables):
        if source is not None:
            (tmp_path / "demo.py").write_text(textwrap.dedent(source))
        env = {**launcher()[1], **variables}
        if not frameworks:
            env["PYTHONPATH"] += f":{no_frameworks_path}"
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


RUN = "-m", "gpupickle", "run"
MANNERS = """
    import atexit, sys, warnings, __main__
    atexit.register(lambda: print(sys.modules["__main__"] is __main__))
    print(__name__, __file__, sys.argv, sys.path[0], __spec__ and __spec__.name)
    warnings.warn("careful")
    sys.exit(7)
"""


@pytest.mark.parametrize("program", [["demo.py"], ["-m", "demo"]])
def test_a_program_has_its_own_arguments_warnings_and_status(python, program):
    arguments = *program, "--device", "x", "-m", "y", "-h", "--", "z"
    expected = python(*arguments, source=MANNERS)
    found = python(*RUN, "--device", "cpu", *arguments)
    assert found.stdout == expected.stdout
    assert found.stderr == expected.stderr
    assert found.returncode == 7


@pytest.mark.parametrize(
    "source",
    [
        "def fail():\n    int('x')\ntry:\n    fail()\nexcept ValueError:\n    1 / 0",
        "def broken(:",
        "import sys; sys.exit('a message')",
    ],
)
def test_a_failure_reads_as_it_does_under_python(python, source):
    expected = python("demo.py", source=source)
    found = python(*RUN, "demo.py")
    assert found.stderr == expected.stderr
    assert found.returncode == expected.returncode


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "name a script"), (["absent.py"], "no script"), (["--device=x", "."], "unknown device")],
)
def test_misuse_is_explained(python, arguments, message):
    done = python(*RUN, *arguments)
    assert message in done.stderr
    assert done.returncode == 2


POOLS = """
    import multiprocessing, joblib

    def double(number):
        import cupy
        return cupy.asarray(2 * number).get().item()

    if __name__ == "__main__":
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            print(pool.map(double, [1]))
        print(joblib.Parallel(2)(joblib.delayed(double)(number) for number in (2, 3)))
"""


def test_pools_of_processes_are_covered(python):
    done = python(*RUN, "demo.py", source=POOLS)
    assert done.stdout.splitlines() == ["[2]", "[4, 6]"], done.stderr


FORK_BESIDE_A_THREAD = """
    import os, threading, torch

    started, stop = threading.Event(), threading.Event()
    threading.Thread(target=lambda: (started.set(), stop.wait())).start()
    started.wait()
    if not os.fork():
        print(torch.ones(1, device="cuda").cuda().device, flush=True)
        os._exit(0)
    os.wait()
    stop.set()
"""


def test_a_process_forked_while_a_thread_runs_is_covered(python):
    done = python(*RUN, "demo.py", source=FORK_BESIDE_A_THREAD, frameworks=True)
    assert done.stdout == "cpu\n" and "Exception ignored" not in done.stderr, done.stderr


EVERYWHERE = """
    import threading, torch

    assert torch.cuda.is_available()
    SCALE = torch.tensor(2).cuda()  # which a spawned worker runs again

    class Doubles(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.tensor(index + 1, device="cuda") * SCALE

    def show(*items):
        print([item.cuda().item() for item in items], flush=True)

    if __name__ == "__main__":
        for method in "fork", "spawn":
            options = {"num_workers": 1, "multiprocessing_context": method, "pin_memory": True}
            show(*torch.utils.data.DataLoader(Doubles(), **options))
        threading.Timer(0.1, show, [torch.load("weights.pt")["w"]]).start()
        torch.load("model.pt")
"""


def test_threads_and_workers_are_covered_and_weights_only_stands(python, one_gpu, tmp_path):
    def save():
        import torch

        torch.save({"w": torch.tensor(5).cuda()}, tmp_path / "weights.pt")
        torch.save(torch.nn.Linear(1, 1).cuda(), tmp_path / "model.pt")

    one_gpu(save)
    done = python(*RUN, "--pretend-gpu", "demo.py", source=EVERYWHERE, frameworks=True)
    assert done.stdout.splitlines() == ["[2, 4]", "[2, 4]", "[5]"]
    assert "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1" in done.stderr
    assert done.returncode == 1

    source = "import torch; print(torch.load('model.pt').weight.device)"
    allowed = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    assert python(*RUN, "demo.py", source=source, frameworks=True, **allowed).stdout == "cpu\n"
