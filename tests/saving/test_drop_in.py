"""gpupickle in the place of pickle and of cloudpickle."""

import collections
import io
import pickle
import pickletools
import sys
import threading
import types
import typing
import weakref

import numpy as np
import pytest

import gpupickle
from tests.support.savers import torch_saved

STORES_CODE = pytest.mark.filterwarnings("ignore:the code of")
T = typing.TypeVar("T")


def twin(obj, protocol=None):
    return gpupickle.loads(gpupickle.dumps(obj, protocol))


def dynamic_module(source):
    module = types.ModuleType("made_here")
    exec(source, vars(module))
    return module


BEYOND_PICKLE = {
    "keys": ({"a": 1}.keys(), list, ["a"]),
    "values": ({"a": 1}.values(), list, [1]),
    "items": (collections.OrderedDict(a=1).items(), list, [("a", 1)]),
    "proxy": (types.MappingProxyType({"a": 1}), dict, {"a": 1}),
    "memoryview": (memoryview(b"ab"), bytes, b"ab"),
    "property": (property(len), lambda loaded: loaded.fget, len),
    "staticmethod": (staticmethod(len), lambda loaded: loaded.__func__, len),
    "classmethod": (classmethod(len), lambda loaded: loaded.__func__, len),
    "module": (dynamic_module("n = 2\ndef f(): return n"), lambda loaded: loaded.f(), 2),
    "code": (compile("1 + 2", "text", "eval"), eval, 3),
    "named type variable": (T, lambda loaded: loaded, T),
    "type variable": (typing.TypeVar("U", bound=int), lambda loaded: loaded.__bound__, int),
    "weak set": (weakref.WeakSet([int]), list, [int]),
}


@STORES_CODE
@pytest.mark.parametrize("protocol", [2, None])
@pytest.mark.parametrize("kind", BEYOND_PICKLE)
def test_what_only_cloudpickle_saves(kind, protocol):
    obj, use, expected = BEYOND_PICKLE[kind]
    assert use(twin(obj, protocol)) == expected
    assert use(pickle.loads(gpupickle.dumps(obj, protocol))) == expected


def test_a_module_registered_by_value_is_stored_without_a_warning(monkeypatch):
    module = dynamic_module("def double(x): return 2 * x")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        gpupickle.register_pickle_by_value(module)
        data = gpupickle.dumps([module, module.double])
        gpupickle.unregister_pickle_by_value(module)
    loaded, double = gpupickle.loads(data)
    assert loaded.double(2) == double(2) == 4


@STORES_CODE
def test_a_stored_class_that_arrives_twice_is_one_class(no_frameworks):
    class Point:
        pass

    def is_one_class(first, second):
        return type(gpupickle.loads(first)) is type(gpupickle.loads(second))

    assert no_frameworks(is_one_class, gpupickle.dumps(Point()), gpupickle.dumps(Point()))


@STORES_CODE
def test_a_stored_class_with_tensors_belongs_to_its_load(two_gpus, one_gpu):
    import torch

    def save():
        holder = type("Holder", (), {"weight": torch.ones(1).cuda()})
        return gpupickle.dumps(holder)

    def devices(data):
        loaded = [gpupickle.loads(data, device=device) for device in ("cpu", "cuda:1")]
        return [str(holder.weight.device) for holder in loaded]

    assert two_gpus(devices, one_gpu(save)) == ["cpu", "cuda:1"]


class ByTag(type):
    def __eq__(cls, other):
        return cls.tag == other.tag

    def __hash__(cls):
        return hash(cls.tag)


class Unhashable(type):
    def __eq__(cls, other):
        return cls is other


class Tagged(metaclass=ByTag):
    tag = "a"


class NoKey(metaclass=Unhashable):
    pass


class Box(gpupickle.PortableNet):
    pass


@STORES_CODE
@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_a_metaclass_may_define_equality(dumps):
    box, classes = Box(), (Tagged, NoKey)
    box.parts = Tagged(), classes, lambda: classes
    instance, loaded, function = gpupickle.loads(dumps(box)).parts
    assert type(instance) is loaded[0] is function()[0] is Tagged
    assert loaded[1] is function()[1] is NoKey


class Members(set):
    pass


@pytest.mark.parametrize("protocol", [0, 2, None])
def test_an_object_may_be_held_by_its_own_arguments(protocol):
    member = Tagged()
    member.club = Members([member])
    club = twin(member.club, protocol)
    assert [each.club for each in club] == [club]


@pytest.mark.parametrize("protocol", [0, 1, 2, 3, 4])
def test_a_lower_protocol_is_an_ordinary_pickle_that_needs_no_gpu(two_gpus, no_gpupickle, protocol):
    import torch

    from tests import models

    def save():
        model, optimizer = models.trained_on_gpus()
        layer = torch.nn.Linear(2, 2).cuda()
        config = types.SimpleNamespace(device="cuda:0", place=torch.device("cuda"))
        return gpupickle.dumps((model, optimizer), protocol), gpupickle.dumps(
            [config, layer], protocol
        )

    run, rest = two_gpus(save)
    assert max(opcode.proto for opcode, _, _ in pickletools.genops(run)) == protocol
    assert models.outputs(*pickle.loads(run)) == models.outputs(*models.trained())
    config, layer = no_gpupickle(pickle.loads, rest)
    assert config.device == str(config.place) == str(layer.weight.device) == "cpu"


def test_a_lower_protocol_has_cupy_and_jax_arrays_as_numpy(one_gpu):
    def save():
        import cupy
        import jax.numpy as jnp

        return gpupickle.dumps([cupy.asarray(np.arange(3)), jnp.arange(3)], 4)

    first, second = pickle.loads(one_gpu(save))
    assert type(first) is np.ndarray
    assert first.tolist() == second.tolist() == [0, 1, 2]


def test_a_lower_protocol_leaves_a_device_string_that_no_array_bears_out():
    from tests import configs

    assert twin(configs.Named("x", "cuda"), 4).device == "cuda"


@pytest.mark.parametrize("depth", [0, 3000])
def test_buffers_travel_out_of_band_without_a_copy(depth):
    array, buffers, nest = np.arange(1000.0), [], []
    for _ in range(depth):
        nest = [nest]
    data = gpupickle.dumps([array, nest], buffer_callback=buffers.append)
    assert len(buffers) == 1
    assert np.shares_memory(gpupickle.loads(data, buffers=buffers)[0], array)
    assert np.shares_memory(pickle.loads(data, buffers=buffers)[0], array)


def test_fix_imports():
    assert b"__builtin__" in gpupickle.dumps(len, 2)
    assert b"__builtin__" not in gpupickle.dumps(len, 2, fix_imports=False)
    with pytest.raises(gpupickle.MissingCodeError, match="Queue"):
        gpupickle.loads(b"cQueue\nQueue\n.", fix_imports=False)


@pytest.mark.parametrize("errors", ["replace", "ignore"])
def test_errors_applies_to_python_2_strings(errors):
    data = b"\x80\x02U\x02a\xff."
    assert gpupickle.loads(data, errors=errors) == pickle.loads(data, errors=errors)


@pytest.mark.parametrize("as_zip", [True, False])
def test_as_torchs_pickle_module(two_gpus, as_zip):
    import torch

    from tests import models

    def save(**options):
        run = models.trained_on_gpus()
        return torch_saved(run, _use_new_zipfile_serialization=as_zip, **options)

    def load(data, **options):
        return torch.load(io.BytesIO(data), weights_only=False, **options)

    ours, plain = two_gpus(save, pickle_module=gpupickle), two_gpus(save)
    expected = models.outputs(*models.trained())
    assert models.outputs(*load(ours)) == expected
    assert models.outputs(*load(ours, pickle_module=gpupickle)) == expected
    assert models.outputs(*load(plain, pickle_module=gpupickle)) == expected
    placed = two_gpus(lambda: models.devices(load(plain, pickle_module=gpupickle)[0]))
    assert placed == {"embed": "cuda:0", "body": "cuda:1"}


def test_a_state_dict_saved_so_keeps_its_ties_and_opens_with_weights_only(one_gpu):
    import torch

    from tests import models

    data = one_gpu(lambda: torch_saved(models.Tied().cuda().state_dict(), pickle_module=gpupickle))
    state = torch.load(io.BytesIO(data), weights_only=True)
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()


@pytest.mark.parametrize(
    ("compress", "start"), [(3, b"x"), (True, b"x"), (False, b"\x80"), (0, b"\x80")]
)
def test_compress_takes_what_joblib_takes(compress, start):
    data = gpupickle.dumps([1], compress=compress)
    assert data.startswith(start)
    assert gpupickle.loads(data) == [1]


@pytest.mark.parametrize(
    ("theirs", "ours"), [("map_location", "device="), ("weights_only", "safe=True")]
)
def test_torchs_options_get_an_error_that_names_ours(theirs, ours):
    with pytest.raises(gpupickle.GPUPickleError, match=ours):
        gpupickle.loads(pickle.dumps(1), **{theirs: True})
    with pytest.raises(TypeError, match=ours):
        gpupickle.Unpickler(io.BytesIO(), **{theirs: True})


def test_a_failure_is_caught_as_pickles_would_be():
    with pytest.raises(TypeError) as caught:
        gpupickle.dumps(threading.Lock(), gpupickle.HIGHEST_PROTOCOL)
    assert isinstance(caught.value, gpupickle.PicklingError)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), gpupickle.SaveError)


def holding(lock):
    import torch

    class Local:
        guard = lock

    class WithMethod:
        def run(self):
            return lock

    model = torch.nn.ReLU()
    model.register_forward_hook(lambda *args: lock)
    return {
        r"\._forward_hooks\[\d+\]\.<closure lock>": model,
        r"\.guard": Local(),
        r"\.run\.<closure lock>": WithMethod(),
        r"\.__defaults__\[0\]": lambda default=lock: 1,
    }


@pytest.mark.parametrize(("path", "obj"), holding(threading.Lock()).items(), ids=range(4))
def test_an_error_names_the_place_inside_stored_code(path, obj):
    with pytest.raises(gpupickle.SaveError, match=rf"obj\[0\]{path} \(lock\)"):
        gpupickle.dumps([obj])


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("m.safetensors", "gpupickle.convert"),
        ("m.pkl.gz", "compress='gzip'"),
        ("m.NPY", "numpy.save"),
    ],
)
def test_a_name_that_promises_another_format_is_warned_of(tmp_path, name, advice):
    with pytest.warns(gpupickle.GPUPickleWarning, match=advice):
        gpupickle.dump(1, tmp_path / name)
    assert gpupickle.load(tmp_path / name) == 1
