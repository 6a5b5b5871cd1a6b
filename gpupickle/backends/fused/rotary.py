"""flash-attn's rotary embedding, which turns pairs of features by an angle for each position."""

from typing import Any

import torch

from gpupickle.backends.fused.modules import refuse
from gpupickle.backends.fused.saved import Named


def rotate_half(x: Any, interleaved: bool = False) -> Any:
    """Turn each pair by a right angle. Its two are neighbours, or else one from each half."""
    dim, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = x.unflatten(-1, shape).unbind(dim)
    return torch.stack((-second, first), dim).flatten(-2)


def apply_rotary_emb_torch(x: Any, cos: Any, sin: Any, interleaved: bool = False) -> Any:
    """The tables have a row for each position of `x`, and a column for each pair that turns."""
    cos, sin = (
        torch.stack((each, each), -1 if interleaved else -2).flatten(-2).unsqueeze(-2)
        for each in (cos, sin)
    )
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat((turning * cos + rotate_half(turning, interleaved) * sin, rest), -1)


def rotated(x: Any, positions: Any, cos: Any, sin: Any, interleaved: bool) -> Any:
    cos, sin = cos[positions].float(), sin[positions].float()
    return apply_rotary_emb_torch(x, cos, sin, interleaved).to(x.dtype)


def apply_rotary_emb(
    x: Any,
    cos: Any,
    sin: Any,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Any = 0,
    cu_seqlens: Any = None,
    max_seqlen: int | None = None,
) -> Any:
    offsets = torch.as_tensor(seqlen_offsets, device=x.device)
    if cu_seqlens is None:
        positions = torch.arange(x.shape[1], device=x.device) + offsets.reshape(-1, 1)
    else:
        shifts = (offsets - cu_seqlens[:-1]).repeat_interleave(cu_seqlens.diff())
        positions = torch.arange(len(x), device=x.device) + shifts
    out = rotated(x, positions, cos, sin, interleaved)
    return x.copy_(out) if inplace else out


def apply_rotary_emb_qkv_(
    qkv: Any,
    cos: Any,
    sin: Any,
    cos_k: Any = None,
    sin_k: Any = None,
    interleaved: bool = False,
    seqlen_offsets: Any = 0,
    num_heads_q: int | None = None,
) -> Any:
    """The three are stacked, or with `num_heads_q`, their heads follow one another."""
    of_q: Any = 0
    of_k: Any = 1
    if qkv.ndim == 4:
        if num_heads_q is None:
            raise ValueError("num_heads_q is needed where qkv has four dimensions")
        of_q, of_k = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    for_keys = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(qkv[:, :, of_q], cos, sin, interleaved, True, seqlen_offsets)
    apply_rotary_emb(qkv[:, :, of_k], *for_keys, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Any, cos: Any, sin: Any, interleaved: bool = False, seqlen_offsets: Any = 0
) -> Any:
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module, metaclass=Named):
    """With a `scale_base`, queries shrink and keys grow along the sequence, as XPos has it."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        scale = None if scale_base is None else (self._shares(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached = self._cos_k_cached = self._sin_k_cached = None

    def _shares(self, device: Any) -> Any:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Any:
        return 1 / self.base ** self._shares(device)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        refuse(
            "RotaryEmbedding",
            **{"pos_idx_in_fp32=False": not vars(self).get("pos_idx_in_fp32", True)},
        )
        known = self._cos_cached
        fits = known is not None and (known.device, known.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached:
            return
        is_exact = self.inv_freq.dtype is torch.float32  # which `half()` spoils
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * (self.inv_freq if is_exact else self._compute_inv_freq(device))
        tables, scale = (angles.cos(), angles.sin()), 1
        if self.scale is not None:
            scale = self.scale ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((each / scale).to(dtype) for each in tables)
        self._cos_cached, self._sin_cached = ((each * scale).to(dtype) for each in tables)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Any,
        kv: Any = None,
        seqlen_offset: Any = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """With `kv`, the first argument is the queries alone. All are turned in place."""
        longest = max_seqlen or qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        self._update_cos_sin_cache(longest, qkv.device, qkv.dtype)
        for_q: tuple[Any, Any] = self._cos_cached, self._sin_cached
        for_k: tuple[Any, Any] = self._cos_k_cached, self._sin_k_cached
        for_k = for_q if self.scale is None else for_k
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q
            )
        return (
            apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset),
        )
