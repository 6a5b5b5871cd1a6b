"""Load what cuDF's pickles name: its own objects, and the proxies of `cudf.pandas`."""

import contextlib
import functools
import pickle
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpupickle.arrays.lazy import LazyArray
from gpupickle.backends import rapids
from gpupickle.backends.cudf.columns import filled
from gpupickle.backends.cudf.frames import Table, read_table, to_pandas
from gpupickle.errors import GPUPickleError
from gpupickle.imports import is_importable
from gpupickle.objects.recipes import Name
from gpupickle.objects.stubs import ARGS, Missing, construct, make_stub
from gpupickle.objects.walk import parts_of
from gpupickle.registry import BACKENDS, TYPE_RULES, Part, Placeholder
from gpupickle.unpickling.session import current_session

_METHOD = "host_deserialize"
_PROXY_FUNCTIONS = "_unpickle_obj", "_frame_unpickle_obj", "_index_unpickle_obj"
_NO_TWIN = "cuDF runs only on a GPU, and only its frames, series and indexes become pandas'"

# What the stubs of a load that makes no frames hold, for `weights`.
_TABLES: "weakref.WeakKeyDictionary[Missing, Table]" = weakref.WeakKeyDictionary()


@BACKENDS.add("resolve", "cudf", "pylibcudf")
def resolve(module: str, qualname: str) -> Any:
    if rapids.stays_on_gpu("cudf"):
        return NotImplemented
    if module.startswith("cudf.pandas."):
        if qualname == "_PickleConstructor":
            return _ProxyMaker
        if qualname in _PROXY_FUNCTIONS:
            return _from_reduce_tuple
    elif (name := qualname.removesuffix(f".{_METHOD}")).endswith(("DataFrame", "Series", "Index")):
        method = functools.partial(_deserialize, module, name)
        cls = type(name, (), {"__module__": __name__, _METHOD: staticmethod(method)})
        return cls if name == qualname else method
    return rapids.part(module, qualname, _NO_TWIN)


def _deserialize(module: str, name: str, header: Any, frames: Any) -> Any:
    session, opened = current_session(), _opened(header)
    rapids.use_up(opened)
    maker = Name("builtins", "getattr")(Name(module, name), _METHOD)
    stub = construct(maker, (header, frames), None, "call", like=make_stub(module, name))
    is_lazy = session.is_lazy and not session.options.makes_twins
    twin = "pandas", name if name in ("DataFrame", "Series") else "Index"
    trust = session.names.trust
    if is_lazy or not is_importable("pandas") or (trust and not trust.allows(*twin)):
        # An estimator may keep the index of the rows that it was fitted on, and never need it.
        rapids.expect_use(stub, functools.partial(session.names.original, *twin))
        with contextlib.suppress(Exception):
            _TABLES[stub] = read_table(opened, map(_bytes, frames))
        return stub
    try:
        rest = map(_bytes, frames)
        table = read_table(opened, rest)
        if next(rest, None) is not None:
            raise rapids.Refusal("it has more buffers than its header tells of")
        return to_pandas(table, sys.modules["pandas"])
    except (GPUPickleError, MemoryError):
        raise
    except Exception as error:
        rapids.refuse(f"{module}.{name}", error)
        return stub


def _opened(part: Any) -> Any:
    """A header with the pickles in it read. Until 24.12 most of its values are pickles."""
    if type(part) is dict:
        return {key: _opened(value) for key, value in part.items()}
    if type(part) in (list, tuple):
        return type(part)(map(_opened, part))
    if type(part) is bytes and part.startswith(pickle.PROTO) and part.endswith(pickle.STOP):
        part = rapids.open_pickle(part)
    is_names = isinstance(part, Missing) and type(part).__name__ == "FrozenList"  # of a MultiIndex
    return vars(part)[ARGS][0] if is_names else part


def _bytes(frame: Any) -> Any:
    is_array = isinstance(frame, np.ndarray | LazyArray)
    return np.frombuffer(np.ascontiguousarray(frame) if is_array else frame, np.uint8)


@TYPE_RULES.add("parts", "cudf.core.dataframe.DataFrame", "cudf.core.series.Series")
def name_columns(stub: Any) -> Iterable[Part]:
    """List a stub's columns by their names, in place of its buffers."""
    if not isinstance(stub, Missing) or (table := _TABLES.get(stub)) is None:
        return parts_of(stub)
    names = ("" if name is None else str(name) for name in table.names)
    return map(Part, names, map(filled, table.columns))


class _Proxy(Placeholder):
    """An object of `cudf.pandas`, whose state is a pickle of cuDF's object or of pandas'."""

    def finish(self, state: Any) -> Any:
        return rapids.open_pickle(state)


class _ProxyMaker(Placeholder):
    def finish(self, state: Any) -> Any:
        rapids.use_up(state)
        return current_session().names.allow_call(_Proxy)


def _from_reduce_tuple(data: bytes) -> Any:
    """Make an object of pandas that `cudf.pandas` saved as a pickle of its reduce tuple."""
    session = current_session()
    function, args, *state = rapids.open_pickle(data)
    made = session.call(function, args)
    return session.build(made, state[0]) if state and state[0] is not None else made
