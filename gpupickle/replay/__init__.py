"""Make an example's call, and turn what it returns into plain data.

`dump` and the process of `check` both run this, so that they make the very same call. That process
may have no gpupickle, so this package imports nothing but itself and the standard library.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from .inference import inference
from .outputs import Outputs, flatten

CALL = "__call__"


def method_for(obj: Any, method: str | None) -> str:
    """The method of an example that may have named none."""
    return method or ("predict" if hasattr(obj, "predict") else CALL)


def call(obj: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outputs:
    function = obj
    for step in method.split("."):
        function = _part(function, step)
    with inference(obj):
        return flatten(function(*args, **kwargs))


def _part(obj: Any, step: str) -> Any:
    if step == CALL:
        return obj
    if isinstance(obj, Mapping) and step in obj:
        return obj[step]
    if step.isdecimal() and not hasattr(obj, step):
        return obj[int(step)]
    return getattr(obj, step)
