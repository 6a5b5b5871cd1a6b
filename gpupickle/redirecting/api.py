"""`redirect()`: code that asks for a GPU that is not here gets a device that is."""

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar, cast

from gpupickle.errors import OptionError
from gpupickle.objects.settings import loaded_parts
from gpupickle.objects.stubs import RuleFinder, is_stub
from gpupickle.patching import Scoped
from gpupickle.redirecting.patcher import Enter
from gpupickle.redirecting.scope import Redirection
from gpupickle.unpickling.options import AUTO

F = TypeVar("F", bound=Callable[..., Any])


class redirect(Scoped):
    """Within this scope, and on this thread, code that asks for an absent GPU gets what is here.

    That covers torch, CuPy, Lightning, Triton, Numba, flash-attn, xformers and apex. What has no
    form but on a GPU, such as CUDA C, raises `DeviceError`. As a decorator it covers each call, and
    each step of a generator.

    :param device: as for `load`. By default, that of the enclosing scope.
    :param pretend_gpu: make ``torch.cuda.is_available()`` and its like say yes, for code that
        refuses to start without a GPU.
    """

    def __init__(self, device: Any = AUTO, *, pretend_gpu: bool = False) -> None:
        if callable(device):
            raise OptionError("to decorate a function, write @redirect() with the parentheses")
        Redirection(device)  # to refuse a bad one now
        super().__init__(lambda: Redirection(device).scope(pretend_gpu))

    def __call__(self, function: F) -> F:
        return cast(F, redirected(function, lambda: self))


def count_as_on_gpu(model: Any, redirection: Redirection) -> None:
    """Mark a loaded model's weights as being on the pretended GPU, so that ``.cuda()`` copies none.

    The load has marked whatever it took off a GPU. This adds the weights that were saved from
    the host, or that another tool's loader placed, since the model's code expects them on a GPU.
    """
    rule_of = RuleFinder()
    with redirection.resume():
        for step in loaded_parts(model):
            if not is_stub(step.value) and (mark := rule_of(step.value).count_as_on_gpu):
                mark(step.value)


def redirected(function: Callable[..., Any], enter: Enter) -> Callable[..., Any]:
    """Make a function work inside `enter()`, and so the generator or coroutine that it returns."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with enter():
            result = function(*args, **kwargs)
        return resumed(result, enter)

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


def resumed(result: Any, enter: Enter) -> Any:
    """Have what a call returned go on inside `enter()`, if it has more work to do."""
    resume = _RESUMERS.get(type(result))
    return resume(result, enter) if resume else result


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
    **dict.fromkeys((map, filter), lambda items, enter: _steps((each for each in items), enter)),
    AsyncGeneratorType: _async_steps,
    CoroutineType: _awaited,
}
