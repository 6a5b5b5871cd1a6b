"""What one safe load may import: the allow-list, and what its caller adds."""

from collections.abc import Collection
from typing import Any

from gpupickle.errors import OptionError, UnsafeError, require
from gpupickle.imports import name_of_code
from gpupickle.unpickling import allowed, pandas_preset
from gpupickle.unpickling.allowed import ALLOWED, FullName

PRESETS = {"pandas": pandas_preset.names, **allowed.PRESETS}


class Trust:
    """The names that one load accepts, and those that it has refused."""

    def __init__(self, trusted: Collection[Any]) -> None:
        self._objects: dict[FullName, Any] = {}  # the classes and functions given as themselves
        self.refused: dict[str, str] = {}  # each name that was not allowed, and a remark
        self._names: set[FullName] = set()
        self._dotted: set[str] = set()
        if isinstance(trusted, str) or not isinstance(trusted, Collection):
            raise _bad(trusted)
        for entry in trusted:
            self._add(entry)

    def _add(self, entry: Any) -> None:
        if not isinstance(entry, str):
            if name_of_code(entry) is None:
                raise _bad(entry)
            self._objects[entry.__module__, entry.__qualname__] = entry
        elif entry in PRESETS:
            require(entry, f"the {entry!r} preset", {"sklearn": "scikit-learn"}.get(entry))
            self._names.update(PRESETS[entry]())
        elif "." in entry and "*" not in entry:
            self._dotted.add(entry)
        else:
            raise _bad(entry)

    def allows(self, module: str, qualname: str) -> bool:
        name = module, qualname
        is_listed = name in ALLOWED or name in self._names or ".".join(name) in self._dotted
        return is_listed or self.given(module, qualname) is not None

    def given(self, module: str, qualname: str) -> Any:
        """The class or function of this name that the caller gave, or None."""
        ours = ("gpupickle", qualname) if module.startswith("gpupickle.") else None  # as 0.1.0 did
        return self._objects.get((module, qualname), ours and self._objects.get(ours))

    def error(self) -> UnsafeError:
        names = sorted(self.refused)
        lines = [
            f"    {name!a}," + (f"  # {self.refused[name]}" if self.refused[name] else "")
            for name in names
        ]
        presets = [preset for preset in PRESETS if any(n.startswith(f"{preset}.") for n in names)]
        hints = [f"\nThe preset {p!r} in that list allows stock {p} classes." for p in presets]
        return UnsafeError(
            "safe mode does not allow these names. Any of them could run code, so add only "
            "those that you know and trust:\ntrusted=[\n" + "\n".join(lines) + "\n]"
            + "".join(hints),
            names=names,
        )  # fmt: skip


def _bad(entry: Any) -> OptionError:
    return OptionError(
        "trusted must be a list of classes, functions, exact dotted names and the presets "
        f"{', '.join(map(repr, PRESETS))}; {entry!r} will not do"
    )
