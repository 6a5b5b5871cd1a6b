"""Write the definitions of one save: those in its graph, and then those in the annex.

Each is an opaque skeleton and body, so that nothing of it runs before a load has chosen it.
"""

import functools
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle

from gpupickle.errors import SaveError
from gpupickle.imports import imported
from gpupickle.objects.code import annotations_of
from gpupickle.objects.recipes import IGNORE, Call
from gpupickle.stored_code import bytecode, classes, functions, makers, own, uses
from gpupickle.stored_code.absent import Builtins, SavedModule, is_absent
from gpupickle.stored_code.carrying import Values, is_data
from gpupickle.stored_code.credentials import scrubbed
from gpupickle.stored_code.load import ANY_PYTHON, ORIGINALS, PYTHON, TOKENS, Definition
from gpupickle.stored_code.outline import Outline
from gpupickle.stored_code.picklers import CodePickler, Reference
from gpupickle.stored_code.reach import Reach, Role
from gpupickle.stored_code.source import redacted, source_of
from gpupickle.stored_code.uses import Use
from gpupickle.stored_code.values import Look

_OF_A_NAMESPACE: tuple[str, ...] = "__name__", "__package__"

RoleNow = Callable[[], Role]  # which may rise as more of the object is met
AnnexParts = tuple[dict[str, Any], bytes, list[Any]]


class _Annex(NamedTuple):
    state: list[Any] | None  # of the code that it was made from
    parts: AnnexParts
    named: list[Any]
    without_source: list[Any]


_last: _Annex | None = None


class Writer:
    """The code that one save stores. The arguments are those of `save.Definitions`."""

    def __init__(self, root: Any, reducer: Any, keep: Collection[str], is_lenient: bool) -> None:
        self.reducer = reducer
        self.named: list[Any] = []  # what the code names, and the names of what it imports
        self.exports: dict[tuple[str, str], Role] = {}  # the globals that the annex is to hold
        self.in_annex = False
        # These three belong to the graph that is being written, and are by id.
        self.references: dict[int, tuple[Any, Reference]] = {}
        self.outside: dict[int, Any] = {}  # what is left to the graph's pickler
        self._namespaces: dict[int, tuple[Any, dict[str, Any]]] = {}

        self._keep, self._is_lenient = frozenset(keep), is_lenient
        self._reach = Reach(reducer.peek, self._keep)
        self.values = Values(self, self._reach, root, self._keep)
        self._outline = Outline(self._reach)
        self._pieces: tuple[str, ...] = ()  # of the outline, as far as the graph has it
        self._nodes_written = 0
        self._modules: list[str] = []  # those that the object itself holds
        self._without_source: list[Any] = []
        self._made: list[Reference] = []
        self._failure: SaveError | None = None

    def close(self) -> tuple[list[Any], list[Any]]:
        """Break the cycles that would keep the code's data alive. See `Definitions.close`."""
        modules = (str(getattr(code, "__module__", "")) for code in self._without_source)
        pairs = zip(self._without_source, map(own.is_registered, modules), strict=True)
        found = [code for code, was_asked_for in pairs if not was_asked_for], self.named
        for each in *self._made, self.values, self:
            vars(each).clear()
        return found

    # What the object holds

    def add(self, code: Any) -> Reference:
        self._reach.add(code)
        return self.refer(code)

    def add_by_name(self, code: Any) -> None:
        self._follow(code)
        self.note_name(code)

    def add_module(self, module: Any) -> None:
        self._follow(module)
        self._modules.append(module.__name__)
        self._export_all(module)

    def _follow(self, root: Any) -> None:
        """Follow what the graph has by name. If that fails, only the annex does."""
        try:
            self._reach.add(root)
        except Exception as error:
            self._failure = SaveError(f"{root.__name__} cannot be read: {error!r}")

    def note_name(self, code: Any) -> None:
        """Note code that is written by name. If it is the user's, the annex is to have it."""
        self.named.append(code)
        module, name = str(code.__module__), code.__qualname__.partition(".")[0]
        if own.is_own_module(module) and name in vars(sys.modules[module]):
            self.exports.setdefault((module, name), Role.OTHER)

    def _export_all(self, module: Any) -> None:
        for use in uses.everything_in(vars(module)):
            self.exports.setdefault((module.__name__, use.name), Role.OTHER)

    def annex(self, pickle: Callable[[Any], tuple[bytes, list[Any]]]) -> AnnexParts:
        """The head of the annex, and the opcodes and entries that `pickle` gives for its graph.

        A model is saved again and again, so the last annex is used again if nothing has changed.
        """
        global _last
        if self._failure:
            raise self._failure
        exported = [self._export(*key) for key in self.exports]
        state = self._reach.state(exported)
        state = state and [*state, repr((sorted(self._keep), self.exports, self._modules))]
        if not (state and (last := _last) and _is_same(state, last.state)):
            named, lacking = len(self.named), len(self._without_source)
            head, contents = self._contents(exported)
            parts = head, *pickle(contents)
            last = _Annex(state, parts, self.named[named:], self._without_source[lacking:])
            _last = last if state else None
        else:
            self.named += last.named
            self._without_source += last.without_source
        return last.parts

    def _export(self, module: str, name: str) -> Use:
        namespace = vars(sys.modules[module])
        return Use(f"{module}.{name}", name, namespace[name], namespace, is_named=False)

    def _contents(self, exported: list[Use]) -> tuple[dict[str, Any], dict[str, Any]]:
        self.in_annex, self.references, self.outside, self._namespaces = True, {}, {}, {}
        facts: dict[str, dict[str, Any]] = {}
        contents: dict[str, tuple[Any, dict[str, Reference]]] = {}
        for ((module, name), role), use in zip(self.exports.items(), exported, strict=True):
            namespace = use.namespace or {}
            facts.setdefault(module, {})[name] = self._outline.facts_of(use, role)
            binding = self._binding(use, functools.partial(Role, role), is_lenient=True)
            _, definitions = contents.setdefault(module, (self._namespace(namespace), {}))
            definitions[name] = self.values.seal(use.label, binding, Look())
        head = {"exports": facts, "modules": self._modules, "outline": self._outline.nodes}
        return head, contents

    # Classes and functions

    def is_by_value(self, code: Any) -> bool:
        return own.travels(code) if self.in_annex else own.needs_storing(code)

    def refer(self, code: Any) -> Reference:
        if id(code) not in self.references:
            self._made.append(Reference(lambda: self._define(code)))
            self.references[id(code)] = code, self._made[-1]
        return self.references[id(code)][1]

    def _define(self, code: Any) -> tuple[Any, ...]:
        self.named.append(code)
        if type(code) is CodeType:
            self._without_source.append(code)
            skeleton = cloudpickle.dumps(cloudpickle.Pickler.dispatch_table[CodeType](code))
            return Definition, ("<code>", code.co_name, PYTHON, None, skeleton, ())
        token, outline = None, None
        if isinstance(code, type):
            make, args, state, fill = self._take_class_apart(code)
            token, outline = _token(code), self._outline_of(code)
        else:
            make, args, state, fill = self.take_function_apart(code)
        head = *own.name_of(code), ANY_PYTHON, token, *CodePickler(self).pickle((make, args))
        body = CodePickler(self, code).pickle((fill, state)) if fill else None
        return Definition, (*head, outline), body

    def _outline_of(self, cls: type) -> tuple[int, tuple[str, ...]]:
        number, nodes = self._outline.number_of(cls), self._outline.nodes
        if self.in_annex:  # whose head has the outline
            return number, ()
        if self._nodes_written < len(nodes):
            self._pieces += (json.dumps(nodes[self._nodes_written :], separators=(",", ":")),)
            self._nodes_written = len(nodes)
        return number, self._pieces

    def _take_class_apart(self, cls: type) -> tuple[Any, ...]:
        kind, members, attributes, options = classes.parts_of(cls)
        is_lenient = self._is_lenient or self.in_annex or "." in TOKENS.get(cls, "")

        def carried(key: str, value: Any) -> Any:
            if key == "__doc__" and type(value) is str:
                return scrubbed(value)
            name = key.partition("=")[0]
            role = Role.OTHER if name.startswith("__") else min(self._reach.role(cls), Role.OTHER)
            use = Use(f"{cls.__qualname__}.{name}", name, value)
            return self.values.carried(use, lambda: role, is_lenient)

        bases = () if kind in classes.MADE_BY_A_CALL else cls.__bases__
        meta = type(cls) if bases and all(type(base) is not type(cls) for base in bases) else None
        members = {key: carried(key, value) for key, value in members.items()}
        attributes = {key: carried(key, value) for key, value in attributes.items()}
        registered = list(filter(self._reach.covers, classes.virtual_subclasses(cls)))
        args = kind, *own.name_of(cls), cls.__name__, meta, bases, members
        state = kind, attributes, options, self._hints(cls), registered
        return classes.make_class, args, state, classes.fill_class

    def take_function_apart(self, function: Any) -> tuple[Any, ...]:
        """The function that makes a function, its arguments, a state, and what sets that."""
        if wrapper := functions.wrapping(function):
            return functions.make_wrapper, wrapper, None, None
        namespace, role = function.__globals__, functools.partial(self._reach.role, function)
        is_loaded = type(namespace.get("__builtins__")) is Builtins
        is_of_a_module = self.in_annex or (is_loaded and namespace.get("__name__") != own.SCRIPT)
        is_lenient = self._is_lenient or is_of_a_module

        def carried(name: str, value: Any) -> Any:
            return self.values.carried(Use(name, name, value), role, is_lenient)

        bindings = list(self._bindings(function, role, is_lenient))
        keywords = {name: carried(name, x) for name, x in (function.__kwdefaults__ or {}).items()}
        defaults = tuple(carried(*each) for each in functions.defaults_of(function))
        fields = {
            "__name__": function.__name__,
            "__qualname__": function.__qualname__,
            "__module__": function.__module__,
            "__doc__": scrubbed(function.__doc__) if type(function.__doc__) is str else None,
            "__defaults__": defaults or None,
            "__kwdefaults__": keywords or None,
            "__annotations__": self._hints(function),
        }
        cells = {name: carried(name, value) for name, value in functions.cells_of(function)}
        attributes = {name: carried(name, value) for name, value in vars(function).items()}
        name, is_needed = ".".join(own.name_of(function)), role() is Role.PREDICTING
        args = name, self._code_of(function), self._namespace(namespace), is_needed
        state = fields, cells, attributes, bindings, is_needed
        return functions.make_function, args, state, functions.fill_function

    def _code_of(self, function: FunctionType) -> tuple[Any, ...]:
        """A function's source, or else its bytecode, without the credentials in it."""
        code, name = function.__code__, function.__name__
        is_kept = not self._keep.isdisjoint((name, function.__qualname__))
        if source := source_of(code):
            return tuple(source if is_kept else redacted(source, name, self._keep))
        if not self.in_annex or _once_had_source(function):
            self._without_source.append(function)
        secrets = {} if is_kept else bytecode.credentials_in(code)
        secrets = {value: key for value, key in secrets.items() if key not in self._keep}
        return PYTHON, cloudpickle.dumps(bytecode.without(code, secrets, name))

    def _hints(self, code: Any) -> Any:
        hints = {name: self.values.hint(hint) for name, hint in annotations_of(code).items()}
        return Call(functions.make_hints, hints) if hints else {}

    # Globals

    def _namespace(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """What takes the place of some globals, so that functions which shared them still do."""
        if id(namespace) not in self._namespaces:
            start = {key: namespace[key] for key in _OF_A_NAMESPACE if key in namespace}
            self._namespaces[id(namespace)] = namespace, start
            self.outside[id(start)] = start
        return self._namespaces[id(namespace)][1]

    def _bindings(self, function: Any, role: RoleNow, is_lenient: bool) -> Iterator[Call]:
        """The steps that give a function its globals, and the modules that it imports."""
        named = len(self.named)
        self.named += uses.imported_by(function)
        is_users = own.is_written_by_user(function)
        names = bytecode.facts_of(function.__code__).names
        for use in self._reach.uses(function) if is_users else uses.globals_of(function):
            if use.namespace is None:
                continue
            if use.namespace is not function.__globals__ and self._is_named(use.namespace):
                key = use.namespace["__name__"], use.name
                self.exports[key] = max(role(), self.exports.get(key, Role.TRAINING))
            else:
                yield self._binding(use, role, is_lenient or role() < Role.PREDICTING, names)
        namespace = self._namespace(function.__globals__)
        for name, module in uses.imports_of(function).items():
            yield Call(functions.bind_import, namespace, name, self._module(module))
        if role() is Role.TRAINING:  # the file does not need what only training imports
            del self.named[named:]

    def _is_named(self, namespace: dict[str, Any]) -> bool:
        """Whether a module of the user's goes by its name, to be the program's or the annex's."""
        module = sys.modules.get(str(namespace.get("__name__")))
        is_imported = module is not None and vars(module) is namespace
        return is_imported and not self.in_annex and uses.is_named_module(module)

    def _binding(
        self, use: Use, role: RoleNow, is_lenient: bool, names: Collection[str] = ()
    ) -> Call:
        if uses.is_module(use.value):
            value = self._module(use.value, names)
        else:
            value = self.values.carried(use, role, is_lenient)
        has_size = is_data(use.value) and not is_absent(value)
        size = self._reach.look(use.name, use.value, Role.OTHER).nbytes if has_size else None
        is_needed = use.is_named and role() is Role.PREDICTING
        namespace = self._namespace(use.namespace or {})
        return Call(functions.bind, namespace, use.name, value, size, is_needed)

    def _module(self, module: Any, names: Collection[str] = ()) -> Call:
        """A module, without its contents. `names` may be those of its submodules."""
        if uses.is_users_module(module) and not self._is_named(vars(module)):
            return Call(SavedModule, self._namespace(vars(module)))
        self.named.append(module)
        # A pickler writes one string once. Whether a module's name is the very string that code has
        # for it depends on who imported it first, and a file's bytes must not.
        wanted = [sys.intern(module.__name__)]
        for package in wanted if module.__name__ != "gpupickle" else ():  # which grows
            wanted += (f"{package}.{name}" for name in names if f"{package}.{name}" in sys.modules)
        return Call(makers.import_module, *wanted)

    def whole_module(self, module: Any) -> tuple[Any, ...]:
        """The reduction of a module of which nothing tells what is needed."""
        reduced = self._module(module).reduced
        if reduced[0] is SavedModule:
            parts = self._reach.uses(module)
            bindings = [self._binding(use, lambda: Role.OTHER, is_lenient=True) for use in parts]
            return *reduced, bindings, None, None, IGNORE
        if uses.is_users_module(module):
            self._export_all(module)
        return reduced


def _is_same(first: list[Any], second: list[Any] | None) -> bool:
    pairs = zip(first, second or (), strict=False)
    is_equal = all(a is b or (type(a) is type(b) is str and a == b) for a, b in pairs)
    return is_equal and len(first) == len(second or ())


def _once_had_source(function: FunctionType) -> bool:
    """Whether a function is the user's, in a module that no importer rewrites, as pytest's does."""
    loader = function.__globals__.get("__loader__")
    return own.is_written_by_user(function) and (loader is None or type(loader) is SourceFileLoader)


def _token(cls: type) -> str:
    """What a class is known again by. It has a dot only if a module has the class."""
    if own.is_found_by_name(cls):
        return ".".join(own.name_of(cls))
    if imported(*own.name_of(cls)) is cls:  # a script's, whose files are then equal from run to run
        return own.name_of(cls)[1].replace(".", " ")
    if cls not in TOKENS:
        TOKENS[cls] = os.urandom(12).hex()
        ORIGINALS[TOKENS[cls]] = cls
    token: str = TOKENS[cls]
    return token
