"""The model that `load(redirect=True)` returns."""

import argparse
import builtins
import copy
import gc
import inspect
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest
import sklearn.base
import torch
from sklearn.pipeline import make_pipeline
from torch import nn

import gpupickle
from tests.redirecting import assuming, nets
from tests.support.savers import joblib_saved, torch_saved

X = torch.tensor([1.0, 2.0])
ON_THE_CPU = pytest.raises((RuntimeError, AssertionError), match=r"NVIDIA|CUDA")


def loaded(obj):
    return gpupickle.loads(gpupickle.dumps(obj), redirect=True)


def doubles(function):
    return function(X).tolist() == [2, 4]


SAVERS = [gpupickle.dumps, pickle.dumps, cloudpickle.dumps, torch_saved, joblib_saved]


@pytest.mark.parametrize("cls", [nets.Net, nets.Parked, nets.Typed, nets.Restoring])
@pytest.mark.parametrize("save", [gpupickle.dumps, torch_saved])
@pytest.mark.parametrize("parked", [False, True])
def test_a_model_from_the_gpu_predicts(one_gpu, cls, save, parked):
    data = one_gpu(lambda: save(cls().cuda().cpu() if parked else cls().cuda()))
    assert doubles(gpupickle.loads(data, redirect=True))


def test_every_kind_of_call_is_redirected():
    net = loaded(nets.Net())
    assert doubles(net.forward)
    assert doubles(net.cuda().eval().predict)
    assert doubles(net.predict_on_a_thread)
    assert doubles(lambda x: torch.stack(list(net.generate(x))))
    assert torch.equal(net.prepare(X), X)
    assert net.zero == 0


def test_a_method_whose_decorator_is_a_class_is_redirected():
    assert doubles(loaded(nets.Decorated()).predict)


def test_default_arguments_that_were_bound_earlier_are_redirected():
    assert doubles(loaded(nets.by_default))
    assert doubles(loaded(nets.Defaults()).predict)
    assert nets.by_default.__defaults__[0] is torch.cuda.FloatTensor
    assert nets.by_default.__kwdefaults__["kind"] is torch.cuda.DoubleTensor


def test_the_threads_that_a_model_starts_are_redirected():
    model = loaded(nets.Threaded())
    assert doubles(model.in_thread)
    assert doubles(model.in_joblib)


def test_an_executor_is_redirected_only_for_the_work_of_the_model():
    model = loaded(nets.Threaded())
    with ThreadPoolExecutor(1) as pool:
        assert doubles(lambda x: model.in_executor(x, pool))
        with ON_THE_CPU:
            pool.submit(nets.double, X).result()


def test_other_code_is_untouched():
    net = loaded(nets.Net())
    for _ in net.generate(X):
        with ON_THE_CPU:
            X.cuda()
    with ON_THE_CPU:
        nets.Net()(X)


def test_the_model_passes_for_an_ordinary_instance():
    net, plain = loaded(nets.Net()), nets.Net()
    assert type(net) is nets.Net
    assert not hasattr(nets.Net.predict, "__wrapped__")
    assert net.predict.__wrapped__ is nets.Net.predict
    assert repr(net) == repr(plain)
    assert vars(net).keys() == vars(plain).keys()
    assert inspect.signature(net.predict) == inspect.signature(plain.predict)
    assert net.predict == net.predict


@pytest.mark.parametrize("cls", [nets.Net, nets.Typed, nets.Plugin, nets.Frozen])
@pytest.mark.parametrize("save", SAVERS)
def test_it_is_saved_as_an_instance_of_its_class(cls, save):
    data = save(loaded(cls()))
    with gpupickle.redirect():
        again = gpupickle.loads(data)
        assert doubles(again.predict)
    assert type(again) is cls


@pytest.mark.parametrize("save", SAVERS[1:])
def test_other_tools_files_do_not_name_gpupickle(save):
    assert b"gpupickle" not in save(loaded(nets.Typed()))


@pytest.mark.parametrize("cls", [nets.Net, nets.Restoring, nets.Frozen])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_redirected_too(cls, duplicate):
    model = loaded(cls())
    twin = duplicate(model)
    assert twin is not model
    assert doubles(twin.predict)


def test_models_in_containers_are_redirected_and_data_is_left_alone():
    held = argparse.Namespace(net=nets.Net())
    found = loaded({"pair": (nets.Net(), [nets.Frozen()]), "held": held, "x": X, "device": "cuda"})
    assert doubles(found["pair"][0])
    assert doubles(found["pair"][1][0].predict)
    assert doubles(found["held"].net)
    assert type(found["x"]) is torch.Tensor
    assert found["device"] == "cuda"


def test_a_part_of_a_model_may_be_called_directly():
    model = loaded(nn.Sequential(nn.ModuleDict({"a": nets.Net()}), nets.Net(), nn.ReLU()))
    assert doubles(model[0]["a"])
    assert doubles(getattr(model, "1"))
    assert type(model[2]) is nn.ReLU


def test_a_pipeline_its_steps_and_its_clones_are_redirected():
    pipeline = loaded(make_pipeline(nets.Estimator("cpu")).fit(X))
    assert doubles(pipeline.predict)
    assert doubles(pipeline.named_steps["estimator"].transform)
    assert doubles(sklearn.base.clone(pipeline).fit(X).predict)


def test_a_function_is_redirected():
    assert doubles(loaded(nets.double))
    assert pickle.loads(pickle.dumps(loaded(nets.double))) is nets.double


def test_the_class_is_not_told_of_a_subclass():
    assert doubles(loaded(nets.Plugin()).predict)
    assert nets.Registered.subclasses == ["plugin"]


def test_a_change_of_class_keeps_the_redirect():
    net = loaded(nets.Net())
    nn.utils.parametrize.register_parametrization(net, "weight", nn.Identity())
    assert doubles(net)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_script_module_is_redirected():
    module = loaded({"net": torch.jit.script(nets.Scriptable())})["net"]
    assert doubles(module)
    assert doubles(module.forward)
    assert doubles(copy.deepcopy(module))


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_the_model_can_be_compiled():
    net, options = loaded(nn.Sequential(nets.Net())), {"backend": "eager", "fullgraph": True}
    assert doubles(torch.compile(net, **options))
    assert doubles(torch.compile(net[0].predict, **options))
    assert doubles(torch.compile(lambda x: net(x), backend="eager"))
    other = nn.Sequential(nets.Net())
    other[0].use_cuda = False
    assert doubles(torch.compile(other, **options))


def test_another_instance_of_a_loaded_class_can_be_compiled():
    class Net(nn.Module):
        def forward(self, x):
            return x.cuda() * 2

    assert doubles(loaded(Net()))
    with gpupickle.redirect():
        assert doubles(torch.compile(Net(), backend="eager"))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_model_can_be_scripted_and_traced():
    net = loaded(nets.Scriptable())
    assert doubles(torch.jit.trace(net, X))
    with gpupickle.redirect():
        assert doubles(torch.jit.script(net))


def local_net():
    class Local(nn.Module):
        def forward(self, x):
            return self.two * x.cuda()

        @property
        def two(self):
            return 2

    return Local()


@pytest.mark.filterwarnings("ignore:the code of")
@pytest.mark.parametrize("save", [gpupickle.dumps, cloudpickle.dumps])
def test_a_class_that_is_stored_by_value_has_its_own_methods(save, no_gpupickle):
    net = loaded(local_net())
    data = save(net)
    assert b"redirecting.models" not in data
    assert doubles(gpupickle.loads(data))
    pickle.loads(data)  # by which cloudpickle sets the class's methods anew
    assert doubles(net)
    if save is cloudpickle.dumps:
        kind = no_gpupickle(lambda: type(vars(type(pickle.loads(data)))["forward"]).__name__)
        assert kind == "function"


@pytest.mark.parametrize("save", SAVERS)
def test_a_function_that_it_holds_is_saved_as_itself(save):
    model = loaded(assuming.Functional())
    assert model.act is not nets.double
    assert gpupickle.loads(save(model), redirect=False).act is nets.double


def test_a_part_that_a_call_has_made_is_redirected():
    model = loaded(nets.Growing())
    assert doubles(model.fit().part_.predict)


def test_a_call_neither_puts_in_nor_takes_out_the_patches_that_nobody_can_notice():
    real = builtins.__import__, torch.cuda.FloatTensor, torch.Generator
    net = loaded(nets.Typed())
    assert doubles(net)
    patched = torch.cuda.synchronize.__code__
    with gpupickle.redirect():
        assert torch.cuda.synchronize.__code__ is patched
    assert (builtins.__import__, torch.cuda.FloatTensor, torch.Generator) == real
    assert type(torch.cuda.FloatTensor) is type(torch.FloatTensor)


def test_a_model_is_not_kept_alive():
    watched = weakref.ref(net := loaded(nets.Net()))
    assert doubles(net)
    del net
    gc.collect()
    assert watched() is None


def test_unwrapping_and_the_unpickler_redirect_too():
    data = gpupickle.dumps(nn.DataParallel(nets.Net()))
    assert doubles(gpupickle.loads(data, redirect=True, unwrap=True))
    assert doubles(gpupickle.Unpickler(io.BytesIO(data), redirect=True).load())


def test_a_model_pretends_when_its_caller_does():
    asks = loaded(nets.has_gpu)
    assert not asks()
    with gpupickle.redirect(pretend_gpu=True):
        assert asks()


def test_a_model_keeps_the_device_that_it_was_loaded_for(two_gpus):
    def run():
        data = gpupickle.dumps(nets.Net().cuda())
        places = [gpupickle.loads(data, device=d, redirect=True) for d in ("cpu", "cuda:1")]
        places += map(copy.copy, list(places))
        return [str(net.prepare(torch.ones(1)).device) for net in places]

    assert two_gpus(run) == ["cpu", "cuda:1"] * 2
