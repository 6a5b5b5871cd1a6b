"""What the adapters for cuML and cuDF share: when they act, and the stubs that they use up.

Where these libraries cannot run, their objects load as stubs, of which the adapters make
scikit-learn's and pandas' objects. Handles, enumerations and the like go into those and vanish,
so such a name is missing only if it is still there when the load ends.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpupickle.arrays.library import is_host
from gpupickle.errors import warn
from gpupickle.files.source import Source
from gpupickle.imports import import_name, is_importable
from gpupickle.loading.pickles import read_pickle
from gpupickle.objects.stubs import Missing, is_stub, make_stub
from gpupickle.objects.walk import Step, walk
from gpupickle.unpickling.session import Session, current_session


class Refusal(Exception):
    """An object has no twin that would give the same answers. The message says why."""


def stays_on_gpu(package: str) -> bool:
    """Whether this load gives the library's own objects.

    An untrusted file never gets them, since both libraries run the pickles in their headers.
    """
    session = current_session()
    return (
        session.runs_code
        and not is_host(session.placer.follow("cuda:0", "cupy"))
        and session.names.can_import(package)
    )


def twin_class(module: str, qualname: str) -> Any:
    """The class that is to take the place of a GPU's, or None if this load cannot have it."""
    session = current_session()
    found = session.names.original(module, qualname)
    if session.options.makes_twins and is_importable(module):
        return import_name(module, qualname)
    return None if is_stub(found) else found


def refuse(name: str, error: Exception) -> None:
    """Report an object that has to stay a stub."""
    is_known = isinstance(error, Refusal)
    reason = str(error) if is_known else f"its layout is not one that is known: {error!r:.200}"
    if current_session().is_lazy:
        warn(f"{name} is kept as it is, and will need its own library: {reason}")
    else:
        current_session().names.note_missing(name, reason)


def open_pickle(data: bytes) -> Any:
    """Read a pickle that is nested in a header, under the rules of the load."""
    return read_pickle(Source.of(data), current_session())


def part(module: str, qualname: str, reason: str) -> Any:
    """A stub for a name that is missing, for this reason, unless something uses it up."""
    session, cls = current_session(), make_stub(module, qualname)
    expect_use(cls, functools.partial(_report, session, module, qualname, reason))
    return cls


def _report(session: Session, module: str, qualname: str, reason: str) -> None:
    session.names.needed.add((module, qualname))
    session.names.note_missing(f"{module}.{qualname}", reason)


class _Unused(dict[int, tuple[Any, Callable[[], object]]]):
    """By id: each stub that nothing has used up so far, and how to report it."""

    def __init__(self) -> None:
        current_session().later(self._report)

    def _report(self) -> None:
        for _, report in self.values():
            report()


def expect_use(stub: Any, report: Callable[[], object]) -> None:
    """Call `report` when the load ends, unless `use_up` has met the stub by then."""
    current_session().local(_Unused)[id(stub)] = stub, report


def use_up(root: Any) -> None:
    """Note that the stubs within `root` have done their work."""
    unused = current_session().local(_Unused)
    for step in walk(root, _parts):
        unused.pop(id(step.value), None)


def _parts(step: Step) -> Iterable[tuple[Any, Any]]:
    value = step.value
    if isinstance(value, Missing):
        return enumerate((type(value), value.__made__[1], *vars(value).values()))
    if type(value) in (list, tuple):
        return (("", item) for item in value if not isinstance(item, str | int | np.ndarray))
    return value.items() if type(value) is dict else ()
