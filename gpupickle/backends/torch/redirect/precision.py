"""Half precision without a GPU: compute in float32, and keep the dtypes that the code sees.

That is done where the CPU is slow or lacks the operation. `autocast` lowers nothing, but still
raises to float32 what it would on CUDA, and lets precisions be mixed.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.backends.cuda import enable_math_sdp, math_sdp_enabled
from torch.utils._pytree import tree_leaves, tree_map_only

from gpupickle.backends.torch.redirect.devices import gpu, has_cuda, name_of, named, with_arguments
from gpupickle.backends.torch.redirect.transfers import uses_pretended_gpu
from gpupickle.patching import caller
from gpupickle.redirecting.patcher import RedirectPatcher

Function = Callable[..., Any]

_HALVES = {torch.float16, torch.bfloat16}
_LACKING = re.compile(r"(not implemented for '|Unsupported dtype )(Half|BFloat16)")
_NO_ATTENTION = re.compile("No viable backend|No available kernel")
_PIECE = 1 << 19  # elements of a weight that are widened at once, and so stay in the cache


def install(patcher: RedirectPatcher) -> None:
    patcher.wrap(torch.autocast, "__init__", _init_autocast)
    patcher.wrap(torch.amp.autocast_mode, "_cast", _cast)
    patcher.wrap(torch.utils.checkpoint, "_infer_device_type", _device_to_checkpoint)
    patcher.wrap(torch.amp.GradScaler, "__init__", _init_scaler)


# The rule


def _in_float32(function: Function, args: Any, options: Any, dtype: Any = None) -> Any:
    """Call a function with its half tensors widened. With a `dtype`, narrow the result to it."""
    wide_args, wide_options = tree_map_only(torch.Tensor, widened, (args, options))
    result = function(*wide_args, **wide_options)
    if options.get("out") is not None:
        return options["out"].resize_(result.shape).copy_(result)
    if _is_in_place(function):
        return args[0] if wide_args[0] is args[0] else args[0].copy_(wide_args[0])
    if dtype is None:
        return result
    return tree_map_only(torch.Tensor, functools.partial(_narrowed, dtype), result)


def widened(tensor: Any) -> Any:
    """A tensor in float32, if it is in half precision."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


def _narrowed(dtype: Any, tensor: Any) -> Any:
    return tensor.to(dtype) if tensor.dtype is torch.float32 else tensor


def _is_in_place(function: Function) -> bool:
    name = getattr(function, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _float_dtypes(args: Any, options: Any) -> set[Any]:
    tensors = filter(torch.is_tensor, tree_leaves((args, options)))
    return {tensor.dtype for tensor in tensors if tensor.is_floating_point()}


def _in_autocast() -> bool:
    """Whether CUDA's autocast is on, which acts on no tensor that is here."""
    return torch.is_autocast_enabled() and not has_cuda()


# Where it applies


def call(function: Function, /, *args: Any, **options: Any) -> Any:
    try:
        return function(*args, **options)
    except RuntimeError as error:
        return call_again(error, function, args, options)


def call_again(error: RuntimeError, function: Function, args: Any, options: Any) -> Any:
    """Retry what the CPU lacks in half precision, what autocast lets mix, or else raise.

    So too attention that was left with only the backends of a GPU.
    """
    if _NO_ATTENTION.search(str(error)) and not (math_sdp_enabled() or has_cuda()):
        enable_math_sdp(True)  # which was switched off outside any scope, and now stays on
        return call(function, *args, **options)
    dtypes = _float_dtypes(args, options)
    half = next(iter(dtypes & _HALVES), None)
    has_one_output = not isinstance(options.get("out"), tuple | list)
    if _is_in_place(function):
        has_one_output = bool(args) and torch.is_tensor(args[0])
    if half and has_one_output and function not in _NOT_TWICE:
        if _LACKING.search(str(error)):
            return _in_float32(function, args, options, half)
        # One that was made outside any scope, as a decorator is, has been switched off by torch.
        torch.autocast_increment_nesting()
        if torch.autocast_decrement_nesting() and len(dtypes) > 1 and not has_cuda():
            return _in_float32(function, args, options)
    raise error


def _slow(function: Function, /, *args: Any, **options: Any) -> Any:
    """What the CPU does several times as fast in float32."""
    for arg in args[:2]:  # the first may be an equation, or a number
        if getattr(arg, "dtype", None) in _HALVES:
            if arg.is_cpu and len(_float_dtypes(args, options)) == 1:
                return _in_float32(function, args, options, arg.dtype)
            break
    return call(function, *args, **options)


def _linear(function: Function, /, *args: Any, **options: Any) -> Any:
    is_matrix = len(args) > 1 and _is_plain(args[1]) and args[1].ndim == 2
    if is_matrix and not options and _is_large(args[0], args[1].T, *args[2:]):
        return _product(args[0], args[1].T, *args[2:])
    return _slow(function, *args, **options)


def _addmm(function: Function, /, *args: Any, **options: Any) -> Any:
    if len(args) == 3 and not options and _is_large(*args[1:], args[0]):
        return _product(*args[1:], args[0])
    return _slow(function, *args, **options)


def _matmul(function: Function, /, *args: Any, **options: Any) -> Any:
    if len(args) == 2 and not options and _is_large(*args):
        return _product(*args)
    return _slow(function, *args, **options)


def _is_large(x: Any, weight: Any, bias: Any = None) -> bool:
    """Whether a product is in half precision, with a large matrix, and needs no gradient."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if not all(map(_is_plain, tensors)):
        return False
    fits = weight.ndim == 2 and weight.numel() > _PIECE and x.shape[-1:] == weight.shape[:1]
    return bool(fits and x.dtype in _HALVES and all(each.dtype is x.dtype for each in tensors))


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and not (tensor.requires_grad and torch.is_grad_enabled())


def _product(x: Any, weight: Any, bias: Any = None) -> Any:
    """``x @ weight + bias``. To widen the whole weight at once would take most of the time."""
    wide = x.float()
    if weight.stride(0) == 1:
        pieces = _widened_pieces(weight.T)
        result = torch.cat([wide @ piece.T for piece in pieces], -1)
    else:
        result, done = wide.new_zeros(*x.shape[:-1], weight.shape[1]), 0
        for piece in _widened_pieces(weight):
            result += wide[..., done : (done := done + len(piece))] @ piece
    return (result if bias is None else result + bias).to(weight.dtype)


def _widened_pieces(matrix: Any) -> Iterator[Any]:
    """A matrix in float32, some rows at a time. Each piece takes the memory of the last."""
    pieces = matrix.split(max(1, _PIECE // matrix.shape[1]))
    room = torch.empty_like(pieces[0], dtype=torch.float32)
    return (room[: len(piece)].copy_(piece) for piece in pieces)


def _raised(otherwise: Function, function: Function, /, *args: Any, **options: Any) -> Any:
    """What CUDA's autocast runs in float32."""
    if _in_autocast() and options.get("out") is None:
        args, options = tree_map_only(torch.Tensor, widened, (args, options))
    return otherwise(function, *args, **options)


_NOT_TWICE = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_POWERS = "pow __pow__ __rpow__"
_SLOW = """
    bmm baddbmm addbmm mv addmv einsum tensordot bilinear __rmatmul__
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    scaled_dot_product_attention multi_head_attention_forward
    _native_multi_head_attention _transformer_encoder_layer_fwd
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
"""
# Those of ATen/autocast_mode.h, and torch's functions in Python that end in one of them.
_RAISED = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal __rtruediv__ __rdiv__
    rsqrt square softplus softmax softmin log_softmax logsumexp sum prod cumsum cumprod
    norm vector_norm matrix_norm normalize renorm dist pdist cdist cosine_similarity
    layer_norm group_norm rms_norm interpolate
    cross_entropy nll_loss poisson_nll_loss kl_div binary_cross_entropy_with_logits
    l1_loss smooth_l1_loss huber_loss mse_loss cosine_embedding_loss hinge_embedding_loss
    margin_ranking_loss multilabel_margin_loss multi_margin_loss soft_margin_loss
    triplet_margin_loss
"""
HANDLERS: dict[Any, Function] = {
    **dict.fromkeys(named(_SLOW), _slow),
    **dict.fromkeys(named("linear"), _linear),
    **dict.fromkeys(named("addmm"), _addmm),
    **dict.fromkeys(named("mm matmul __matmul__"), _matmul),
    **dict.fromkeys(named(_RAISED), functools.partial(_raised, call)),
    **dict.fromkeys(named(_POWERS), functools.partial(_raised, _slow)),
}

# Mixed precision


def _init_autocast(original: Function, self: Any, device_type: Any, *args: Any, **kw: Any) -> None:
    """Switch on CUDA's autocast for any absent GPU's. torch itself would refuse, with a warning."""
    if not _is_for_an_absent_gpu(device_type):
        original(self, device_type, *args, **kw)
        return
    settings = {
        "enabled": True,
        **dict(zip(("dtype", "enabled", "cache_enabled"), args, strict=False)),
        **kw,
    }
    original(self, "cuda", **{**settings, "enabled": False})
    self._enabled = settings["enabled"]


def _is_for_an_absent_gpu(kind: Any) -> bool:
    if name_of(kind):
        return bool(gpu(kind).type != torch.device(kind).type)
    # As in `autocast(x.device.type)`. torch's own code means the CPU when it says so.
    return kind == "cpu" and uses_pretended_gpu() and not caller().startswith("torch.")


def _cast(original: Function, value: Any, device_type: str, dtype: Any) -> Any:
    """For `custom_fwd`, which casts the inputs that are on its kind of device."""
    return original(value, gpu(device_type).type, dtype)


def _device_to_checkpoint(original: Function, *args: Any) -> Any:
    """`checkpoint` runs its function again under the autocast of this kind of device."""
    return "cuda" if _in_autocast() else original(*args)


@with_arguments
def _init_scaler(arguments: dict[str, Any]) -> None:
    arguments["device"] = gpu(arguments["device"]).type
