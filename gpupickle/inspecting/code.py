"""What `inspect` says of stored code: its source, its globals, and what stayed behind."""

import re
from typing import Any

from gpupickle.objects.stubs import ARGS, Missing

MAKER = "stored code"  # the module of the stubs for what stored code calls to build itself

_IN_SOURCE = re.compile(r"__left_behind__\('([^'\n]*)'")


class Listing:
    """Notes what the steps of stored code, as stubs, would do."""

    def __init__(self) -> None:
        self.held: set[str] = set()  # the modules whose code the file has
        self.needed: set[str] = set()  # those without which a load fails
        self._functions: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._globals: dict[str, int] = {}
        self._left: dict[str, str] = {}

    def report(self) -> dict[str, Any]:
        taken = {name.rpartition(".")[2] for name in self._globals}
        return {
            "code": sorted(self._functions.values(), key=lambda row: (row["file"], row["line"])),
            "stored_modules": sorted(self.held),
            "globals": [{"name": name, "bytes": n} for name, n in sorted(self._globals.items())],
            "left_behind": [
                {"name": name, "why": why}
                for name, why in sorted(self._left.items())
                if not (why.startswith("is data") and name in taken)  # other code has brought it
            ],
        }

    def add_function(self, name: str, code: tuple[Any, ...]) -> None:
        text, file, line = code[:3] if len(code) > 2 else (None, "", 0)
        row = {
            "name": str(name),
            "file": str(file),
            "line": int(line),
            "source": text and str(text),
        }
        self._functions[tuple(row.values())] = row
        self._left |= dict.fromkeys(_IN_SOURCE.findall(text or ""), "is a credential")

    def add_global(self, namespace: Any, name: str, value: Any, size: Any, is_needed: bool) -> None:
        if size is not None:
            self._globals[f"{namespace.get('__name__')}.{name}"] = int(size)
        if is_needed and isinstance(value, type) and value.__module__ != MAKER:
            self.needed.add(value.__module__)
        elif is_needed and isinstance(value, Missing) and type(value).__qualname__ == "import":
            self.needed.add(str(vars(value)[ARGS][0]))

    def add_absent(self, message: str) -> None:
        if found := re.match(r"(.+?) ((?:is|cannot) .*?), and so stayed behind", str(message)):
            self._left[found[1]] = found[2]
