"""The attributes that a newer class expects, and an object from an older version lacks."""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any

from gpupickle.registry import Change, State


def stored_defaults(cls: type, package: str) -> dict[str, Any]:
    """The default of each parameter that `package`'s constructors of `cls` keep as an attribute.

    A library adds an option with a default that keeps the old behaviour, so that is the value
    for an object that was saved before the option existed.
    """
    return dict(_stored_defaults(cls, package))


@functools.cache
def _stored_defaults(cls: type, package: str) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for init in _constructors(cls, package):
        parameters = inspect.signature(init).parameters.values()
        defaults.update({p.name: p.default for p in parameters if p.default is not p.empty})
    stored = stored_names(cls, package)
    return {name: defaults[name] for name in defaults if name in stored and not hasattr(cls, name)}


def stored_names(cls: type, package: str) -> set[str]:
    """The attributes that `package`'s constructors of `cls` may set."""
    codes = map(dis.get_instructions, map(inspect.unwrap, _constructors(cls, package)))
    return {step.argval for steps in codes for step in steps if step.opname == "STORE_ATTR"}


def _constructors(cls: type, package: str) -> list[Any]:
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith(f"{package}.")]
    return list(filter(inspect.isfunction, (vars(base).get("__init__") for base in bases)))


def adding(values: Callable[[State], State]) -> Change:
    """An upgrade that gives a state whichever it lacks of the attributes that `values` makes."""
    return lambda _, state: values(state) | state if type(state) is dict else state
