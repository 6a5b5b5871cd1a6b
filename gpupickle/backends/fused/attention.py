"""The one attention that every package's functions call."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from gpupickle.backends.torch.redirect.precision import widened

_ROWS = 512  # the queries that are taken at once, so that memory does not grow as the square


class Band(NamedTuple):
    """How far to each side of its own position a query sees. A negative number is no limit.

    The last query is at the position of the last key, unless the band is `from_top`.
    """

    left: int = -1
    right: int = -1
    from_top: bool = False

    def distances(self, rows: range, queries: int, keys: int, device: Any) -> Any:
        """From each of some queries to each key."""
        shift = 0 if self.from_top else keys - queries
        own = torch.arange(rows.start + shift, rows.stop + shift, device=device)
        return torch.arange(keys, device=device) - own[:, None]

    def bias(self, distances: Any) -> Any:
        """Nought for a key within the band, and minus infinity for the rest."""
        is_before = (distances < -self.left) & (self.left >= 0)
        is_after = (distances > self.right) & (self.right >= 0)
        return torch.where(is_before | is_after, -math.inf, 0.0)


ALL = Band()
CAUSAL = Band(right=0, from_top=True)


class Options(NamedTuple):
    band: Band = ALL
    scale: float | None = None
    dropout: float = 0.0
    softcap: float = 0.0  # the bound of a score, if it is above nought
    slopes: Any = None  # (heads) or (batch, heads): what a score loses for each step of distance
    bias: Any = None  # is added to the scores, which are (batch, heads, queries, keys)
    wants_sums: bool = False


def attend(q: Any, k: Any, v: Any, options: Options) -> tuple[Any, Any]:
    """Attention over tensors of (batch, position, head, feature), in at least float32.

    The keys may have fewer heads, each for a run of the queries'. A query that sees no key gives
    zeros. The second result is None, or the logsumexp of the scores: (batch, head, query).
    """
    _check(q, k, v)
    dtype, group = q.dtype, q.shape[2] // k.shape[2]
    q, k, v = (widened(x.transpose(1, 2)) for x in (q, k, v))
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if options.scale is None:
        options = options._replace(scale=q.shape[-1] ** -0.5)
    if (is_causal := _as_torch_has_it(q.shape[2], k.shape[2], options)) is not None:
        out, sums = _fused(q, k, v, options, is_causal=is_causal), None
    else:
        every = range(q.shape[2])
        runs = [every[start : start + _ROWS] for start in every[::_ROWS]] or [every]
        out, sums = _joined((_attend_rows(q, k, v, rows, options) for rows in runs), 2, 2)
    return out.transpose(1, 2).to(dtype).contiguous(), sums


def attend_each(
    sequences: Iterable[tuple[Any, Any, Any]], options: Options, *, packed: bool
) -> tuple[Any, Any]:
    """The same for sequences of several lengths, which have no batch dimension.

    The results are a batch, or if they are `packed`, one long sequence in a batch of one.
    """
    slopes = options.slopes
    is_for_each = slopes is not None and slopes.ndim == 2
    results = (
        attend(
            q[None], k[None], v[None], options._replace(slopes=slopes[n] if is_for_each else slopes)
        )
        for n, (q, k, v) in enumerate(sequences)
    )
    return _joined(results, 1, 2) if packed else _joined(results, 0, 0)


def _check(q: Any, k: Any, v: Any) -> None:
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]
    if not (fits and q.shape[::3] == k.shape[::3] and q.shape[2] % k.shape[2] == 0):
        raise ValueError(
            "attention takes tensors of (batch, position, head, feature), with one head of keys "
            f"and values for each group of the queries', not {[tuple(x.shape) for x in (q, k, v)]}"
        )


def _as_torch_has_it(queries: int, keys: int, options: Options) -> bool | None:
    """torch's `is_causal`, if that says all that the options do, and else None."""
    (left, right, from_top), added = options.band, (options.slopes, options.bias)
    if options.softcap > 0 or options.wants_sums or any(each is not None for each in added):
        return None
    if left >= 0 or not keys:
        return None
    if right < 0 or (queries == 1 and not from_top):
        return False
    return True if right == 0 and (from_top or queries == keys) else None


def _fused(q: Any, k: Any, v: Any, options: Options, **mask: Any) -> Any:
    return functional.scaled_dot_product_attention(
        q, k, v, dropout_p=options.dropout, scale=options.scale, **mask
    )


def _attend_rows(q: Any, k: Any, v: Any, rows: range, options: Options) -> tuple[Any, Any]:
    distances = options.band.distances(rows, q.shape[2], k.shape[2], q.device)
    q, bias = q[:, :, rows.start : rows.stop], options.band.bias(distances).to(q.dtype)
    if options.slopes is not None:
        bias = bias - options.slopes.to(q.dtype)[..., None, None] * distances.abs()
    if options.bias is not None:
        bias = bias + options.bias[..., rows.start : rows.stop, :].to(q.dtype)
    is_blind = bias.isneginf().all(-1, keepdim=True)
    bias = bias.masked_fill(is_blind, 0)  # or the softmax, and every gradient, would be NaN
    if not (options.softcap > 0 or options.wants_sums) and k.shape[2]:
        bias = bias.clamp(min=torch.finfo(q.dtype).min)  # torch 2.4 makes NaN of many hidden keys
        return _fused(q, k, v, options, attn_mask=bias).masked_fill(is_blind, 0), None
    scores = q @ k.mT * options.scale
    if options.softcap > 0:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores + bias
    out = functional.dropout(scores.softmax(-1), options.dropout) @ v
    sums = scores.logsumexp(-1).masked_fill(is_blind[..., 0], math.inf)  # as flash-attn has it
    return out.masked_fill(is_blind, 0), sums if options.wants_sums else None


def _joined(results: Iterable[tuple[Any, Any]], dim: int, dim_of_sums: int) -> tuple[Any, Any]:
    outs, sums = zip(*results, strict=True)
    return torch.cat(outs, dim), None if sums[0] is None else torch.cat(sums, dim_of_sums)
