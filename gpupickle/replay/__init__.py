"""Make an example's call, and turn what it returns into plain data.

`dump` and the process of `check` both run this, so that they make the very same call. That process
may have no gpupickle, so this package imports nothing but itself and the standard library.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from .inference import inference
from .outputs import Outputs, flatten

CALL = "__call__"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # by position, and by keyword


def method_for(obj: Any, method: str | None) -> str:
    """The method of an example that may have named none."""
    return method or ("predict" if hasattr(obj, "predict") else CALL)


def ways_to_pass(argument: Any) -> list[Arguments]:
    """How to call a model with a lone input, in the order in which to try.

    A mapping is itself the input of some models. For others, as a tokenizer's output is, it is
    their keywords. Their signatures do not tell, since a wrapper's takes anything.
    """
    is_keywords = isinstance(argument, Mapping) and {*map(type, argument)} == {str}
    return [((argument,), {}), *([((), dict(argument))] if is_keywords else [])]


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
