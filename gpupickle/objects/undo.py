"""Undo what a call does to a model, without a copy of the model in memory."""

import array
import contextlib
import functools
import math
import operator
import random
import sys
import tempfile
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import CellType
from typing import IO, Any

import numpy as np

from gpupickle.arrays.lazy import tiles
from gpupickle.arrays.library import ADDRESSABLE
from gpupickle.errors import SaveError
from gpupickle.imports import imported
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.stubs import RuleFinder
from gpupickle.replay.reach import reachable

_TILE_BYTES = 1 << 20
_MOST_IN_MEMORY = 8 << 20  # of the arrays' values; more go to a temporary file
# A subclass's own methods may refuse a change, or act on it.
_FILLERS: dict[Any, Callable[[Any, list[Any]], object]] = {
    OrderedDict: lambda obj, items: _fill(OrderedDict, obj, items),
    dict: lambda obj, items: _fill(dict, obj, items),
    list: list.extend,
    set: set.update,
    deque: deque.extend,
}
# The methods that give the dense parts of a sparse tensor, by its layout.
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(
        ("torch.sparse_csr", "torch.sparse_bsr"), ("crow_indices", "col_indices", "values")
    ),
    **dict.fromkeys(
        ("torch.sparse_csc", "torch.sparse_bsc"), ("ccol_indices", "row_indices", "values")
    ),
}


@contextlib.contextmanager
def left_as_it_was(root: Any) -> Iterator[None]:
    """After the block, put back the attributes, items, generators and arrays under `root`."""
    with tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY) as store, _Undo(store) as undo:
        for obj in reachable(root):
            undo.keep(obj)
        yield


class _Undo(ExitStack):
    """The steps that put objects back as they were. The values of arrays wait in `store`."""

    def __init__(self, store: IO[bytes]) -> None:
        super().__init__()
        self._store = store
        self._rule_of = RuleFinder()
        self._storages: set[int] = set()

    def keep(self, obj: Any) -> None:
        is_a = functools.partial(issubclass, type(obj))
        if is_a(imported("torch", "nn.parameter.UninitializedTensorMixin") or ()):
            raise SaveError("the example would build its lazy layers, so call it once first")
        if base := next(filter(is_a, _FILLERS), None):
            self.callback(_put_contents_back, base, obj, _contents(base, obj))
        if getattr(type(obj), "__slots__", None):
            self.callback(_put_slots_back, obj, attributes_of(obj))
        if is_a(random.Random) and not is_a(random.SystemRandom):
            self.callback(obj.setstate, obj.getstate())
        elif is_a(np.random.RandomState):
            self.callback(obj.set_state, obj.get_state(legacy=False))
        elif is_a(np.random.BitGenerator):
            self.callback(setattr, obj, "state", obj.state)
        elif is_a(imported("torch", "Generator") or ()):
            self.callback(obj.set_state, obj.get_state())
        elif is_a(CellType):
            with contextlib.suppress(ValueError):  # it is empty
                self.callback(setattr, obj, "cell_contents", obj.cell_contents)
        elif is_a((bytearray, array.array)):
            self.callback(_put_items_back, obj, obj[:])
        elif is_a(np.ndarray) and obj.dtype.hasobject and obj.flags.writeable:
            self.callback(np.copyto, obj, np.array(obj))
        elif is_a(imported("pandas", "core.generic.NDFrame") or ()):  # whose columns are in Cython
            self.callback(object.__setattr__, obj, "_mgr", obj._mgr)
            object.__setattr__(obj, "_mgr", obj._mgr.copy(deep=False))
        elif is_a(imported("torch", "Tensor") or ()):
            self._keep_tensor(obj)
        elif is_a(imported("torch", "ScriptModule") or ()):  # whose attributes are in C++
            self._keep_script(obj)
        else:
            self._keep_values(obj)
        self.callback(_put_class_back, obj, type(obj))

    def _keep_script(self, module: Any) -> None:
        torch = sys.modules["torch"]
        for kind in torch._C.ParameterDict, torch._C.BufferDict:
            for name, tensor in kind(module).items():
                self.callback(module.setattr, name, tensor)
                self._keep_tensor(tensor)

    def _keep_tensor(self, tensor: Any) -> None:
        """Keep a tensor's memory, since ``half()`` and ``to()`` give a parameter another.

        Its gradient is set aside, so that the call finds none, as it will in `check`.
        """
        torch, data = sys.modules["torch"], tensor.data
        if tensor.is_leaf:
            self.callback(_put_training_back, tensor, tensor.requires_grad, tensor.grad)
            tensor.grad = None
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return  # it only wraps other tensors, which are among its attributes
        self.callback(setattr, tensor, "data", data)
        if data.device.type not in ADDRESSABLE:
            self._keep_values(data)
        elif data.layout is torch.strided:
            self._keep_storage(data.untyped_storage())
        for part in _SPARSE_PARTS.get(str(data.layout), ()):
            self._keep_storage(getattr(data, part)().untyped_storage())

    def _keep_storage(self, storage: Any) -> None:
        """Keep a storage as bytes, which serves every dtype and every view of it."""
        torch, nbytes = sys.modules["torch"], storage.nbytes()
        if storage._cdata not in self._storages:
            self._storages.add(storage._cdata)
            self._keep_values(
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            )
            self.callback(lambda: storage.nbytes() == nbytes or storage.resize_(nbytes))

    def _keep_values(self, whole: Any) -> None:
        accessor = self._rule_of(whole).accessor
        if not (accessor and accessor.assign) or accessor.refusal(whole):
            return
        get, assign = accessor.get, accessor.assign

        def put_back(part: Any, start: int) -> None:
            now = get(part)
            self._store.seek(start)
            if (before := self._store.read(now.nbytes)) != now.tobytes():
                assign(part, np.frombuffer(bytearray(before), now.dtype).reshape(now.shape))

        for part in _tiles_of(whole):
            start = self._store.seek(0, 2)
            try:
                self._store.write(get(part).tobytes())
                self._store.flush()
            except OSError as error:
                raise SaveError(
                    f"the model's arrays cannot be kept in {tempfile.gettempdir()} during the "
                    f"example's call ({error}); set TMPDIR to a folder that has room for them"
                ) from error
            self.callback(put_back, part, start)


def _tiles_of(whole: Any) -> list[Any]:
    """Small views that cover an array. A variable, which has no views, stays whole."""
    if getattr(whole, "nbytes", 0) <= _TILE_BYTES or not hasattr(whole, "itemsize"):
        return [whole]
    return [whole[box] for box in tiles(whole.shape, math.ceil(_TILE_BYTES / whole.itemsize))]


def _contents(base: Any, obj: Any) -> list[Any]:
    if issubclass(base, dict):
        return [part for item in base.items(obj) for part in item]
    return list(base.__iter__(obj))


def _fill(base: Any, obj: Any, items: list[Any]) -> None:
    for key, value in zip(items[::2], items[1::2], strict=True):
        base.__setitem__(obj, key, value)


def _put_contents_back(base: Any, obj: Any, before: list[Any]) -> None:
    now = _contents(base, obj)
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        base.clear(obj)
        _FILLERS[base](obj, before)


def _put_slots_back(obj: Any, before: dict[str, Any]) -> None:
    now = attributes_of(obj)
    for name in now.keys() - before.keys():
        object.__delattr__(obj, name)
    for name, value in before.items():
        if name not in now or now[name] is not value:
            object.__setattr__(obj, name, value)


def _put_items_back(obj: Any, before: Any) -> None:
    if obj != before:
        obj[:] = before


def _put_class_back(obj: Any, cls: type) -> None:
    if type(obj) is not cls:
        object.__setattr__(obj, "__class__", cls)


def _put_training_back(tensor: Any, requires_grad: bool, grad: Any) -> None:
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    tensor.grad = grad
