"""The caller's choices for a load, checked once."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpupickle.errors import OptionError
from gpupickle.files.limits import Limits
from gpupickle.unpickling.placement import AUTO


@dataclass(frozen=True)
class Policy:
    """Steers a load, and every load nested in it. Most fields are `load`'s arguments."""

    device: Any = AUTO
    mmap: bool = False
    missing: str = "error"
    rename: Mapping[str, Any] = field(default_factory=dict)
    safe: bool = False
    trusted: Collection[Any] = ()
    encoding: str | None = None
    progress: bool = False
    limits: Limits = field(default_factory=Limits)
    inert: bool = False  # import and call nothing: objects are stand-ins, and arrays `Held`
    values: bool = True  # False lets an inert load leave arrays unread, and full of zeros
    verifies: bool = False  # test every checksum, and note the arrays that fail
    memo: dict[int, Any] = field(default_factory=dict)  # as the last pickle of the file left it
    find_class: Callable[[str, str], Any] | None = None  # these two are an `Unpickler`'s
    persistent_load: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if self.missing not in ("error", "stub"):
            raise OptionError(f"missing must be 'error' or 'stub', not {self.missing!r}")
        if not isinstance(self.rename, Mapping) or not all(type(k) is str for k in self.rename):
            raise OptionError(
                "rename must map dotted names to names or objects, "
                f"as {{'__main__.Net': Net, 'old.pkg': 'new.pkg'}} does, not {self.rename!r}"
            )
        if self.trusted and not self.safe:
            raise OptionError("trusted has no effect without safe=True")
        if self.encoding not in (None, "bytes"):
            try:
                "".encode(str(self.encoding))
            except LookupError:
                raise OptionError(f"unknown encoding {self.encoding!r}") from None
