"""Which imports count as probes. This needs no framework, and so runs on every Python."""

import contextlib
import sys

import pytest

from gpupickle.redirecting.probes import is_probing

TRY = "try:\n    ask()\n"
PROBES = [
    TRY + "except ImportError:\n    pass",
    TRY + "except ModuleNotFoundError as error:\n    print(error)\nelse:\n    x = 1",
    TRY + "except (OSError, ImportError):\n    x = None\nfinally:\n    x = 1",
    TRY + "except OSError:\n    raise\nexcept Exception:\n    x = None",
    TRY + "except OSError:\n    raise\nexcept:\n    x = None",
    TRY + "except:\n    x = None",
    TRY + "except ImportError:\n    if sys.argv:\n        raise\n    x = None",
    "try:\n    try:\n        ask()\n    finally:\n        pass\nexcept ImportError:\n    pass",
    "with contextlib.suppress(ImportError):\n    ask()",
    "def has():\n    try:\n        ask()\n    except ImportError:\n        return False\nhas()",
    "def get():\n    ask()\ntry:\n    get()\nexcept ImportError:\n    pass",
    "try:\n    import asks_in_turn\nexcept Exception:\n    pass",
]
OTHERS = [
    "ask()",
    "try:\n    x = 1\nexcept ImportError:\n    pass\nask()",
    "try:\n    x = 1\nexcept ImportError:\n    pass\nelse:\n    ask()",
    "try:\n    raise ImportError\nexcept ImportError:\n    ask()",
    TRY + "except KeyError:\n    pass",
    TRY + "finally:\n    x = 1",
    TRY + "finally:\n    print(ImportError)",
    TRY + "except ImportError:\n    raise RuntimeError('install it')",
    TRY + "except ImportError as error:\n    print(error)\n    raise",
    TRY + "except ImportError:\n    print('install it')\n    sys.exit(1)",
    "try:\n    exec('ask()')\nexcept:\n    pass",  # as a notebook runs a cell
    "with contextlib.nullcontext():\n    ask()",
    "def main():\n    ask()\ntry:\n    main()\nexcept Exception:\n    pass",
    "def main():\n    ask()\ntry:\n    main()\nexcept:\n    pass",
]


@pytest.mark.parametrize("source", PROBES + OTHERS)
def test_an_import_is_a_probe_if_the_code_would_go_on_without_it(source, tmp_path, monkeypatch):
    answers = []
    ask = eval(
        "lambda: add(ask())", {"__name__": "importlib", "add": answers.append, "ask": is_probing}
    )
    (tmp_path / "asks_in_turn.py").write_text("ask()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("builtins.ask", ask, raising=False)
    exec(source, {"__name__": "user", "sys": sys, "contextlib": contextlib})
    assert answers == [source in PROBES]
