"""What a test mentions: the words by which `conftest.py` sorts it, without running it."""

import functools
import inspect
from types import CodeType, FunctionType


def mentions(item, apart_from=()):
    """The names and strings in a test, its parameters, its fixtures and the helpers of those.

    A dotted name counts by its first part. The fixtures in `apart_from` are not looked into.
    """
    parameters = list(item.callspec.params.values()) if hasattr(item, "callspec") else []
    fixtures = item._fixtureinfo.name2fixturedefs
    used = [fixtures[name][-1].func for name in fixtures if name not in apart_from]
    waiting = [item.function, *item.fixturenames, *parameters, *used]
    words, seen = set(), set()
    while waiting:
        value = waiting.pop()
        if type(value) is str:
            words.add(value.partition(".")[0])
        elif type(value) is FunctionType and value not in seen:
            seen.add(value)
            waiting += _parts(inspect.unwrap(value))
    return words


@functools.cache
def _parts(function):
    """The words in one of the tests' functions, and the globals that they name."""
    if not str(function.__module__).startswith("tests."):
        return []
    words = list(_words(function.__code__))
    return [*words, *map(function.__globals__.get, words)]


def _words(code):
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _words(constant)
        else:  # such as the names of a call's keywords
            parts = constant if type(constant) is tuple else [constant]
            yield from (part for part in parts if type(part) is str)
