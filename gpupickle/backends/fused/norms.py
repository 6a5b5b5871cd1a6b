"""The three packages' layer norms and RMS norms, each with the real one's attributes."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from gpupickle.backends.fused.modules import refuse
from gpupickle.backends.fused.saved import Named
from gpupickle.backends.torch.redirect.precision import widened


def _norm(x: Any, weight: Any, bias: Any, eps: float, is_rms: bool, shape: Any = None) -> Any:
    """The result is in at least float32, for the caller to round once."""
    x, shape = widened(x), tuple(shape or x.shape[-1:])
    out = (
        functional.rms_norm(x, shape, eps=eps)
        if is_rms
        else functional.layer_norm(x, shape, eps=eps)
    )
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


def _add_weights(layer: Any, shape: Any, *, has_bias: bool, **place: Any) -> None:
    layer.weight = nn.Parameter(torch.ones(shape, **place))
    layer.register_parameter(
        "bias", nn.Parameter(torch.zeros(shape, **place)) if has_bias else None
    )


class _Norm(nn.Module, metaclass=Named):
    def reset_parameters(self) -> None:
        is_offset = vars(self).get("zero_centered_weight")
        for name, values in self.named_parameters(recurse=False):
            nn.init.constant_(values, name == "weight" and not is_offset)


# apex. `memory_efficient` only says what its kernels keep for the gradient.


def fused_layer_norm_affine(
    input: Any,
    weight: Any,
    bias: Any,
    normalized_shape: Any,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Any:
    return _norm(input, weight, bias, eps, False, normalized_shape).to(input.dtype)


def fused_rms_norm_affine(
    input: Any,
    weight: Any,
    normalized_shape: Any,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Any:
    return _norm(input, weight, None, eps, True, normalized_shape).to(input.dtype)


def fused_layer_norm(input: Any, *args: Any, **kwargs: Any) -> Any:
    return fused_layer_norm_affine(input, None, None, *args, **kwargs)


def fused_rms_norm(input: Any, *args: Any, **kwargs: Any) -> Any:
    return fused_rms_norm_affine(input, None, *args, **kwargs)


class FusedLayerNorm(_Norm):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        self.normalized_shape = torch.empty(normalized_shape, device="meta").shape
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.memory_efficient = memory_efficient
        for name, make in ("weight", torch.ones), ("bias", torch.zeros):
            values = nn.Parameter(make(normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, values)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """As the real one can, this can be scripted."""
        shape, weight, bias = self.normalized_shape, self.weight, self.bias
        if torch.jit.is_scripting():
            return functional.layer_norm(input, shape, weight, bias, self.eps)
        return fused_layer_norm_affine(input, weight, bias, shape, self.eps)


class FusedRMSNorm(_Norm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        FusedLayerNorm.__init__(self, *args, **kwargs)
        del self.bias

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_scripting():
            return functional.rms_norm(input, self.normalized_shape, self.weight, self.eps)
        return fused_rms_norm_affine(input, self.weight, self.normalized_shape, self.eps)


class MixedFusedLayerNorm(FusedLayerNorm):
    """The mixed ones give the dtype of their weights, and not that of the input."""

    def forward(self, input: Any) -> Any:
        return FusedLayerNorm.forward(self, widened(input)).to(self.weight.dtype)


class MixedFusedRMSNorm(FusedRMSNorm):
    def forward(self, input: Any) -> Any:
        return FusedRMSNorm.forward(self, widened(input)).to(self.weight.dtype)


# flash-attn


def layer_norm_fn(
    x: Any,
    weight: Any,
    bias: Any,
    residual: Any = None,
    *,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Any = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    out_dtype: Any = None,
    **others: Any,
) -> Any:
    """Drop some of `x`, add the residual, and normalize. With `prenorm`, give the sum too."""
    refuse("layer_norm_fn", **others)
    total = widened(x) if rowscale is None else widened(x) * rowscale.reshape(*x.shape[:-1], 1)
    total = functional.dropout(total, dropout_p) if dropout_p else total
    dtype = torch.float32 if residual_in_fp32 else x.dtype
    if residual is not None:
        total, dtype = total + residual, residual.dtype
    weight = widened(weight) + 1 if zero_centered_weight else weight
    out = _norm(total, weight, bias, eps, is_rms_norm).to(out_dtype or x.dtype)
    return (out, total.to(dtype)) if prenorm else out


rms_norm_fn = functools.partial(layer_norm_fn, is_rms_norm=True)


def _dropout_add_norm(
    is_rms: bool,
    x0: Any,
    residual: Any,
    weight: Any,
    bias: Any,
    dropout_p: float,
    epsilon: float,
    rowscale: Any = None,
    layerscale: Any = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    return layer_norm_fn(
        x0 if layerscale is None else (x0 * layerscale).to(x0.dtype),
        weight,
        bias,
        residual,
        eps=epsilon,
        dropout_p=dropout_p,
        rowscale=rowscale,
        prenorm=prenorm,
        residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms,
        return_dropout_mask=return_dropout_mask,
    )


dropout_add_layer_norm = functools.partial(_dropout_add_norm, False)
dropout_add_rms_norm = functools.partial(_dropout_add_norm, True)


def layer_norm(x: Any, weight: Any, bias: Any, epsilon: float) -> Any:
    return layer_norm_fn(x, weight, bias, eps=epsilon)


def rms_norm(x: Any, weight: Any, epsilon: float) -> Any:
    return rms_norm_fn(x, weight, None, eps=epsilon)


class RMSNorm(_Norm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.eps = eps
        _add_weights(self, hidden_size, has_bias=False, device=device, dtype=dtype)

    def forward(self, x: Any) -> Any:
        return rms_norm(x, self.weight, self.eps)


class TritonRMSNorm(_Norm):
    zero_centered_weight = False  # which early releases lack

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = nn.Dropout(dropout_p) if dropout_p else None
        _add_weights(self, hidden_size, has_bias=False, device=device, dtype=dtype)
        self.reset_parameters()

    def forward(
        self, x: Any, residual: Any = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        return rms_norm_fn(
            x,
            self.weight,
            self.bias,
            residual,
            eps=self.eps,
            dropout_p=self.drop.p if self.drop and self.training else 0.0,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
            zero_centered_weight=self.zero_centered_weight,
        )


class _DropoutAddNorm(_Norm):
    _is_rms: bool

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        _add_weights(self, hidden_size, has_bias=not self._is_rms, device=device, dtype=dtype)

    def forward(self, x0: Any, residual: Any = None) -> Any:
        given = x0, residual, self.weight, self.bias, self.p * self.training, self.eps
        return _dropout_add_norm(
            self._is_rms, *given, None, None, self.prenorm, self.residual_in_fp32
        )


class DropoutAddLayerNorm(_DropoutAddNorm):
    _is_rms = False


class DropoutAddRMSNorm(_DropoutAddNorm):
    _is_rms = True


# xformers


def xformers_rms_norm(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    return rms_norm(x, weight, eps)


def rms_norm_add(x: Any, y: Any, weight: Any, eps: float = 1e-6) -> Any:
    return rms_norm(x.add_(y), weight, eps)


class XformersRMSNorm(_Norm):
    def __init__(self, dim: int, include_weight: bool = True, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim)) if include_weight else None

    def forward(self, x: Any) -> Any:
        return rms_norm(x, self.weight, self.eps)

    def increment_and_forward_(self, x: Any, y: Any) -> Any:
        return rms_norm_add(x, y, self.weight, self.eps)
