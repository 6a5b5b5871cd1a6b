"""`gpupickle run`, which is compared with `python` where the two should agree."""

import configparser
import site
import subprocess
import sys
import textwrap
import venv

import numpy as np
import pytest

import gpupickle
from tests.support.workers import ROOT, launcher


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


def test_a_program_that_insists_on_a_gpu_is_told_how_to_get_one(python):
    pytest.importorskip("torch")
    source = "import torch\nassert torch.cuda.is_available()"
    assert "--pretend-gpu" in python(*RUN, "demo.py", source=source, frameworks=True).stderr
    assert python(*RUN, "--pretend-gpu", "demo.py", frameworks=True).returncode == 0
    assert "--pretend-gpu" not in python(*RUN, "demo.py", source="assert False").stderr


ENVIRONMENT = """
    import os, sys
    assert "numpy" not in sys.modules
    os.environ["OPENBLAS_NUM_THREADS"] = "2"
    import numpy, threadpoolctl
    print(threadpoolctl.threadpool_info()[0]["num_threads"])
    os.environ["OMP_NUM_THREADS"] = "2"
    import torch
    print(torch.get_num_threads())
    torch.ones(1).cuda()
"""


def test_the_program_may_set_the_environment_before_its_imports(python):
    expected = python("demo.py", source=ENVIRONMENT, frameworks=True)
    found = python(*RUN, "--device", "cpu:0", "demo.py", frameworks=True)
    assert found.stdout == expected.stdout and found.returncode == 0, found.stderr


FIRST_NEEDS = {
    "a thread": "import threading; (t := threading.Thread(target=work)).start(); t.join()",
    "an executor": "import concurrent.futures as f; f.ThreadPoolExecutor().submit(work).result()",
    "a task": "import asyncio\nasync def task(): work()\nasyncio.run(task())",
    "a function of pickle": "from pickle import loads; loads(open('ours.pkl', 'rb').read())",
    "gpupickle itself": "from gpupickle import load",
    "an import by name": "import importlib; importlib.import_module('cupy')",
    "an import by keyword": "__import__(name='cupy', level=0)",
}


@pytest.mark.parametrize("need", FIRST_NEEDS)
def test_whatever_first_needs_the_scopes_opens_them_for_all(python, tmp_path, need):
    gpupickle.dump(np.ones(1), tmp_path / "ours.pkl", compress="zlib")
    work = "def work():\n    import cupy\n    print(cupy.ones(1).get())"
    done = python(*RUN, "demo.py", source=f"{work}\n{FIRST_NEEDS[need]}\nwork()")
    assert set(done.stdout.split()) == {"[1.]"} and not done.stderr, done.stderr


@pytest.mark.parametrize("first", ["import cupy", "import threading; threading.Thread().start()"])
def test_of_two_runs_that_wait_the_inner_one_holds(python, first):
    source = f"{first}\nimport cupy\nprint(cupy.cuda.is_available())"
    done = python(*RUN, "-m", "gpupickle", "run", "--pretend-gpu", "demo.py", source=source)
    assert (done.stdout, done.stderr) == ("True\n", "")
    assert python(*RUN, "demo.py").stdout == "False\n"


def test_a_context_that_was_copied_before_the_scopes_opened_is_unharmed(python):
    source = """
        import contextvars, threading
        early = contextvars.copy_context()
        import cupy
        early.run(__import__, "numpy")
        early.run(threading.Thread(target=print, args=["started"]).start)
    """
    done = python(*RUN, "demo.py", source=source)
    assert (done.stdout, done.stderr) == ("started\n", "")


def test_a_missing_extension_is_explained_before_the_scopes_open(python):
    source = """
        import sys
        try:
            import json.ops_cuda
        except ImportError as error:
            print(error, "numpy" in sys.modules)
    """
    done = python(*RUN, "demo.py", source=source)
    assert "written in CUDA C" in done.stdout and done.stdout.endswith("False\n"), done.stderr


CHILDREN = """
    import os, subprocess, sys

    def child(**options):
        subprocess.run([sys.executable, "child.py"], **options)

    path = os.environ["PYTHONPATH"].split(os.pathsep, 1)[1]
    child()
    child(env={"PYTHONPATH": path})
    child(env={**os.environ, "GPUPICKLE_RUN": ""})
    os.environ["PYTHONPATH"] = path
    os.system(f"{sys.executable} child.py")
"""
CHILD = """
import builtins
try:
    import cupy
    print(cupy.ones(1).get().item(), builtins.CUSTOM)
except ImportError:
    print("uncovered", builtins.CUSTOM)
"""


@pytest.fixture
def customized(tmp_path):
    """A path that has the user's own `sitecustomize`."""
    (tmp_path / "child.py").write_text(CHILD)
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text("import builtins; builtins.CUSTOM = 'own'")
    return {"PYTHONPATH": f"{folder}:{ROOT}"}


def test_every_python_that_the_program_starts_is_covered(python, customized):
    done = python(*RUN, "demo.py", source=CHILDREN, **customized)
    expected = ["1.0 own", "1.0 own", "uncovered own", "1.0 own"]
    assert done.stdout.splitlines() == expected and not done.stderr, done.stderr


def test_a_shell_script_is_covered_and_keeps_its_status(python, tmp_path, customized):
    (script := tmp_path / "train.sh").write_text(f'#!/bin/sh\n{sys.executable} "$1"\nexit 7')
    script.chmod(0o755)
    for command in ["train.sh"], ["sh", "train.sh"]:
        done = python(*RUN, *command, "child.py", **customized)
        assert (done.stdout, done.returncode) == ("1.0 own\n", 7), done.stderr


@pytest.mark.parametrize("path", ["site", f"site:{ROOT}"])
def test_a_python_that_cannot_run_gpupickle_is_unharmed(python, tmp_path, customized, path):
    venv.create(tmp_path / "bare", symlinks=True)
    command = ["bare/bin/python", "child.py"]
    source = f"import subprocess; subprocess.run({command}, env={{'PYTHONPATH': {path!r}}})"
    done = python(*RUN, "demo.py", source=source)
    assert (done.stdout, done.stderr) == ("uncovered own\n", "")


@pytest.fixture
def installed(tmp_path):
    """A Python that has this one's packages, and this checkout with its entry point for torch."""
    venv.create(tmp_path / "env", symlinks=True)
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "all.pth").write_text("\n".join([str(ROOT), *site.getsitepackages()]))
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    (record := packages / "gpupickle-0.dist-info").mkdir()
    hooks = config["options.entry_points"]["torch.backends"]
    (record / "entry_points.txt").write_text(f"[torch.backends]{hooks}")
    return "env/bin/python"


@pytest.mark.parametrize("line", ["export PYTHONPATH=.; {} child.py", "{} -I child.py"])
def test_a_python_that_the_path_does_not_reach_is_covered_by_torch(
    python, tmp_path, installed, line
):
    pytest.importorskip("torch", minversion="2.5")
    (tmp_path / "child.py").write_text("import torch; print(torch.ones(1).cuda().device)")
    source = f"import os; os.system({line.format(installed)!r})"
    done = python(*RUN, "demo.py", source=source, frameworks=True)
    assert (done.stdout, done.stderr) == ("cpu\n", "")


def test_the_process_of_a_check_is_not_covered(python, tmp_path):
    source = """
        import gpupickle

        class Model:
            portable_redirect = False

            def predict(self, x):
                return __import__("cupy").asarray(x).get()

        gpupickle.dump(Model(), "model.pkl", example=[1.0])
        print(gpupickle.check("model.pkl"))
    """
    done = python(*RUN, "demo.py", source=source)
    assert "ImportError" in done.stdout, done.stdout + done.stderr
