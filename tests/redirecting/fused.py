"""Uses of flash-attn, xformers and apex, each beside a naive formula for its result.

They are run on the plain forms, on the installed xformers, and by tests/hardware on the real
kernels. So they ask for CUDA and half precision, and keep to the shapes that those take.
"""

import functools
import itertools
import math

import torch
from torch.nn import functional

CASES = {}  # by name, which begins with that of the package
WIDTH = 32  # of a head
INF = math.inf


def case(package, **variants):
    def add(function):
        for name, options in (variants or {"": {}}).items():
            label = f"{package}: {function.__name__} {name}".strip()
            CASES[label] = functools.partial(function, **options)
        return function

    return add


def of_package(package):
    return [name for name in CASES if name.startswith(package)]


def agree(name):
    """Run a case, which gives pairs of what was found and what is expected."""
    torch.manual_seed(0)
    for found, expected in CASES[name]():
        torch.testing.assert_close(
            found.cpu().double(), expected.cpu().double(), atol=6e-3, rtol=6e-3
        )


def drawn(*shape):
    return torch.randn(*shape).half().cuda()


def ints(values):
    return torch.tensor(values, dtype=torch.int32).cuda()


def ends(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def naive(q, k, v, added=lambda head, i, j: 0.0, scale=None, softcap=0, sums=None):
    """One sequence's attention, a query at a time. `added` is minus infinity for a hidden key."""
    q, k, v = (x.cpu().double() for x in (q, k, v))
    out = torch.zeros(*q.shape[:2], v.shape[2]).double()
    for head, i in itertools.product(range(q.shape[1]), range(len(q))):
        shared = head // (q.shape[1] // k.shape[1])
        scores = k[:, shared] @ q[i, head] * (scale or q.shape[2] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        weights = (scores + torch.tensor([added(head, i, j) for j in range(len(k))])).exp()
        if weights.sum():
            out[i, head] = weights @ v[:, shared] / weights.sum()
        if sums is not None:
            sums[head, i] = weights.sum().log()
    return out


def as_flash(
    q, k, v, causal=False, window_size=(-1, -1), alibi_slopes=None, softmax_scale=None, **more
):
    left, right = (INF if each < 0 else each for each in window_size)
    slopes = [0] * q.shape[1] if alibi_slopes is None else alibi_slopes.tolist()

    def added(head, i, j):
        own = i + len(k) - len(q)
        is_seen = own - left <= j <= own + (0 if causal else right)
        return -slopes[head] * abs(own - j) if is_seen else -INF

    return naive(q, k, v, added, softmax_scale, **more)


def each_as_flash(qs, ks, vs, **options):
    slopes = options.pop("alibi_slopes", None)
    slopes = [None] * len(qs) if slopes is None else slopes.expand(len(qs), -1)
    rows = zip(qs, ks, vs, slopes, strict=True)
    return [as_flash(q, k, v, alibi_slopes=each, **options) for q, k, v, each in rows]


def turned(x, positions, cos, sin, interleaved):
    """The rotary embedding of one sequence, as a product of complex numbers."""
    x, pairs = x.cpu().double().clone(), cos.shape[1]
    parts = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    real, imaginary = parts if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    turn = torch.complex(cos.cpu().double(), sin.cpu().double())[list(positions), None]
    z = torch.complex(x[..., real], x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x


def tables(positions=32, pairs=8):
    angles = torch.rand(positions, pairs) * 6
    return angles.cos().half().cuda(), angles.sin().half().cuda()


# flash-attn

MASKS = {
    "": {},
    "causal": {"causal": True},
    "window": {"window_size": (2, 1)},
    "open window": {"window_size": (-1, 1), "softmax_scale": 0.3},
    "causal window": {"causal": True, "window_size": (1, 3)},
    "softcap": {"causal": True, "softcap": 1.5},
    "slopes": {"alibi_slopes": (4,)},
    "slopes for each": {"alibi_slopes": (2, 4), "causal": True, "softcap": 2.0},
}


def with_slopes(options):
    shape = options.get("alibi_slopes")
    return {**options, "alibi_slopes": torch.rand(shape).cuda()} if shape else options


@case("flash_attn", **MASKS)
def batches(**options):
    import flash_attn

    options = with_slopes(options)
    for queries, keys, heads in (5, 5, 4), (3, 7, 2), (7, 3, 1), (1, 6, 2):
        q, kv = drawn(2, queries, 4, WIDTH), drawn(2, keys, 2, heads, WIDTH)
        expected = torch.stack(each_as_flash(q, *kv.unbind(2), **options))
        yield flash_attn.flash_attn_func(q, *kv.unbind(2), **options), expected
        yield flash_attn.flash_attn_kvpacked_func(q, kv, **options), expected
        if heads == 4:
            qkv = torch.cat((q[:, :, None], kv), 2)
            yield flash_attn.flash_attn_qkvpacked_func(qkv, **options), expected


@case("flash_attn", **MASKS)
def packed_sequences(**options):
    from flash_attn import flash_attn_interface as flash

    options = with_slopes(options)
    for of_q, of_k, heads in ([4, 2], [4, 2], 4), ([5, 2], [2, 6], 2), ([2, 3], [0, 3], 1):
        q, kv = drawn(sum(of_q), 4, WIDTH), drawn(sum(of_k), 2, heads, WIDTH)
        k, v = kv.unbind(1)
        expected = torch.cat(each_as_flash(q.split(of_q), k.split(of_k), v.split(of_k), **options))
        lengths = ends(of_q), ends(of_k), max(of_q), max(of_k)
        yield flash.flash_attn_varlen_func(q, k, v, *lengths, **options), expected
        yield flash.flash_attn_varlen_kvpacked_func(q, kv, *lengths, **options), expected
        if heads == 4:
            qkv = torch.cat((q[:, None], kv), 1)
            yield flash.flash_attn_varlen_qkvpacked_func(qkv, *lengths[1:3], **options), expected


@case("flash_attn")
def sums_and_gradients():
    from flash_attn import flash_attn_func

    q, k, v = (drawn(1, n, heads, WIDTH).requires_grad_() for n, heads in [(5, 4), (3, 2), (3, 2)])
    sums = torch.zeros(4, 5).double()
    expected = as_flash(q[0], k[0], v[0], causal=True, sums=sums)
    found = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    yield found[1][0, :, 2:], sums[:, 2:]
    for out in found[0], flash_attn_func(q, k, v, causal=True):  # two queries see no key
        results = out.float().square().sum(), expected.square().sum()
        grads = (torch.autograd.grad(each, (q, k, v), retain_graph=True) for each in results)
        yield from zip(*grads, strict=True)


@case("flash_attn")
def a_long_sequence():
    from flash_attn import flash_attn_func

    q, k, v = drawn(3, 1, 1100, 1, WIDTH)
    found = flash_attn_func(q, k, v, causal=True, window_size=(3, 0))
    for i in 3, 511, 512, 1099:
        yield found[0, i], naive(q[0, i : i + 1], k[0, i - 3 : i + 1], v[0, i - 3 : i + 1])[0]


@case(
    "flash_attn",
    plain={},
    causal={"causal": True, "cache_batch_idx": [2, 0]},
    rotary={"causal": True, "rotary_interleaved": True},
    rotary_halves={"window_size": (3, 0), "rotary_interleaved": False, "softcap": 2.0},
    rotary_at_one_place={"rotary_interleaved": True},
    padded={"causal": True, "cache_leftpad": [1, 3]},
)
def a_cache(**options):
    from flash_attn import flash_attn_with_kvcache

    q, (k, v), caches = drawn(2, 3, 4, WIDTH), drawn(2, 2, 3, 2, WIDTH), drawn(2, 3, 12, 2, WIDTH)
    after, lengths = caches.cpu().double(), [2, 6]
    given = {name: ints(value) if type(value) is list else value for name, value in options.items()}
    rows, starts = options.pop("cache_batch_idx", [0, 1]), options.pop("cache_leftpad", [0, 0])
    interleaved, expected = options.pop("rotary_interleaved", None), []
    if interleaved is not None:
        given["rotary_cos"], given["rotary_sin"] = table = tables()
    for n, (row, start, length) in enumerate(zip(rows, starts, lengths, strict=True)):
        query, key, places = q[n], k[n], range(length, length + 3)
        if interleaved is not None:
            key = turned(key, places, *table, interleaved)
            query = turned(query, places if options else [length] * 3, *table, interleaved)
        after[0, row, places], after[1, row, places] = key.cpu().double(), v[n].cpu().double()
        expected.append(as_flash(query, *after[:, row, start : length + 3], **options))
    found = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=ints(lengths), **given)
    yield found, torch.stack(expected)
    yield caches, after


@case("flash_attn")
def a_cache_in_pages():
    from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

    q, (k, v), pages = drawn(2, 2, 2, WIDTH), drawn(2, 2, 2, 1, WIDTH), drawn(2, 4, 256, 1, WIDTH)
    order, lengths = [[3, 1], [0, 2]], [255, 4]
    old = [pages[:, each].flatten(1, 2)[:, :n] for each, n in zip(order, lengths, strict=True)]
    whole = [torch.cat((old[n], torch.stack((k[n], v[n]))), 1) for n in range(2)]
    expected = torch.stack([as_flash(q[n], *whole[n], causal=True) for n in range(2)])
    given = {"block_table": ints(order), "causal": True}
    yield flash_attn_with_kvcache(q, *pages, k, v, cache_seqlens=ints(lengths), **given), expected
    spans = ends([2, 2]), ends([257, 6]), 2, 257
    yield flash_attn_varlen_func(q.flatten(0, 1), *pages, *spans, **given), expected.flatten(0, 1)


@case("flash_attn", halves={"interleaved": False}, interleaved={"interleaved": True})
def rotation(interleaved):
    from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb

    x, table = drawn(2, 3, 2, WIDTH), tables()
    expected = torch.stack(
        [turned(x[n], range(at, at + 3), *table, interleaved) for n, at in enumerate([4, 1])]
    )
    offsets = {"seqlen_offsets": ints([4, 1])}
    yield apply_rotary_emb(x, *table, interleaved, **offsets), expected
    packed = {"cu_seqlens": ends([3, 3]), "max_seqlen": 3, "inplace": True, **offsets}
    apply_rotary_emb(x.flatten(0, 1), *table, interleaved, **packed)
    yield x, expected

    qkv = drawn(1, 3, 3, 2, WIDTH)
    angles = torch.arange(8)[:, None] / 100 ** (torch.arange(8) / 8)
    expected = [
        turned(qkv[0, :, n], [2, 3, 4], angles.cos(), angles.sin(), interleaved) for n in (0, 1)
    ]
    expected = torch.stack([*expected, qkv[0, :, 2].cpu().double()], 1)
    layer = RotaryEmbedding(16, base=100, interleaved=interleaved).cuda()
    yield layer(qkv.clone(), seqlen_offset=2)[0], expected
    yield (
        layer(qkv.flatten(2, 3).clone(), seqlen_offset=2, num_heads_q=2)[0],
        expected.flatten(1, 2),
    )


@case("flash_attn")
def padding():
    from flash_attn.bert_padding import pad_input, unpad_input

    x, mask = drawn(2, 3, 4), torch.tensor([[1, 1, 0], [0, 1, 1]]).bool().cuda()
    tokens, indices, lengths, longest, _ = unpad_input(x, mask)
    yield tokens, x[mask]
    yield torch.tensor([*lengths, longest]), torch.tensor([0, 2, 4, 2])
    yield pad_input(tokens, indices, 2, 3), x * mask[..., None]


@case(
    "flash_attn",
    plain={"causal": True},
    flash={"causal": True, "use_flash_attn": True, "window_size": (2, 0), "use_alibi": True},
    grouped={"causal": True, "num_heads_kv": 1, "use_flash_attn": True, "rotary_emb_dim": 16},
    grouped_plain={"num_heads_kv": 1, "softmax_scale": 0.1},
    cross={"cross_attn": True, "use_flash_attn": True},
)
def the_attention_layer(**options):
    from flash_attn.modules.mha import MHA

    layer, x = MHA(3 * WIDTH, 3, **options).half().cuda(), drawn(1, 5, 3 * WIDTH)
    other = [drawn(1, 4, 3 * WIDTH)] if layer.cross_attn else []
    heads = (
        layer.Wqkv(x).tensor_split([3 * WIDTH], -1)
        if not other
        else (layer.Wq(x), layer.Wkv(*other))
    )
    q, (k, v) = heads[0].view(5, 3, WIDTH), heads[1][0].unflatten(1, (2, -1, WIDTH)).unbind(1)
    if layer.rotary_emb_dim:
        angles = torch.arange(5)[:, None] / 10000 ** (torch.arange(8) / 8)
        q, k = (turned(each, range(5), angles.cos(), angles.sin(), False) for each in (q, k))
    mask = {
        name: options[name]
        for name in ("causal", "window_size", "softmax_scale")
        if name in options
    }
    slopes = torch.tensor([2**-4, 2**-8, 2**-2]) if "use_alibi" in options else None
    context = as_flash(q, k, v, alibi_slopes=slopes, **mask)
    yield layer(x, *other)[0], layer.out_proj(context.flatten(1).half().cuda())


@case("flash_attn")
def layers_that_take_a_padding_mask():
    from flash_attn.modules.mha import CrossAttention, SelfAttention

    qkv, mask = drawn(1, 4, 3, 2, WIDTH), torch.tensor([[True, True, True, False]]).cuda()
    q, k, v = qkv[0].unbind(1)
    yield SelfAttention()(qkv, key_padding_mask=mask)[0], naive(q, k[:3], v[:3])
    found = CrossAttention(causal=True)(q[None, :2], qkv[:, :, 1:], key_padding_mask=mask)
    yield found[0], as_flash(q[:2], k[:3], v[:3], causal=True)


def normed(x, layer, eps, is_rms=False, dims=-1):
    x = x.double() if is_rms else x.double() - x.double().mean(dims, keepdim=True)
    out = x / (x.square().mean(dims, keepdim=True) + eps).sqrt() * layer.weight
    return out if is_rms else out + layer.bias


def trained(layer):
    for each in layer.parameters():
        torch.nn.init.normal_(each)
    return layer.half().cuda().eval()


@case("flash_attn")
def a_norm_and_a_loss():
    from flash_attn.losses.cross_entropy import CrossEntropyLoss
    from flash_attn.ops.triton.layer_norm import RMSNorm

    (x, residual), layer = drawn(2, 3, 64), trained(RMSNorm(64, eps=0.1))
    out, total = layer(x, residual, prenorm=True)
    yield out, normed(x + residual, layer, 0.1, is_rms=True)
    yield total, x + residual
    logs = (2 * x.double()).log_softmax(-1)
    expected = -(0.9 * (logs[0, 5] + logs[2, 7]) + 0.1 * logs[[0, 2]].mean(-1).sum()) / 2
    yield (
        CrossEntropyLoss(label_smoothing=0.1, logit_scale=2)(x, ints([5, -100, 7]).long()),
        expected,
    )


@case("dropout_layer_norm")  # a part of flash-attn that is built apart
def norms_of_a_sum():
    from flash_attn.ops.layer_norm import DropoutAddLayerNorm
    from flash_attn.ops.rms_norm import DropoutAddRMSNorm, RMSNorm

    x, residual = drawn(2, 3, 256)
    yield (layer := trained(RMSNorm(256)))(x), normed(x, layer, 1e-5, is_rms=True)
    for cls in DropoutAddLayerNorm, DropoutAddRMSNorm:
        layer = trained(cls(256, p=0.5, eps=0.1))
        yield layer(x, residual), normed(x + residual, layer, 0.1, cls is DropoutAddRMSNorm)


# xformers


def top(window=INF):
    return lambda i, j, shift: i - window < j <= i


def bottom(window=INF):
    return lambda i, j, shift: i + shift - window < j <= i + shift


def as_xformers(q, k, v, sees):
    return naive(q, k, v, lambda head, i, j: 0.0 if sees(i, j, len(k) - len(q)) else -INF)


@case("xformers")
def masks():
    from xformers.ops import LowerTriangularMask, fmha, memory_efficient_attention, unbind

    q, (k, v), bias = drawn(1, 4, 2, WIDTH), unbind(drawn(1, 6, 2, 2, WIDTH), 2), fmha.attn_bias
    for mask, sees in [
        (None, lambda *_: True),
        (LowerTriangularMask(), top()),
        (bias.LowerTriangularFromBottomRightMask(), bottom()),
        (bias.LowerTriangularFromBottomRightMask().make_local_attention(2), bottom(2)),
        (bias.LocalAttentionFromBottomRightMask(1, 2), lambda i, j, d: -1 <= j - i - d <= 2),
    ]:
        yield memory_efficient_attention(q, k, v, mask)[0], as_xformers(q[0], k[0], v[0], sees)


@case("xformers")
def tensors_as_biases():
    from xformers.ops import LowerTriangularMask, memory_efficient_attention

    q, (k, v), bias = drawn(1, 3, 2, WIDTH), drawn(2, 1, 8, 2, WIDTH), drawn(1, 2, 3, 8)
    bias[..., 1] = -INF
    table = bias[0].tolist()
    expected = naive(q[0], k[0], v[0], lambda head, i, j: table[head][i][j], 0.2)
    yield memory_efficient_attention(q, k, v, bias, scale=0.2)[0], expected
    without_heads = (each[0].transpose(0, 1) for each in (q, k, v))
    yield memory_efficient_attention(*without_heads, bias[0], scale=0.2), expected.transpose(0, 1)
    expected = naive(q[0], k[0], v[0], lambda head, i, j: table[head][i][j] if j <= i else -INF)
    yield memory_efficient_attention(q, k, v, LowerTriangularMask().add_bias(bias))[0], expected


@case("xformers")
def groups_of_heads():
    from xformers.ops import LowerTriangularMask, memory_efficient_attention

    q, (k, v) = drawn(1, 4, 2, 3, WIDTH), drawn(2, 1, 4, 2, 1, WIDTH)
    found = memory_efficient_attention(q, k.expand_as(q), v.expand_as(q), LowerTriangularMask())
    expected = as_xformers(*(each[0].flatten(1, 2) for each in (q, k, v)), top())
    yield found[0], expected.unflatten(1, (2, 3))


@case("xformers")
def blocks():
    from xformers.ops.fmha import attn_bias, memory_efficient_attention

    q, (k, v) = drawn(1, 5, 2, WIDTH), drawn(2, 1, 8, 2, WIDTH)
    plain, spans = attn_bias.BlockDiagonalMask.from_seqlens([3, 2], [3, 5]), [(0, 3), (3, 8)]
    padded = attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([3, 2], 4, [3, 3])
    for mask, keys, sees in [
        (plain, spans, lambda *_: True),
        (plain.make_causal(), spans, top()),
        (attn_bias.BlockDiagonalCausalMask.from_seqlens([3, 2], [3, 5]), spans, top()),
        (plain.make_causal_from_bottomright(), spans, bottom()),
        (plain.make_local_attention(2), spans, top(2)),
        (plain.make_local_attention_from_bottomright(2), spans, bottom(2)),
        (padded, [(0, 3), (4, 7)], bottom()),
    ]:
        rows = zip(q[0].split([3, 2]), keys, strict=True)
        expected = torch.cat([as_xformers(x, k[0, a:b], v[0, a:b], sees) for x, (a, b) in rows])
        yield memory_efficient_attention(q, k, v, mask)[0], expected
        table = mask.materialize((5, 8)).tolist()
        yield naive(q[0], k[0], v[0], lambda head, i, j, table=table: table[i][j]), expected


@case("xformers")
def batches_of_several_lengths():
    from xformers.ops import fmha

    batches = [drawn(2, 3, 1, WIDTH), drawn(1, 5, 1, WIDTH)]
    mask, x = fmha.BlockDiagonalMask.from_tensor_list(batches)
    outs = mask.split(fmha.memory_efficient_attention(x, x, x, attn_bias=mask))
    for out, batch in zip(outs, batches, strict=True):
        yield out, torch.stack([naive(each, each, each) for each in batch])


@case("xformers")
def small_operations():
    from xformers import ops

    x, source, scaling, index = drawn(3, 2, 32), drawn(2, 2, 32), drawn(32), ints([2, 0]).long()
    with torch.no_grad():
        yield (norm := trained(ops.RMSNorm(32)))(x), normed(x, norm, 1e-6, is_rms=True)
    layer = ops.SwiGLU(32, 8).half().cuda()
    yield layer(x), layer.w3(functional.silu(layer.w12(x)[..., :8]) * layer.w12(x)[..., 8:])
    yield ops.index_select_cat([x.flatten(1)], [index]), x[index].flatten()
    expected = x.clone()
    expected[index] += 0.5 * scaling * source
    yield ops.scaled_index_add(x, index, source, scaling, 0.5), expected


# apex


@case("apex")
def norms():
    from apex import normalization

    for name in "FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm":
        layer, x = trained(getattr(normalization, name)((3, 8), eps=0.1)), drawn(2, 3, 8)
        found = layer(x.float() if "Mixed" in name else x)
        assert found.dtype is torch.float16
        yield found, normed(x, layer, 0.1, "RMS" in name, (-2, -1))


def stepped(make, grads):
    """How far three steps take some weights."""
    weight = torch.ones(8).cuda().requires_grad_()
    optimizer = make([weight])
    for grad in grads:
        weight.grad = grad.clone().cuda()
        optimizer.step()
    return 100 * (weight.detach() - 1)


@case("apex")
def optimizers_that_torch_has():
    from apex.optimizers import FusedAdam, FusedSGD

    grads, decay = torch.randn(3, 8), {"lr": 0.1, "weight_decay": 0.2}
    for fused, own, options in [
        (FusedAdam, torch.optim.Adam, {}),
        (FusedAdam, torch.optim.AdamW, decay),
        (functools.partial(FusedAdam, adam_w_mode=False), torch.optim.Adam, decay),
        (FusedSGD, torch.optim.SGD, decay),
        (FusedSGD, torch.optim.SGD, {**decay, "momentum": 0.9, "dampening": 0.3}),
        (FusedSGD, torch.optim.SGD, {**decay, "momentum": 0.9, "nesterov": True}),
    ]:
        yield tuple(stepped(functools.partial(each, **options), grads) for each in (fused, own))


@case("apex", decayed={"decay": 0.01}, undecayed={"decay": 0.0})
def lamb(decay):
    from apex.optimizers import FusedLAMB

    grads, weight, mean, square = torch.randn(3, 8), torch.ones(8), 0, 0
    for count, grad in enumerate(grads, 1):
        grad = grad / max(1, grad.norm())
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        update = mean / (1 - 0.9**count) / ((square / (1 - 0.999**count)).sqrt() + 1e-6)
        update += decay * weight
        weight -= 0.1 * update * (weight.norm() / update.norm() if decay else 1)
    yield stepped(lambda each: FusedLAMB(each, 0.1, weight_decay=decay), grads), 100 * (weight - 1)
