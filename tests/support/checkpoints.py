"""A small torch model, and ways to compare and to damage what is saved of it."""

import tracemalloc

import numpy as np
import torch
from torch import nn

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).eval()


def training_checkpoint(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(X).sum().backward()
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    return {"epoch": 3, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}


def bits(tensor):
    """A tensor's dtype, shape and bytes."""
    flat = tensor.detach().contiguous().reshape(-1)
    return tensor.dtype, tuple(tensor.shape), bytes(flat.view(torch.uint8).tolist())


def listed(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def damage(path, array):
    """Flip a bit in the middle of an array's bytes."""
    data, raw = bytearray(path.read_bytes()), np.asarray(array).tobytes()
    data[data.index(raw) + len(raw) // 2] ^= 1
    path.write_bytes(data)


def peak_of(function):
    """The most memory that Python and NumPy held at once for a call."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
