"""The package as a user installs it, and the examples as a user runs them."""

import configparser
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import gpupickle
from gpupickle.imports import import_ours, ours
from tests.support.workers import ROOT, launcher


def run(*command, cwd, gpus=0):
    prefix, env = launcher(gpus)
    if command[0] != sys.executable:  # what is installed must not see this environment's packages
        del env["PYTHONPATH"]
    done = subprocess.run(
        [*prefix, *map(str, command)], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(
        ROOT / "gpupickle", folder / "gpupickle", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in "setup.cfg", "setup.py", "pyproject.toml", "README.rst", "LICENSE":
        shutil.copy(ROOT / name, folder)
    shutil.copy(ROOT / "_gpupickle_torch.py", folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in ["init"], ["add", "."], ["commit", "-m", "all"]:
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def installed(repository, tmp_path_factory):
    """An environment with gpupickle from a git URL, and only what that requires."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    run(folder / "bin" / "pip", "install", f"git+file://{repository}", cwd=folder)
    return folder / "bin"


def test_the_quickstart_and_the_command_run_with_no_framework(installed, tmp_path):
    output = run(installed / "python", ROOT / "examples" / "quickstart.py", cwd=tmp_path)
    assert "fails: ModuleNotFoundError" in output
    assert output.count("predicts ['north', 'east', 'south']") == 2
    assert "none of its arrays" in run(
        installed / "gpupickle", "inspect", "portable_model.pkl", cwd=tmp_path
    )


def test_an_absent_extra_gives_the_line_that_installs_it(installed, tmp_path):
    command = installed / "gpupickle", "convert", ROOT / "examples" / "gpu_model.pkl", "w.h5"
    done = subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)
    assert done.returncode == 1 and "pip install h5py" in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_wheel_has_the_whole_package(installed, repository, tmp_path):
    run(installed / "pip", "wheel", "--no-deps", repository, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("gpupickle/")}
        assert "_gpupickle_torch.py" in wheel.namelist()
    sources = (repository / "gpupickle").rglob("*.py*")
    assert packed == {
        "gpupickle/py.typed",
        *(str(path.relative_to(repository)) for path in sources),
    }


def test_the_pipeline_example_predicts_without_cupy(tmp_path):
    example = ROOT / "examples" / "pipeline.py"
    run(sys.executable, example, "fit", "pipeline.joblib", cwd=tmp_path, gpus=1)
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / "cupy.py").write_text("raise ImportError")
    shutil.copy(example, tmp_path / "hidden")
    output = run(sys.executable, "hidden/pipeline.py", "predict", "pipeline.joblib", cwd=tmp_path)
    assert float(output.split()[-1]) > 0.9


def declared(extra=None):
    """What setup.cfg requires, or what one of its extras does."""
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    lines = (
        config["options.extras_require"][extra] if extra else config["options"]["install_requires"]
    )
    return list(map(Requirement, lines.strip().splitlines()))


@pytest.mark.parametrize("extra", [None, "torch", "fsspec", "dask", "ray"])
def test_each_floor_is_the_version_that_is_tested(extra):
    lines = (ROOT / "tests" / "requirements" / "floor.txt").read_text().splitlines()
    pins = {Requirement(line).name: line.partition("==")[2] for line in lines if "==" in line}
    for requirement in declared(extra):
        [floor] = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        series = Version(floor).release
        assert Version(pins[requirement.name].removesuffix(".*")).release[: len(series)] == series


@pytest.mark.parametrize("extra", ["dask", "ray"])
def test_an_engines_extra_admits_the_versions_that_its_setup_does(extra):
    oldest, newest = getattr(gpupickle, extra)._TESTED
    major, minor = Version(newest).release
    assert declared(extra)[0].specifier == f">={oldest},<{major}.{minor + 1}"


def is_module(name):
    return (ROOT / "gpupickle").joinpath(*name.split(".")).with_suffix(".py").exists()


def test_each_name_that_is_imported_late_exists():
    """No checker sees these, since they are text."""
    sources = "".join(path.read_text() for path in (ROOT / "gpupickle").rglob("*.py"))
    names = set(re.findall(r'"((?:backends|loading|redirecting|objects)(?:\.\w+){2,})"', sources))
    names |= set(re.findall(r'\bours\(\s*"([\w.]+)"', sources))
    assert len(names) > 20
    for name in names:
        try:
            assert import_ours(name) if is_module(name) else ours(name)
        except ModuleNotFoundError as error:  # it may import a library that is not here
            assert not error.name.startswith("gpupickle")


def test_no_module_is_hidden_by_the_name_of_a_retired_one():
    package = ROOT / "gpupickle"
    names = {".".join(p.relative_to(package).with_suffix("").parts) for p in package.rglob("*.py")}
    names = {name.removesuffix(".__init__") for name in names}
    assert "loading.api" in names
    assert not names & {*gpupickle.old_names._MODULES.split()}
