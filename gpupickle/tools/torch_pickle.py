"""Pickle stand-ins and lazy arrays as torch pickles the real things.

``weights_only=True`` accepts only protocol 2, and only torch's own ways to make a tensor. A load
has turned some of those into public calls, such as ``Parameter(tensor)``; they are turned back.
"""

import copyreg
import pickle
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpupickle.arrays.devices import kind_of
from gpupickle.arrays.lazy import LazyArray, LazyStorage, chunks
from gpupickle.arrays.library import KeyArray
from gpupickle.arrays.payloads import Packing
from gpupickle.errors import SaveError
from gpupickle.format.strides import itemsize
from gpupickle.imports import dotted_name
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.recipes import Call, DeviceText, DeviceValue, Name
from gpupickle.objects.stand_ins import ARGS, EFFECTS, Missing, StandIn
from gpupickle.saving.deep import DeepPickler
from gpupickle.saving.plain import on_cpu
from gpupickle.saving.reducer import Reducer
from gpupickle.unpickling.allowed import QUANTIZED, STORAGE_TYPES
from gpupickle.unpickling.names import REPLACED_NAMES

_STORAGES = {
    dtype: Name("torch", f"{kind}Storage")
    for kind, dtype in STORAGE_TYPES.items()
    if kind != "Untyped"
}
_UNTYPED = Name("torch.storage", "UntypedStorage")
_TENSOR, _TYPED_TENSOR, _QUANTIZED, _PARAMETER, _PARAMETER_WITH_STATE = (
    Name("torch._utils", f"_rebuild_{kind}")
    for kind in ("tensor_v2", "tensor_v3", "qtensor", "parameter", "parameter_with_state")
)
_SUBCLASS = Name("torch._tensor", "_rebuild_from_type_v2")
_MOST_EFFECTS = 10_000  # a damaged file's may hold themselves
_GETITEM = "_operator.getitem"
_QUANTIZED_KINDS = {integers: kind for kind, integers in QUANTIZED.items()}


class _Storage(NamedTuple):
    """A storage's persistent id."""

    word: str
    cls: Name
    key: str
    location: str
    length: int


class _Inline(NamedTuple):
    """The bytes of a NumPy array, which torch keeps in the pickle."""

    array: LazyArray


class Storages:
    """Lays out the tensors of a file. It notes them in one pass, and places them in the next."""

    def __init__(self) -> None:
        self._arrays: dict[int, tuple[int, LazyArray]] = {}  # by id: its number, and the array
        self._packing: Packing | None = None
        self._dtypes: dict[int, set[str]] = {}  # of the tensors in each payload
        self.kinds: set[str] = set()  # of the devices that held them

    @property
    def is_packed(self) -> bool:
        return self._packing is not None

    def pack(self) -> Packing:
        self._packing = Packing([array.record for _, array in self._arrays.values()])
        for view in self._packing.views:
            self._dtypes.setdefault(view.payload, set()).add(view.layout.dtype)
        return self._packing

    def arguments(self, array: LazyArray, kind: str = "") -> tuple[Any, ...]:
        """A tensor's storage, offset, shape and strides. `kind` is for a quantized storage."""
        if self._packing is None:
            self._arrays.setdefault(id(array), (len(self._arrays), array))
            self.kinds.add(kind_of(array.record.device))
            return _Storage("storage", _UNTYPED, "", "cpu", 0), 0, (), ()
        payload, offset, (dtype, shape, strides) = self._packing.views[self._arrays[id(array)][0]]
        size, nbytes = itemsize(dtype), self._packing.payloads[payload].nbytes
        cls = (
            _STORAGES.get(kind or dtype, _UNTYPED) if len(self._dtypes[payload]) == 1 else _UNTYPED
        )
        length = nbytes if cls is _UNTYPED else nbytes // size
        storage = _Storage("storage", cls, str(payload), "cpu", length)
        return storage, offset // size, shape, tuple(stride // size for stride in strides)


class TorchPickler(DeepPickler):
    """Writes protocol 2, with each name as it is given, and each storage as a persistent id."""

    dispatch: ClassVar[dict[type, Any]] = dict(DeepPickler.dispatch)

    def __init__(self, file: Any, storages: Storages, substitute: Callable[[Any], Any]) -> None:
        super().__init__(file, 2, self._reduce_part)
        self._file = file
        self._storages = storages
        self._substitute = substitute
        self._reducer = Reducer()

    def dump(self, obj: Any) -> None:
        super().dump(self._plain(obj))

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        super().save(self._plain(obj), save_persistent_id)

    def persistent_id(self, obj: Any) -> Any:
        return tuple(obj) if type(obj) is _Storage else None

    def _plain(self, obj: Any) -> Any:
        """What is written in the place of a part: on the CPU, a device is the CPU."""
        obj = self._substitute(obj)
        if isinstance(obj, Missing) and dotted_name(obj) == "gpupickle.DeviceValue":
            return self._plain(vars(obj)[ARGS][0][0])
        if isinstance(obj, DeviceValue | DeviceText):
            return self._plain(on_cpu(obj, self._storages.kinds.__contains__))
        if isinstance(obj, LazyStorage):
            return self._storages.arguments(obj, obj.kind)[0]
        if isinstance(obj, StandIn):
            return obj.__saved_as__
        return REPLACED_NAMES.get(obj, obj) if isinstance(obj, type | FunctionType) else obj

    def _reduce_part(self, obj: Any) -> Any:
        if type(obj) in self.dispatch:
            return NotImplemented
        if isinstance(obj, Call):
            return obj.reduced
        if type(obj) is np.ndarray and obj.dtype.names and obj.nbytes and not obj.dtype.hasobject:
            obj = np.ndarray(obj.shape, obj.dtype, b"".join(chunks(obj)))  # only its fields
        if isinstance(obj, np.ndarray | np.generic | np.dtype):
            return (np.asarray(obj) if type(obj) is KeyArray else obj).__reduce_ex__(2)
        if isinstance(obj, LazyArray) and obj.record.library != "torch":
            return *np.empty(0).__reduce__()[:2], (1, obj.shape, obj.dtype, False, _Inline(obj))
        if tensor := self._tensor(obj):
            return tensor
        reduced = self._reducer.for_pickler(obj)
        if type(reduced) is tuple and reduced[0] is copyreg.__newobj_ex__:  # type: ignore[attr-defined]
            return Name("copyreg", "__newobj_ex__"), *reduced[1:]
        return reduced.reduced if isinstance(reduced, Call) else reduced

    def _tensor(self, obj: Any, requires_grad: bool = False) -> tuple[Any, ...] | None:
        """The call by which torch makes a tensor, or None if `obj` is not one that we know."""
        obj = self._substitute(obj)
        if isinstance(obj, LazyArray):
            args: tuple[Any, ...] = *self._storages.arguments(obj), requires_grad, OrderedDict()
            if args[0].cls is _UNTYPED:
                return _TYPED_TENSOR, (*args, Name("torch", obj.record.layout.dtype))
            return _TENSOR, args
        if not isinstance(obj, Missing) or vars(obj).keys() - {EFFECTS} != {ARGS}:
            return None
        name, (first, *rest) = dotted_name(obj), vars(obj)[ARGS]
        if not name.startswith("torch.") or (state := _state(obj)) is None:
            return None
        if name == "torch.nn.Parameter" and len(rest) == 1:
            args = first, rest[0], OrderedDict()
            return (_PARAMETER_WITH_STATE, (*args, state)) if state else (_PARAMETER, args)
        if name == "torch.Tensor.requires_grad_" and (inner := self._tensor(first, *rest[:1])):
            return _subclass(inner, Name("torch", "Tensor"), state) if state else inner
        if name == "torch.Tensor.as_subclass" and (inner := self._tensor(first, requires_grad)):
            return _subclass(inner, rest[0], state)
        if name == "torch._tensor._rebuild_from_type_v2" and dotted_name(first) == _GETITEM:
            inner = self._tensor(rest[1][0][0])
            return inner and _subclass(inner, rest[0], rest[2])
        if name.startswith("torch._make_per_") and isinstance(first, LazyArray):
            kind = _QUANTIZED_KINDS[first.record.layout.dtype]
            place = self._storages.arguments(first, kind)
            return _QUANTIZED, (*place, (_scheme(rest), *rest), False, OrderedDict())
        return None

    def _save_name(self, name: Name) -> None:
        owner, _, last = name.qualname.rpartition(".")
        if "\n" in name.module + name.qualname:
            raise SaveError(f"a .pt file cannot hold the name {name.module}.{name.qualname!r}")
        if owner:
            self.save_reduce(getattr, (Name(name.module, owner), last))
        else:
            self.write(pickle.GLOBAL + f"{name.module}\n{last}\n".encode())
        self.memoize(name)

    def _save_inline(self, inline: _Inline) -> None:
        """Write bytes as protocol 4 does. Protocol 2 would make text of them, all at once."""
        self._file.write(pickle.BINBYTES8 + inline.array.nbytes.to_bytes(8, "little"))
        for chunk in chunks(inline.array) if self._storages.is_packed else ():
            self._file.write(chunk)

    dispatch[Name] = _save_name
    dispatch[_Inline] = _save_inline


def _state(tensor: Missing) -> dict[str, Any] | None:
    """The attributes that calls of `setattr` gave a stand-in, or None if more was done to it."""
    state, effects = {}, [*vars(tensor).get(EFFECTS, ())]
    for effect in effects:  # which grows
        name, args = dotted_name(effect), attributes_of(effect).get(ARGS, ())
        if name == "builtins.setattr" and len(args) == 3:
            state[args[1]] = args[2]
        elif name == "_operator.is_" and len(args) == 2 and type(args[1]) is list:
            effects += args[1] if len(effects) < _MOST_EFFECTS else [None]
        else:
            return None
    return state


def _subclass(tensor: tuple[Any, ...], cls: Any, state: Any) -> tuple[Any, ...]:
    function, args = tensor
    if function is _SUBCLASS:
        function, cls, args, _ = args
    return _SUBCLASS, (function, cls, args, state)


def _scheme(parameters: list[Any]) -> Name:
    if len(parameters) == 2:
        return Name("torch", "per_tensor_affine")
    has_float_zeros = parameters[1].dtype.kind == "f"
    return Name("torch", "per_channel_affine" + "_float_qparams" * has_float_zeros)
