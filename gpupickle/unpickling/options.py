"""The caller's choices for a load, checked once."""

import codecs
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from gpupickle.errors import OptionError
from gpupickle.files.limits import Limits

_INSTEAD = {
    "map_location": 'device=, as in device="cpu" or device={"cuda:1": "cuda:0"}',
    "weights_only": "safe=True, or gpupickle.weights(file) for the arrays alone",
    "mmap_mode": "mmap=True",
}


class _Default(str):
    """The default "auto", which a scope or the environment may replace."""


AUTO = _Default("auto")


class _UnknownOptionError(OptionError, TypeError):
    """A keyword is not one of ours."""


def refuse_unknown(options: Iterable[str]) -> None:
    """Raise for any of these keywords. For another loader's, say which of ours does its job."""
    for name in options:
        advice = f": use {_INSTEAD[name]}" if name in _INSTEAD else ""
        raise _UnknownOptionError(f"gpupickle has no option {name!r}{advice}")


class LoadOptions(NamedTuple):
    """What steers a load. `load` describes those that are its arguments."""

    device: Any = AUTO
    mmap: bool = False
    unwrap: bool = False
    missing: str = "error"
    code: str = "auto"
    rename: Mapping[str, Any] = MappingProxyType({})
    safe: bool = False
    trusted: Collection[Any] = ()
    encoding: str | None = None
    errors: str = "strict"
    fix_imports: bool = True
    buffers: Iterator[Any] | None = None
    progress: bool = False
    storage_options: Mapping[str, Any] | None = None
    limits: Limits = Limits()
    redirect: bool | None = None
    dtype: Any = None

    is_lazy: bool = False  # see `Session.lazy`
    find_class: Callable[[str, str], Any] | None = None  # these two are an `Unpickler`'s
    persistent_load: Callable[[Any], Any] | None = None
    saved_on: Callable[[str], str] = str  # see `Placement`; this is torch's ``map_location``
    keeps_shards: bool = False  # True gives one rank's part of a tensor, as ``torch.load`` does
    makes_twins: bool = False  # whether even a lazy load makes twins, such as cuML's, to save them
    uses_backends: bool = True  # False takes the backends' replacements for names away

    @classmethod
    def of(
        cls, *, rename: Any = None, limits: Any = None, buffers: Any = None, **rest: Any
    ) -> "LoadOptions":
        """The options for the arguments of a public function."""
        buffers = None if buffers is None else iter(buffers)
        return cls(rename=rename or {}, limits=Limits.of(limits), buffers=buffers, **rest).checked()

    @property
    def runs_code(self) -> bool:
        """Whether the file is trusted, so that whatever it names or stores may run."""
        return not (self.safe or self.is_lazy)

    def checked(self) -> "LoadOptions":
        """Return these options, or raise if a caller may not choose them."""
        if self.missing not in ("error", "stub"):
            raise OptionError(f"missing must be 'error' or 'stub', not {self.missing!r}")
        if self.code not in ("auto", "saved", "live"):
            raise OptionError(f"code must be 'auto', 'saved' or 'live', not {self.code!r}")
        if self.code == "saved" and self.safe:
            raise OptionError("safe mode never runs a file's code, so code='saved' cannot be had")
        if not isinstance(self.rename, Mapping) or not all(type(k) is str for k in self.rename):
            raise OptionError(
                "rename must map dotted names to names or objects, "
                f"as {{'__main__.Net': Net, 'old.pkg': 'new.pkg'}} does, not {self.rename!r}"
            )
        if self.redirect not in (None, True, False):
            raise OptionError(f"redirect must be None, True or False, not {self.redirect!r}")
        if self.trusted and not self.safe:
            raise OptionError("trusted has no effect without safe=True")
        try:
            codecs.lookup_error(self.errors)
            if self.encoding not in (None, "bytes"):
                "".encode(str(self.encoding))
        except LookupError as error:
            raise OptionError(str(error)) from None
        return self

    def for_nested_load(self, own: "LoadOptions") -> "LoadOptions":
        """The options of a load that a `__setstate__` makes within this one.

        It keeps those that it chose, inherits the others, and cannot leave safe mode.
        """
        if not self.uses_backends:  # a module that stored code imports is no part of the file
            return own
        defaults = LoadOptions()
        names = ("missing", "code", "encoding", "errors", "fix_imports", "limits", "find_class")
        inherited = {n: getattr(self, n) for n in names if getattr(own, n) == getattr(defaults, n)}
        if own.device is AUTO:
            inherited["device"] = self.device
        if own.redirect is None and self.redirect is False:
            inherited["redirect"] = False
        if own.dtype is None:
            inherited["dtype"] = self.dtype
        if self.safe:
            inherited |= {"safe": True, "trusted": self.trusted}
        return own._replace(rename={**self.rename, **own.rename}, **inherited).checked()
