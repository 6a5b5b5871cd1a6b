"""`Example`, and recording one for a file while the model stays as it was."""

import sys
from collections.abc import Callable
from typing import Any

from gpupickle import replay
from gpupickle.errors import OptionError, SaveError, warn
from gpupickle.format.example import StoredExample, array_of
from gpupickle.objects.undo import left_as_it_was
from gpupickle.versions import distributions_of


class Example:
    """A call of a model, which `dump` records and `check` makes again.

    :param method: a method's name, or a dotted path of attributes, keys and indices that leads to
        one, as ``"model.generate"`` does. ``"__call__"`` is a call of the object itself.
    """

    def __init__(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        if not isinstance(method, str) or not all(method.split(".")):
            raise OptionError(
                'an Example begins with the name of a method, such as "predict", '
                f'"model.generate" or "__call__"; not with {method!r:.60}'
            )
        self.method = method
        self.args = args
        self.kwargs = kwargs

    def __repr__(self) -> str:
        keywords = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"Example({', '.join([*map(repr, (self.method, *self.args)), *keywords])})"


def unrecorded(example: Any, dumps: Callable[[Any], bytes]) -> StoredExample:
    """An `Example`, or a lone argument, as it is before the call."""
    method, ways = _parts(example)
    return StoredExample(method, _stored(ways[0], dumps), None, [])


def record(obj: Any, example: Any, dumps: Callable[[Any], bytes]) -> bytes | None:
    """Make an example's call, and return what a file stores of it. `obj` is left as it was."""
    if example is None:
        return None
    named, ways = _parts(example)
    method, errors = replay.method_for(obj, named), []
    for arguments in ways:
        stored = _stored(arguments, dumps)
        with left_as_it_was((obj, arguments)):
            try:
                outputs = replay.call(obj, method, *arguments)
                break
            except MemoryError:
                raise
            except Exception as error:
                errors.append(error)
    else:
        reasons = (f"{type(error).__name__}: {error}".removesuffix(": ") for error in errors)
        hint = "" if named else ". For another call, pass a gpupickle.Example"
        raise SaveError(
            f"nothing was saved, since the example's call of {method} failed: "
            f"{'; and with its items as keywords: '.join(reasons)}{hint}"
        ) from errors[-1]
    if not any(map(_has_answer, outputs.values())):
        warn(f"the example's call of {method} gave only NaN or nothing, so check can prove little")
    return StoredExample(method, stored, outputs, distributions_of([*sys.modules])).encode()


def _stored(arguments: replay.Arguments, dumps: Callable[[Any], bytes]) -> bytes:
    try:
        return dumps(arguments)
    except SaveError as error:
        raise SaveError(f"the example's arguments cannot be stored: {error}") from error


def _has_answer(output: str | dict[str, Any]) -> bool:
    if isinstance(output, str):
        return output not in ("None", "nothing")
    values = array_of(output)
    return bool((values == values).any())


def _parts(example: Any) -> tuple[str | None, list[replay.Arguments]]:
    if isinstance(example, Example):
        return example.method, [(example.args, example.kwargs)]
    return None, replay.ways_to_pass(example)
