"""A load that fails has run the file's code once, and names the real cause."""

import pickle
import resource

import numpy as np
import pytest

import gpupickle
from tests.support.workers import fresh

RESTORED = []


class Part:
    def __init__(self, name, inner=None, fails=False):
        self.name, self.fails, self.inner = name, fails, inner

    def __setstate__(self, state):
        RESTORED.append(state["name"])
        if state["fails"]:
            raise ValueError(f"{state['name']} is the cause")


class Outer(Part):
    pass


class Unmakable:
    def __reduce__(self):
        return int, ("x",)


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
@pytest.mark.parametrize(
    ("model", "restored", "message"),
    [
        (
            Outer("b", Part("c", fails=True)),
            "ac",
            r"\.Part failed at model\.inner: .*c is the cause",
        ),
        (Outer("b", Part("c"), fails=True), "acb", r"\.Outer failed at model: .*b is the cause"),
        (Outer("b", Unmakable()), "a", r"calling builtins\.int failed at model\.inner: ValueError"),
    ],
)
def test_each_setstate_runs_once_and_the_culprit_is_named(dumps, model, restored, message):
    data = dumps({"plugin": Part("a"), "model": model})
    RESTORED.clear()
    with pytest.raises(gpupickle.LoadError, match=message):
        gpupickle.loads(data)
    assert "".join(RESTORED) == restored


def test_running_out_of_memory_is_not_called_damage(tmp_path):
    def load():
        gpupickle.loads(pickle.dumps(np.ones(3), 4))
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (50 << 20), -1))
        with pytest.raises(MemoryError):
            gpupickle.load(tmp_path / "sound.pkl")

    (tmp_path / "sound.pkl").write_bytes(pickle.dumps(np.zeros(100 << 20, np.uint8), 4))
    fresh(load)
