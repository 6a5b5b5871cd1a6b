"""Archive what each of four gloo processes saves with `torch.save`, with a folder for each way.

Run it from the project's root, as ``python -m tests.data.ranks.make``.
"""

import argparse
import os
import pathlib
import shutil
import tempfile

import torch
import torch.distributed as dist
from torch import nn

RANKS = 4


def filled(*shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel()).div(8).reshape(shape)


def net():
    """Most sizes are no multiple of the ranks, and the last layer leaves two with nothing."""
    model = nn.Sequential(nn.Linear(3, 7), nn.Linear(7, 7), nn.Linear(7, 8), nn.Linear(8, 2))
    model.register_buffer("scale", filled(3))
    for number, parameter in enumerate(model.parameters()):
        parameter.data = filled(*parameter.shape, start=100 * number)
    return model


def states(rank):
    """Each folder's name, a file's name there, and what this rank saves in it."""
    from torch.distributed._shard import sharded_tensor as old
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import (
        DTensor,
        Partial,
        Replicate,
        Shard,
        distribute_tensor,
        init_device_mesh,
        parallel,
    )

    row = init_device_mesh("cpu", (RANKS,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    model = fully_shard(net(), mesh=row)
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    name = f"world_size_{RANKS}_rank_{rank}.pt"
    yield "fsdp", f"model_{name}", model.state_dict()
    yield "fsdp", f"optim_{name}", optimizer.state_dict()
    yield "fsdp", f"extra_state_{name}", {"rng": torch.tensor([rank])}

    yield "hybrid", f"rank{rank}.pt", fully_shard(net(), mesh=grid).state_dict()

    plan = {"2": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    if torch.__version__ >= "2.9":  # which can cut an axis twice although it is uneven
        plan["1"] = parallel.ColwiseParallel()
    model = parallel.parallelize_module(net(), grid["tensor"], plan)
    state = fully_shard(model, mesh=grid["data"]).state_dict()
    yield "tensor_parallel", f"shard-{rank + 1:05}-of-{RANKS:05}.bin", state

    stage = {k: x for k, x in net().state_dict().items() if (k < "2") == (rank < 2)}
    state = {k: distribute_tensor(x, grid["tensor"], [Shard(0)]) for k, x in stage.items()}
    yield "pipeline", f"rank_{rank}.pt", state

    def sharded_tensor(whole):
        step = -(-len(whole) // RANKS)
        own, corner = whole[rank * step :][:step].clone(), [rank * step] + [0] * (whole.ndim - 1)
        shards = [old.Shard.from_tensor_and_offsets(own, corner, rank)] if len(own) else []
        return old.init_from_local_shards(shards, *whole.shape)

    state = {name: sharded_tensor(x) for name, x in net().state_dict().items()}
    yield "sharded_tensor", f"ba10-rank{rank}.pt", state

    state = {k: distribute_tensor(x, row, [Replicate()]) for k, x in net().state_dict().items()}
    yield "replicated", f"rank_{rank}.pt", state

    tied = distribute_tensor(filled(5, 3).bfloat16(), grid, [Shard(1), Shard(0)])
    twice = distribute_tensor(filled(9), grid, [Shard(0), Shard(0)])
    state = {"args": argparse.Namespace(w=nn.Parameter(twice), lr=0.1), "tied": (tied, tied.data)}
    yield "nested", f"{rank}.pt", state

    yield "partial", f"rank_{rank}.pt", {"sum": DTensor.from_local(filled(2), row, [Partial()])}


def work(rank, root):
    dist.init_process_group("gloo", f"file://{root}.store", rank=rank, world_size=RANKS)
    for folder, name, state in states(rank):
        (root / folder).mkdir(parents=True, exist_ok=True)
        torch.save(state, root / folder / name)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as temporary:
        root = pathlib.Path(temporary, "ranks")
        torch.multiprocessing.spawn(work, (root,), RANKS)
        version = ".".join(torch.__version__.split(".")[:2])
        shutil.make_archive(f"{os.path.dirname(__file__)}/torch-{version}", "xztar", root)
