"""Make models travel between the processes of a Dask cluster, whichever of them have a GPU."""

import contextvars
import copyreg
import functools
import importlib
from collections.abc import Callable
from typing import Any

from gpupickle.errors import require
from gpupickle.interop.transport import pack
from gpupickle.objects.attributes import ATOMS
from gpupickle.stored import open_parcel

__all__ = ["setup"]

distributed = require("distributed", "gpupickle.dask", "dask[distributed]")
_serialize: Any = importlib.import_module("distributed.protocol.serialize")
_tasks = importlib.import_module("dask._task_spec")
_ENGINE = ("dask", "distributed")
_WITHIN = contextvars.ContextVar("serializing", default=False)  # the parts of a whole already seen


def setup(client: Any) -> Any:
    """Set up this process and every worker of `client`'s cluster, those that join later too.

    Results, scattered data and the arguments of tasks then arrive by the placement rules, with
    their ties. With an asynchronous client, await the result.
    """
    _install()
    return client.register_plugin(_Plugin(), name="gpupickle")


class _Plugin(distributed.WorkerPlugin):  # type: ignore[name-defined,misc]
    def setup(self, worker: Any) -> None:
        _install()


@functools.cache
def _install() -> None:
    """Patch Dask to serialize each object whole.

    A serialization family would not do: Dask gives one the items of a container one by one, which
    loses their ties, and spilling and transfers between workers never ask a new one.
    """
    serialize = _serialize.serialize

    def serialize_whole(obj: Any, *args: Any, **options: Any) -> Any:
        if _WITHIN.get():
            return serialize(obj, *args, **options)
        packed = pack(obj.data if isinstance(obj, _serialize.Serialize) else obj, _ENGINE)
        token = _WITHIN.set(True)
        try:
            return serialize(packed or obj, *args, **options)
        finally:
            _WITHIN.reset(token)

    _serialize.serialize = serialize_whole
    for cls in _tasks.Task, _tasks.List, _tasks.Tuple, _tasks.Set, _tasks.Dict:
        copyreg.pickle(cls, _reduce_task)
    copyreg.pickle(_tasks.DataNode, _reduce_data)


def _opener(key: Any, obj: Any) -> Any:
    """A task that gives `obj`, or None if it can travel as it is.

    The scheduler unpickles graphs. What is inside a task's bytes stays packed until it runs.
    """
    packed = pack(obj, _ENGINE)
    return packed and _tasks.Task(key, functools.partial(open_parcel, packed.data, packed.outside))


def _reduce_data(node: Any) -> Any:
    task = _opener(node.key, node.value)
    return (_itself, (task,)) if task else node.__reduce_ex__(4)


def _reduce_task(task: Any) -> Any:
    def is_literal(value: Any) -> bool:
        return not isinstance(value, _tasks.GraphNode | _tasks.TaskRef) and type(value) not in ATOMS

    arguments = {**dict(enumerate(task.args)), **task.kwargs}
    literals = {name: value for name, value in arguments.items() if is_literal(value)}
    opener = _opener(None, (task.func, literals))  # together, to keep a model with its optimizer
    if opener is None:
        return task.__reduce_ex__(4)
    others = {name: value for name, value in arguments.items() if name not in literals}
    run = functools.partial(_run, list(others))
    return _itself, (_tasks.Task(task.key, run, opener, *others.values()),)


def _run(names: list[Any], packed: tuple[Callable[..., Any], dict[Any, Any]], *values: Any) -> Any:
    function, arguments = packed[0], {**packed[1], **dict(zip(names, values, strict=True))}
    positions = sorted(name for name in arguments if type(name) is int)
    args = [arguments.pop(position) for position in positions]
    return function(*args, **arguments)


def _itself(task: Any) -> Any:
    return task
