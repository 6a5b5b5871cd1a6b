"""Find what may still need a GPU once the arrays have moved, and what stored code imports."""

import contextlib
import pickle
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import record_of_host
from gpupickle.arrays.library import is_host
from gpupickle.errors import GPUPickleError, as_damage
from gpupickle.files.source import Source
from gpupickle.imports import dotted_name, package_of
from gpupickle.inspecting.code import MAKER, Listing
from gpupickle.inspecting.kinds import CODE, MODULE, NATIVE, NESTED, SETTING
from gpupickle.loading.checkpoint import Checkpoint
from gpupickle.objects.attributes import ATOMS, vars_of
from gpupickle.objects.device_fields import gpu_settings
from gpupickle.objects.recipes import Call
from gpupickle.objects.settings import Held, path_of
from gpupickle.objects.stubs import ARGS, EFFECTS, STATE, Missing, StubType, make_stub
from gpupickle.objects.walk import Step, walk
from gpupickle.packages import FUSED_PACKAGES
from gpupickle.stored_code.load import ANY_PYTHON, PYTHON, Definition
from gpupickle.unpickling.bytecode_version import foreign_writer, function_name
from gpupickle.unpickling.safe import loop_for
from gpupickle.unpickling.session import Session

CUPY = ("cupy", "cupyx")

_GPU_PACKAGES = {
    *(*CUPY, *FUSED_PACKAGES, "cudf", "cugraph", "cuml", "cuvs", "pycuda", "pynvml"),
    *("tensorrt", "torch_tensorrt", "transformer_engine", "triton"),
}
_IMPORTERS = ("importlib.import_module", ".subimport", "._import_module")
_CODE_MAKERS = (".CodeType", "._builtin_type", "._create_code")
_SHORTEST_BLOB: dict[type, int] = {bytes: 16, bytearray: 16, str: 1000}
_DEVICE = re.compile(r"cuda(:\d+)?")
_DEVICE_IN_SOURCE = re.compile(r"""(?<=[.'"])cuda(?::\d+)?\b""")
_IMPORTED_IN_SOURCE = re.compile(r"^[ \t]*(?:import|from) +([\w.]+)", re.MULTILINE)
_IN_BYTES = re.compile(rb"(?:cuda(?::\d+)?|gpu_hist|gpu_predictor|CUDAExecutionProvider)(?![a-z])")
_IN_TEXT = re.compile(r"device(?:_type)?\W{1,4}(cuda(?::\d+)?|gpu)\b")  # as in a model's dump


class Survey:
    """One walk over a file's stubs, and over the code that it stores."""

    def __init__(self, checkpoint: Checkpoint, followed: Collection[str] = ()) -> None:
        """`followed` has the kinds of device that the file's arrays are on."""
        self.imports: set[str] = set()  # the modules that a load imports, apart from names
        self.frames: set[str] = set()  # the libraries whose frames the model takes or gives
        self.bytecode: dict[str, str] = {}  # the names of stored code, and the Python for each
        self.listing = Listing()
        self._session = checkpoint.session
        self._for_annexes = Session.lazy()
        self._for_annexes.budget = self._session.budget
        self._found: dict[tuple[str, str, str], None] = {}
        self._seen: dict[int, Any] = {}
        root = checkpoint.objects if len(checkpoint.objects) > 1 else checkpoint.objects[0]
        with as_damage("an object in the file is not put together as one is"):
            for path, value in gpu_settings(root, followed):
                self._found[SETTING, path, repr(value)] = None
            self._walk(root, None)
            self._annexes(Step(root, ("", root), None, 0))
        self.listing.held.update(*(annex.exports for annex in self._session.findings.annexes))
        self.imports -= self.listing.held

    def holds(self, module: str, qualname: str) -> bool:
        """Whether the file has the code of a name in its graph."""
        return any(annex.holds(module, qualname) for annex in self._session.findings.annexes)

    def states_of(self, package: str) -> list[dict[str, Any]]:
        """The attributes of each object whose class is a package's."""
        stubs = (each for each in self._seen.values() if isinstance(each, Missing))
        return [vars_of(stub) for stub in stubs if package_of(type(stub)) == package]

    @property
    def needed_imports(self) -> set[str]:
        """The imports without which a load fails. The others serve only some functions."""
        return self.imports & self.listing.needed

    @property
    def gpu_needs(self) -> list[dict[str, str]]:
        return [dict(zip(("kind", "path", "what"), row, strict=True)) for row in self._found]

    def _walk(self, root: Any, code: Step | None) -> None:
        """`code` is the way to the stored code that `root` is a part of."""

        def children(step: Step) -> Iterator[Held]:
            parts = _parts(step.value)
            return (part for part in parts if type(part.value) not in ATOMS or _is_blob(part.value))

        for step in walk(root, children, seen=self._seen):
            for kind, what in self._look_at(step.value, code or step, code is not None):
                self._found[kind, path_of(code or step), what] = None

    def _look_at(self, value: Any, step: Step, is_code: bool) -> Iterable[tuple[str, str]]:
        if _is_blob(value):
            return () if is_code else self._blob(value)
        if type(value) is Definition:
            self._definition(value, step)
        if type(value) is StubType:
            return self._name(value, step, is_code)
        if isinstance(value, Missing):
            self.frames.update(_frames_of(value))
            args = vars(value).get(ARGS, ())
            if is_code and type(value).__module__ == MAKER:
                found = list(self._step_of_code(type(value).__qualname__, args))
                if type(value).__qualname__ == "function" and len(args[1]) == 2:
                    self._read(args[1][1], (), step)  # its bytecode
                return found
            return self._call(dotted_name(value), args, is_code)
        return ()

    def _name(self, cls: StubType, step: Step, is_code: bool) -> Iterable[tuple[str, str]]:
        if type(cls.__saved_as__) is Call:  # a class or function that is stored by value
            self._walk(cls.__saved_as__.reduced[1], step)
        elif self.holds(cls.__module__, cls.__qualname__):
            self._annexes(step, cls.__module__, cls.__qualname__)
        elif is_code or (cls.__module__, cls.__qualname__) in self._session.names.needed:
            return _gpu_modules([cls.__module__])
        return ()

    def _call(self, name: str, args: Any, is_code: bool) -> Iterator[tuple[str, str]]:
        if name.endswith(_IMPORTERS) and args and type(args[0]) is str:
            self.imports.add(args[0])
            self.listing.needed.update(() if is_code else args[:1])
            yield from _gpu_modules(args[:1])
        elif name == "gpupickle.stored.absent" and args:
            self.listing.add_absent(args[0])
        elif name.endswith(_CODE_MAKERS) and len(args) > 1:
            # Bytecode may be another Python's, so this goes by its names and constants alone.
            words = [
                word for arg in args if type(arg) is tuple for word in arg if type(word) is str
            ]
            yield from _gpu_modules(words)
            yield from ((CODE, word) for word in words if _DEVICE.fullmatch(word))
            if not is_code:  # cloudpickle or dill stored it, and dill may put a line table first
                args = args if type(args[0]) is int else args[1:]
                self.bytecode[function_name(args)] = foreign_writer(args) or PYTHON

    def _step_of_code(self, kind: str, args: Any) -> Iterator[tuple[str, str]]:
        """Note one of the steps by which stored code builds itself."""
        if kind == "global":
            self.listing.add_global(*args)
        elif kind == "import":
            self.imports.add(args[0])
            yield from _gpu_modules(args[:1])
        elif kind == "function":
            name, code = args[:2]
            self.listing.add_function(name, code)
            if len(code) == 2:
                self.bytecode[name] = str(code[0])
            else:
                yield from _gpu_modules(_IMPORTED_IN_SOURCE.findall(code[0]))
                yield from ((CODE, word) for word in _DEVICE_IN_SOURCE.findall(code[0]))

    def _definition(self, definition: Definition, step: Step) -> None:
        _, (module, qualname, python, token, skeleton, outside, *_), body = definition.__reduce__()
        is_old = python != ANY_PYTHON
        if is_old:
            self.bytecode[f"{module}.{qualname}"] = str(python)
        if module and not is_old:
            self.listing.held.add(module)
        named = self._read(skeleton, outside, step)
        self.listing.needed |= named if token or is_old else set()  # a class's bases
        named = self._read(body[0], body[1], step) if body else set()
        self.listing.needed |= named if is_old else set()
        self.listing.needed |= self.imports if is_old else set()

    def _read(self, pickled: bytes, outside: Any, step: Step) -> set[str]:
        """Walk a skeleton or a body, and return the modules that it names."""
        session = Session.lazy()
        session.budget = self._session.budget

        def fetch(key: Any) -> Any:
            if type(key) is tuple:
                return session.names.find_class(*key)
            if type(key) is str:
                return make_stub(MAKER, key)
            return (outside[key] if key >= 0 else None) if type(key) is int else key

        with contextlib.suppress(GPUPickleError, TypeError), session:
            read = loop_for(Source.of(pickled), session, fetch).load()
            is_call = type(read) is tuple and len(read) == 2 and type(read[0]) is StubType
            self._walk(read[0](*read[1]) if is_call else read, step)
        self._walk(outside, step)
        named = {module for module, _ in session.names.needed}
        self.imports |= named
        return named

    def _annexes(self, step: Step, module: str = "", qualname: str = "") -> None:
        """Walk the code that the annexes have under a name, or else all of it."""
        for annex in self._session.findings.annexes:
            if not module or annex.holds(module, qualname):
                with self._for_annexes:
                    contents = annex.contents(self._for_annexes)
                name = qualname.partition(".")[0]
                self._walk(contents[module][1][name] if module else contents, step)

    def _blob(self, blob: Any) -> Iterator[tuple[str, str]]:
        if type(blob) is str:
            if text := _IN_TEXT.search(blob):
                yield NATIVE, text[1]
        elif gpus := self._gpus_within(blob):
            yield NESTED, ", ".join(gpus)
        elif match := _IN_BYTES.search(blob):
            yield NATIVE, match[0].decode()

    def _gpus_within(self, blob: bytes | bytearray) -> list[str]:
        """The GPUs that hold the arrays of a blob, if it is a zip or a pickle with tensors."""
        if not (blob.startswith((b"PK", pickle.PROTO)) and b"torch" in blob):
            return []
        try:
            limits = self._session.options.limits
            arrays = Checkpoint(Source.of(bytes(blob)), limits=limits).arrays().values()
        except GPUPickleError:
            return []
        devices = {record_of_host(array).device for array in arrays}
        return sorted(device for device in devices if not is_host(device))


def _frames_of(stub: Missing) -> Iterator[str]:
    """scikit-learn keeps only the columns' names of a frame that it was fitted on."""
    config = vars(stub).get("_sklearn_output_config")
    output = config.get("transform") if type(config) is dict else None
    if type(output) is str and output in ("pandas", "polars"):
        yield output
    elif "feature_names_in_" in vars(stub) or "_feature_names_in" in vars(stub):
        yield "pandas"


def _is_blob(value: Any) -> bool:
    return type(value) in _SHORTEST_BLOB and len(value) >= _SHORTEST_BLOB[type(value)]


def _gpu_modules(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    packages = (name.partition(".")[0] for name in names)
    return ((MODULE, package) for package in packages if package in _GPU_PACKAGES)


def _parts(obj: Any) -> Iterator[Held]:
    """The parts of an object from a load that imports nothing."""
    if isinstance(obj, dict):
        yield from (Held(key, value, False) for key, value in obj.items())
    elif isinstance(obj, list | tuple):
        yield from (Held(index, item, False) for index, item in enumerate(obj))
    elif isinstance(obj, np.ndarray) and obj.dtype == object:
        yield from (Held(index, item, False) for index, item in enumerate(obj.flat))
    elif isinstance(obj, Missing):
        yield Held(ARGS, type(obj), True)  # a path leaves out the names of a stub's own notes
        if isinstance(maker := getattr(obj, "__made__", (None, None))[1], Missing):
            yield Held(ARGS, maker, True)  # a class that a call has fetched
        for name, value in vars_of(obj).items():
            is_recipe = name in (ARGS, STATE, EFFECTS) and type(value) in (tuple, list)
            yield from (Held(name, part, True) for part in (value if is_recipe else [value]))
