"""Make the arrays of one load, and the values that name their devices, where they belong."""

from typing import Any, NamedTuple

import numpy as np

from gpupickle.arrays.devices import is_host, normalize
from gpupickle.arrays.lazy import LazyArray, LazyLibrary
from gpupickle.arrays.library import NUMPY, Library
from gpupickle.arrays.memory import address_of
from gpupickle.errors import LoadError
from gpupickle.format.index import Global, Index, View
from gpupickle.format.strides import Array, Layout, check_bounds, dtype_name
from gpupickle.imports import is_importable
from gpupickle.objects.recipes import DeviceValue, pick
from gpupickle.objects.stand_ins import construct, is_stand_in, stand_in
from gpupickle.registry import BACKENDS, NAME_RULES, library_named
from gpupickle.unpickling.names import Names
from gpupickle.unpickling.options import LoadOptions
from gpupickle.unpickling.placement import Placement

_DEVICE_VALUE = stand_in("gpupickle", "DeviceValue")


class Block(NamedTuple):
    """Bytes that have been placed. Its views share them."""

    library: Library
    handle: Any
    device: str
    nbytes: int

    def view(self, layout: Layout, offset: int = 0) -> Any:
        check_bounds(layout, offset, self.nbytes)
        return self.library.view(self.handle, layout, offset, self.device)


class ArrayPlacer:
    """Turns bytes into a library's arrays, on the devices that the `Placement` chooses."""

    def __init__(self, options: LoadOptions, names: Names) -> None:
        self._options = options
        self._names = names
        self._locations: dict[tuple[str, str], tuple[Library, str]] = {}
        self.placement = Placement("auto" if options.is_lazy else options.device, options.saved_on)

    def locate(self, name: str, device: str) -> tuple[Library, str]:
        """The library and the device for an array that library `name` had on `device`."""
        if (name, device) not in self._locations:
            self._locations[name, device] = self._locate(name, normalize(device))
        return self._locations[name, device]

    def locate_all(self, index: Index) -> list[tuple[Library, str]]:
        """Locate each payload of a file of ours.

        If a GPU cannot hold one of the arrays, all go to the CPU, so that the model still runs.
        A mere scalar goes there alone, since it mixes with the arrays of any device.
        """
        is_first = not self._locations
        found = {p: self.locate(p.library, p.device) for p in dict.fromkeys(index.payloads)}
        places = [found[payload] for payload in index.payloads]
        if all(is_host(target) for _, target in found.values()):
            return places
        named = {entry.qualname for entry in index.entries if isinstance(entry, Global)}
        fits = all(
            self._holds(library, payload.device, need)
            for payload, (library, _) in found.items()
            for name, need in library.needs
            if name in named
        )
        for view in (entry for entry in index.entries if isinstance(entry, View)):
            library, device = places[view.payload][0], index.payloads[view.payload].device
            if not self._holds(library, device, view.layout.dtype):
                places[view.payload] = library, "cpu"
                fits = fits and not view.layout.shape
        if is_first and not fits:
            self._locations.clear()
            self.placement.avoid_unfit()
            return self.locate_all(index)
        return places

    def _holds(self, library: Library, device: str, need: str) -> bool:
        is_placed = library is not NUMPY and not self._options.is_lazy
        return not is_placed or self.placement.holds(normalize(device), library, need)

    def block(
        self, data: Array | LazyArray, library: str, device: str, dtype: str = "uint8"
    ) -> Block:
        """Place some bytes, a one-dimensional uint8 array, which the block may keep."""
        found, target = self.locate(library, device)
        return self.fill(data, found, target if self._holds(found, device, dtype) else "cpu")

    def fill(self, data: Array | LazyArray, found: Library, target: str) -> Block:
        """Make a block of some bytes, on a device that has been chosen."""
        if isinstance(data, LazyArray):
            return Block(found, data, target, data.nbytes)
        if found.streams_to(target):
            handle = found.empty(data.nbytes, target)
            found.synchronize(target)
            found.write(handle, 0, address_of(data), data.nbytes)
        else:
            handle = found.adopt(data if data.flags.writeable else data.copy())
        return Block(found, handle, target, data.nbytes)

    def array(self, host: Any, library: str, device: str = "cuda:0") -> Any:
        """Place the values of a NumPy array. Most libraries' own pickles forget the device."""
        if not isinstance(host, np.ndarray | LazyArray) or host.dtype.hasobject:
            raise LoadError(f"expected an array of numbers, not {type(host).__name__}")
        if isinstance(host, LazyArray) and host.dtype.isnative:
            return LazyArray(host.record._replace(library=library, device=normalize(device)))
        host = np.asarray(host)
        order: Any = "F" if host.flags.fnc else "C"
        host = np.asarray(host, host.dtype.newbyteorder("="), order)
        data = host.reshape(-1, order=order).view(np.uint8)
        return self.block(data, library, device, dtype_name(host.dtype)).view(Layout.of(host))

    def bind(self, value: DeviceValue) -> Any:
        """What a `DeviceValue` is in this load. A lazy load keeps a stand-in for it."""
        if self._options.is_lazy:
            return construct(pick, (tuple(value), 0), None, "call", like=_DEVICE_VALUE)
        on_host, kind, device, extra = value
        bind, library = NAME_RULES.named(kind).bind, library_named(kind.partition(".")[0])
        is_absent = library and library.required and not is_importable(library.package)
        if bind is None or is_absent or is_stand_in(on_host):
            return on_host
        return bind(on_host, device, extra)

    def follow(self, device: str, library: str) -> str:
        """Where a value that names one of a library's devices is to point."""
        return self.placement.of_value(device, self._library(library))

    def release(self) -> None:
        """Give device memory back, after running out of it."""
        for library, _ in self._locations.values():
            library.release()

    def _locate(self, name: str, device: str) -> tuple[Library, str]:
        if self._options.is_lazy:
            return LazyLibrary(name), device
        if name == "numpy":
            self.placement.saw_numpy = True
            return NUMPY, "cpu"
        library = self._library(name)
        target = self.placement.of_array(device, library)
        return library.for_device(target), target

    def _library(self, name: str) -> Library:
        if "." in name and name not in BACKENDS.user and self._options.runs_code:
            is_importable(name.rpartition(".")[0])  # which may be what registers the type
        library = library_named(name) or NUMPY
        if library.numpy_on_cpu or is_importable(library.package):
            return library
        if library.required:
            self._names.note_missing(library.package)
        return NUMPY
