"""`safe=True`. Each hostile file here would at worst make a folder or set an attribute."""

import collections
import copyreg
import dataclasses
import datetime
import functools
import io
import os
import pickle
import sys
import zipfile

import dateutil.tz
import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import ensemble, linear_model, neighbors, neural_network, svm
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import gpupickle.stored
from gpupickle import UnsafeError
from gpupickle.stored_code.load import PYTHON
from tests import models, nets
from tests.estimators import Ridge, X, Y
from tests.frames import every_kind
from tests.loading.test_other_files import WRITERS, npy
from tests.support.savers import torch_saved, zipped


class Calls:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def payload(tmp_path):
    yield Calls(os.mkdir, str(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


def refused(data, match=None, **options):
    with pytest.raises(UnsafeError, match=match) as caught:
        gpupickle.loads(data, safe=True, **options)
    return str(caught.value)


def test_names_are_exact():
    refused(b"cnumpy\nload\n.", "numpy.load")
    refused(
        b"\x80\x04\x8c\x0bcollections\x8c\x17OrderedDict.__init__.xy\x93.", "OrderedDict.__init__"
    )
    refused(b"cbuiltins\ngetattr\n(ccollections\nOrderedDict\nV__mro__\ntR.", "__mro__")
    refused(b"cos\ngetcwd\n.", "os.getcwd", trusted=["os.get"])


def test_nothing_is_imported_before_the_decision(tmp_path, monkeypatch):
    (tmp_path / "loud.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    for missing in "error", "stub":
        refused(b"cloud\nthing\n.", "loud.thing", missing=missing)
    assert gpupickle.inspect(io.BytesIO(b"cloud\nthing\n."))["unsafe"] == ["loud.thing"]
    assert "loud" not in sys.modules


def test_only_what_was_allowed_is_called():
    refused(pickle.dumps(nn.ReLU(), 2)[:-1] + b"K\x01\x85R.", "not an allowed name")
    refused(
        pickle.dumps(Calls(torch._tensor._rebuild_from_type_v2, nn.ReLU(), torch.Tensor, (1,), {}))
    )


@pytest.mark.parametrize(
    "change", [b"N}Vx\nK\x01s\x86b", b"}Vx\nK\x01sb", b"Vx\nK\x01s", b"K\x01a", b"(K\x01\x90"]
)
@pytest.mark.parametrize("target", [b"ctorch.nn.modules.linear\nLinear\n", b"c_codecs\nencode\n"])
def test_a_class_or_function_cannot_be_modified(target, change):
    refused(b"\x80\x04" + target + change + b".", "tries to modify")
    refused(b"cbuiltins\nsetattr\n(" + target + b"Vx\nK\x01tR.", "tries to modify")
    assert not hasattr(nn.Linear, "x")


def test_a_partial_cannot_carry_a_call_past_its_guard():
    refused(pickle.dumps(functools.partial(np.ndarray, (1,), "O", bytes(8))), "functools.partial")
    assert gpupickle.loads(pickle.dumps(functools.partial(int, base=2)), safe=True)("11") == 3


def test_a_method_cannot_be_replaced():
    layer = nn.ReLU()
    layer.forward = list
    refused(pickle.dumps(layer), r"replace .*ReLU\.forward")


def test_every_opcode_that_calls_is_covered(payload):
    path = payload.reduced[1][0].encode()
    refused(b"(V%s\nios\nmkdir\n." % path)
    refused(b"(cos\nmkdir\nV%s\no." % path)
    copyreg.add_extension("os", "mkdir", 240)
    try:
        assert pickle.loads(b"\x80\x02\x82\xf0.") is os.mkdir  # which fills pickle's cache
        refused(b"\x80\x02\x82\xf0V%s\n\x85R." % path)
    finally:
        copyreg.remove_extension("os", "mkdir", 240)


def test_the_policy_reaches_nested_pickles(payload):
    inner = pickle.dumps(payload)
    net = nets.fitted_pipeline()[-1]
    net.payload = payload
    hiding = {"device": "cpu", "__cuda_dependent_attributes__": inner}

    class Skorch:
        def __reduce__(self):
            return copyreg._reconstructor, (nets.PortableClassifier, object, None), hiding

    for data in (
        pickle.dumps(Calls(torch.storage._load_from_bytes, inner)),
        WRITERS["joblib"](np.array([payload])),
        npy(np.array([payload])),
        zipped({"member": inner}),
        pickle.dumps(Skorch()),
        gpupickle.dumps(Skorch()),
        pickle.dumps(net),
    ):
        refused(data, "mkdir", trusted=["skorch", nets.PortableClassifier, models.MLP])


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_fails_closed(name, payload):
    data = WRITERS[name]([np.ones(2), payload])
    refused(data, "mkdir")
    assert gpupickle.weights(io.BytesIO(data))["0"].tolist() == [1, 1]
    assert gpupickle.inspect(io.BytesIO(data))["unsafe"] == [f"{os.name}.mkdir"]


def test_the_file_that_is_checked_is_the_file_that_is_loaded(payload, tmp_path):
    with (
        zipfile.ZipFile(file := io.BytesIO(torch_saved(1)), "a") as archive,
        pytest.warns(UserWarning),
    ):
        archive.writestr("archive/data.pkl", pickle.dumps(payload))
    (tmp_path / "weights.safetensors").write_bytes(file.getvalue())
    with pytest.raises(UnsafeError):
        gpupickle.load(tmp_path / "weights.safetensors", safe=True)


def test_trust_comes_from_the_caller_for_one_load(payload):
    data = pickle.dumps(models.MLP())
    gpupickle.loads(data, safe=True, trusted=["tests.models.MLP"])
    with torch.serialization.safe_globals([models.MLP]):
        refused(data, "tests.models.MLP")
    refused(pickle.dumps([{"trusted": [f"{os.name}.mkdir"]}, payload]))
    refused(pickle.dumps(Calls(gpupickle.register_replacement, "a.b", 1)))
    for trusted in True, "sklearn", ["os"], ["os.*"]:
        with pytest.raises(gpupickle.GPUPickleError, match="trusted must be a list"):
            gpupickle.loads(data, safe=True, trusted=trusted)


def test_pickle_itself_is_not_patched():
    before = dict(vars(pickle)), dict(vars(pickle._Unpickler)), dict(pickle._Unpickler.dispatch)
    gpupickle.loads(pickle.dumps(nn.ReLU()), safe=True)
    assert before == (vars(pickle), vars(pickle._Unpickler), pickle._Unpickler.dispatch)


def test_sizes_strides_and_dtypes_are_checked():
    rebuild, (storage, *_) = torch.ones(4).__reduce_ex__(2)
    reconstruct, args, _ = np.empty(0).__reduce__()

    class Short:
        def __reduce__(self):
            return reconstruct, args, (1, (99,), np.dtype(object), False, [1])

    for obj in (
        Calls(rebuild, storage, 2, (10**9,), (1,), False, None),
        Calls(np.ndarray, (1,), "O", bytes(8)),
        Calls(bytearray, 10**12),
        Calls(torch.Tensor, 10**9),
        Short(),
    ):
        with pytest.raises(gpupickle.LoadError):
            gpupickle.loads(pickle.dumps(obj), safe=True)


def test_a_dtype_cannot_hide_that_it_holds_pointers():
    make, args, state = np.dtype([("a", "O")]).__reduce__()

    class Disguised:
        def __reduce__(self):
            return make, args, (*state[:7], 0)

    assert gpupickle.loads(pickle.dumps(Disguised()), safe=True).hasobject


def test_sparse_indices_are_validated():
    bad = torch.sparse_coo_tensor([[99]], [1.0], (2,), check_invariants=False)
    with pytest.raises(gpupickle.LoadError, match="size is inconsistent"):
        gpupickle.loads(pickle.dumps(bad), safe=True)


def test_a_rename_is_judged_by_its_result_and_stubs_stay_inert(payload):
    data = b"cgone\nthing\n(V%s\ntR." % payload.reduced[1][0].encode()
    refused(data, "mkdir", rename={"gone.thing": "os.mkdir"}, trusted=["gone.thing"])
    refused(data, "mkdir", rename={"gone.thing": os.mkdir})
    assert isinstance(gpupickle.loads(data, safe=True, missing="stub"), gpupickle.Missing)


def test_stored_code_is_never_run():
    refused(gpupickle.dumps(lambda: 1), "safe mode never runs")


def test_a_refusal_lists_every_name_ready_to_paste():
    data = pickle.dumps([models.Tied(), models.MLP(), Ridge()])
    message = refused(data)
    options = eval(f"dict({message[message.index('trusted=[') :]})")
    assert len(options["trusted"]) == 3
    assert len(gpupickle.loads(data, safe=True, **options)) == 3


def honest():
    model = nn.Sequential(
        nn.Linear(4, 4), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(4, 2, 4, 0)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    model(models.FEATURES).sum().backward()
    optimizer.step()
    model[0].weight.note = "a"
    return {
        "model": model.eval(),
        "torch": [optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), nn.GRU(1, 1)],
        "tensors": [
            torch.ones(2).bfloat16(),
            torch.eye(2).to_sparse(),
            torch.Size([1]),
            torch.device("cpu"),
        ],
        "scalars": [
            np.float64(1.5),
            np.int8(1),
            np.bool_(True),
            np.str_("a"),
            1j,
            b"a",
            b"",
            bytearray(b"a"),
        ],
        "arrays": [
            np.ones(2, "f4"),
            np.array(["a"]),
            np.ones(1, "M8[s]"),
            np.ones(1, "i1,f8"),
            np.array([{}]),
        ],
        "containers": [
            {1},
            frozenset([2]),
            range(3),
            collections.deque([1]),
            collections.Counter("a"),
        ],
        "others": [
            collections.defaultdict(list, a=[1]),
            datetime.datetime(2020, 1, 1),
            np.dtype(">f2"),
        ],
        "random": [np.random.RandomState(0), np.random.default_rng(0), torch.Generator()],
    }


@pytest.mark.parametrize(
    "name", [*(f"pickle {n}" for n in range(6)), "torch zip", "joblib", "ours"]
)
def test_honest_files_need_no_list(name):
    obj = honest()
    if name in ("pickle 0", "pickle 1"):
        del obj["random"]  # which NumPy cannot write at these
    loaded = gpupickle.loads(WRITERS[name](obj), safe=True)
    assert loaded["model"](models.FEATURES).equal(obj["model"](models.FEATURES))
    for key in "tensors", "scalars", "arrays", "containers", "others":
        assert repr(loaded[key]) == repr(obj[key])


def test_numpy_1s_spellings_need_no_list():
    data = pickle.dumps([np.float64(1), np.ones(2)], 2).replace(b"numpy._core", b"numpy.core")
    assert repr(gpupickle.loads(data, safe=True)) == repr([np.float64(1), np.ones(2)])


@pytest.mark.parametrize("name", ["pickle 2", "pickle 5", "joblib", "ours"])
@pytest.mark.parametrize(
    "last",
    [
        Ridge(),
        neighbors.KNeighborsClassifier(),
        linear_model.LogisticRegression(),
        linear_model.SGDClassifier(),
        svm.SVC(),
        ensemble.RandomForestClassifier(2),
        ensemble.GradientBoostingClassifier(n_estimators=2),
        ensemble.HistGradientBoostingClassifier(max_iter=2),
        neural_network.MLPClassifier(2, max_iter=2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_a_pipeline_needs_one_preset(last, name):
    pipeline = make_pipeline(StandardScaler(), PCA(), last).fit(X, Y)
    loaded = gpupickle.loads(WRITERS[name](pipeline), safe=True, trusted=["sklearn", Ridge])
    assert np.array_equal(loaded.predict(X), pipeline.predict(X))


@pytest.mark.parametrize("save", [joblib.dump, gpupickle.dump])
def test_a_gpu_pipeline_needs_only_a_preset_and_the_users_classes(one_gpu, tmp_path, save):
    def both():
        return nets.fitted_pipeline(device="cuda"), Ridge(library="cupy").fit(X, Y)

    one_gpu(lambda: save(both(), tmp_path / "file"))
    trusted = ["skorch", nets.PortableClassifier, models.MLP, Ridge]
    pipeline, ridge = gpupickle.load(tmp_path / "file", safe=True, trusted=trusted)
    assert nets.predictions(pipeline) == nets.predictions(nets.fitted_pipeline())
    assert np.array_equal(ridge.predict(X), Ridge().fit(X, Y).predict(X))


def test_stored_code_cannot_be_coaxed_into_running():
    definition = Calls(gpupickle.stored.Definition, "a", "b", PYTHON, None, b"", [])
    armed = Calls(setattr, definition, "_building", True)
    refused(pickle.dumps([definition, armed]), "sets an attribute")


def test_a_nets_packed_state_cannot_replace_a_method():
    net = Ridge()
    net.portable_rebuild = list
    refused(pickle.dumps(net), "portable_rebuild", trusted=[Ridge])


def test_a_refusal_has_the_names_as_an_attribute():
    data = pickle.dumps([models.Tied(), models.MLP()])
    with pytest.raises(UnsafeError) as caught:
        gpupickle.loads(data, safe=True)
    assert caught.value.names == ["tests.models.MLP", "tests.models.Tied"]
    assert pickle.loads(pickle.dumps(caught.value)).names == caught.value.names
    assert len(gpupickle.loads(data, safe=True, trusted=caught.value.names)) == 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["pickle 2", "torch zip", "ours"])
def test_a_stock_grad_scaler_needs_no_list(one_gpu, name):
    data = one_gpu(
        lambda: WRITERS[name]([torch.amp.GradScaler("cuda", 8.0), torch.cuda.amp.GradScaler(8.0)])
    )
    assert [scaler._init_scale for scaler in gpupickle.loads(data, safe=True)] == [8, 8]


@dataclasses.dataclass
class Configured:
    optimizer: type = torch.optim.Adam
    activation: object = torch.nn.functional.relu
    layer = nn.ReLU

    def build(self):
        return self.layer()


def test_a_default_that_can_be_called_is_not_a_method():
    model = Configured(torch.optim.SGD, torch.nn.functional.silu)
    model.layer = nn.Tanh
    loaded = gpupickle.loads(gpupickle.dumps(model), safe=True, trusted=[Configured])
    assert loaded == model
    assert type(loaded.build()) is nn.Tanh
    model.build = list
    refused(pickle.dumps(model), r"replace .*Configured\.build", trusted=[Configured])


@pytest.mark.parametrize("name", ["pickle 2", "pickle 5", "joblib", "ours"])
def test_frames_need_one_preset(name):
    data = WRITERS[name](every_kind())
    refused(data, "The preset 'pandas'")
    loaded = gpupickle.loads(data, safe=True, trusted=["pandas"])
    assert list(map(repr, loaded)) == list(map(repr, every_kind()))


def test_the_pandas_preset_leads_past_no_guard():
    frame = pd.DataFrame({"a": [1]})
    new_index, *_ = frame.columns.__reduce__()
    manager, (blocks, axes) = frame._mgr.__reduce__()
    new_block, (values, *_) = blocks[0].__reduce__()
    for obj in (
        Calls(new_index, np.ndarray, {"shape": (1,), "dtype": "O", "buffer": bytes(8)}),
        Calls(manager, (Calls(new_block, values, slice(9, 10), 2),), axes),
        Calls(dateutil.tz.tzfile, __file__),
        Calls(pd.read_pickle, __file__),
    ):
        refused(pickle.dumps(obj), trusted=["pandas"])
