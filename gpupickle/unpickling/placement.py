"""Where `device=` sends each array, and making the arrays of a load there."""

import contextvars
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpupickle.arrays.library import (
    ACCELERATORS,
    DEVICE_NAME,
    NUMPY,
    Library,
    host_for,
    is_host,
    kind_of,
    normalize,
)
from gpupickle.arrays.memory import address_of
from gpupickle.errors import DeviceError, LoadError, warn
from gpupickle.format.index import Global, Index, View
from gpupickle.format.strides import Array, Layout, check_bounds, dtype_name
from gpupickle.imports import is_importable, ours
from gpupickle.objects.recipes import DeviceValue, pick
from gpupickle.objects.stubs import construct, is_stub, make_stub
from gpupickle.packages import is_known_device
from gpupickle.registry import BACKENDS, NAME_RULES, library_named, present_devices
from gpupickle.unpickling.names import Names
from gpupickle.unpickling.options import AUTO, LoadOptions

if TYPE_CHECKING:
    from gpupickle.arrays.lazy import LazyArray
    from gpupickle.unpickling.casting import Casting

# The rules by which `device=` sends each array somewhere.

ENVIRONMENT_VARIABLE = "GPUPICKLE_DEVICE"


# The device of the `portable()` scope that this thread is in.
SCOPE_DEVICE: contextvars.ContextVar[Any] = contextvars.ContextVar("device", default=AUTO)


class Placement:
    """The `device=` of one load, and what it has decided so far."""

    def __init__(self, device: Any = AUTO, saved_on: Callable[[str], str] = str) -> None:
        """`saved_on` says which device to take in place of each saved one, before any rule."""
        self._saved_on = saved_on
        if device is AUTO or device is None:
            device = SCOPE_DEVICE.get()
        if device is AUTO or device is None:
            device = os.environ.get(ENVIRONMENT_VARIABLE, "").strip() or "auto"
        self._mapping: dict[str, str] = {}
        self._rule = "auto"
        if isinstance(device, Mapping):
            self._mapping = {_parse(old, bare=True): _parse(new) for old, new in device.items()}
        elif isinstance(device, str) and device in ("auto", "same"):
            self._rule = str(device)
        else:
            self._rule = _parse(device)
        self.rules = f"{self._rule} {self._mapping}"  # equal for two that decide alike
        self._held: dict[str, Library] = {}  # each device that held an array, and whose it was
        self.saw_numpy = False  # which stays NumPy, whatever the rule
        self._moves: dict[str, str] = {}  # those that nobody asked for
        self._unfit: dict[str, str] = {}  # each GPU that lacks a dtype of the file, and that dtype
        self._targets: dict[tuple[str, Library], str] = {}

    def of_array(self, device: str, library: Library) -> str:
        """Where an array that was on `device` goes."""
        self._held.setdefault(device, library)
        return self._target(device, library)

    def holds(self, device: str, library: Library, need: str) -> bool:
        """Whether the target of `device` has a dtype or layout. If not, the caller uses the CPU.

        That is only for a GPU that nobody asked for, as when MPS is all there is for a double.
        """
        return self.fits(self._target(device, library), library, need)

    def fits(self, target: str, library: Library, need: str) -> bool:
        """The same, for the device that some arrays have gone to."""
        if library.supports(target, need) or target not in self._moves.values():
            return True
        self._unfit[target] = need
        return False

    def learn_from(self, nested: "Placement") -> None:
        """Count the devices that held the arrays of a nested load as having held this one's."""
        self._held = {**nested._held, **self._held}

    def avoid_unfit(self) -> None:
        """Decide anew, without the GPUs that lack a dtype. Nothing may have been placed yet."""
        self._targets.clear()
        self._moves.clear()

    def of_value(self, device: str, library: Library) -> str:
        """Where something that merely names `device` is to point, written alike if unchanged.

        A bare "cuda" stands for the first such device that held an array.
        """
        full = normalize(device)
        meant = full if ":" in device else self._first_of_kind(device) or full
        target = self._target(meant, library)
        return device if target == full else target

    def of_text(self, text: str) -> str | None:
        """The same for a string. None if no array has been on that kind of device so far."""
        first = self._first_of_kind(kind_of(text))
        return self.of_value(text, self._held[first]) if first else None

    @property
    def is_cpu_only(self) -> bool:
        """Whether everything on a GPU was asked to go to the CPU."""
        return "cpu" in (self._rule, self._mapping.get("cuda"))

    @property
    def is_auto(self) -> bool:
        """Whether every GPU that is here is left alone."""
        return self._rule == "auto" and not self._mapping

    @property
    def is_chained(self) -> bool:
        """Whether a mapping sends on one of its own targets, as when it swaps two GPUs."""
        rule = self._mapping.get
        return any(rule(new, rule(kind_of(new), new)) != new for new in self._mapping.values())

    @property
    def has_placed(self) -> bool:
        """Whether there has been an array of any library but NumPy."""
        return bool(self._held)

    @property
    def has_moved(self) -> bool:
        return any(device != target for (device, _), target in self._targets.items())

    @property
    def saved_gpus(self) -> set[tuple[str, Library]]:
        """Each GPU that an array or a value of the load has named, and whose it was."""
        named = *self._targets, *self._held.items()
        return {(device, library) for device, library in named if not is_host(device)}

    def _first_of_kind(self, kind: str) -> str | None:
        return next((device for device in self._held if kind_of(device) == kind), None)

    def _target(self, device: str, library: Library) -> str:
        if (device, library) not in self._targets:
            target = self._decide(source := self._saved_on(device), library)
            left_a_gpu = target == "cpu" and kind_of(source) in ACCELERATORS
            self._targets[device, library] = host_for(source) if left_a_gpu else target
        return self._targets[device, library]

    def _decide(self, device: str, library: Library) -> str:
        wanted = self._mapping.get(device) or self._mapping.get(kind_of(device))
        if wanted is None and self._rule != "auto":
            if self._rule == "same":
                wanted = device
            elif not is_host(device):
                wanted = self._rule
        if wanted is not None:
            if wanted != "cpu" and not library.has(wanted):
                raise DeviceError(
                    f"what was on {device} is to go to {wanted}, which is absent. "
                    f'{_listing(library.devices())}; device="auto" picks among them'
                )
            return wanted
        if device == "cpu" or library.has(device):
            return device
        others = [] if is_host(device) else library.devices()
        gpus = [other for other in others if not is_host(other) and other not in self._unfit]
        if not gpus:
            return "cpu"
        self._moves[device] = min(gpus, key=lambda gpu: kind_of(gpu) != kind_of(device))
        return self._moves[device]

    def conclude(self) -> None:
        """Issue the one warning that a load may deserve."""
        moves = ", ".join(f"{old} to {new}" for old, new in self._moves.items())
        notes = [f"what was on them has moved: {moves}"] if moves else []
        for gpu, dtype in self._unfit.items():
            rest = '; pass device="cpu" to have the rest there too' if moves else ""
            notes.append(f"what needs {dtype}, which {gpu} lacks, is on the CPU{rest}")
        if notes:
            warn(f"some saved devices are absent here, so {', and '.join(notes)}")
        asked = self._rule not in ("auto", "same") and not is_host(self._rule)
        if asked and (self._held or self.saw_numpy) and all(map(is_host, self._held)):
            warn(
                f"device={self._rule!r} moved nothing, because what was saved on the host stays "
                f"there; to move it, pass device={{'cpu': {self._rule!r}}}"
            )


def _parse(device: Any, *, bare: bool = False) -> str:
    """Check a device from the caller. With `bare`, a kind alone stays so, and means any index."""
    text = str(device)
    if type(device) is int:  # as torch takes it
        text = f"cuda:{device}"
    elif type(device).__module__.startswith("cupy"):
        text = f"cuda:{device.id}"
    if not (is_known_device(text) or (BACKENDS.user and DEVICE_NAME.fullmatch(text))):
        raise DeviceError(
            f"unknown device {device!r}. {_listing(present_devices())}; "
            'device= also takes "auto", "same" or a mapping such as {"cuda:2": "cuda:0"}'
        )
    return text if bare and ":" not in text else normalize(text)


def _listing(devices: list[str]) -> str:
    return "The devices present are: " + ", ".join(["cpu", *devices])


# Make the arrays of one load, and the values that name their devices, where they belong.

_DEVICE_VALUE = make_stub("gpupickle", "DeviceValue")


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

    def __init__(self, options: LoadOptions, names: Names, placement: Placement) -> None:
        self._options = options
        self._names = names
        self._locations: dict[tuple[str, str], tuple[Library, str]] = {}
        self.placement = placement
        self.table_types: set[type] = set()  # of arrays and the like, which need no `after_load`
        self.casting: Casting | None = None
        if options.dtype is not None:
            self.casting = ours("unpickling.casting.Casting")(options.dtype)

    def cast(self, values: Array) -> Array:
        """A NumPy array that has been read, in the dtype that the caller wants."""
        return self.casting.array(values) if self.casting else values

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
        self, data: "Array | LazyArray", library: str, device: str, dtype: str = "uint8"
    ) -> Block:
        """Place some bytes, a one-dimensional uint8 array, which the block may keep."""
        found, target = self.locate(library, device)
        fits = target == "cpu" or self._holds(found, device, dtype)
        return self.fill(data, found, target if fits else "cpu")

    def fill(self, data: "Array | LazyArray", found: Library, target: str) -> Block:
        """Make a block of some bytes, on a device that has been chosen."""
        if not isinstance(data, np.ndarray):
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
        from gpupickle.arrays.lazy import LazyArray

        if not isinstance(host, np.ndarray | LazyArray) or host.dtype.hasobject:
            raise LoadError(f"expected an array of numbers, not {type(host).__name__}")
        if isinstance(host, LazyArray) and host.dtype.isnative:
            return LazyArray(host.record._replace(library=library, device=normalize(device)))
        host = self.cast(np.asarray(host))
        order: Any = "F" if host.flags.fnc else "C"
        host = np.asarray(host, host.dtype.newbyteorder("="), order)
        data = host.reshape(-1, order=order).view(np.uint8)
        return self.block(data, library, device, dtype_name(host.dtype)).view(Layout.of(host))

    def bind(self, value: DeviceValue) -> Any:
        """What a `DeviceValue` is in this load. A lazy load keeps a stub for it."""
        if self._options.is_lazy:
            return construct(pick, (tuple(value), 0), None, "call", like=_DEVICE_VALUE)
        on_host, kind, device, extra = value
        bind, library = NAME_RULES.named(kind).bind, library_named(kind.partition(".")[0])
        is_absent = library and library.required and not is_importable(library.package)
        if bind is None or is_absent or is_stub(on_host):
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
            return ours("arrays.lazy.LazyLibrary")(name), device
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
