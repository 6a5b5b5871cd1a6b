"""Models that every test process can import, and ways to compare them on the CPU."""

import collections

import torch
from torch import nn

import gpupickle

TOKENS = torch.tensor([[1, 5, 2, 7], [3, 3, 0, 9]])
FEATURES = torch.linspace(-1, 1, 12).reshape(3, 4)


class Tied(nn.Module):
    """A language model whose head is its embedding. `spread` puts it on two GPUs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(10, 6)
        self.body = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh())
        self.head = nn.Linear(6, 10, bias=False)
        self.head.weight = self.embed.weight
        self.device = torch.device("cpu")

    def forward(self, tokens):
        hidden = self.embed(tokens.to(self.device))
        return self.head(self.body(hidden.to(self.body[0].weight.device)).to(self.device))

    def spread(self):
        self.embed.to("cuda:0")
        self.body.to("cuda:1")
        self.device = torch.device("cuda:0")
        return self


class PortableTied(gpupickle.PortableNet, Tied):
    pass


class PortablePair(gpupickle.PortableNet, collections.namedtuple("Pair", "weight device")):
    """A net that is made with its arrays, and has no other state."""


class PortableDict(gpupickle.PortableNet, dict):
    """A net whose arrays are its items."""


class MLP(nn.Module):
    def __init__(self, hidden=5):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, hidden), nn.ReLU(), nn.Linear(hidden, 2))

    def forward(self, x):
        return self.layers(x).softmax(-1)


def step(model, optimizer):
    optimizer.zero_grad()
    model(TOKENS).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def trained(cls=Tied):
    """A model and its optimizer, one step into training on the CPU."""
    model = cls()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    step(model, optimizer)
    return model, optimizer


def follow_parameters(optimizer):
    """Move an optimizer's moments to where its parameters are, as training there would have."""
    for parameter, state in optimizer.state.items():
        for name in state.keys() - {"step"}:
            state[name] = state[name].to(parameter.device)


def trained_on_gpus(cls=Tied):
    model, optimizer = trained(cls)
    model.spread()
    follow_parameters(optimizer)
    return model, optimizer


def devices(model):
    return {name.split(".")[0]: str(value.device) for name, value in model.named_parameters()}


def outputs(model, optimizer=None):
    """A `Tied`'s outputs, after one more step if there is an optimizer.

    The simulator runs no kernels, so this moves the model to the CPU.
    """
    if next(model.parameters()).is_cuda:
        model.cpu().device = torch.device("cpu")
    if optimizer:
        follow_parameters(optimizer)
        step(model, optimizer)
    return model(TOKENS).tolist()
