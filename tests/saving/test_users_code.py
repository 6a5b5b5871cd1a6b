"""A user's `__getstate__` runs once, on the caller's thread, and a save keeps nothing alive."""

import contextlib
import gc
import importlib
import pickle
import threading
import warnings
import weakref
from types import SimpleNamespace

import pytest

import gpupickle
from tests.support.workers import fresh

CALLS = []


class Node:
    def __init__(self, after=None):
        self.after = after

    def __getstate__(self):
        CALLS.append((id(self), threading.get_ident()))
        return dict(vars(self))


class Box(gpupickle.PortableNet):
    def __init__(self, inner):
        self.inner = inner


class PortableNode(gpupickle.PortableNet, Node):
    pass


def chain(length, end=None):
    for _ in range(length):
        end = Node(end)
    return end


def failing(obj):
    with pytest.raises(gpupickle.SaveError, match=r"obj\[0\]"):
        gpupickle.dumps([[obj, threading.Lock()]])


def with_code(obj):
    gpupickle.dumps([obj, [[[[lambda: 1]]]]])


def in_block(obj):
    with gpupickle.portable():
        pickle.dumps(obj)


def in_mixin(obj):
    pickle.dumps(Box(obj))


def count_calls(save, make):
    CALLS.clear()
    save(make())
    assert {thread for _, thread in CALLS} == {threading.get_ident()}
    return len(CALLS)


@pytest.mark.parametrize("save", [gpupickle.dumps, failing, with_code, in_block, in_mixin])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_getstate_runs_once(one_gpu, save, device):
    import torch

    def make():
        return Node(PortableNode(Node(torch.ones(1).to(device))))

    assert one_gpu(count_calls, save, make) == 3


@pytest.mark.parametrize("save", [gpupickle.dumps, in_mixin])
def test_that_holds_beyond_the_recursion_limit(save):
    assert count_calls(save, lambda: chain(2000)) == 2000


def test_a_deep_object_keeps_its_cycles():
    last = Node()
    loop = ([last],)
    loop[0].append(loop)
    last.after, last.loop = chain(2000, last), loop
    loaded = node = gpupickle.loads(gpupickle.dumps([chain(2000, loop), last]))[1]
    for _ in range(2001):
        node = node.after
    assert node is loaded
    assert loaded.loop[0] == [loaded, loaded.loop]


@contextlib.contextmanager
def no_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def unwrapped(array):
    import torch

    return gpupickle.dumps([torch.nn.DataParallel(torch.nn.ReLU()), array], unwrap=True)


SAVES = {
    "bare": gpupickle.dumps,
    "compressed": lambda array: gpupickle.dumps(array, compress="gzip"),
    "deep": lambda array: gpupickle.dumps(chain(2000, array)),
    "unwrapped": unwrapped,
    "stored code": lambda array: gpupickle.dumps(lambda default=array: default),
    "mixin": lambda array: pickle.dumps(Box(SimpleNamespace(w=array, device="cuda"))),
    "portable": in_block,
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_save_keeps_nothing_alive(save, library):
    with no_collection(), warnings.catch_warnings(action="ignore"):
        array = importlib.import_module(library).ones(1000)
        alive = weakref.ref(array)
        save(array)
        del array
        assert alive() is None


def test_temporaries_do_not_fill_a_small_gpu():
    import torch

    def save():
        gc.disable()
        return [len(gpupickle.dumps(torch.ones(10 << 20).cuda())) >> 20 for _ in range(8)]

    assert fresh(save, gpus=1, memory=200 << 20) == [40] * 8


def test_a_method_behind_a_librarys_descriptor_is_only_named():
    pipeline = pytest.importorskip("sklearn.pipeline")
    from sklearn.preprocessing import MaxAbsScaler

    model = pipeline.make_pipeline(MaxAbsScaler()).fit([[4.0]])
    data = gpupickle.dumps(model.transform)
    assert b"gpupickle.stored" not in data
    assert gpupickle.loads(data)([[2.0]]) == 0.5
    model.step = model.transform  # which could not be looked up on a pipeline that is still empty
    assert gpupickle.loads(gpupickle.dumps(model)).step([[2.0]]) == 0.5
