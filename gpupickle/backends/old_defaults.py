"""The attributes that a newer class expects, and an object from an older version lacks."""

import dis
import functools
import inspect
from typing import Any


def stored_defaults(cls: type, package: str) -> dict[str, Any]:
    """The default of each parameter that `package`'s constructors of `cls` keep as an attribute.

    A library adds an option with a default that keeps the old behaviour, so that is the value
    for an object that was saved before the option existed.
    """
    return dict(_stored_defaults(cls, package))


@functools.cache
def _stored_defaults(cls: type, package: str) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    stored = set()
    for base in reversed(cls.__mro__):
        init = vars(base).get("__init__")
        if base.__module__.startswith(f"{package}.") and inspect.isfunction(init):
            parameters = inspect.signature(init).parameters.values()
            defaults.update({p.name: p.default for p in parameters if p.default is not p.empty})
            steps = dis.get_instructions(inspect.unwrap(init))
            stored |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {name: defaults[name] for name in defaults if name in stored and not hasattr(cls, name)}
