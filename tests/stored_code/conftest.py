import importlib
import shutil
import sys
import textwrap
import types

import pytest


class Machine:
    """A folder of the user's code, whose scripts run as `__main__` in this process."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch, self._runs = folder, monkeypatch, 0
        folder.mkdir()
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return path

    def module(self, source, name="net"):
        self.write(f"{name}.py", source)
        return importlib.import_module(name)

    def script(self, source):
        self._runs += 1
        path, main = self.write(f"script{self._runs}.py", source), types.ModuleType("__main__")
        self._monkeypatch.setitem(sys.modules, "__main__", main)
        exec(compile(path.read_text(), str(path), "exec"), vars(main))
        return main

    def library(self, name, source=""):
        """Install a package, which `leave` takes away too."""
        self._monkeypatch.syspath_prepend(self.write(f"site-packages/{name}.py", source).parent)

    def leave(self):
        """Go to a machine that has none of this code."""
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(self.folder)):
                del sys.modules[name]
        shutil.rmtree(self.folder)
        self.script("")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    yield (made := Machine(tmp_path / "project", monkeypatch))
    made.leave()


@pytest.fixture(params=["script", "module"])
def define(request, machine):
    """Runs some source as a script, and in a second test imports it as a module."""
    return getattr(machine, request.param)
