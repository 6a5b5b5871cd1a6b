"""Pack the tasks of a Dask graph, so that a scheduler passes their arrays on unopened."""

import contextlib
import functools
import itertools
import uuid
from collections import Counter
from types import FunctionType
from typing import Any

from dask._expr import Expr, LLGExpr
from dask._task_spec import convert_legacy_graph
from dask.task_spec import DataNode, GraphNode, Task, TaskRef

from gpupickle.errors import SaveError
from gpupickle.format import framing
from gpupickle.format.index import Index
from gpupickle.imports import package_of
from gpupickle.interop.transport import needs_packing, open_parcel, pack

_CHUNK = 16 << 10


class PackedGraph(LLGExpr):  # type: ignore[misc]
    """What a scheduler takes from any expression: its tasks, and their annotations."""

    _parameters = ["dsk", "annotations"]  # noqa: RUF012 - as Dask declares them

    def __dask_annotations__(self) -> Any:
        return self.operand("annotations")


def is_graph(obj: Any) -> bool:
    return isinstance(obj, Expr)


def pack_graph(expression: Any) -> PackedGraph | None:
    """Return an expression's tasks with those packed that need it, or None if none does.

    An expression, such as that of `Client.map`, holds raw arguments, and the scheduler would
    make its tasks. So they are made here. Bytes that several tasks have alike are sent once.
    """
    with contextlib.suppress(SaveError):  # then each task is asked
        if not needs_packing(expression, _is_opaque):
            return None
    tasks = convert_legacy_graph(expression.__dask_graph__())
    uses = Counter(id(part) for task in tasks.values() for part in _parts(task))
    chunks: dict[bytes, bytes] = {}

    def packed(task: Any) -> Any:
        # What most tasks share goes first, so that their pickles begin alike.
        shared = sorted(_parts(task), key=lambda part: -uses[id(part)])
        parcel = pack((shared, task), ("distributed",))
        if parcel is None:
            return task
        parts = [chunks.setdefault(part, part) for part in _split(parcel.data)]
        keys = list(task.dependencies)
        run = functools.partial(_await if task.is_coro else _run, parts, parcel.outside, keys)
        return Task(task.key, run, *map(TaskRef, keys), _data_producer=task.data_producer)

    graph = {key: packed(task) for key, task in tasks.items()}
    return PackedGraph(graph, expression.__dask_annotations__(), _determ_token=uuid.uuid4().hex)


def _is_opaque(part: Any) -> bool:
    """Whether a part is code, or a thing such as a future, through which a client is reached."""
    if isinstance(part, type | FunctionType):
        return True
    return package_of(type(part)) == "distributed" and not isinstance(part, Expr | GraphNode)


def _parts(node: Any) -> list[Any]:
    """The function and the literal arguments of a task, and of the tasks within it."""
    if isinstance(node, Task):
        arguments = *node.args, *node.kwargs.values()
        return [node.func, *(part for argument in arguments for part in _parts(argument))]
    if isinstance(node, DataNode):
        return [node.value]
    return [] if isinstance(node, GraphNode | TaskRef) else [node]


def _split(data: bytes) -> list[bytes]:
    """Cut a file of ours so that an array, or the start of a pickle, is cut alike in any file."""
    header = framing.Header.decode(data[: framing.HEADER_SIZE])
    front = framing.HEADER_SIZE + header.index_size
    index = Index.decode(framing.unwrap_index(data[framing.HEADER_SIZE : front]))
    runs, end = framing.plan((payload.nbytes for payload in index.payloads), front)
    cuts = {0, framing.HEADER_SIZE, end, len(data)}
    cuts.update(framing.payload_starts(runs))
    cuts.update(range(end + header.table_size, len(data), _CHUNK))
    return [data[start:stop] for start, stop in itertools.pairwise(sorted(cuts))]


def _run(parts: list[bytes], outside: list[Any], keys: list[Any], *values: Any) -> Any:
    _, task = open_parcel(b"".join(parts), outside)
    return task(dict(zip(keys, values, strict=True)))


async def _await(*arguments: Any) -> Any:
    return await _run(*arguments)
