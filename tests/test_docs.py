"""The manual's examples. Those of Keras and of clusters run beside the tests of each."""

import shlex
import shutil

import pytest

import gpupickle
from gpupickle.cli import main
from tests.support.docs import examples
from tests.support.workers import ROOT, script


@pytest.mark.parametrize(
    ("page", "section", "gpus"),
    [
        ("guide", "", 0),
        ("guide", "", 1),
        ("security", "", 0),
        ("cli", "", 0),
        ("checkpoints", "Large checkpoints", 0),
        ("api", "", 0),
        ("code", "", 0),
        ("pickle", "", 0),
    ],
)
def test_python_examples_run(page, section, gpus, tmp_path):
    source = examples(page, section) + "print('done')"
    assert script(source, gpus=gpus, cwd=tmp_path).stdout == "done\n"


def test_commands_run(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples" / "gpu_model.pkl", tmp_path)
    monkeypatch.chdir(tmp_path)
    for line in filter(None, examples("cli", language="console").splitlines()):
        assert main(shlex.split(line.removeprefix("$ gpupickle"))) == 0


def test_every_public_name_is_in_the_reference():
    words = (ROOT / "docs" / "api.rst").read_text().replace("()", "").split()
    assert set(gpupickle.__all__) - {"__version__"} <= set(words)


def test_the_readmes_model_predicts_without_a_gpu(tmp_path):
    saving, start, loading = examples("README").rpartition("import gpupickle, torch")
    script(saving, gpus=1, cwd=tmp_path)
    done = script(start + loading + "print(float(net(torch.ones(1, 4)).sum()))", cwd=tmp_path)
    assert float(done.stdout.split()[-1]) == pytest.approx(1)
