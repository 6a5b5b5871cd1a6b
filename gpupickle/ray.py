"""Make models travel between Ray's driver, tasks and actors, whichever of them have a GPU."""

import functools
from types import FunctionType
from typing import Any

from gpupickle.errors import require
from gpupickle.interop.transport import pack, require_tested
from gpupickle.patching import wrap_for_good

__all__ = ["setup"]


_TESTED = "2.40", "2.61"


def setup() -> None:
    """Call this in the driver, before the first ``.remote()``. Workers are set up by their code.

    Arguments, results and ``ray.put`` then arrive writable, by the placement rules, and each
    with the ties within it. A version of Ray that gpupickle has not been tested with is refused.
    """
    require_tested(require("ray", "gpupickle.ray"), *_TESTED)
    _install()


@functools.cache
def _install() -> None:
    """Patch Ray to pickle each object whole.

    Its public hook, `register_serializer`, sees one tensor at a time, and so would lose every tie.
    """
    pickler = require("ray.cloudpickle.cloudpickle", "gpupickle.ray").Pickler
    wrap_for_good(pickler, "dump", _dump_packed)


def _dump_packed(dump: Any, pickler: Any, obj: Any) -> Any:
    if isinstance(obj, type | FunctionType):
        return dump(pickler, _Code(obj))
    return dump(pickler, pack(obj, ("ray",)) or obj)


class _Code:
    """A remote function or an actor's class, which sets up the worker that loads it."""

    def __init__(self, code: Any) -> None:
        self._code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._code,)


def _arrive(code: Any) -> Any:
    _install()
    return code
