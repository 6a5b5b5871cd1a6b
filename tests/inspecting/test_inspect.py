"""What `inspect` says of a file, and that its advice works when it is followed."""

import io
import pickle

import cloudpickle
import numpy as np
import pytest
import torch

import gpupickle
from gpupickle.cli import main
from tests import models
from tests.support.savers import torch_saved
from tests.support.workers import CORPUS, ROOT, needs_corpus


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def predict(self, x):
        return torch.tensor(x).to(self.config["device"]).tolist()


class Nests:
    def __getstate__(self):
        return {"blob": torch_saved(self.weight)}

    def __setstate__(self, state):
        self.weight = torch.load(io.BytesIO(state["blob"]))


def inspected(data):
    return gpupickle.inspect(io.BytesIO(data))


def needs(data):
    return [(row["kind"], row["path"], row["what"]) for row in inspected(data)["may_need_gpu"]]


def checkpoint():
    model, optimizer = models.trained()
    counters = {"epoch": 3, "loss": np.float32(0.5), "best": torch.tensor(2.0), "meta": {"iter": 7}}
    return {**counters, "model": model.state_dict(), "optimizer": optimizer.state_dict()}


@pytest.mark.parametrize("save", [gpupickle.dumps, torch_saved, pickle.dumps])
def test_the_summary_has_the_keys_the_counters_and_the_size_of_each_part(save):
    summary = inspected(save(checkpoint()))["summary"]
    parts = {part["name"]: part for part in summary["parts"]}
    assert summary["keys"] == list(checkpoint())
    assert summary["scalars"] == {"epoch": 3, "loss": 0.5, "best": 2.0, "meta.iter": 7}
    assert parts["model"]["parameters"] == sum(p.numel() for p in models.Tied().parameters())
    assert parts["optimizer"]["bytes"] == 2 * parts["model"]["bytes"] + 5 * 4


def test_inspect_imports_nothing_that_it_lists(tmp_path, monkeypatch):
    (tmp_path / "loud.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    report = inspected(b"cimportlib\nimport_module\n(Vloud\ntR.")
    assert report["imports"] == ["loud"]
    assert report["missing"] == []


def test_the_released_keys_are_kept():
    released = "file bytes containers writer objects arrays devices names missing unsafe verdict"
    assert inspected(gpupickle.dumps(1)).keys() >= set(released.split())


def test_nothing_is_called_portable():
    verdict = inspected(gpupickle.dumps(models.MLP()))["verdict"]
    assert "portable" not in verdict
    assert "needs no GPU" not in verdict
    assert "gpupickle check" in verdict


def test_a_setting_is_listed_and_redirect_meets_it():
    data = gpupickle.dumps(Holder(config={"device": "cuda"}))
    assert needs(data) == [("setting", "obj.config['device']", "'cuda'")]
    assert "load redirects" in inspected(data)["verdict"]
    assert gpupickle.loads(data, redirect=True).predict([1]) == [1]


def test_cupy_as_an_attribute_is_missing_and_redirect_meets_it(one_gpu, no_gpu):
    data = one_gpu(lambda: gpupickle.dumps(Holder(xp=__import__("cupy"))))
    report = no_gpu(inspected, data)
    assert needs(data) == [("module", "obj.xp", "cupy")]
    assert report["missing"] == ["cupy"]
    assert "load redirects" in report["verdict"]
    assert no_gpu(lambda: gpupickle.loads(data, redirect=True).xp.ones(1).get().tolist()) == [1]


@pytest.mark.filterwarnings("ignore:the code of")
@pytest.mark.parametrize("save", [gpupickle.dumps, cloudpickle.dumps])
def test_what_stored_code_uses_is_listed(save):
    def late(x):
        import cupy

        return cupy.asarray(x)

    data = save(Holder(late=late, move=lambda x: x.cuda(), fine=lambda x: torch.relu(x)))
    assert needs(data) == [("module", "obj.late", "cupy"), ("code", "obj.move", "cuda")]
    assert inspected(data)["imports"][-1] == "torch"
    assert inspected(data)["code" if save is gpupickle.dumps else "bytecode"]


@pytest.mark.parametrize("writer", ["cloudpickle", "dill"])
def test_another_pythons_bytecode_is_named_and_stubs_open_the_file(writer):
    path = ROOT / "tests" / "data" / "bytecode" / f"{writer}-3.9.pkl"
    assert "runs only on Python 3.8 or 3.9" in gpupickle.inspect(path)["verdict"]
    assert "<missing" in repr(gpupickle.load(path, missing="stub"))


def test_a_nested_file_is_listed_and_load_opens_it(one_gpu):
    def save():
        nests = Nests()
        nests.weight = torch.ones(2).cuda()
        return gpupickle.dumps({"inner": nests})

    data = one_gpu(save)
    assert needs(data) == [("nested file", "obj['inner'].blob", "cuda:0")]
    assert "gpupickle.load, not with pickle" in inspected(data)["verdict"]
    assert gpupickle.loads(data)["inner"].weight.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="CUDA"):
        pickle.loads(data)


def test_native_data_is_listed_only_if_it_names_a_gpu():
    parts = {"a": bytearray(b'{"device": "cuda:1"}'), "b": b"barracudas " * 9, "c": "cuda " * 999}
    parts |= {"d": torch_saved(torch.ones(1)), "e": "tree\n" * 999 + "[device_type: gpu]"}
    found = needs(pickle.dumps(parts))
    assert found == [("native data", "obj['a']", "cuda:1"), ("native data", "obj['e']", "gpu")]


@needs_corpus
def test_a_real_xgboost_model_names_cuda():
    path = CORPUS / "more" / "xgb_gpu_hist.pkl"
    assert ("native data", "obj._Booster.handle", "cuda:0") in needs(path.read_bytes())


def test_what_is_missing_has_its_pip_name_and_stubs_open_the_file(no_frameworks):
    from sklearn.preprocessing import StandardScaler

    data = gpupickle.dumps(StandardScaler().fit([[1.0], [3.0]]))
    verdict = no_frameworks(gpupickle.inspect, io.BytesIO(data))["verdict"]
    assert 'install scikit-learn, or for its arrays load it with missing="stub"' in verdict
    assert no_frameworks(lambda: gpupickle.loads(data, missing="stub").mean_.tolist()) == [2]


def test_the_report_opens_with_a_summary_and_breaks_no_name(tmp_path, capsys):
    long = "encoder." * 12 + "weight"
    (tmp_path / "a").write_bytes(gpupickle.dumps({**checkpoint(), long: np.ones(1)}))
    (tmp_path / "b").write_bytes(b"(cgone.far\nAway\nl.")
    main(["inspect", str(tmp_path / "a"), str(tmp_path / "b")])
    out = capsys.readouterr().out
    assert out.index("epoch=3") < out.index("\noptimizer ") < out.index("--all lists them")
    assert out.count("gone.far.Away") == 1
    main(["inspect", "--all", str(tmp_path / "a")])
    assert f"\n{long}\n" in capsys.readouterr().out
