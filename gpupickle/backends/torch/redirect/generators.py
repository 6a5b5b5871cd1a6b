"""The pretended GPU's generator, which is apart from the host's."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpupickle.arrays.library import is_host
from gpupickle.backends.torch.redirect.devices import named
from gpupickle.backends.torch.redirect.transfers import destination, mark_of, where
from gpupickle.imports import LOCK
from gpupickle.redirecting.host import SEED_MASK

Function = Callable[..., Any]


class _Generator:
    """Follows the seeds that torch is given for CUDA, within a scope or before it."""

    def __init__(self) -> None:
        self._generator = torch.Generator()
        self._generator.seed()
        self._request: object = None  # the last one for a seed

    def current(self) -> Any:
        if torch.cuda.is_initialized():
            real = torch.cuda.default_generators[0]
            if real.get_offset() == 0 or real.initial_seed() != self._request:
                self._seed(real.initial_seed(), real.initial_seed())
                real.set_offset(real.get_offset() or 4)  # as a draw would, so that a seed shows
        # Until CUDA starts, torch keeps each request for a seed as a function to call then.
        elif (calls := torch.cuda._lazy_seed_tracker.get_calls()) and calls[
            -1
        ] is not self._request:
            self._seed(calls[-1], inspect.getclosurevars(calls[-1][0]).nonlocals.get("seed"))
        return self._generator

    def _seed(self, request: object, seed: int | None) -> None:
        self._request = request
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed ^ SEED_MASK)


generator = _Generator().current


def initial_seed() -> int:
    return int(generator().initial_seed()) ^ SEED_MASK


def get_rng_state() -> Any:
    return generator().get_state()


def set_rng_state(new_state: Any, device: Any = None) -> None:
    if new_state.shape == get_rng_state().shape:  # that of a real GPU is of no use
        generator().set_state(new_state)


def fork_rng(original: Function, devices: Any = None, *args: Any, **options: Any) -> Iterator[None]:
    """By default this forks the generator of every GPU, and torch counts none."""
    state, is_enabled = get_rng_state(), args[0] if args else options.get("enabled", True)
    try:
        yield from original(devices, *args, **options)
    finally:
        if devices is None and is_enabled:
            set_rng_state(state)


def draw(call: Function, function: Function, /, *args: Any, **options: Any) -> Any:
    """Do `call(function, ...)`, with the GPU's generator if the result is to be on the GPU.

    Dropout and many others take no generator, so the host's is lent the state of the GPU's.
    """
    shard = _shard_of(args[0] if args else options.get("tensor"))
    if shard is None and not _is_for_the_gpu(function, args, options):
        return call(function, *args, **options)
    with LOCK:
        host, own = torch.default_generator, generator()
        if shard is not None:
            source = host if _may_be_repeated() else own
            seed = torch.randint(1 << 62, (), generator=source, device="cpu")
            own = torch.Generator().manual_seed(int(seed) + shard)
        state = host.get_state()
        try:
            host.set_state(own.get_state())
            return call(function, *args, **options)
        finally:
            own.set_state(host.get_state())
            host.set_state(state)


def _shard_of(tensor: Any) -> int | None:
    """Which part of a `DTensor` this rank has. As on GPUs, no two parts are to draw alike."""
    if type(tensor).__name__ != "DTensor" or not tensor.is_cpu:
        return None
    mesh, shard = tensor.device_mesh, 0
    for axis, index in enumerate(mesh.get_coordinate() or ()):
        if not (tensor.placements[axis].is_replicate() or tensor.placements[axis].is_partial()):
            shard = shard * mesh.size(axis) + index
    return shard


def _is_for_the_gpu(function: Function, args: Any, options: dict[str, Any]) -> bool:
    if options.get("generator") is not None:
        return False
    tensor = next(filter(torch.is_tensor, (*args, *options.values())), None)
    if tensor is None or options.get("device") is not None:
        device = destination(options.get("device"))
    elif not tensor.is_cpu:
        return False
    elif function in _FILLS:  # which are mostly given a new tensor, as in `torch.Tensor(3, 4)`
        device = mark_of(tensor) or "cpu"
    else:
        device = where(tensor)
    return not is_host(device) and not _may_be_repeated()


def _may_be_repeated() -> bool:
    """Whether this may be code that runs again for its gradient, as under `checkpoint`.

    What repeats it sees no GPU, and rewinds only the host's generator. Such code runs within
    `backward`, within the `forward` of an autograd function, or under hooks for saved tensors.
    """
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if in_function or torch._C._current_graph_task_id() != -1:
        return True
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("there are hooks"):
            return False
    except RuntimeError:
        return True


def _is_training(args: Any, options: dict[str, Any]) -> bool:
    return bool(options.get("training", True))


def _attention_drops(args: Any, options: dict[str, Any]) -> bool:
    rate = options.get("dropout_p") or any(map(_is_rate, args[4:]))
    return bool(rate and options.get("training", True))


def _is_rate(value: Any) -> bool:
    return type(value) is float and value > 0


def _rnn_drops(args: Any, options: dict[str, Any]) -> bool:
    """The rate is the only float, and whether it applies comes next."""
    return any(_is_rate(rate) and applies for rate, applies in itertools.pairwise(args))


_FILLS = named(
    """uniform_ normal_ random_ bernoulli_ exponential_ geometric_ cauchy_ log_normal_
    kaiming_uniform_"""
)
_DRAWS = """
    rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial
    poisson binomial _standard_gamma _sample_dirichlet gumbel_softmax native_dropout
    fractional_max_pool2d fractional_max_pool3d
"""
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu"

# The functions that always draw, and those that draw only for some (args, options).
ALWAYS = _FILLS | named(_DRAWS)
SOMETIMES: dict[Any, Callable[[Any, dict[str, Any]], bool]] = {
    **dict.fromkeys(named(_DROPOUTS), _is_training),
    **dict.fromkeys(named("scaled_dot_product_attention"), _attention_drops),
    **dict.fromkeys(named("multi_head_attention_forward"), _attention_drops),
    **dict.fromkeys(named("lstm gru rnn_tanh rnn_relu"), _rnn_drops),
}
