"""Make an example's call, with the model not training and every generator seeded."""

import contextlib
import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from .outputs import Outputs, flatten
from .reach import reachable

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


def call(
    obj: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any], seed: int = 0
) -> Outputs:
    function = obj
    for step in method.split("."):
        function = _part(function, step)
    with _inference(obj, seed):
        return flatten(function(*args, **kwargs))


def _part(obj: Any, step: str) -> Any:
    if step == CALL:
        return obj
    if isinstance(obj, Mapping) and step in obj:
        return obj[step]
    if step.isdecimal() and not hasattr(obj, step):
        return obj[int(step)]
    return getattr(obj, step)


@contextlib.contextmanager
def _inference(model: Any, seed: int) -> Iterator[None]:
    """In this block `model` is not training, and random numbers are those of a fixed seed."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        random.seed(seed)
        for package, prepare in _LIBRARIES.items():
            if library := sys.modules.get(package):
                prepare(library, model, seed, undo)
        yield


def _numpy(numpy: Any, model: Any, seed: int, undo: ExitStack) -> None:
    undo.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
    numpy.random.seed(seed)


def _torch(torch: Any, model: Any, seed: int, undo: ExitStack) -> None:
    # `torch.manual_seed` would also leave a seed waiting for a CUDA that has not started.
    for generator in torch.default_generator, *torch.cuda.default_generators:
        undo.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    if torch.backends.mps.is_available():
        undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        torch.mps.manual_seed(seed)
    # Under `inference_mode`, a tensor that the call left in a cache would break later training.
    undo.enter_context(torch.no_grad())
    undo.enter_context(torch.autocast("cpu", enabled=False))
    if torch.is_autocast_enabled():
        undo.enter_context(torch.autocast("cuda", enabled=False))
    for module in reachable(model):
        if issubclass(type(module), torch.nn.Module) and getattr(module, "training", False):
            undo.callback(setattr, module, "training", True)
            module.training = False  # an `eval` of the model's own may do what cannot be undone


def _cupy(cupy: Any, model: Any, seed: int, undo: ExitStack) -> None:
    """Set CuPy's generators aside. Seeding them would start CUDA, so any new one seeds itself."""
    states = getattr(sys.modules.get("cupy.random._generator"), "_random_states", {})
    undo.callback(states.update, dict(states))
    undo.callback(states.clear)
    states.clear()
    if "CUPY_SEED" not in os.environ:
        undo.callback(os.environ.pop, "CUPY_SEED")
        os.environ["CUPY_SEED"] = str(seed)


def _chainer(chainer: Any, model: Any, seed: int, undo: ExitStack) -> None:
    undo.enter_context(chainer.using_config("train", False))
    undo.enter_context(chainer.no_backprop_mode())


_LIBRARIES = {"numpy": _numpy, "torch": _torch, "cupy": _cupy, "chainer": _chainer}
