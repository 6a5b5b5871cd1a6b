"""A model that holds xformers' layers and masks, and imports its attention by name."""

import torch
from xformers import ops
from xformers.ops import memory_efficient_attention


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = ops.RMSNorm(8), ops.SwiGLU(8, 4)
        self.masks = [
            ops.LowerTriangularMask(),
            ops.LowerTriangularMask().add_bias(torch.randn(1, 2, 5, 5)),
            ops.fmha.BlockDiagonalMask.from_seqlens([2, 3]).make_local_attention(2),
        ]

    def forward(self, x):
        x = self.mix(self.norm(x))
        return sum(memory_efficient_attention(x, x, x, mask) for mask in self.masks)
