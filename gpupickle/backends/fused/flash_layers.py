"""flash-attn's layers. Each has the real one's attributes, so either can load the other's state.

A method of a layer that is patched in the real package may use nothing but those attributes.
"""

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gpupickle.backends.fused import flash, padding
from gpupickle.backends.fused.attention import ALL, CAUSAL, Band, Options, attend
from gpupickle.backends.fused.modules import refuse
from gpupickle.backends.fused.rotary import RotaryEmbedding
from gpupickle.backends.fused.saved import Named

_NO_WINDOW = -1, -1
_HIDDEN = -10000.0  # what the layers that use no kernel add to the score of a hidden key


class _Attention(nn.Module, metaclass=Named):
    def __init__(
        self, causal: bool = False, softmax_scale: Any = None, attention_dropout: float = 0.0
    ) -> None:
        nn.Module.__init__(self)
        self.causal, self.softmax_scale = causal, softmax_scale
        self.drop = nn.Dropout(attention_dropout)


def _init_flash(layer: Any, window_size: Any, alibi_slopes: Any, deterministic: bool) -> None:
    layer.window_size, layer.deterministic = window_size, deterministic
    layer.register_buffer("alibi_slopes", alibi_slopes, persistent=False)


def _settings(layer: Any, causal: bool | None) -> dict[str, Any]:
    """A layer from an early release has no window and no slopes."""
    return {
        "dropout_p": layer.drop.p * layer.training,
        "softmax_scale": layer.softmax_scale,
        "causal": layer.causal if causal is None else causal,
        "window_size": getattr(layer, "window_size", _NO_WINDOW),
        "alibi_slopes": getattr(layer, "alibi_slopes", None),
    }


class FlashSelfAttention(_Attention):
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: Any = None,
        attention_dropout: float = 0.0,
        window_size: Any = _NO_WINDOW,
        alibi_slopes: Any = None,
        deterministic: bool = False,
    ) -> None:
        _Attention.__init__(self, causal, softmax_scale, attention_dropout)
        _init_flash(self, window_size, alibi_slopes, deterministic)

    def forward(
        self, qkv: Any, causal: Any = None, cu_seqlens: Any = None, max_seqlen: Any = None
    ) -> Any:
        settings = _settings(self, causal)
        if cu_seqlens is None:
            return flash.flash_attn_qkvpacked_func(qkv, **settings)
        return flash.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, **settings)


class FlashCrossAttention(_Attention):
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: Any = None,
        attention_dropout: float = 0.0,
        alibi_slopes: Any = None,
        window_size: Any = _NO_WINDOW,
        deterministic: bool = False,
    ) -> None:
        _Attention.__init__(self, causal, softmax_scale, attention_dropout)
        _init_flash(self, window_size, alibi_slopes, deterministic)

    def forward(
        self,
        q: Any,
        kv: Any,
        causal: Any = None,
        cu_seqlens: Any = None,
        max_seqlen: Any = None,
        cu_seqlens_k: Any = None,
        max_seqlen_k: Any = None,
    ) -> Any:
        settings, lengths = _settings(self, causal), (cu_seqlens_k, max_seqlen, max_seqlen_k)
        if cu_seqlens is None:
            return flash.flash_attn_kvpacked_func(q, kv, **settings)
        return flash.flash_attn_varlen_kvpacked_func(q, kv, cu_seqlens, *lengths, **settings)


def _padded(layer: Any, q: Any, kv: Any, band: Band, is_seen: Any) -> Any:
    """Attention with a mask of (batch, queries or 1, keys), if there is one."""
    options = Options(band, layer.softmax_scale, layer.drop.p * layer.training)
    if is_seen is not None:
        bias = torch.where(is_seen, 0.0, _HIDDEN)[:, None].expand(-1, -1, q.shape[1], -1)
        options = options._replace(bias=bias)
    k, v = kv.unbind(2)
    return attend(q, k, v, options)[0]


class SelfAttention(_Attention):
    def forward(self, qkv: Any, causal: Any = None, key_padding_mask: Any = None) -> Any:
        band = CAUSAL if (self.causal if causal is None else causal) else ALL
        is_seen = None if key_padding_mask is None else key_padding_mask[:, None]
        return _padded(self, qkv[:, :, 0], qkv[:, :, 1:], band, is_seen)


class CrossAttention(_Attention):
    def forward(self, q: Any, kv: Any, causal: Any = None, key_padding_mask: Any = None) -> Any:
        causal = self.causal if causal is None else causal
        if key_padding_mask is None:
            return _padded(self, q, kv, Band(right=0) if causal else ALL, None)
        is_seen = key_padding_mask[:, None]
        if causal:  # the last query is at the last key that is not padding
            distances = ALL.distances(range(q.shape[1]), q.shape[1], kv.shape[1], q.device)
            is_seen = is_seen & (distances + (~is_seen).sum(-1, keepdim=True) <= 0)
        return _padded(self, q, kv, ALL, is_seen)


def _slopes(heads: int) -> list[float]:
    """ALiBi's: a geometric series for a power of two, and then every other term of the next."""
    whole = 1 << int(math.log2(heads))
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return [2 ** (-4 * step / whole) for step in steps]


class MHA(nn.Module, metaclass=Named):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        cross_attn: bool = False,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        dropout: float = 0.0,
        softmax_scale: Any = None,
        causal: bool = False,
        layer_idx: int | None = None,
        dwconv: bool = False,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_scale_base: float | None = None,
        rotary_emb_interleaved: bool = False,
        use_alibi: bool = False,
        window_size: Any = _NO_WINDOW,
        fused_bias_fc: bool = False,
        use_flash_attn: bool = False,
        return_residual: bool = False,
        checkpointing: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        refuse("MHA", dwconv=dwconv)
        if not use_flash_attn and (use_alibi or tuple(window_size) != _NO_WINDOW):
            raise ValueError("use_alibi and window_size need use_flash_attn")
        super().__init__()
        self.embed_dim, self.head_dim = embed_dim, embed_dim // num_heads
        self.num_heads, self.num_heads_kv = num_heads, num_heads_kv or num_heads
        self.cross_attn, self.causal, self.dwconv = cross_attn, causal, dwconv
        self.layer_idx, self.rotary_emb_dim = layer_idx, rotary_emb_dim
        self.use_flash_attn, self.checkpointing = use_flash_attn, checkpointing
        self.return_residual = return_residual
        if rotary_emb_dim:
            turns = rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base
            self.rotary_emb = RotaryEmbedding(rotary_emb_dim, *turns, device)
        of_kv = 2 * self.head_dim * self.num_heads_kv
        widths = {"Wq": embed_dim, "Wkv": of_kv} if cross_attn else {"Wqkv": embed_dim + of_kv}
        for name, width in widths.items():
            self.add_module(name, nn.Linear(embed_dim, width, qkv_proj_bias, device, dtype))
        kinds: Any = SelfAttention, CrossAttention
        more = {}
        if use_flash_attn:
            slopes = torch.tensor(_slopes(num_heads), device=device) if use_alibi else None
            kinds = FlashSelfAttention, FlashCrossAttention
            more = {"window_size": window_size, "alibi_slopes": slopes}
        inner = (kind(causal, softmax_scale, dropout, **more) for kind in kinds)
        self.inner_attn, self.inner_cross_attn = inner
        self.out_proj = nn.Linear(embed_dim, embed_dim, out_proj_bias, device, dtype)

    def forward(
        self,
        x: Any,
        x_kv: Any = None,
        key_padding_mask: Any = None,
        cu_seqlens: Any = None,
        max_seqlen: Any = None,
        mixer_subset: Any = None,
        inference_params: Any = None,
        **kwargs: Any,
    ) -> Any:
        refuse("MHA", dwconv=self.dwconv, inference_params=inference_params)
        given = {
            "key_padding_mask": key_padding_mask,
            "cu_seqlens": cu_seqlens,
            "max_seqlen": max_seqlen,
        }
        kwargs |= {name: value for name, value in given.items() if value is not None}
        if self.cross_attn:
            q = self.Wq(x if mixer_subset is None else x[:, mixer_subset])
            kv = self.Wkv(x if x_kv is None else x_kv)
        else:
            refuse("MHA without cross_attn", x_kv=x_kv, mixer_subset=mixer_subset)
            both = self.Wqkv(x)
            q, kv = both[..., : self.embed_dim], both[..., self.embed_dim :]
        q, kv = q.unflatten(-1, (-1, self.head_dim)), kv.unflatten(-1, (2, -1, self.head_dim))
        if self.rotary_emb_dim:
            refuse("MHA with a rotary embedding", cu_seqlens=cu_seqlens)
            q, kv = self.rotary_emb(q, kv)
        inner, inputs = self.inner_cross_attn, [q, kv]
        if not self.cross_attn and q.shape[-2] == kv.shape[-2]:
            inner, inputs = self.inner_attn, [torch.cat((q.unsqueeze(-3), kv), -3)]
        if self.checkpointing and self.training:
            context = checkpoint(inner, *inputs, use_reentrant=False, **kwargs)
        else:
            context = inner(*inputs, **kwargs)
        out = self.out_proj(context.flatten(-2))
        return (out, x) if self.return_residual else out


# Those of version 1


class FlashAttention(nn.Module, metaclass=Named):
    def __init__(
        self,
        softmax_scale: Any = None,
        attention_dropout: float = 0.0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        self.softmax_scale, self.dropout_p = softmax_scale, attention_dropout

    def forward(
        self,
        qkv: Any,
        key_padding_mask: Any = None,
        causal: bool = False,
        cu_seqlens: Any = None,
        max_s: Any = None,
        need_weights: bool = False,
    ) -> tuple[Any, None]:
        refuse("FlashAttention", need_weights=need_weights)
        settings = self.dropout_p * self.training, self.softmax_scale, causal
        if cu_seqlens is not None:
            return flash.flash_attn_unpadded_qkvpacked_func(qkv, cu_seqlens, max_s, *settings), None
        if key_padding_mask is None:
            return flash.flash_attn_qkvpacked_func(qkv, *settings), None
        tokens, indices, ends, longest = padding.unpad_input(qkv, key_padding_mask)[:4]
        out = flash.flash_attn_unpadded_qkvpacked_func(tokens, ends, longest, *settings)
        return padding.pad_input(out, indices, *qkv.shape[:2]), None


class FlashMHA(nn.Module, metaclass=Named):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        bias: bool = True,
        batch_first: bool = True,
        attention_dropout: float = 0.0,
        causal: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        refuse("FlashMHA", **{"batch_first=False": not batch_first})
        super().__init__()
        self.embed_dim, self.num_heads, self.causal = embed_dim, num_heads, causal
        self.head_dim = embed_dim // num_heads
        self.Wqkv = nn.Linear(embed_dim, 3 * embed_dim, bias, device, dtype)
        self.inner_attn = FlashAttention(attention_dropout=attention_dropout)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)

    def forward(self, x: Any, key_padding_mask: Any = None, need_weights: bool = False) -> Any:
        qkv = self.Wqkv(x).unflatten(-1, (3, self.num_heads, -1))
        out, _ = self.inner_attn(qkv, key_padding_mask, self.causal, need_weights=need_weights)
        return self.out_proj(out.flatten(-2)), None


# What models use around them


class FusedDense(nn.Linear, metaclass=Named):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_residual: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Any, process_group: Any = None) -> Any:
        refuse("FusedDense", process_group=process_group, return_residual=self.return_residual)
        return functional.linear(x, self.weight, self.bias)


def swiglu(x: Any, y: Any) -> Any:
    return functional.silu(x) * y


class CrossEntropyLoss(nn.Module, metaclass=Named):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.logit_scale = label_smoothing, logit_scale
        self.lse_square_scale, self.return_z_loss = lse_square_scale, return_z_loss
        self.inplace_backward, self.process_group = inplace_backward, process_group

    def forward(self, input: Any, target: Any) -> Any:
        settings = vars(self)  # of which early releases have few
        refuse(
            "CrossEntropyLoss",
            process_group=self.process_group,
            lse_square_scale=bool(settings.get("lse_square_scale")),
            return_z_loss=settings.get("return_z_loss"),
        )
        return functional.cross_entropy(
            input.float() * settings.get("logit_scale", 1.0),
            target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
