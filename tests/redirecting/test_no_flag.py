"""A model that assumes a GPU predicts after a plain load, by every route. No other is touched."""

import copy
import io
import pickle
import sys

import cloudpickle
import joblib
import pytest
import torch
from torch import nn

import gpupickle
from tests.redirecting import assuming, nets
from tests.support.savers import joblib_saved, torch_saved
from tests.support.workers import fresh, script

X = torch.tensor([1.0, 2.0])
ON_THE_CPU = pytest.raises((RuntimeError, AssertionError), match=r"NVIDIA|CUDA")


def in_portable(data, **options):
    with gpupickle.portable(**options):
        return joblib.load(io.BytesIO(data))


def pickled(model):
    return (cloudpickle if hasattr(model, "xp") else pickle).dumps(model)  # which is a module


def with_mixin(save):
    return lambda model: save(
        model if isinstance(model, gpupickle.PortableNet) else assuming.Holder(model)
    )


def held(load):
    return lambda data: getattr(net := load(io.BytesIO(data)), "model", net)


ROUTES = {
    "dump": (gpupickle.dumps, gpupickle.loads),
    "another tool's file": (pickled, gpupickle.loads),
    "portable": (pickled, in_portable),
    "the mixin and joblib": (with_mixin(joblib_saved), held(joblib.load)),
    "the mixin and torch": (
        with_mixin(torch_saved),
        held(lambda file: torch.load(file, weights_only=False)),
    ),
}


@pytest.fixture(scope="module")
def files(one_gpu):
    def save():
        cases = assuming.CASES.items()
        return {(c, r): save(make()) for c, (make, _) in cases for r, (save, _) in ROUTES.items()}

    return one_gpu(save)


def predictions(files, case):
    found = {}
    for route, (_, load) in ROUTES.items():
        sys.modules.pop("tests.redirecting.cupy_nets", None)
        model, use = load(files[route]), assuming.CASES[case][1]
        found[route] = [list(map(float, use(each, X))) for each in (model, copy.deepcopy(model))]
        with pytest.raises((RuntimeError, AssertionError)):
            X.cuda()
    return found


@pytest.mark.parametrize("case", assuming.CASES)
def test_it_predicts_and_so_does_its_copy(files, no_gpu, case):
    found = no_gpu(predictions, {route: files[case, route] for route in ROUTES}, case)
    assert found == {route: [[2, 4], [2, 4]] for route in ROUTES}


def test_so_it_does_where_cupy_is_installed_and_has_no_device(files):
    def run():
        import cupy

        for case in assuming.CASES:
            if "CuPy" in case:
                found = predictions({route: files[case, route] for route in ROUTES}, case)
                assert found == {route: [[2, 4], [2, 4]] for route in ROUTES}, case
        assert sys.modules["cupy"] is cupy

    fresh(run)


class Careful(nn.Linear):
    """It has a path for the CPU."""

    def forward(self, x):
        self.modes = torch.overrides._get_current_function_mode_stack()
        x = x.cuda() if torch.cuda.is_available() else x
        return x if x.device.type == "cuda" else 2 * x


def is_redirected(model):
    return hasattr(model.forward.__func__, "__wrapped__")


@pytest.mark.parametrize("route", ROUTES)
def test_a_model_that_needs_nothing_is_left_alone(route):
    save, load = ROUTES[route]
    model = load(save(Careful(1, 1)))
    assert model(X).tolist() == [2, 4]
    assert model.modes == []


def test_of_stock_models_from_a_gpu_only_one_in_half_precision_is_redirected(one_gpu):
    def save():
        return [gpupickle.dumps(nn.Linear(1, 1, dtype=d).cuda()) for d in (None, torch.half)]

    assert [is_redirected(gpupickle.loads(data)) for data in one_gpu(save)] == [False, True]


def test_a_model_on_its_own_gpu_is_left_alone(files, one_gpu):
    def run():
        models = [load(files["cuda() in forward", name]) for name, (_, load) in ROUTES.items()]
        return [(is_redirected(model), str(model.weight.device)) for model in models]

    assert one_gpu(run) == [(False, "cuda:0")] * len(ROUTES)


def test_a_model_that_was_loaded_for_the_cpu_can_still_be_sent_to_a_gpu(files, one_gpu):
    def run():
        model = gpupickle.loads(files["cuda() in forward", "dump"], device="cpu")
        twin = copy.deepcopy(model)
        assert twin(X).tolist() == [2, 4]
        assert twin.cuda().weight.is_cuda
        assert twin.prepare(X).is_cuda
        assert model(X).tolist() == [2, 4]

    one_gpu(run)


class Unwilling(gpupickle.PortableNet, nets.Net):
    portable_redirect = False


class Insisting(gpupickle.PortableNet, Careful):
    portable_redirect = True


@pytest.mark.filterwarnings("ignore:the model keeps a setting")
def test_it_can_be_switched_off():
    data = pickle.dumps(assuming.Mixed())
    assert pickle.loads(data)(X).tolist() == [2, 4]
    for model in (
        gpupickle.loads(data, redirect=False),
        in_portable(data, redirect=False),
        gpupickle.loads(pickle.dumps([Unwilling(), nets.Net()]))[0],
        *(load(save(Unwilling())) for save, load in ROUTES.values()),
    ):
        with ON_THE_CPU:
            model(X)
    assert gpupickle.loads(pickle.dumps(Unwilling()), redirect=True)(X).tolist() == [2, 4]
    assert is_redirected(pickle.loads(pickle.dumps(Insisting(1, 1))))
    with pytest.raises(ValueError, match="redirect must be None, True or False"):
        gpupickle.loads(data, redirect="cpu")


def test_a_safe_load_and_a_plain_one_of_data_import_no_redirect(files, tmp_path):
    (tmp_path / "net").write_bytes(files["cuda() in forward", "dump"])
    source = """if True:
        import sys, warnings, gpupickle
        from tests.redirecting.nets import Net
        warnings.simplefilter("ignore")
        net = gpupickle.load(sys.argv[1], safe=True, trusted=[Net])
        gpupickle.loads(gpupickle.dumps(net.state_dict()))
        print([name for name in sys.modules if "torch.redirect" in name or "gpu_code" in name])
        print(type(vars(Net)["forward"]).__name__)
    """
    assert script(source, tmp_path / "net").stdout.split() == ["[]", "function"]


def test_a_module_that_can_do_without_cupy_is_not_given_it(no_gpu, tmp_path):
    (tmp_path / "either.py").write_text(
        "try: import cupy\nexcept ImportError: cupy = None\n"
        "class Net:\n    def predict(self, x): return 2 * x.cuda()"
    )

    def run():
        sys.path.insert(0, str(tmp_path))
        model = gpupickle.loads(b"ceither\nNet\n)R.")
        return model.predict(X).tolist(), sys.modules["either"].cupy

    assert no_gpu(run) == ([2, 4], None)
