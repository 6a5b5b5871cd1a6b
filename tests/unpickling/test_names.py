"""The caller's choices about names reach all of a load: stored code, and the loads within it."""

import io
import sys
import types

import pytest

import gpupickle
from gpupickle import registry


@pytest.fixture
def old(monkeypatch):
    """A module that is there for the save. Calling `old.remove` takes it away."""
    module = types.ModuleType("oldpkg")
    exec("class Layer: pass\ndef scale(x): return 2 * x", vars(module))
    monkeypatch.setitem(sys.modules, "oldpkg", module)
    monkeypatch.setattr(registry.NAME_RULES, "user", {})
    module.remove = lambda: sys.modules.pop("oldpkg")
    return module


def triple(x):
    return 3 * x


class Redirecting(gpupickle.Unpickler):
    def find_class(self, module, name):
        return triple if module == "oldpkg" else super().find_class(module, name)


def replaced(data):
    gpupickle.register_replacement("oldpkg.scale", triple)
    return gpupickle.loads(data)


WAYS = {
    "rename": lambda data: gpupickle.loads(data, rename={"oldpkg.scale": triple}),
    "find_class": lambda data: Redirecting(io.BytesIO(data)).load(),
    "register_replacement": replaced,
}


class Holder:
    def __init__(self, part):
        self.part = part

    def __getstate__(self):
        return gpupickle.dumps(self.part)

    def __setstate__(self, state):
        self.part = gpupickle.loads(state)


@pytest.mark.parametrize("loads", WAYS.values(), ids=WAYS)
def test_a_name_in_stored_code_is_replaced(old, loads):
    scale = old.scale
    data = gpupickle.dumps(lambda x: scale(x))
    old.remove()
    with pytest.raises(gpupickle.MissingCodeError, match=r"uses oldpkg\.scale, which is missing"):
        gpupickle.loads(data)
    assert loads(data)(2) == 6


def test_stored_code_keeps_a_function_that_a_backend_replaces_in_data():
    import torch

    rebuild = torch._utils._rebuild_tensor_v2
    assert gpupickle.loads(gpupickle.dumps(lambda: rebuild))() is rebuild


@pytest.mark.parametrize("loads", WAYS.values(), ids=WAYS)
def test_a_name_in_a_nested_load_is_replaced(old, loads):
    data = gpupickle.dumps(Holder(old.scale))
    old.remove()
    assert loads(data).part is triple


def test_a_nested_load_inherits_stubs(old):
    data = gpupickle.dumps(Holder(old.Layer()))
    old.remove()
    assert isinstance(gpupickle.loads(data, missing="stub").part, gpupickle.Missing)
