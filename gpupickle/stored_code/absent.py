"""What stored code has in place of a value that it lacks, and the private modules it runs in."""

import builtins
import importlib.util
from typing import Any, NoReturn

from gpupickle.errors import MissingCodeError
from gpupickle.imports import frozen

IN_SOURCE = "__left_behind__"  # what stored source calls where it had a credential

_USES = (
    *("repr", "str", "format", "bytes", "fspath", "bool", "int", "float", "index", "array"),
    *("call", "len", "iter", "contains", "getitem", "setitem", "enter", "exit", "neg"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
    *(
        side + name
        for name in ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "or")
        for side in ("", "r")
    ),
)


class Absent:
    """A value that stayed behind, or that this machine lacks. Any use of it raises.

    `_origin` has the module and qualified name of one that is only missing here.
    """

    __slots__ = ("_message", "_origin", "_stayed_behind")

    def __init__(self, message: str) -> None:
        self._message, self._stayed_behind = message, True
        self._origin: tuple[str, str] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Python and libraries probe for these
            raise AttributeError(name)
        self._fail()

    def __reduce__(self) -> tuple[Any, ...]:
        return absent, (self._message,)

    def _fail(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MissingCodeError(self._message)

    locals().update(dict.fromkeys((f"__{use}__" for use in _USES), _fail))
    __hash__ = object.__hash__


@frozen
def absent(message: str) -> Absent:
    """A value whose every use raises this message."""
    # Compiled code that wants a string does not ask the value, but names its class in the error.
    cls = type(f"<{message}>", (Absent,), {"__slots__": ()})
    made: Absent = cls(message)
    return made


def is_absent(value: Any) -> bool:
    return issubclass(type(value), Absent)


def require(*values: Any) -> None:
    """Raise for the first of these that is in the file, but cannot be had on this machine."""
    for value in values:
        if is_absent(value) and not value._stayed_behind:
            value._fail()


def left_behind(name: str, why: str = "is a credential", keep: str = "") -> Absent:
    """What takes the place of a value that was not saved. `keep` is the name that would save it."""
    return absent(
        f"{name} {why}, and so stayed behind when the model was saved. "
        f"To take it along, save with keep_globals={[keep or name]}"
    )


class SavedModule:
    """A module that came in a file. It is in no ``sys.modules``, and has only what was reached."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace

    def __getattr__(self, name: str) -> Any:
        if name in (lacking := builtins_of(vars(self)).absent):
            lacking[name]._fail()
        raise AttributeError(f"{name} of the module {vars(self).get('__name__')} was not saved")

    def __repr__(self) -> str:
        return f"<saved module {vars(self).get('__name__')!r}>"


class Builtins(dict[str, Any]):
    """The builtins of one namespace of stored code.

    Python looks here for a global that it does not find, and for the function that imports.
    """

    def __init__(self) -> None:
        super().__init__(vars(builtins), __import__=self._import, **{IN_SOURCE: left_behind})
        self.absent: dict[str, Absent] = {}
        self.modules: dict[str, Any] = {}  # those of the user's that its functions import

    def __missing__(self, name: str) -> Any:
        if name in self.absent:
            self.absent[name]._fail()
        return vars(builtins)[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        full = absolute(name, level, globals or {})
        # Compiled code passes an empty list, and then takes the module from `sys.modules`.
        if full in self.modules and fromlist != []:
            return self.modules[full if fromlist else full.partition(".")[0]]
        return builtins.__import__(name, globals, locals, fromlist, level)


def builtins_of(namespace: dict[str, Any]) -> Builtins:
    if type(namespace.get("__builtins__")) is not Builtins:
        namespace["__builtins__"] = Builtins()
    found: Builtins = namespace["__builtins__"]
    return found


def absolute(name: str, level: int, namespace: dict[str, Any]) -> str:
    """The full name of the module that an import statement asks for, or "" if it has none."""
    try:
        return importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
    except ImportError:
        return ""
