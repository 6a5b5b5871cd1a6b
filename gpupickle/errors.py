"""The errors and the warning, and helpers that word them alike everywhere."""

import contextlib
import importlib
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any, TypeVar

E = TypeVar("E", bound=Exception)


class GPUPickleError(pickle.PickleError):
    """The base of every error that gpupickle raises about an object, a file or an option."""


class SaveError(GPUPickleError, pickle.PicklingError):
    """An object cannot be saved. The message gives its path."""


class LoadError(GPUPickleError, pickle.UnpicklingError):
    """A file cannot be loaded."""


class DamagedFileError(LoadError):
    """A file is truncated, fails a checksum or contradicts itself."""


class DeviceError(LoadError):
    """A device is unknown, absent or full."""


class MissingCodeError(LoadError):
    """A file needs classes or functions that this program does not have."""


class UnsafeError(LoadError):
    """Safe mode refused a file.

    :ivar names: the dotted names that were refused, sorted, as ``trusted`` takes them. It is empty
        if the file was refused for what it does with names that are allowed.
    """

    def __init__(self, *args: object, names: Iterable[str] = ()) -> None:
        super().__init__(*args)
        self.names = sorted(names)


class GPUPickleWarning(UserWarning):
    """Something worked, but not quite as the caller may expect."""


class NeedsGPUError(DeviceError, RuntimeError):
    """Something has no form but on a GPU. Code that probes for one expects a `RuntimeError`."""

    @classmethod
    def of(cls: type[E], what: str) -> E:
        return cls(f"{what} needs a real CUDA GPU: it has no CPU form that redirect could use")


class NeedsCUDACError(NeedsGPUError, ModuleNotFoundError):
    """A module cannot be imported. Code that has another path catches an `ImportError`."""


class EmptyFileError(LoadError, EOFError):
    """Nothing is left to read. An `EOFError` too, which is how loops over pickles end."""


class TruncatedError(DamagedFileError):
    """A file ends before it should."""


class OtherAnswersError(LoadError):
    """A model was loaded, but fails its file's example.

    :ivar model: what was loaded, for `check` to report on.
    """

    model: Any = None


class OptionError(GPUPickleError, ValueError):
    """An argument has a value that is not among the choices."""


class ExistsError(GPUPickleError, FileExistsError):
    """The target of a conversion exists."""


class TooLargeError(LoadError):
    """A file expands to more than the limit."""


class WeightsError(GPUPickleError, ValueError):
    """Weights do not fit a model, or cannot be read from it."""


class MissingExtraError(GPUPickleError, ImportError):
    """An optional dependency is not installed."""


_NOT_CALLERS = os.path.dirname(__file__) + os.sep, contextlib.__file__


def warn(message: str) -> None:
    """Issue a `GPUPickleWarning` that points at the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
        level += 1
    warnings.warn(message, GPUPickleWarning, stacklevel=level)


def shortened(items: Sequence[str], most: int) -> list[str]:
    """The first few items, and then one that says "and 3 more"."""
    return [*items[:most], f"and {len(items) - most:,} more"] if items[most:] else [*items]


def listing(names: Sequence[str], most: int = 8, show: Callable[[str], str] = repr) -> str:
    """The first few names, for a message."""
    shown = shortened([*map(show, names)], most)
    return " ".join([", ".join(shown[:most]) or "none", *shown[most:]])


def require(module: str, purpose: str, distribution: str | None = None) -> ModuleType:
    """Import an optional dependency, or fail with the line that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        distribution = distribution or module.partition(".")[0]
        message = f"{purpose} needs {distribution}: pip install {distribution}"
        raise MissingExtraError(message) from error


@contextlib.contextmanager
def as_damage(what: str, symptoms: Any = Exception) -> Iterator[None]:
    """Turn a parser's errors into a `DamagedFileError`. Those of the system pass through."""
    try:
        yield
    except (GPUPickleError, MemoryError):
        raise
    except symptoms as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise DamagedFileError(f"{what}: {type(error).__name__}: {error!s:.200}") from error
