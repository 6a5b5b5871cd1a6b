"""A load that has a doubt about a model replays the file's example."""

import uuid

import numpy as np
import pytest

import gpupickle
from gpupickle.unpickling.session import Doubt, active_session

X = np.arange(3.0)


class Model:
    """Its load raises a doubt, and `change` stands for code that is another since the save."""

    change = staticmethod(lambda y: y)

    def __init__(self):
        self.weight, self.calls = np.ones(3), []

    def __setstate__(self, state):
        vars(self).update(state)
        active_session().findings.doubts.append(Doubt("it has changed", "Change it back."))

    def predict(self, x):
        self.calls.append(len(x))
        self.weight *= 2
        return self.change(self.weight * x)


@pytest.fixture
def changed(monkeypatch):
    def changed(change, example=X):
        data = gpupickle.dumps(Model(), example=example, by_value=False)
        monkeypatch.setattr(Model, "change", staticmethod(change))
        return data

    return changed


def test_the_same_answers_pass_in_silence_and_leave_no_trace(changed):
    data, random = changed(lambda y: y + np.random.rand() * 1e-12), np.random.get_state()[1].copy()
    model = gpupickle.loads(data)
    assert (model.weight.tolist(), model.calls) == ([1, 1, 1], [])
    assert (np.random.get_state()[1] == random).all()


def test_a_mapped_model_is_replayed_too(changed, tmp_path):
    (tmp_path / "m").write_bytes(changed(lambda y: y))
    assert gpupickle.load(tmp_path / "m", mmap=True).weight.tolist() == [1, 1, 1]


def test_a_cast_is_not_blamed_on_the_doubt(changed):
    data = changed(lambda y: y, example=X + 1e6)
    with pytest.warns(UserWarning, match="not tested, since dtype= has cast"):
        assert gpupickle.loads(data, dtype="float16").weight.dtype == np.float16


def test_nor_is_the_loss_of_a_wrapper():
    import torch

    layer = torch.nn.Linear(3, 1)
    layer.doubted = Model()
    example = gpupickle.Example("module.doubted.predict", X)
    data = gpupickle.dumps(torch.nn.DataParallel(layer), example=example, by_value=False)
    with pytest.warns(UserWarning, match="not tested, since .* unwrap="):
        assert type(gpupickle.loads(data, unwrap=True)) is torch.nn.Linear


def test_other_answers_are_an_error_with_the_remedy(changed):
    message = r"has changed; .* other answers: output differs in 2 of 3 values.\nChange it back.$"
    with pytest.raises(gpupickle.LoadError, match=message):
        gpupickle.loads(changed(lambda y: y * 2))


def test_a_call_that_fails_is_an_error_with_its_cause(changed):
    with pytest.raises(gpupickle.LoadError, match=r"(?s)example fails.*Change it back") as caught:
        gpupickle.loads(changed(lambda y: y.absent))
    assert type(caught.value.__cause__) is AttributeError


def test_without_an_example_there_is_one_warning(changed):
    data = gpupickle.dumps([Model(), Model()], by_value=False)
    with pytest.warns(gpupickle.GPUPickleWarning, match="has changed; .*no example") as caught:
        gpupickle.loads(data)
    assert len(caught) == 1


def test_safe_mode_calls_nothing(changed):
    data = changed(lambda y: pytest.fail("it was called"))
    with pytest.warns(gpupickle.GPUPickleWarning, match="safe mode does not replay"):
        gpupickle.loads(data, safe=True, trusted=[Model])


def test_random_answers_prove_nothing(changed):
    with pytest.warns(gpupickle.GPUPickleWarning, match="answers are random"):
        gpupickle.loads(changed(lambda y: uuid.uuid4().hex))


class Batch(list):
    pass


def test_the_model_does_not_need_the_classes_of_its_example(changed, monkeypatch):
    data = changed(lambda y: y, Batch([1, 2, 3]))
    monkeypatch.delitem(globals(), "Batch")
    with pytest.warns(gpupickle.GPUPickleWarning, match="its example needs .*Batch"):
        assert gpupickle.loads(data).predict(X).tolist() == [0, 2, 4]


class OnGpu(Model):
    def __init__(self):
        import torch

        self.weight = torch.ones(3).cuda()

    def predict(self, x):  # on the CPU, since the simulator runs no kernels
        return self.change(self.weight.cpu() * x.cuda().cpu())


def test_a_model_that_asks_for_its_gpu_is_judged_by_its_answers(one_gpu, monkeypatch):
    import torch

    data = one_gpu(lambda: gpupickle.dumps(OnGpu(), example=torch.ones(3).cuda(), by_value=False))
    assert gpupickle.loads(data, redirect=False).weight.tolist() == [1, 1, 1]
    monkeypatch.setattr(Model, "change", staticmethod(lambda y: y + 1))
    with pytest.raises(gpupickle.LoadError, match="other answers"):
        gpupickle.loads(data)
    monkeypatch.setattr(Model, "change", staticmethod(lambda y: y + torch.rand(3)))
    with pytest.warns(gpupickle.GPUPickleWarning, match="answers are random"):
        gpupickle.loads(data)
