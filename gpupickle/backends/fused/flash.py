"""flash-attn's attention functions.

`deterministic`, `num_splits` and the longest lengths only say how its kernels share out the work.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from gpupickle.backends.fused.attention import ALL, CAUSAL, Band, Options, attend, attend_each
from gpupickle.backends.fused.modules import refuse
from gpupickle.backends.fused.rotary import apply_rotary_emb, rotated


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    band = _band(causal, window_size)
    options = Options(
        band, softmax_scale, dropout_p, softcap, alibi_slopes, None, return_attn_probs
    )
    return _result(*attend(q, k, v, options), options)


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:
    band = _band(causal, window_size)
    options = Options(
        band, softmax_scale, dropout_p, softcap, alibi_slopes, None, return_attn_probs
    )
    return _result(*_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, options, block_table), options)


def flash_attn_unpadded_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    """That of version 1, whose causal mask begins at the first key."""
    refuse("flash_attn_unpadded_func", return_attn_probs=return_attn_probs)
    options = Options(CAUSAL if causal else ALL, softmax_scale, dropout_p)
    return _packed(q, k, v, cu_seqlens_q, cu_seqlens_k, options)[0]


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write any new keys and values into the cache, and attend to all that it then has."""
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k, v and cache_seqlens are all needed to add to the cache")
    if rotary_cos is not None and k is None:
        raise ValueError("rotary_cos and rotary_sin apply only along with new k and v")
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError("a cache with a block_table takes no cache_batch_idx")
    band, new = _band(causal, window_size), 0 if k is None else k.shape[1]
    room = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    lengths = _for_each(q, room if cache_seqlens is None else cache_seqlens)
    if max(lengths) + new > room:
        raise ValueError(f"the cache holds {room} positions, and {max(lengths) + new} are needed")
    if rotary_cos is not None:
        table, at = (rotary_cos, rotary_sin), torch.tensor(lengths, device=q.device)
        k = apply_rotary_emb(k, *table, rotary_interleaved, seqlen_offsets=at)
        if band == ALL:  # then every query is taken to be at the first new position
            q = rotated(q, at[:, None], *table, rotary_interleaved)
        else:
            q = apply_rotary_emb(q, *table, rotary_interleaved, seqlen_offsets=at)
    rows = range(len(q)) if cache_batch_idx is None else _for_each(q, cache_batch_idx)
    starts = _for_each(q, 0 if cache_leftpad is None else cache_leftpad)

    def sequences() -> Iterator[tuple[Any, Any, Any]]:
        for n, (row, start, length) in enumerate(zip(rows, starts, lengths, strict=True)):
            if new:
                place = _place(k_cache, block_table, row, length, length + new)
                k_cache[place], v_cache[place] = (
                    k[n].detach().to(k_cache),
                    v[n].detach().to(v_cache),
                )
            place = _place(k_cache, block_table, row, start, length + new)
            yield q[n], k_cache[place], v_cache[place]

    options = Options(band, softmax_scale, 0.0, softcap, alibi_slopes, None, return_softmax_lse)
    out, sums = attend_each(sequences(), options, packed=False)
    return (out, sums) if return_softmax_lse else out


# The same functions for queries, keys and values that are stacked in one tensor


def flash_attn_qkvpacked_func(qkv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(*qkv.unbind(2), *args, **kwargs)


def flash_attn_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, *kv.unbind(2), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Any, cu_seqlens: Any, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    (q, k, v), lengths = qkv.unbind(1), (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_varlen_func(q, *kv.unbind(1), *args, **kwargs)


def flash_attn_unpadded_qkvpacked_func(
    qkv: Any, cu_seqlens: Any, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    (q, k, v), lengths = qkv.unbind(1), (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_unpadded_func(q, k, v, *lengths, *args, **kwargs)


def flash_attn_unpadded_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_unpadded_func(q, *kv.unbind(1), *args, **kwargs)


# What they share


def _band(causal: bool, window_size: Any) -> Band:
    left, right = window_size
    return Band(int(left), 0 if causal else int(right))


def _result(out: Any, sums: Any, options: Options) -> Any:
    """The third result is the pattern of the dropout, and is empty if there is none."""
    if not options.wants_sums:
        return out
    refuse("flash-attn's dropout", return_attn_probs=options.dropout > 0)
    return out, sums, out.new_empty(0)


def _packed(
    q: Any, k: Any, v: Any, ends_q: Any, ends_k: Any, options: Options, block_table: Any = None
) -> tuple[Any, Any]:
    """Attend within each of the sequences that lie end to end in the tensors."""
    ends_q, ends_k = ends_q.tolist(), ends_k.tolist()
    fits = ends_q[-1] <= len(q) and (block_table is not None or ends_k[-1] <= len(k))
    if not fits or len(ends_q) != len(ends_k) or ends_q[0] or ends_q != sorted(ends_q):
        raise ValueError("cu_seqlens must rise from 0 to at most the number of tokens")

    def sequences() -> Iterator[tuple[Any, Any, Any]]:
        spans = zip(itertools.pairwise(ends_q), itertools.pairwise(ends_k), strict=True)
        for n, (queries, (start, end)) in enumerate(spans):
            is_paged = block_table is not None
            keys = _place(k, block_table, n, 0, end - start) if is_paged else slice(start, end)
            yield q[slice(*queries)], k[keys], v[keys]

    out, sums = attend_each(sequences(), options, packed=True)
    spare, pad = len(q) - ends_q[-1], torch.nn.functional.pad  # the tokens of no sequence
    return pad(out[0], (0, 0, 0, 0, 0, spare)), None if sums is None else pad(sums[0], (0, spare))


def _place(cache: Any, block_table: Any, row: int, start: int, end: int) -> tuple[Any, Any]:
    """The index of some positions of one sequence, in a cache that may be in pages."""
    if block_table is None:
        return row, slice(start, end)
    positions, size = torch.arange(start, end, device=block_table.device), cache.shape[1]
    return block_table[row, positions // size].long(), positions % size


def _for_each(batch: Any, numbers: Any) -> list[int]:
    found: list[int] = torch.as_tensor(numbers).expand(len(batch)).tolist()
    return found
