"""Kernels and a model, written as for a GPU and defined outside any scope."""

import torch
import triton
import triton.language as tl
from triton.language import load
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh

SHIFT = tl.constexpr(1.0)


@triton.jit
def shifted(x, BY: tl.constexpr = SHIFT):
    return tanh(x) + BY


@triton.autotune(
    [triton.Config({"BLOCK": 2}), triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], ["n"]
)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def activate(source, target, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK > 2)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else at < n
    tl.store(target + at, shifted(load(source + at, mask)), mask)


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        activate[lambda meta: (triton.cdiv(meta["source"].numel(), meta["BLOCK"]),)](
            x, y, x.numel()
        )
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - (ctx.saved_tensors[0] - 1) ** 2)


class Net(torch.nn.Linear):
    def forward(self, x):
        return Activate.apply(super().forward(x))


@triton.jit
def apply(xs, ys, out, scale, FUNCTION: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, FUNCTION(tl.load(xs + at), tl.load(ys + at), scale))


@triton.jit
def arithmetic(x, y, scale):
    return -x * y + x * 2.0


@triton.jit
def product(x, y, scale):
    return tl.dot(x, y)


@triton.jit
def reductions(x, y, scale):
    return x - x.max(1)[:, None] + tl.sum(y * 0 + 17)


@triton.jit
def logic(x, y, scale):
    return tl.where(x > 0 and not y > 0, max(x, y), min(x, y))


@triton.jit
def loop(x, y, scale):
    for step in range(-3, 0):
        x += ((step // 2).to(tl.float32) * scale.to(tl.float32)).to(x.dtype)
    return x


@triton.jit
def library(x, y, scale):
    x = x.to(tl.float32)
    return libdevice.erf(x) + tl.extra.cuda.libdevice.round(x) + libdevice.pow(x, 2.0)


@triton.jit
def narrowed(x, y, scale):
    return x.to(tl.float8e4nv).to(tl.float32)


@triton.jit
def assembly(x, y, scale):
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def bessel(x, y, scale):
    return libdevice.j0(x)


@triton.jit
def count(counts):
    tl.atomic_add(counts + tl.arange(0, 4) % 2, 1.5)
