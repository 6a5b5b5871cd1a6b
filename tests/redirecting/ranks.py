"""A program for two GPUs, which `test_ranks.py` launches. It records how each case ended."""

import contextvars
import copy
import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import init_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gpupickle

RANK = int(os.environ.get("LOCAL_RANK", 0))
OWN = slice(2) if RANK == 0 else slice(2, None)  # of a batch of seven
CASES = {}


def case(function):
    CASES[function.__name__] = function


def drawn(*shape):
    """The same numbers on both ranks."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@case
def each_rank_has_a_gpu():
    assert dist.is_nccl_available() and torch.cuda.device_count() == 2
    x = torch.ones(1).cuda()
    assert torch.cuda.current_device() == x.get_device() == RANK
    assert x.to(f"cuda:{RANK}") is x and x.to(1 - RANK) is not x


@case
def collectives():
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        x = torch.full((2,), RANK + 1, device=RANK, dtype=dtype)
        dist.all_reduce(total := x.clone())
        dist.all_reduce(mean := x.clone(), dist.ReduceOp.AVG)
        dist.all_gather_into_tensor(both := x.new_empty(4), x)
        dist.reduce_scatter_tensor(part := x.new_empty(2), both)
        dist.all_to_all_single(swapped := torch.empty_like(x), x)
        found = [each.tolist() for each in (total, mean, both, part, swapped)]
        assert found == [[3, 3], [1.5, 1.5], [1, 1, 2, 2], [2 * RANK + 2] * 2, [1, 2]]
    dist.barrier(device_ids=[RANK])


@case
def objects():
    dist.all_gather_object(found := [None, None], {"rank": torch.tensor(RANK).cuda()})
    dist.broadcast_object_list(sent := [RANK], src=1, device=torch.device("cuda", RANK))
    assert [each["rank"] for each in found] == [0, 1] and sent == [1]


@case
def subgroups():
    for backend in None, "NCCL", dist.Backend.NCCL, "cpu:gloo,cuda:nccl", "cuda:nccl":
        dist.all_reduce(x := torch.ones(1).cuda(), group=dist.new_group([0, 1], backend=backend))
        assert x == 2
    options = dist.ProcessGroupNCCL.Options() if hasattr(dist, "ProcessGroupNCCL") else None
    alone = [dist.new_group([rank], backend="nccl", pg_options=options) for rank in (0, 1)]
    dist.all_reduce(x, group=alone[RANK])
    assert x == 2


@case
def data_parallel():
    class Net(nn.Linear):
        def forward(self, x):
            assert x.is_cuda
            return super().forward(x)

    net = DistributedDataParallel(Net(1, 1).cuda(), [RANK], torch.device("cuda", RANK))
    net(torch.full((1, 1), RANK + 1.0)).backward()
    assert net.module.weight.grad == 1.5


def check_norm(plain, x, own=OWN, **tolerance):
    """Compare with one BatchNorm over the joined batch."""
    weights = drawn(x.numel() + 1)[1:].view_as(x).to(x.dtype)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).cuda()
    net = DistributedDataParallel(synced, device_ids=[RANK]) if plain.affine else synced
    for step in 1, 2:
        whole, part = (step * x).requires_grad_(), (step * x[own]).requires_grad_()
        expected, found = plain(whole), net(part)
        (expected * weights).sum().backward()
        (found * weights[own]).sum().backward()
        assert_close(found, expected[own], **tolerance)
        assert_close(part.grad, whole.grad[own], **tolerance)
    assert_close(synced.state_dict(), plain.state_dict(), **tolerance)
    for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
        assert_close(2 * ours.grad, theirs.grad, **tolerance)  # DDP takes the mean
    assert_close(synced.eval()(x), plain.eval()(x), **tolerance)


@case
def sync_batch_norm():
    scaled = nn.BatchNorm2d(3).double()
    scaled.load_state_dict({"weight": drawn(3), "bias": -drawn(3)}, strict=False)
    check_norm(scaled, drawn(7, 3, 2, 4).double() + 100)
    check_norm(nn.BatchNorm1d(3, momentum=None, affine=False), drawn(7, 3))
    check_norm(nn.BatchNorm1d(3, track_running_stats=False), drawn(7, 3, 2))
    check_norm(nn.BatchNorm1d(3), drawn(7, 3).half(), atol=0.02, rtol=0.01)
    check_norm(nn.BatchNorm1d(3), drawn(7, 3), own=slice(7 * RANK))  # one rank has nothing


@case
def sharded_tensors():
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, x = init_device_mesh("cuda", (1, 2), mesh_dim_names=("data", "model")), drawn(4, 4)
    sharded = distribute_tensor(x.cuda(), mesh["model"], [Shard(0)])
    assert sharded.to_local().shape == (2, 4)
    assert_close((sharded.T @ sharded).full_tensor(), x.T @ x)


@case
def shards_draw_their_own_numbers():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, randn

    torch.manual_seed(0)
    mesh = init_device_mesh("cuda", (2,))
    for placement in Shard(0), Replicate():
        x = nn.init.kaiming_uniform_(distribute_tensor(torch.zeros(4, 4).cuda(), mesh, [placement]))
        for each in x, randn(4, 4, device_mesh=mesh, placements=[placement]):
            dist.all_gather_object(parts := [None, None], each.to_local().tolist())
            assert (parts[0] == parts[1]) == placement.is_replicate() and each.to_local().all()


def check_step(wrap):
    """Compare a step with one over the joined batch."""
    torch.manual_seed(0)
    plain, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), drawn(7, 4)
    net = wrap(copy.deepcopy(plain).cuda())
    for model, batch, rate in (plain, x, 0.1), (net, x[OWN].cuda(), 0.2):
        optimizer = torch.optim.SGD(model.parameters(), rate)
        model(batch).sum().backward()
        optimizer.step()
    assert_close(net(x.cuda()), plain(x))


@case
def fsdp():
    from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, fully_shard

    check_step(fully_shard)
    check_step(FullyShardedDataParallel)
    options = {"device_id": RANK, "sync_module_states": True, "cpu_offload": CPUOffload(True)}
    check_step(lambda net: FullyShardedDataParallel(net, **options))


@case
def a_loaded_model_synchronizes_by_itself():
    class Net(nn.SyncBatchNorm):
        def forward(self, x):
            return super().forward(x.cuda())

    def call():
        found.append(gpupickle.loads(data, redirect=True)(x[OWN]))

    data, x, found = gpupickle.dumps(Net(3)), drawn(7, 3), []
    contextvars.Context().run(call)  # outside the run's scopes
    assert_close(found[0], nn.BatchNorm1d(3)(x)[OWN])


@case
def a_loaded_model_of_stock_classes_trains_with_no_scope():
    def train():
        net = DistributedDataParallel(nn.Sequential(loaded := gpupickle.loads(data)))
        (found := net(x[OWN])).exp().sum().backward()
        return found, loaded[0].weight.grad

    plain, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), drawn(7, 3)
    plain[0].weight.data, plain[0].bias.data = drawn(3, 3), drawn(3)
    data = gpupickle.dumps(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))
    found, gradient = contextvars.Context().run(train)
    (expected := plain(x)).exp().sum().backward()
    assert_close(found, expected[OWN])
    assert_close(2 * gradient, plain[0].weight.grad, atol=1e-4, rtol=1e-4)
    check_norm(nn.BatchNorm1d(3), x)  # any other is wrapped as before


def attempt(function):
    try:
        function()
    except Exception:
        return traceback.format_exc()
    return "passed"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.cuda.set_device(RANK)
    gpu = torch.device("cuda", RANK)
    init_process_group("nccl", f"file://{folder}/store", rank=RANK, world_size=2, device_id=gpu)
    results = {name: attempt(function) for name, function in CASES.items()}
    (folder / f"{RANK}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
