"""``gpupickle env``. uv really installs, from a folder of wheels that the tests pack."""

import json
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest

import gpupickle
from gpupickle.checking import environment
from gpupickle.checking.environment import OUR_REQUIREMENTS, Plan
from gpupickle.checking.known import read_known
from gpupickle.cli import main
from gpupickle.versions import Distribution, Versions
from tests.support import releases
from tests.support.packages import install
from tests.support.workers import ROOT
from tests.test_project import declared

SHAPES = "class Square:\n def predict(self, side): return side ** {}"
PYTHON = "{}.{}".format(*sys.version_info)


def pack(folder, name, version, files, python="py3"):
    """Write a wheel."""
    info = f"{name.replace('-', '_')}-{version}"
    lines = f"Name: {name}", f"Version: {version}"
    files = files | {
        f"{info}.dist-info/METADATA": "\n".join(["Metadata-Version: 2.1", *lines]),
        f"{info}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
    }
    files[f"{info}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    with zipfile.ZipFile(folder / f"{info}-{python}-none-any.whl", "w") as wheel:
        for path, data in files.items():
            wheel.writestr(path, data)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Our requirements as they are installed here, and two releases each of two small libraries."""
    folder = tmp_path_factory.mktemp("wheels")
    for name in (line.partition(">")[0] for line in OUR_REQUIREMENTS):
        found = metadata.distribution(name)
        parts = [f for f in found.files if not {"..", "tests", "__pycache__"} & {*f.parts}]
        files = {str(f): f.read_binary() for f in parts if ".dist-info" not in str(f)}
        pack(folder, name, found.version, files)
    for power, version in (2, "1.0"), (3, "2.0"):
        pack(folder, "nice-shapes", version, {"shapes.py": SHAPES.format(power)})
        pack(folder, "fine-helper", version, {"helper.py": f"N = {power}"})
    return folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """This process has a site folder there, and both it and `check` import the user's modules."""
    (tmp_path / "site").mkdir()
    for path in tmp_path, tmp_path / "site":
        monkeypatch.syspath_prepend(path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name in "shapes", "helper", "mine":
        sys.modules.pop(name, None)


@pytest.fixture
def run(wheels, folder, monkeypatch, capsys):
    pytest.importorskip("uv")
    settings = f"no-index = true\nfind-links = ['{wheels}']\ncache-dir = '{wheels / 'cache'}'"
    (folder / "uv.toml").write_text(f"{settings}\noffline = true")
    monkeypatch.setenv("UV_CONFIG_FILE", str(folder / "uv.toml"))
    monkeypatch.setenv("PATH", f"{sys.base_prefix}/bin", prepend=":")
    monkeypatch.chdir(folder)
    return lambda *words: (main(["env", *map(str, words)]), *capsys.readouterr())


def test_a_model_that_is_refused_here_answers_in_its_environment(folder, run):
    install(folder / "site", "shapes", SHAPES.format(2), "nice-shapes", "1.0")
    gpupickle.dump(__import__("shapes").Square(), "model.pkl", example=3)
    del sys.modules["shapes"]
    install(folder / "site", "shapes", SHAPES.format(3), "nice-shapes", "2.0")
    with pytest.raises(gpupickle.LoadError, match="gpupickle env FILE DIR"):
        gpupickle.load("model.pkl")

    status, out, _ = run("model.pkl", "old one")
    assert status == 0
    assert out.index("nice-shapes==1.0") < out.index("gives the recorded answers")
    assert f"'{folder}/old one/bin/python' script.py" in out
    source = "import gpupickle; print(gpupickle.load('model.pkl').predict(5), gpupickle.__file__)"
    done = subprocess.run(["old one/bin/python", "-Ic", source], capture_output=True, text=True)
    assert done.stdout.startswith(f"25 {folder}/old one/")


def test_what_the_users_code_imports_is_added_in_the_writers_version(folder, run):
    install(folder / "site", "helper", "N = 2", "fine-helper", "1.0")
    install(folder, "mine", "class Model:\n def predict(self, x): import helper; return helper.N")
    gpupickle.dump(__import__("mine").Model(), "model.pkl", example=3, by_value=False)
    status, out, plans = run("model.pkl", "new", "--json")
    assert (status, json.loads(out)["check"]["compared"]) == (0, True)
    assert "fine-helper==1.0" in json.loads(out)["requirements"]
    assert "fine-helper==1.0" in plans


def test_a_file_that_names_no_python_gets_one_that_has_wheels(folder, run, wheels):
    other = sys.version_info[1] - 1 if sys.version_info[1] > 10 else 11
    pack(wheels, "old-shapes", "1.0", {}, python=f"cp3{other}")
    gpupickle.dump(1, "model.pkl")
    versions = Versions({}, [Distribution("shapes", "old-shapes", "1.0")])
    plan = Plan(read_known("model.pkl", "it")._replace(versions=versions), has_gpu=False)
    environment._choose_python(plan)
    assert plan.python == f"3.{other}"


def test_a_failure_leaves_the_folder_as_it_was(folder, run):
    install(folder / "site", "shapes", SHAPES.format(2), "nice-shapes", "7.0")
    gpupickle.dump(__import__("shapes").Square(), "model.pkl")
    status, _, errors = run("model.pkl", "new")
    assert (status, "nice-shapes==7.0" in errors, (folder / "new").exists()) == (1, True, False)
    assert run("model.pkl", "site")[0] == 2
    assert (folder / "site" / "shapes.py").exists()


def plan(tmp_path, *pins, has_gpu=False, python=f"{PYTHON}.0"):
    """The plan for a file whose writer had these distributions."""
    gpupickle.dump(1, path := tmp_path / "model.pkl")
    distributions = [Distribution(f"package{n}", *pin) for n, pin in enumerate(pins)]
    versions = Versions({"python": python}, distributions)
    return Plan(read_known(str(path), "it")._replace(versions=versions), has_gpu)


def pinned(plan):
    return [line for line in plan.requirements() if line not in OUR_REQUIREMENTS]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
def test_triton_is_installed_even_without_a_gpu(tmp_path):
    assert pinned(plan(tmp_path, ("triton", "3.8.0"))) == ["triton==3.8.0"]


def test_without_a_gpu_the_builds_are_for_the_cpu(tmp_path, monkeypatch):
    monkeypatch.delenv("UV_TORCH_BACKEND", raising=False)
    pins = [("torch", "2.5.1+cu121"), ("onnxruntime_gpu", "1.20.0"), ("cuml-cu12", "25.2.0")]
    pins += [("cupy-cuda12x", "13.3.0"), ("nvidia-nccl-cu12", "2.21.5"), ("scipy", "1.14.1")]
    cpu, gpu = (plan(tmp_path, *pins, has_gpu=has_gpu) for has_gpu in (False, True))
    assert pinned(cpu) == ["onnxruntime==1.20.0", "scikit-learn", "scipy==1.14.1", "torch==2.5.1"]
    assert cpu.left_out == ["cuml-cu12", "cupy-cuda12x", "nvidia-nccl-cu12"]
    assert (cpu.torch_build, gpu.torch_build) == ("cpu", "auto")
    assert len(pinned(gpu)) == len(pins)


@pytest.mark.parametrize(
    "text",
    [
        *("--index-url=http://localhost/", "-r other.txt", "a @ file:///a", "../a", "a[b]", "a b"),
        *("1.0\n--pre", "1.0\n", "1;os_name=='a'", "a/b", "\N{FULLWIDTH DIGIT ONE}", ""),
    ],
)
def test_text_from_a_file_is_only_a_name_or_a_version(tmp_path, text):
    for pin in (text, "1.0"), ("fine", text):
        with pytest.raises(gpupickle.LoadError, match="not the name and version"):
            plan(tmp_path, pin)
    with pytest.raises(gpupickle.LoadError, match="not a version of Python"):
        plan(tmp_path, python=text)


def test_a_name_is_never_a_file_and_never_ours(tmp_path):
    assert pinned(plan(tmp_path, ("a.whl", "1"), ("GPUpickle", "9"))) == ["a-whl==1"]
    with pytest.raises(gpupickle.LoadError, match="not the name and version"):
        plan(tmp_path, ("a", "1.zip"))


def test_the_python_is_the_headers_or_else_the_bytecodes(tmp_path):
    assert plan(tmp_path, python="3.13.2").python == "3.13"
    old = Plan(read_known(str(ROOT / "tests/data/bytecode/cloudpickle-3.9.pkl"), "it"), False)
    assert (old.pythons, old.has_gpupickle) == ([9, 8], False)
    assert "cloudpickle" in old.requirements()


def test_the_copy_of_gpupickle_gets_what_it_requires():
    assert {*OUR_REQUIREMENTS} == {str(each).replace("_", "-") for each in declared()}


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("4.46.3/relative", ["transformers==4.46.*"]),
        ("4.30.2/lora", ["peft<0.5", "transformers==4.30.*"]),
        ("4.52.4/uncapped", ["transformers==4.52.*"]),
        ("5.0.0/LlamaForCausalLM", ["transformers"]),
    ],
)
def test_another_tools_file_gets_a_transformers_that_fits_it(tmp_path, name, pins):
    (path := tmp_path / "model.pt").write_bytes(releases.data(f"transformers-{name}.pt"))
    made = Plan(read_known(str(path), "it"), has_gpu=False)
    assert {*pins} <= {*made.requirements(), *made.constraints()}


@pytest.mark.slow
def test_a_release_that_lacks_a_class_gives_way_to_the_next(folder, run, wheels):
    for version, names in ("4.36.2", ["Config"]), ("4.37.1", ["Config", "Model"]):
        source = "".join(f"class {name}: pass\n" for name in names)
        pack(wheels, "transformers", version, {"transformers.py": source})
    new = b"ctransformers\n%s\n)\x81("
    config = new % b"Config" + b"Vtorchscript\nNV_attn_implementation_internal\nNdb"
    model = new % b"Model" + b"Vwarnings_issued\nNVconfig\n" + config + b"db"
    (folder / "model.pkl").write_bytes(b"\x80\x02" + model + b".")
    status, out, _ = run("model.pkl", "new")
    assert (status, "4.36 to 4.45 fit" in out, "transformers==4.37.1" in out) == (0, True, True)


@pytest.mark.slow
def test_a_torch_that_cannot_be_had_names_the_way_round(folder, run, wheels, monkeypatch):
    monkeypatch.delenv("UV_TORCH_BACKEND", raising=False)
    (folder / "model.pkl").write_bytes(b"ctorch\nSize\n.")
    status, _, errors = run("model.pkl", "new")
    assert (status, "set UV_TORCH_BACKEND to nothing" in errors) == (1, True)
    pack(wheels, "torch", "1.0", {"torch.py": "class Size: pass"})
    monkeypatch.setenv("UV_TORCH_BACKEND", "")
    assert "torch==1.0" in run("model.pkl", "new")[1]
