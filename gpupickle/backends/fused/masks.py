"""xformers' masks, each with the real one's attributes, and what any of them lets a query see."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gpupickle.backends.fused.attention import ALL, CAUSAL, Band
from gpupickle.backends.fused.modules import refuse
from gpupickle.backends.fused.saved import Named

_FROM_BOTTOM = Band(right=0)
# By the name of a mask's class, so that this serves the real ones too. A mask with a
# `_window_size` also hides all but that many of the latest keys.
_BANDS = {
    "LowerTriangularMask": CAUSAL,
    "LowerTriangularMaskWithTensorBias": CAUSAL,
    "LowerTriangularFromBottomRightMask": _FROM_BOTTOM,
    "LowerTriangularFromBottomRightLocalAttentionMask": _FROM_BOTTOM,
    "BlockDiagonalMask": ALL,
    "BlockDiagonalCausalMask": CAUSAL,
    "BlockDiagonalCausalFromBottomRightMask": _FROM_BOTTOM,
    "BlockDiagonalCausalLocalAttentionMask": CAUSAL,
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask": _FROM_BOTTOM,
    "BlockDiagonalPaddedKeysMask": ALL,
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": _FROM_BOTTOM,
}


def meaning_of(mask: Any) -> tuple[Band, Any]:
    """The band of any `attn_bias`, within each of its blocks, and the tensor that it adds."""
    name = type(mask).__name__
    if name == "LocalAttentionFromBottomRightMask":
        return Band(mask.window_left, mask.window_right), None
    if name not in _BANDS:
        is_plain = mask is None or (torch.is_tensor(mask) and not hasattr(mask, "materialize"))
        refuse("memory_efficient_attention", **{f"a {name} as attn_bias": not is_plain})
        return ALL, mask
    band = _BANDS[name]._replace(left=getattr(mask, "_window_size", 0) - 1)
    if name != "LowerTriangularMaskWithTensorBias":
        return band, None
    return band, mask._bias if hasattr(mask, "_bias") else mask._subtensor  # by the release


def blocks_of(mask: Any, queries: int, keys: int) -> list[tuple[slice, slice]]:
    """The queries and the keys of each block. Decoders change a mask's tensors, so those count."""
    if not hasattr(mask, "q_seqinfo"):
        return [(slice(0, queries), slice(0, keys))]
    of_q, of_k = mask.q_seqinfo.seqstart.tolist(), mask.k_seqinfo.seqstart.tolist()
    ends = of_k[1:]
    if hasattr(mask.k_seqinfo, "seqlen"):
        ends = [a + b for a, b in zip(of_k, mask.k_seqinfo.seqlen.tolist(), strict=False)]
    if of_q[-1] != queries or ends[-1] > keys:
        raise ValueError(
            f"the mask is for {of_q[-1]} queries and {of_k[-1]} keys, not {queries} and {keys}"
        )
    return list(zip(map(slice, of_q, of_q[1:]), map(slice, of_k, ends), strict=True))


class AttentionBias(metaclass=Named):
    def materialize(self, shape: Any, dtype: Any = torch.float32, device: Any = "cpu") -> Any:
        band, added = meaning_of(self)
        whole = torch.full(shape[-2:], -math.inf, dtype=dtype, device=device)
        for block in blocks_of(self, *shape[-2:]):
            queries, keys = whole[block].shape
            whole[block] = band.bias(band.distances(range(queries), queries, keys, device))
        return whole.expand(shape) if added is None else whole.expand(shape) + added

    def to(self, device: Any) -> Any:
        """Its tensors are only ever read as lists, so they may be anywhere."""
        return self


class LowerTriangularMask(AttentionBias):
    """Some releases make it a kind of tensor, and others do not. A call makes it in either."""

    def __init__(self, device: Any = None) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        added = meaning_of(self)[1]
        return type(self), () if added is None else (added,)

    def add_bias(self, bias: Any) -> Any:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Any) -> None:
        self._bias = bias

    def to(self, device: Any) -> Any:
        return type(self)(meaning_of(self)[1].to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    def make_local_attention(self, window_size: int) -> Any:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


def _check_window(size: int) -> None:
    if size <= 0:
        raise ValueError(f"window_size must be above 0, not {size}")


@dataclasses.dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int

    def __post_init__(self) -> None:
        _check_window(self._window_size)


@dataclasses.dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        if min(self.window_left, self.window_right) < 0:
            raise ValueError("window_left and window_right must not be negative")


# Sequences that lie end to end


@dataclasses.dataclass
class _SeqLenInfo(metaclass=Named):
    seqstart: Any
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    def intervals(self) -> Iterable[tuple[int, int]]:
        return itertools.pairwise(self.seqstart_py)

    def split(self, x: Any, batch_sizes: Sequence[int] | None = None) -> list[Any]:
        sizes = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        ends = [self.seqstart_py[n] for n in itertools.accumulate(sizes, initial=0)]
        pieces = x.split([end - start for start, end in itertools.pairwise(ends)], 1)
        return [each.reshape(n, -1, *x.shape[2:]) for n, each in zip(sizes, pieces, strict=True)]


@dataclasses.dataclass
class _PaddedSeqLenInfo(_SeqLenInfo):
    seqlen: Any
    seqlen_py: Sequence[int]
    padding: int

    def intervals(self) -> Iterable[tuple[int, int]]:
        return ((a, a + b) for a, b in zip(self.seqstart_py, self.seqlen_py, strict=False))


def _sequences(lengths: Sequence[int], device: Any, padding: int | None = None) -> Any:
    """With a `padding`, each sequence has that much room."""
    rooms = lengths if padding is None else [padding] * len(lengths)
    starts = list(itertools.accumulate(rooms, initial=0))
    fields = torch.tensor(starts, device=device).int(), max(lengths), min(lengths), starts
    if padding is None:
        return _SeqLenInfo(*fields)
    if max(lengths) > padding:
        raise ValueError(f"a sequence of {max(lengths)} keys is longer than kv_padding={padding}")
    return _PaddedSeqLenInfo(*fields, torch.tensor(lengths, device=device).int(), lengths, padding)


def _lengths(tensors: Sequence[Any]) -> list[int]:
    return [each.shape[1] for each in tensors for _ in range(len(each))]


def _end_to_end(tensors: Sequence[Any]) -> Any:
    return torch.cat([each.flatten(0, 1) for each in tensors])[None]


@dataclasses.dataclass
class BlockDiagonalMask(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(cls, q_seqlen: Any, kv_seqlen: Any = None, *, device: Any = None) -> Any:
        of_q = _sequences(q_seqlen, device)
        is_same = kv_seqlen is None or kv_seqlen == q_seqlen
        return cls(of_q, of_q if is_same else _sequences(kv_seqlen, device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Any]) -> Any:
        mask = cls.from_seqlens(_lengths(tensors))
        mask._batch_sizes = list(map(len, tensors))
        return mask, _end_to_end(tensors)

    @classmethod
    def from_tensor_lists_qkv(cls, tensors_q: Any, tensors_k: Any, tensors_v: Any = None) -> Any:
        mask = cls.from_seqlens(_lengths(tensors_q), _lengths(tensors_k))
        mask._batch_sizes = list(map(len, tensors_q))
        return mask, *(each and _end_to_end(each) for each in (tensors_q, tensors_k, tensors_v))

    def split_queries(self, tensor: Any) -> list[Any]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Any) -> list[Any]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def _as(self, kind: type, *window_size: int) -> Any:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, *window_size)

    def make_causal(self) -> Any:
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> Any:
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> Any:
        return self._as(BlockDiagonalCausalLocalAttentionMask, window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> Any:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    pass


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    pass


@dataclasses.dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def __post_init__(self) -> None:
        _check_window(self._window_size)


@dataclasses.dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0

    def __post_init__(self) -> None:
        _check_window(self._window_size)


@dataclasses.dataclass
class BlockDiagonalPaddedKeysMask(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Any,
        kv_padding: int,
        kv_seqlen: Any,
        causal_diagonal: Any = None,
        *,
        device: Any = None,
    ) -> Any:
        refuse(cls.__name__, causal_diagonal=causal_diagonal)
        return cls(_sequences(q_seqlen, device), _sequences(kv_seqlen, device, kv_padding))


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    causal_diagonal = None
