"""Run a function inside a block, and likewise the generator or coroutine that it returns."""

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from gpupickle.redirecting.block import Block

Enter = Callable[[], Block]


def redirected(function: Callable[..., Any], enter: Enter) -> Callable[..., Any]:
    """A function that does the work of `function` inside `enter()`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with enter():
            result = function(*args, **kwargs)
        resume = _RESUMERS.get(type(result))
        return resume(result, enter) if resume else result

    # Web frameworks and test runners choose how to call a function by which kind it is.
    @functools.wraps(function)
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    @functools.wraps(function)
    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from call(*args, **kwargs))

    if inspect.iscoroutinefunction(function):
        return coroutine
    return generator if inspect.isgeneratorfunction(function) else call


def _steps(generator: Generator[Any, Any, Any], enter: Enter) -> Generator[Any, Any, Any]:
    """Enter for each step alone, since the consumer's code runs between them."""
    step: Callable[[Any], Any] = generator.send
    given = None
    while True:
        try:
            with enter():
                item = step(given)
        except StopIteration as stop:
            return stop.value
        try:
            step, given = generator.send, (yield item)
        except BaseException as error:
            step, given = generator.throw, error


async def _async_steps(
    generator: AsyncGenerator[Any, Any], enter: Enter
) -> AsyncGenerator[Any, Any]:
    step: Callable[[Any], Awaitable[Any]] = generator.asend
    given = None
    while True:
        try:
            item = await _awaited(step(given), enter)
        except StopAsyncIteration:
            return
        try:
            step, given = generator.asend, (yield item)
        except BaseException as error:
            step, given = generator.athrow, error


async def _awaited(awaitable: Awaitable[Any], enter: Enter) -> Any:
    with enter():
        return await awaitable


_RESUMERS: dict[type, Callable[[Any, Enter], Any]] = {
    GeneratorType: _steps,
    AsyncGeneratorType: _async_steps,
    CoroutineType: _awaited,
}
