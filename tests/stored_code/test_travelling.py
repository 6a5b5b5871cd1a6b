"""A model predicts where its code is not, whatever people have written."""

import copy
import importlib
import io
import pickle
import shutil
import subprocess
import sys
import traceback

import joblib
import pytest

import gpupickle
from tests.support.workers import ROOT, launcher

DATA = ROOT / "tests" / "data"
GOLDEN = [DATA / "golden" / f"source-3.{minor}.pkl.xz" for minor in (10, 15)]
GOLDEN += [DATA / "golden" / "0.3.0" / "source.pkl.xz"]


def answers(models):
    return {name: model.predict(2) for name, model in models.items()}


def saved_zoo(machine, define, name):
    shutil.copytree(DATA / "project" / "zoo", machine.folder / "zoo")
    models = define((machine.folder / "zoo" / f"{name}.py").read_text()).models()
    data = gpupickle.dumps(models)
    expected = answers(models)
    assert [*map(type, gpupickle.loads(data).values())] == [*map(type, models.values())]
    machine.leave()
    return data, expected


def test_everyday_code_predicts_and_does_so_when_saved_again(machine, define):
    data, expected = saved_zoo(machine, define, "everyday")
    assert b"COMMENT THAT" not in data and b"NOT REACHED" not in data
    loaded = gpupickle.loads(data)
    assert not {"zoo", "net"} & sys.modules.keys()
    again = gpupickle.loads(gpupickle.dumps(loaded), code="saved")
    assert answers(loaded) == answers(again) == answers(copy.deepcopy(again)) == expected


def test_pydantic_and_attrs_classes(machine, define):
    pytest.importorskip("pydantic"), pytest.importorskip("attrs")
    data, expected = saved_zoo(machine, define, "generated")
    loaded = gpupickle.loads(data)
    assert answers(loaded) == answers(gpupickle.loads(gpupickle.dumps(loaded))) == expected


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.name)
def test_what_the_oldest_and_the_newest_python_stored(path):
    saved = gpupickle.load(path)
    assert [repr(model.predict(2)) for model in saved["models"]] == saved["answers"]
    net = gpupickle.loads(saved["mixin"])
    assert net.predict(2) == 55
    with pytest.raises(gpupickle.MissingCodeError, match="TOKEN"):
        net.headers()


TORCH = """
    import functools, torch
    from torch import nn
    SCALE = torch.tensor([2.0, 3.0])
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x): return 2 * x
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.__inner = nn.Linear(2, 2)
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return Double.apply(self.__inner(x)) * SCALE
    class Net(nn.Sequential):
        @functools.cached_property
        def blocks(self): return [part for part in self if isinstance(part, Block)]
        @torch.no_grad()
        def forward(self, x): return super(Net, self).forward(x) + len(self.blocks)
"""


def test_torch_modules(machine, define):
    import torch

    code = define(TORCH)
    net = code.Net(code.Block(), torch.nn.Tanh(), code.Block())
    net.register_forward_hook(lambda module, args, output: -output)
    data, expected = gpupickle.dumps(net), net(torch.ones(2))
    machine.leave()
    found = gpupickle.loads(gpupickle.dumps(gpupickle.loads(data)))(torch.ones(2))
    assert found.equal(expected) and not found.requires_grad


OPTIONAL = """
    import charts, maths
    from charts import Canvas
    CANVAS = Canvas()
    class Net:
        def predict(self, x): return maths.twice(x)
        def plot(self, on: Canvas | None = None): return charts.NAME
        def show(self): return type(CANVAS).__name__
"""


def test_a_package_that_only_other_functions_use_may_be_lacking(machine, define):
    def install_maths():
        machine.library("maths", "def twice(x): return 2 * x")

    install_maths()
    machine.library("charts", "NAME = 'charts'\nclass Canvas: pass")
    data = gpupickle.dumps(define(OPTIONAL).Net())
    machine.leave()
    assert gpupickle.inspect(io.BytesIO(data))["missing"] == ["maths"]
    with pytest.raises(gpupickle.MissingCodeError, match="uses maths, which is missing"):
        gpupickle.loads(data)
    install_maths()
    net = gpupickle.loads(data)
    assert net.predict(2) == 4
    for method in net.plot, net.show:
        with pytest.raises(gpupickle.MissingCodeError, match="charts"):
            method()
    machine.library("charts", "NAME = 'charts'\nclass Canvas: pass")
    assert gpupickle.loads(gpupickle.dumps(net)).plot() == "charts"


def test_a_modules_value_that_cannot_be_pickled_does_not_fail_the_save(machine):
    source = """
        import threading
        LOCK, ROWS = threading.Lock(), (n for n in range(3))
        class Net:
            def predict(self, x):
                with LOCK: return x
            def fit(self): return next(ROWS)
    """
    data = gpupickle.dumps(machine.module(source).Net())
    machine.leave()
    net = gpupickle.loads(gpupickle.dumps(gpupickle.loads(data)))
    assert net.predict(2) == 2
    with pytest.raises(gpupickle.MissingCodeError, match="ROWS cannot be pickled"):
        net.fit()


def test_nor_does_a_class_that_cannot_be_read(machine):
    code = machine.module("class Net:\n __dataclass_params__ = None\n def f(self): return 1")
    with pytest.warns(gpupickle.GPUPickleWarning, match="Net cannot be read"):
        data = gpupickle.dumps(code.Net())
    assert gpupickle.loads(data).f() == 1


def test_a_script_keeps_what_its_globals_share_with_the_object(machine):
    source = """
        import types
        CONFIG = types.SimpleNamespace(rate=1)
        ALL = [CONFIG]
        class Net:
            def predict(self, x): return self.config is CONFIG is ALL[0]
        (net := Net()).config = CONFIG
    """
    data = gpupickle.dumps(machine.script(source).net)
    machine.leave()
    assert gpupickle.loads(data).predict(0)


def test_a_module_that_is_held_or_looked_into(machine):
    machine.module("def half(x): return x / 2\ndef twice(x): return 2 * x", "steps")
    source = """
        import steps
        class Net:
            def predict(self, name): return getattr(steps, name)(2), self.backend.half(8)
        (net := Net()).backend = steps
    """
    data = gpupickle.dumps(machine.script(source).net)
    machine.leave()
    assert gpupickle.loads(data).predict("twice") == (4, 4)


def test_a_registered_package_predicts_when_a_method_imports_a_sibling(machine):
    machine.write("models/__init__.py", "")
    machine.write("models/heads.py", "def double(x): return 2 * x")
    method = "def predict(self, x):\n  from .heads import double\n  return double(x)"
    machine.write("models/net.py", f"class Net:\n {method}")
    net = importlib.import_module("models.net").Net()
    gpupickle.register_pickle_by_value(sys.modules["models"])
    try:
        data = gpupickle.dumps(net)
    finally:
        gpupickle.unregister_pickle_by_value(sys.modules["models"])
    machine.leave()
    assert gpupickle.loads(data).predict(2) == pickle.loads(data).predict(2) == 4


def test_a_script_that_a_method_imports_is_not_run_by_the_save(machine):
    machine.write("report.py", "raise SystemExit(print('it ran'))")
    machine.write("plots.py", "import sys\nsys.modules['net'].RAN.append(1)")
    code = machine.module("RAN = []\nclass Net:\n def plot(self): import plots, report")
    gpupickle.dumps(code.Net())
    assert code.RAN == []


# Other routes

PORTABLE = """
    import gpupickle
    class Block:
        def __call__(self, x): return 3 * x
    class Net(gpupickle.PortableNet):
        def __init__(self): self.block, self.step = Block(), lambda x: x + 1
        def predict(self, x): return self.step(self.block(x)), isinstance(self.block, Block)
"""


def joblib_dumps(obj):
    joblib.dump(obj, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("dumps", [lambda obj: pickle.dumps(obj), joblib_dumps])
@pytest.mark.parametrize("base", ["gpupickle.PortableNet", "object"])
def test_the_mixin_and_portable_take_the_code_along(machine, define, dumps, base):
    code = define(PORTABLE.replace("gpupickle.PortableNet", base))
    if base == "object":
        with gpupickle.portable():
            data = dumps([code.Net(), code.Net()])
    else:
        data = dumps([code.Net(), code.Net()])
    assert type(gpupickle.loads(data)[0]) is code.Net
    machine.leave()
    loaded = [gpupickle.loads(data)]
    loaded += [joblib.load(io.BytesIO(data))] if code.__name__ == "__main__" else []
    for first, second in loaded:
        assert first.predict(1) == second.predict(1) == (4, True)
        assert type(first) is type(second)


@pytest.mark.parametrize("dumps", [lambda obj: pickle.dumps(obj), gpupickle.dumps])
def test_a_stored_net_with_a_reduce_ex_of_its_own_is_saved_again(machine, define, dumps):
    own = "    def __reduce_ex__(self, protocol): return super().__reduce_ex__(protocol)\n"
    data = dumps(define(PORTABLE + "    " + own).Net())
    machine.leave()
    net = gpupickle.loads(data)
    net, block = gpupickle.loads(pickle.dumps([net, net.block]))
    assert net.block is block and net.predict(1) == (4, True)


def test_a_plain_unpickler_takes_a_modules_class_by_name(machine):
    code = machine.module("import numpy\nW = numpy.ones(2)\nclass Net:\n def f(self): return W")
    data = gpupickle.dumps(code.Net())
    assert type(pickle.loads(data)) is code.Net
    machine.leave()
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(data)


def test_library_classes_store_no_code():
    obj = [io.BytesIO(b"a"), joblib.Memory, len]
    assert gpupickle.dumps(obj) == gpupickle.dumps(obj, by_value=False)


NOTEBOOK = """
import sys
from jupyter_client.manager import run_kernel
with run_kernel() as kernel:
    for cell in sys.argv[1:]:
        reply = kernel.execute_interactive(cell, timeout=120)["content"]
        assert reply["status"] == "ok", reply
"""
CELLS = [
    "import gpupickle, warnings\nwarnings.simplefilter('error', gpupickle.GPUPickleWarning)",
    "%pwd\ndef double(x):\n    return 2 * x",
    "class Net:\n    def predict(self, x): return double(x)",
    "old = Net()",
    "%%time\nclass Net:\n    def predict(self, x): return double(x) + 1",
    "gpupickle.dump([old, Net(), lambda x: -x], 'm.pkl')",
]


def test_a_notebook(tmp_path):
    pytest.importorskip("ipykernel")
    env = launcher()[1] | {name: str(tmp_path) for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR")}
    subprocess.run([sys.executable, "-c", NOTEBOOK, *CELLS], cwd=tmp_path, env=env, check=True)
    assert gpupickle.inspect(tmp_path / "m.pkl")["bytecode"] == {}
    old, new, function = gpupickle.load(tmp_path / "m.pkl")
    assert (old.predict(2), new.predict(2), function(2)) == (4, 5, -2)


# Source


def test_the_source_is_what_was_running(machine):
    source = "class Net:\n def predict(self, x): return x + 1\n def other(self): return 2"
    code = machine.module(source)
    machine.write("net.py", "\n\n" + source.replace("x + 1", "x - 1"))
    with pytest.warns(gpupickle.GPUPickleWarning, match=r"code of net\.Net\.predict .* bytecode"):
        data = gpupickle.dumps(code.Net())
    machine.leave()
    assert gpupickle.loads(data).predict(1) == 2
    assert [*gpupickle.inspect(io.BytesIO(data))["bytecode"]] == ["net.Net.predict"]


def test_a_traceback_shows_the_saved_lines(machine, define):
    code = define("class Net:\n\n def predict(self, x):\n  y = x\n  return 1  /  y  # why")
    data = gpupickle.dumps(code.Net())
    machine.leave()
    with pytest.raises(ZeroDivisionError) as caught:
        gpupickle.loads(data).predict(0)
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.name, last.lineno, last.line) == ("predict", 5, "return 1  /  y")


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="it has the syntax")
def test_syntax_that_this_python_lacks():
    path = DATA / "golden" / "source-newer-syntax.pkl"
    with open(path, "rb") as file:
        net = gpupickle.load(file)
        assert net.predict(1) == 1
        with pytest.raises(gpupickle.MissingCodeError, match=r"Net\.label needs Python 3\.14"):
            net.label()
        with pytest.raises(gpupickle.MissingCodeError, match=r"predict needs .* line \d+ .*t\"{x}"):
            gpupickle.load(file)
