"""A script's code keeps its annotations, which from Python 3.14 on are worked out late."""

import sys

import pytest

from tests.support.workers import script

SAVE = """
import abc, dataclasses, enum, functools, typing, sys, gpupickle
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    import torch
    from pandas import DataFrame
{}
gpupickle.dump(saved, sys.argv[1])
"""
LOAD = "import dataclasses, inspect, sys, typing, gpupickle; saved = gpupickle.load(sys.argv[1]); "
deferred = pytest.mark.skipif(sys.version_info < (3, 14), reason="hints are worked out at once")


def travel(folder, source, check):
    script(SAVE.format(source), folder / "model.pkl")
    script(LOAD + check, folder / "model.pkl")


def test_classes_keep_their_own_annotations(tmp_path):
    source = """
class Settings:
    width: int = 3
class Plain(Settings): pass
@dataclasses.dataclass(slots=True)
class Config:
    settings: Settings
    sizes: list[int]
class Pair(typing.NamedTuple):
    left: float
class Row(typing.TypedDict):
    name: str
saved = Settings, Plain, Config, Pair, Row
"""
    check = """Settings, *_ = saved
hints = [{"width": int}, {}, {"settings": Settings, "sizes": list[int]}, {"left": float}]
found = [inspect.get_annotations(cls) for cls in saved]
assert found == [*hints, {"name": str}], found
assert Settings.__annotations__ == hints[0]
"""
    travel(tmp_path, source, check)


@deferred
def test_a_hint_for_type_checkers_travels_as_text(tmp_path):
    source = """
def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper
@dataclasses.dataclass
class Config:
    scale: int
    table: DataFrame | None = None
class Model(abc.ABC):
    cache: dict[str, torch.Tensor]
    last: DataFrame
    width: int = 3
    @logged
    def predict(self, table: DataFrame, more: int = 1, *, less: int = 2) -> torch.Tensor:
        return len(table) * self.config.scale + more - less + super().__sizeof__() * 0
    @property
    def frame(self) -> DataFrame: return 4
    @classmethod
    def make(cls, table: typing.Callable[[DataFrame], sys.absent]): return cls
def score(table: DataFrame): return len(table)
(model := Model()).config = Config(10)
saved = model, score
assert "__annotations__" not in vars(Model)
"""
    check = """model, score = saved
assert (model.predict([1, 2]), model.frame, model.make(0), score("abc")) == (19, 4, type(model), 3)
assert dataclasses.replace(model.config, table=[1]).table == [1]
hints = {"table": "DataFrame", "more": int, "less": int, "return": "torch.Tensor"}
assert model.predict.__annotations__ == hints, model.predict.__annotations__
names = {"DataFrame": list, "torch": type("", (), {"Tensor": set})}
found = typing.get_type_hints(type(model), names)
assert found == {"cache": dict[str, set], "last": list, "width": int}, found
assert gpupickle.loads(gpupickle.dumps(model)).predict([1]) == 9
"""
    travel(tmp_path, source, check)


@deferred
def test_such_a_hint_does_not_hide_what_cannot_be_saved(tmp_path):
    source = """
import threading
class Model:
    def predict(self, table: DataFrame): return LOCK
LOCK, saved = threading.Lock(), Model()
"""
    done = script(SAVE.format(source), tmp_path / "model.pkl", check=False)
    assert "SaveError" in done.stderr.splitlines()[-1] and "<global LOCK>" in done.stderr
