"""xformers' attention, and the small operations that models use with it.

`op` only chooses among its kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from gpupickle.backends.fused.attention import Options, attend, attend_each
from gpupickle.backends.fused.masks import blocks_of, meaning_of
from gpupickle.backends.fused.saved import Named

ANY_KERNEL = None, None  # an `op`: the kernels for the result and for the gradient


def memory_efficient_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: Any = None,
) -> Any:
    """Between position and feature the tensors have nothing, or heads, or groups and heads."""
    inputs = query, key, value
    if not 3 <= query.ndim <= 5 or any(x.shape[2:-1] != query.shape[2:-1] for x in inputs):
        raise ValueError(
            "query, key and value must have 3 to 5 dimensions and the same heads, not "
            f"{[tuple(x.shape) for x in inputs]}"
        )
    q, k, v = (x[:, :, None] if x.ndim == 3 else x.flatten(2, -2) for x in inputs)
    q = q if output_dtype is None else q.to(torch.promote_types(q.dtype, output_dtype))
    band, added = meaning_of(attn_bias)
    if added is not None:
        if not added.is_floating_point():
            raise ValueError(f"attn_bias is added to the scores, so it cannot be {added.dtype}")
        scores = len(q), *query.shape[2:-1], q.shape[1], k.shape[1]
        added = added.expand(scores).reshape(len(q), q.shape[2], *scores[-2:])
    options = Options(band, scale, p, bias=added)
    if not hasattr(attn_bias, "q_seqinfo"):
        out, _ = attend(q, k, v, options)
    elif len(q) == 1:
        blocks = blocks_of(attn_bias, q.shape[1], k.shape[1])
        sequences = ((q[0, rows], k[0, keys], v[0, keys]) for rows, keys in blocks)
        out, _ = attend_each(sequences, options, packed=True)
    else:
        raise ValueError("with a block-diagonal mask, the sequences lie end to end in a batch of 1")
    return out.reshape(*query.shape[:-1], value.shape[-1]).to(output_dtype or query.dtype)


def memory_efficient_attention_forward(*args: Any, **kwargs: Any) -> Any:
    return memory_efficient_attention(*args, **kwargs).detach()


def unbind(x: Any, dim: int) -> Any:
    return x.unbind(dim)


def index_select_cat(sources: Sequence[Any], indices: Sequence[Any]) -> Any:
    pairs = zip(sources, indices, strict=True)
    return torch.cat([rows.index_select(0, index).flatten() for rows, index in pairs])


def scaled_index_add(
    input: Any, index: Any, source: Any, scaling: Any = None, alpha: float = 1.0
) -> Any:
    source = source if scaling is None else source * scaling
    return input.index_add_(0, index, source.to(input.dtype), alpha=alpha)


def swiglu(x: Any, w1: Any, b1: Any, w2: Any, b2: Any, w3: Any, b3: Any, *, op: Any = None) -> Any:
    gate, values = functional.linear(x, w1, b1), functional.linear(x, w2, b2)
    return functional.linear(functional.silu(gate) * values, w3, b3)


class SwiGLU(nn.Module, metaclass=Named):
    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features or in_features
        self.hidden_features = hidden = hidden_features or in_features
        self.w12 = nn.Linear(in_features, 2 * hidden, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1, self.w2 = (nn.Linear(in_features, hidden, bias) for _ in range(2))
        self.w3, self.op = nn.Linear(hidden, self.out_features, bias), None

    def forward(self, x: Any) -> Any:
        gate, values = (self.w1(x), self.w2(x)) if self.w12 is None else self.w12(x).chunk(2, -1)
        return self.w3(functional.silu(gate) * values)
