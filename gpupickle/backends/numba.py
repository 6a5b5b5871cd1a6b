"""Numba, which pickles a compiled function as bytecode, in a pickle within the pickle.

Another Python's bytecode would crash this one. So the function is looked up by its name instead,
as pickle does for any other function. A fitted UMAP has several.
"""

import io
import sys
from typing import Any, NamedTuple

from gpupickle.backends.numba_cuda import saved
from gpupickle.files.source import Source
from gpupickle.imports import exists, ours
from gpupickle.objects.stubs import is_stub, make_stub
from gpupickle.registry import BACKENDS, Upgrade, Upgrades
from gpupickle.unpickling import bytecode_version
from gpupickle.unpickling.scanning import Scanner
from gpupickle.unpickling.session import current_session
from gpupickle.unpickling.upgrades import CannotUpgrade

_MODULE = "numba.core.serialize"
_LIBRARIES = "umap", "pynndescent"  # whose functions fit the installed release only by name
_REMADE = "NNDescent._init_"  # how the closures begin that `NNDescent.__setstate__` makes again
_FEWEST_CODE_ARGUMENTS = 12


class _Found(NamedTuple):
    function: Any


class _Reader(Scanner):
    """Finds the name of the function in Numba's pickle, and whether its bytecode can run here."""

    name = "", ""
    foreign: str | None = None  # the Python that wrote it, if that is another

    def call(self, function: Any, args: tuple[Any, ...]) -> Any:
        if function == "_function_setstate":  # the last is the outermost
            slots = args[1][1]
            self.name = str(slots["__module__"]), str(slots["__qualname__"])
        elif len(args) >= _FEWEST_CODE_ARGUMENTS:
            self.foreign = self.foreign or bytecode_version.foreign_writer(args)
        return object()

    def update(self, obj: Any, items: list[Any]) -> None:
        if type(obj) is dict:
            obj.update(
                pair for pair in zip(items[::2], items[1::2], strict=True) if type(pair[0]) is str
            )


def _unpickle(data: bytes) -> Any:
    session = current_session()
    reader = _Reader(Source(io.BytesIO(data)), session.budget)
    reader.load()
    module, qualname = reader.name
    if module.startswith("pynndescent.") and qualname.startswith(_REMADE):
        return _Found(None)
    if not session.runs_code:
        return _Found(session.names.find(module, qualname))
    if (reader.foreign or module.partition(".")[0] in _LIBRARIES) and exists(module, qualname):
        return _Found(session.names.find(module, qualname))
    if not reader.foreign:
        return session.names.original(_MODULE, "_unpickle__CustomPickled")(data)
    why = f"stored as bytecode of {reader.foreign}, which {bytecode_version.HERE} cannot run"
    session.names.note_missing(f"{module}.{qualname}", why)
    return make_stub(_MODULE, "_unpickle__CustomPickled")(data)


def _rebuild(pickled: Any) -> Any:
    if type(pickled) is _Found:
        return pickled.function
    find = make_stub if is_stub(pickled) else current_session().names.original
    return find(_MODULE, "custom_rebuild")(pickled)


@BACKENDS.add("resolve", "numba")
def resolve(module: str, qualname: str) -> Any:
    if (
        module == saved.DECORATORS
        and qualname.endswith("vectorize")
        and current_session().runs_code
    ):
        return saved.decorator_for_loads(qualname)
    if module != _MODULE or not current_session().names.can_import("numba"):
        return NotImplemented
    found = {"_unpickle__CustomPickled": _unpickle, "custom_rebuild": _rebuild}
    return found.get(qualname, NotImplemented)


@BACKENDS.add("redirect", "numba")
def redirect(patcher: Any) -> None:
    patcher.after_import("numba.cuda", _redirect_cuda)


def _redirect_cuda(patcher: Any) -> None:
    if hasattr(sys.modules["numba.cuda"], "device_init"):  # or it is the simulator already
        ours("backends.numba_cuda.patches.install")(patcher)


def _check_umap(model: Any, state: Any) -> Any:
    """No state makes a later `transform` draw the random numbers that it did before 0.6.

    It seeds them with the bits of each point's first position, which it now rounds otherwise.
    """
    is_old = type(state) is dict and "_compatibility_layout" not in state
    if is_old and "embedding_" in state and "_input_distance_func" in state:
        raise CannotUpgrade("its transform would place new points elsewhere")
    return state


_ROWS = [Upgrade("umap_.UMAP", "0.6", _check_umap)]
BACKENDS.add("upgrades", "umap")(Upgrades(_ROWS, ("0.6", "0.6"), distribution="umap-learn"))
