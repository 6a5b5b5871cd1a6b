"""Write a file as `torch.save` does, without torch: a zip of one pickle and its storages."""

import copyreg
import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np

from gpupickle.arrays.lazy import LazyArray, LazyStorage, chunks
from gpupickle.arrays.library import KeyArray, kind_of
from gpupickle.arrays.memory import address_of
from gpupickle.arrays.payloads import Packing
from gpupickle.errors import SaveError
from gpupickle.format.framing import ALIGNMENT, PIECE
from gpupickle.format.strides import itemsize
from gpupickle.format.workers import Progress
from gpupickle.imports import dotted_name
from gpupickle.objects.attributes import attributes_of
from gpupickle.objects.recipes import Call, DeviceText, DeviceValue, Name
from gpupickle.objects.stubs import ARGS, EFFECTS, Missing, StubType
from gpupickle.saving.builder import DeepPickler
from gpupickle.saving.pickler import on_cpu
from gpupickle.saving.reducer import Reducer
from gpupickle.unpickling.allowed import QUANTIZED, STORAGE_TYPES
from gpupickle.unpickling.names import REPLACED_NAMES

_DTYPES = {
    *STORAGE_TYPES.values(),
    *("uint16", "uint32", "uint64", "complex32", "float8_e8m0fnu"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
}
_HEADERS = 30 + 4 + 20  # before a member's bytes: its own, our padding's, and zip64's


def is_tensor_dtype(array: LazyArray) -> bool:
    return array.is_raw or (array.is_numeric and array.record.layout.dtype in _DTYPES)


def write_tensors(arrays: Mapping[str, LazyArray], file: Any, progress: Progress) -> None:
    """Write a dict of tensors, whatever library the arrays had."""

    def as_tensor(array: LazyArray) -> LazyArray:
        strides = array.record.layout.strides
        if any(stride < 0 or stride % array.dtype.itemsize for stride in strides):
            array = array.mapped(np.asarray)
        return LazyArray(array.record._replace(library="torch"))

    write_object({name: as_tensor(array) for name, array in arrays.items()}, file, progress)


def write_object(
    obj: Any, file: Any, progress: Progress, substitute: Callable[[Any], Any] = lambda obj: obj
) -> None:
    """Write an object made of stubs and lazy arrays. Each part goes through `substitute`."""
    storages = Storages()
    TorchPickler(_Nowhere(), storages, substitute).dump(obj)  # to learn what shares memory
    packing = storages.pack()
    buffer = np.empty(PIECE, np.uint8)
    with zipfile.ZipFile(file, "w") as archive:
        with _open(archive, "data.pkl") as member, io.BufferedWriter(member) as buffered:
            TorchPickler(buffered, storages, substitute).dump(obj)
        for number, payload in enumerate(packing.payloads):
            with _open(archive, f"data/{number}") as member:
                for start in range(0, payload.nbytes, PIECE):
                    piece = buffer[: payload.nbytes - start]
                    packing.fetch(number, start, address_of(piece), piece.size)
                    member.write(piece.data)
                    progress(piece.size)
        for name, text in ("byteorder", b"little"), ("version", b"3\n"):
            with _open(archive, name) as member:
                member.write(text)


def _open(archive: zipfile.ZipFile, name: str) -> Any:
    """Begin a member whose bytes are aligned, so that torch can map them."""
    member = zipfile.ZipInfo(f"archive/{name}")
    padding = -(archive.start_dir + len(member.filename) + _HEADERS) % ALIGNMENT
    member.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
    stream: IO[bytes] = archive.open(member, "w", force_zip64=True)
    return stream


class _Nowhere:
    def write(self, data: bytes) -> None:
        """Discard the bytes."""


# Pickle stubs and lazy arrays as torch pickles the real things.
# ``weights_only=True`` accepts only protocol 2, and only torch's own ways to make a tensor. A load
# has turned some of those into public calls, such as ``Parameter(tensor)``; they are turned back.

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
        if isinstance(obj, StubType):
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
    """The attributes that calls of `setattr` gave a stub, or None if more was done to it."""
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
