"""`check`, as a function and as a command. Each call starts a process, so most use no framework."""

import io
import json
import os
import pickle
import sys

import fsspec
import numpy as np
import pytest

import gpupickle
from gpupickle.cli import main
from gpupickle.stored_code.load import PYTHON
from tests.support.packages import install, interpreter
from tests.support.workers import ROOT, script

X = np.arange(6.0).reshape(2, 3)
MODEL = """
import os, time
import numpy as np

class Model:
    def __init__(self):
        self.weight = np.ones(3)

    def predict(self, x):
        {}
"""
RIGHT = "return {'score': x * self.weight, 'label': 'cat'}"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder that both this process and that of `check` import from."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name in "mine", "helper":
        sys.modules.pop(name, None)


def saved(folder, body=RIGHT, then=None, example=X, **options):
    """Save a model whose `predict` is `body`, and `then` edit that."""
    install(folder, "mine", MODEL.format(body))
    gpupickle.dump(__import__("mine").Model(), folder / "model.pkl", example=example, **options)
    install(folder, "mine", MODEL.format(then or body))
    return folder / "model.pkl"


@pytest.fixture
def run(capsys):
    def run(*args):
        status = main(["check", *map(str, args)])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def test_a_sound_file_passes_and_says_what_it_needs(folder, run):
    install(folder, "helper", "", "fine-helper", "1.5")
    status, out = run(saved(folder, f"import helper; {RIGHT}", by_value=False))
    assert status == 0
    assert "difference 0 at output['score'][0, 0]" in out
    assert (
        f"fine-helper==1.5 gpupickle=={gpupickle.__version__} numpy=={np.__version__} verdict"
        in out
    )
    assert f"local mine ({folder / 'mine.py'}) is not installed" in out


def test_an_edited_class_is_caught(folder, run):
    path = saved(folder, then="return {'score': x * self.weight + (x == 4), 'label': 'dog'}")
    status, out = run(path)
    assert status == 1
    assert "difference 1 at output['score'][1, 1], which was 4 and is 5" in out
    assert "output['label'] was 'cat', and is 'dog'" in out
    assert json.loads(run(path, "--json")[1]) == gpupickle.check(path)


def test_a_model_that_gives_only_nan_fails(folder):
    with pytest.warns(gpupickle.GPUPickleWarning, match="only NaN"):
        path = saved(folder, "return x * np.nan")
    for report in gpupickle.check(path), gpupickle.check(path, example=X):
        assert not report["ok"]
        assert report["verdict"] == "it loads, but its answers are NaN"


def test_a_mapping_is_passed_as_keywords_if_it_must_be(folder):
    path = saved(folder, "return x * self.weight", example={"x": X})
    assert gpupickle.check(path)["verdict"] == "it loads, and gives the recorded answers"
    assert gpupickle.check(path, example={"x": X})["ok"]


def test_the_working_folder_is_empty_and_lends_no_module(folder, monkeypatch):
    path = saved(folder, "return 0", then="return len(os.listdir())", by_value=False)
    assert gpupickle.check(path)["ok"]
    monkeypatch.chdir(folder)
    monkeypatch.delenv("PYTHONPATH")
    report = gpupickle.check("model.pkl")
    assert report["verdict"] == "it does not load"
    assert report["local_modules"] == [{"module": "mine", "file": None}]


def test_a_cuda_call_is_caught_on_a_machine_that_has_a_gpu(folder, one_gpu):
    body = "import torch; return torch.tensor(x).cuda().cpu() * 2"
    install(folder, "gpu_model", MODEL.format(body))

    def save_and_check():
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.setenv("PYTHONPATH", str(folder))
            data = gpupickle.dumps(__import__("gpu_model").Model(), example=X)
            return [gpupickle.check(io.BytesIO(data), redirect=each) for each in (None, False)]

    by_default, report = one_gpu(save_and_check)
    assert by_default["ok"]
    assert not report["ok"]
    assert report["failure"]["asks_for_gpu"]
    assert report["failure"]["line"]["file"] == str(folder / "gpu_model.py")
    assert report["failure"]["line"]["code"] == body
    assert report["redirect_mends"] is True


def test_redirect_mends_cupy_but_not_a_kernel(folder, run):
    path = saved(folder, "return x", then="import cupy; return cupy.asarray(x).get()")
    assert run(path)[0] == 0
    kernel = "import cupy; cupy.asarray(x); cupy.RawKernel('', 'k')((1,), (1,), ())"
    install(folder, "mine", MODEL.format(kernel))
    status, out = run(path)
    assert status == 1
    assert "mine.py:10 in predict asked for a GPU" in out
    assert "--redirect does not mend it" in out


def test_the_users_import_is_blamed_and_not_the_library_that_it_failed_in(folder):
    path = saved(folder, by_value=False)
    install(folder, "helper", "raise OSError('libcuda.so is absent')", "fine-helper")
    install(folder, "mine", "import helper")
    failure = gpupickle.check(path)["failure"]
    assert failure["stage"] == "load"
    assert failure["line"]["code"] == "import helper"
    assert failure["asks_for_gpu"]


def test_a_torch_model_from_a_gpu_passes(one_gpu, tmp_path):
    from tests import models

    class Moves(models.MLP):
        def predict(self, x):  # on the CPU, since the simulator runs no kernels
            return models.MLP()(x.cpu()) + self.layers[2].bias.cpu()

    def save():
        with pytest.warns(gpupickle.GPUPickleWarning, match="was stored in the file"):
            gpupickle.dump(Moves().cuda(), tmp_path / "m.pkl", example=models.FEATURES.cuda())

    one_gpu(save)
    command = "import sys, gpupickle.cli as c; sys.exit(c.main(['check', '--json', 'm.pkl']))"
    report = json.loads(script(command, cwd=tmp_path).stdout)
    assert report["compared"]
    assert any(line.startswith("torch==") for line in report["requirements"])
    assert report["bytecode"] == {f"{__name__}.{Moves.predict.__qualname__}": PYTHON}


def test_without_an_example_only_the_load_is_checked(folder, run):
    path = saved(folder, "1 / 0", example=None)
    status, out = run(path)
    assert status == 0
    assert "predicted nothing" in out
    report = gpupickle.check(path, example=X)
    assert report["failure"]["message"] == "ZeroDivisionError: division by zero"
    assert report["redirect_mends"] is None


def test_another_tools_file_takes_an_example_from_the_caller():
    report = gpupickle.check(io.BytesIO(pickle.dumps(X)), example=gpupickle.Example("sum", axis=0))
    assert report["ok"]
    assert report["predicted"]
    assert not report["compared"]


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        ("os.abort()", "crash", "killed by signal"),
        ("os._exit(0)", "crash", "exited with status 0"),
        ("raise SystemExit(0)", "error", "SystemExit"),
        ("time.sleep(600)", "hang", "stopped after 3 seconds"),
    ],
)
def test_a_crash_or_a_hang_is_a_failure(folder, monkeypatch, body, kind, message):
    if kind == "hang":
        monkeypatch.setenv("GPUPICKLE_CHECK_TIMEOUT", "3")
    report = gpupickle.check(saved(folder, then=body))
    assert not report["ok"]
    assert report["failure"]["kind"] == kind
    assert message in report["failure"]["message"]


def test_a_crash_is_located(folder):
    assert gpupickle.check(saved(folder, then="os.abort()"))["failure"]["line"]["line"] == 10


def test_another_interpreter_needs_no_gpupickle_and_its_lack_is_caught(folder, tmp_path_factory):
    (ours := folder / "site").mkdir()
    install(ours, "helper", "", "fine-helper", "1.5")
    sys.path.insert(0, str(ours))  # which the fixture undoes
    path = saved(folder, f"import helper; {RIGHT}")
    python, site = interpreter(tmp_path_factory.mktemp("server"), "numpy")

    report = gpupickle.check(path, python=python)
    assert not report["ok"]
    assert "fine-helper==1.5" in report["requirements"]
    assert report["distributions"][0]["status"] == "absent"

    install(site, "helper", "", "fine-helper", "2.0")
    report = gpupickle.check(path, python=python)
    assert report["ok"]
    assert report["loader"] == "pickle"
    assert report["requirements"] == ["fine-helper==1.5", f"numpy=={np.__version__}"]
    assert report["distributions"][0]["status"] == "differs"
    assert (
        "can redirect" in gpupickle.check(path, python=python, redirect=True)["failure"]["message"]
    )


def test_another_interpreter_loads_with_its_own_gpupickle(folder, tmp_path_factory):
    python, site = interpreter(tmp_path_factory.mktemp("server"), "numpy")
    install(site, "gpupickle", "__version__ = '9'\ndef load(file): raise ValueError('mine')")
    report = gpupickle.check(saved(folder), python=python)
    assert report["failure"]["message"] == "ValueError: mine"
    assert report["distributions"][0]["here"] == "9"


def test_text_from_a_file_is_no_instruction_to_pip(folder):
    install(folder, "helper", "def f(): pass", "fine-helper", "1 --index-url elsewhere")
    report = gpupickle.check(io.BytesIO(gpupickle.dumps(__import__("helper").f)))
    assert report["requirements"][0].startswith("# ")


def test_mistakes_are_told_from_failures(folder, run):
    assert run(folder / "absent.pkl")[0] == 1
    assert run(saved(folder), "--python", folder / "absent")[0] == 2
    with pytest.raises(gpupickle.GPUPickleError, match="rtol must be"):
        gpupickle.check(folder / "model.pkl", rtol=-1)


def test_the_example_script_passes_and_then_catches_its_edit(tmp_path):
    source = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    out = script(source, ROOT / "examples" / "check_before_shipping.py", cwd=tmp_path).stdout
    assert "gives the recorded answers" in out
    assert "gives other answers" in out


def test_the_command_takes_tolerances(folder, run):
    path = saved(folder, f"return x * (1 if os.getpid() == {os.getpid()} else 1.001)")
    assert run(path)[0] == 1
    status, out = run(path, "--rtol", "0.01", "--atol", "0.5")
    assert status == 0
    assert "(rtol 0.01, atol 0.5)" in out
    assert run(path, "--atol", "-1")[0] == 2


def test_a_folder_may_be_at_a_url_or_under_home(tmp_path, monkeypatch):
    shards = {"a": "first.pkl", "b": "more/second.pkl"}
    files = {shard: gpupickle.dumps({key: X}) for key, shard in shards.items()}
    files["model.index.json"] = json.dumps({"weight_map": shards}).encode()
    for place in "memory://checked/", f"{tmp_path}/checked/":
        for name, data in files.items():
            with fsspec.open(place + name, "wb") as file:
                file.write(data)
    monkeypatch.setenv("HOME", str(tmp_path))
    for place in "memory://checked", "memory://checked/model.index.json", "~/checked":
        report = gpupickle.check(place, example=gpupickle.Example("b.sum"))
        assert (report["file"], report["ok"], report["predicted"]) == (place, True, True)


def test_a_pipeline_needs_its_own_sklearn_and_the_pandas_of_its_frames(monkeypatch):
    import pandas as pd
    import sklearn.base
    from sklearn.compose import make_column_transformer

    model = make_column_transformer(("passthrough", ["a"])).fit(pd.DataFrame({"a": [1]}))
    rows = gpupickle.check(io.BytesIO(gpupickle.dumps(model)))["distributions"]
    assert {row["name"]: row["writer"] for row in rows}["pandas"] == pd.__version__
    monkeypatch.setattr(sklearn.base, "__version__", "1.2.2")
    lines = gpupickle.check(io.BytesIO(pickle.dumps(model)))["requirements"]
    assert {*lines} >= {"numpy<2", "pandas<2.2", "scikit-learn==1.2.2"}


def test_without_gpupickle_a_file_is_opened_by_the_tool_that_wrote_it(folder, tmp_path_factory):
    import joblib

    python, _ = interpreter(tmp_path_factory.mktemp("server"), "numpy", "joblib", "cloudpickle")
    joblib.dump({"weight": X}, folder / "model.joblib", compress=3)
    report = gpupickle.check(folder / "model.joblib", python=python)
    assert (report["ok"], report["loader"]) == (True, "joblib")
