"""The environment, credentials and training data stay out of a file, and the tools say so."""

import io
import json
import re

import cloudpickle
import pytest

import gpupickle
from gpupickle.cli import main

TOKEN = "hf_" + "Dummy" * 6
HEAD = "import argparse, dataclasses, functools, os\nimport numpy as np\n"


def net(before, expression, parameters=""):
    method = f" def reveal(self, {parameters}): return {expression}\n"
    return f"{HEAD}{before}\nclass Net:\n def predict(self, x): return x\n{method}"


SECRETS = {  # the source, and the name that takes the secret along
    "a name": (net("DB_PASSWORD = 'Dummy-1'", "DB_PASSWORD"), "DB_PASSWORD"),
    "a form": (net(f"X = {TOKEN!r}", "X"), "X"),
    "a URL": (net("DB = 'postgres://me:Dummy@db/x'", "DB"), "DB"),
    "a key": (net("C = {'n': 1, 'a': {'apiKey': 'Dummy'}}", "C['a']['apiKey']"), "C"),
    "a set": (net("API_KEYS = {'Dummy'}", "[*API_KEYS][0]"), "API_KEYS"),
    "a variable's value": (net("K = os.environ['A_PASSWORD']", "K"), "K"),
    "a pair": (net("C = {'auth': ('me', 'Dummy')}", "C['auth'][1]"), "C"),
    "a config": (net("C = argparse.Namespace(wandb_token='Dummy-1')", "C.wandb_token"), "C"),
    "a field": (
        net("@dataclasses.dataclass\nclass C: secret: str = 'Dummy'", "C().secret"),
        "secret",
    ),
    "a partial": (net("F = functools.partial(dict, password='Dummy')", "F()['password']"), "F"),
    "a closure": (net("F = (lambda secret: lambda: secret)('Dum' + 'my')", "F()"), "secret"),
    "a default": (net("", "api_key", "api_key='Dummy'"), "api_key"),
    "a literal": (net("", repr(TOKEN)), "reveal"),
    "a keyword": (net("", "dict(password='Dummy')['password']"), "password"),
    "a fallback": (net("", "os.getenv('AN_API_KEY', 'Dummy')"), "AN_API_KEY"),
    "a copy of the environment": (net("E = dict(os.environ)", "E['ANYTHING']"), "E"),
}


@pytest.mark.parametrize("case", SECRETS)
def test_a_credential_stays_behind_unless_it_is_kept(machine, define, case, monkeypatch):
    monkeypatch.setenv("ANYTHING", "Dummy")
    monkeypatch.setenv("A_PASSWORD", "Dummy-text")
    source, name = SECRETS[case]
    model = define(source).Net()
    secret = model.reveal()
    data, kept = gpupickle.dumps(model), gpupickle.dumps(model, keep_globals=[name])
    machine.leave()
    assert b"Dummy" not in data
    for loaded in gpupickle.loads(data), gpupickle.loads(gpupickle.dumps(gpupickle.loads(data))):
        assert loaded.predict(1) == 1
        with pytest.raises(gpupickle.MissingCodeError, match=rf"keep_globals=\['{name}'\]"):
            f"{loaded.reveal()}"
    assert gpupickle.loads(kept).reveal() == secret


def test_nor_does_the_default_of_a_generated_field(machine, define):
    pytest.importorskip("pydantic"), pytest.importorskip("attrs")
    fields = ":\n api_key: str = 'Dummy'\n size: int = 2\n"
    before = f"import attrs, pydantic\n@attrs.define\nclass A{fields}"
    before += f"class P(pydantic.BaseModel){fields}"
    data = gpupickle.dumps(define(net(before, "A().size + P().size")).Net())
    machine.leave()
    assert b"Dummy" not in data and gpupickle.loads(data).reveal() == 4


def test_nor_does_one_travel_in_bytecode_or_a_docstring(machine):
    exec(f"def f(x):\n password = 'Dummy'\n return x or {TOKEN!r}", made := {})
    documented = machine.script(f"def g():\n '''Use\n {TOKEN}'''\n return 1").g
    with pytest.warns(gpupickle.GPUPickleWarning, match="bytecode"):
        data = gpupickle.dumps([made["f"], documented])
    assert b"Dummy" not in data
    f, g = gpupickle.loads(data)
    assert f(1) == g() == 1


@pytest.mark.parametrize("before", ["E = os.environ", "E = argparse.Namespace(get=os.environ.get)"])
def test_the_environment_is_that_of_the_loading_machine(machine, define, before, monkeypatch):
    monkeypatch.setenv("ANYTHING", "Dummy")
    data = gpupickle.dumps(define(net(before, "E.get('ANYTHING')")).Net())
    machine.leave()
    monkeypatch.setenv("ANYTHING", "here")
    assert b"Dummy" not in data and gpupickle.loads(data).reveal() == "here"


def test_what_only_looks_like_a_credential_travels(machine):
    before = """
PAD_TOKEN, TOKEN, SORT_KEY, MAX_TOKENS, API_KEY_ENV = '<pad>', 'word', 'input_ids', 5, 'MY_KEY'
C = {'eos_token': 'END_OF_TEXT', 'password': 17, 'secret': 'secret', 'name': 'sk-learn'}
WORDS = {'password': 'NOUN', **{str(n): 'NUM' for n in range(300)}}
"""
    model = machine.script(net(before, "PAD_TOKEN, TOKEN, SORT_KEY, API_KEY_ENV, C, WORDS")).Net()
    data, expected = gpupickle.dumps(model), model.reveal()
    machine.leave()
    assert gpupickle.loads(data).reveal() == expected


TRAINING = """
    import numpy as np
    HF_TOKEN = "Dummy-1"
    ROWS, TABLE, CODES, STEPS = (np.full(5000, n) for n in range(4))
    X_test, PRIOR, TEXTS = np.ones(3), np.ones(3), [f"patient {n}" for n in range(5000)]
    class Patients:
        def __getitem__(self, n): return TEXTS[n]
    class Decoder:
        def __init__(self): self.codes = CODES
    def batches(): return ROWS
    class Net:
        def __init__(self): self.size = self._count() + len(PRIOR) + len(TABLE)
        def _count(self): return len(batches())
        def fit(self, data: Patients = None, rows=ROWS): return ROWS, HF_TOKEN
        def validation_step(self): return X_test
        def train_dataloader(self): return Patients()
        def decode_step(self): return STEPS[0]
        def predict(self, x): return TABLE[x] + Decoder().codes[x] + self.decode_step()
"""


def test_data_that_only_training_names_stays_behind(machine, define):
    model = define(TRAINING).Net()
    data, kept = gpupickle.dumps(model), gpupickle.dumps(model, keep_globals=["ROWS"])
    machine.leave()
    assert b"patient 1" not in data and len(data) < 4 * 40_000
    loaded = gpupickle.loads(data)
    assert loaded.predict(0) == 6
    for name, method in ("ROWS", loaded.fit), ("X_test", loaded.validation_step):
        with pytest.raises(gpupickle.MissingCodeError, match=f"{name} is data.*keep_globals"):
            method()
    assert type(gpupickle.loads(kept))().size == 10_003


def test_a_frame_of_any_size_is_data(machine):
    pytest.importorskip("pandas")
    source = "import pandas\nF = pandas.DataFrame({'a': ['Dummy']})\nclass Net:\n def fit(self): F"
    assert b"Dummy" not in gpupickle.dumps(machine.script(source).Net())


def test_the_objects_own_attributes_all_travel(machine):
    model = machine.script(net("", "self.api_key")).Net()
    model.api_key = TOKEN
    assert gpupickle.loads(gpupickle.dumps(model), code="saved").reveal() == TOKEN


def test_what_a_net_sends_through_cloudpickle_is_not_filtered(machine):
    source = "import gpupickle\n" + net(f"X = {TOKEN!r}", "X")
    model = machine.script(source.replace("Net:", "Net(gpupickle.PortableNet):")).Net()
    assert TOKEN.encode() in cloudpickle.dumps(model)


def test_keep_globals_takes_a_list():
    with pytest.raises(ValueError, match="list of names"):
        gpupickle.dumps(1, keep_globals="ROWS")


@pytest.fixture
def path(machine, define, tmp_path):
    gpupickle.dump(define(TRAINING).Net(), tmp_path / "m.pkl", example=0)
    machine.leave()
    return tmp_path / "m.pkl"


def test_inspect_lists_the_code_and_its_globals(path, capsys):
    report = json.loads(json.dumps(gpupickle.inspect(path)))
    sizes = {row["name"].partition(".")[2]: row["bytes"] for row in report["globals"]}
    assert sizes == {"CODES": 40_000, "PRIOR": 24, "STEPS": 40_000, "TABLE": 40_000}
    left = {row["name"] for row in report["left_behind"]}
    assert left == {"HF_TOKEN", "ROWS", "TEXTS", "X_test", "rows"}
    assert (report["missing"], report["bytecode"]) == ([], {})
    assert main(["inspect", "--all", str(path)]) == main(["inspect", "--source", str(path)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for text in "TABLE (39.1 KiB)", "HF_TOKEN is a credential", "def batches(): return ROWS":
        assert text in shown


def test_inspect_asks_for_no_module_that_the_file_holds(path, capsys):
    assert main(["inspect", str(path)]) == 0
    assert not re.search(r"^needs ", capsys.readouterr().out, re.MULTILINE)


def test_safe_mode_refuses_the_code_and_convert_carries_it(path):
    with pytest.raises(gpupickle.UnsafeError, match=r"\.Net"):
        gpupickle.load(path, safe=True)
    gpupickle.convert(path, path.with_name("new.pkl"))
    assert gpupickle.load(io.BytesIO(path.with_name("new.pkl").read_bytes())).predict(0) == 6


def test_check_asks_for_no_module_that_the_file_holds(path):
    report = gpupickle.check(path)
    assert report["ok"] and report["compared"] and report["local_modules"] == []
    assert not [line for line in report["requirements"] if line.startswith("#")]
