"""The rules by which `device=` sends each array somewhere."""

import contextvars
import os
from collections.abc import Callable, Mapping
from typing import Any

from gpupickle.arrays.devices import ACCELERATORS, DEVICE_NAME, is_host, kind_of, normalize
from gpupickle.arrays.library import Library
from gpupickle.errors import DeviceError, warn
from gpupickle.registry import BACKENDS, present_devices

ENVIRONMENT_VARIABLE = "GPUPICKLE_DEVICE"


class _Default(str):
    """The default "auto", which a scope or the environment may replace."""


AUTO = _Default("auto")
# The device of the `portable()` scope that this thread is in.
SCOPE_DEVICE: contextvars.ContextVar[Any] = contextvars.ContextVar("device", default=AUTO)
# The `Redirection` of the `redirect()` scope that this thread is in, if any.
REDIRECTION: contextvars.ContextVar[Any] = contextvars.ContextVar("redirection", default=None)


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
    def has_placed(self) -> bool:
        """Whether there has been an array of any library but NumPy."""
        return bool(self._held)

    @property
    def has_moved(self) -> bool:
        return any(device != target for (device, _), target in self._targets.items())

    def _first_of_kind(self, kind: str) -> str | None:
        return next((device for device in self._held if kind_of(device) == kind), None)

    def _target(self, device: str, library: Library) -> str:
        if (device, library) not in self._targets:
            self._targets[device, library] = self._decide(self._saved_on(device), library)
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
    known = kind_of(text) in ("cpu", *ACCELERATORS) or bool(BACKENDS.user)
    if not (known and DEVICE_NAME.fullmatch(text)):
        raise DeviceError(
            f"unknown device {device!r}. {_listing(present_devices())}; "
            'device= also takes "auto", "same" or a mapping such as {"cuda:2": "cuda:0"}'
        )
    return text if bare and ":" not in text else normalize(text)


def _listing(devices: list[str]) -> str:
    return "The devices present are: " + ", ".join(["cpu", *devices])
