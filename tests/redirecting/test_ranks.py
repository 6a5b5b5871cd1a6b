"""Process groups, and the launchers of their workers. Every group is real, and on loopback."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import gpupickle
from tests.redirecting import ranks
from tests.support.workers import launcher


def launch(*words):
    env = {**launcher()[1], "GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = [sys.executable, "-m", "gpupickle", "run", *map(str, words)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


def two_workers(folder):
    """The options of torchrun. They meet in a file, as its server listens on every interface."""
    meeting = "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/rdzv"
    return "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch("--pretend-gpu", "torchrun", *two_workers(folder), ranks.__file__, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("case", ranks.CASES)
def test_two_workers_of_torchrun(results, case):
    for result in results:
        assert result[case] == "passed", result[case]


ACCELERATED = """
import sys, lightning, torch
from accelerate import Accelerator, InitProcessGroupKwargs

group = InitProcessGroupKwargs("nccl", f"file://{sys.argv[1]}/store")
accelerator = Accelerator(kwargs_handlers=[group])
net = accelerator.prepare(torch.nn.Linear(1, 1))
accelerator.backward(net(torch.tensor([[accelerator.process_index + 1.0]]).cuda()))
trainer = lightning.Trainer(accelerator="gpu", devices=2, strategy="ddp", logger=False)
with open(f"{sys.argv[1]}/found", "a") as file:
    print(accelerator.unwrap_model(net).weight.grad.item(), trainer.world_size, file=file)
accelerator.end_training()
"""


def test_the_workers_of_accelerate_and_lightning_work_together(tmp_path):
    (script := tmp_path / "train.py").write_text(ACCELERATED)
    launch("-m", "torch.distributed.run", *two_workers(tmp_path), script, tmp_path)
    assert (tmp_path / "found").read_text().splitlines() == ["1.5 2", "1.5 2"]


@pytest.fixture
def start(monkeypatch):
    """Starts a group of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which torch replaces

    def start(*args, **options):
        ranks.init_process_group(*args, store=dist.HashStore(), rank=0, world_size=1, **options)

    yield start
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("backend", [None, "nccl", "gloo", "cpu:gloo,cuda:nccl"])
@pytest.mark.parametrize("device_id", [None, 0, torch.device("cuda:1")])
def test_a_group_is_gloos_however_it_is_asked_for(start, backend, device_id):
    with gpupickle.redirect():
        start(backend, device_id=device_id)
        dist.all_gather(parts := [torch.empty(3).cuda()], torch.arange(3.0).cuda())
        dist.barrier(device_ids=[0])
    assert parts[0].tolist() == [0, 1, 2] and dist.get_backend() == "gloo"


def test_one_rank_trains_with_sync_batch_norm(start):
    with gpupickle.redirect():
        start("nccl")
        norm = torch.nn.SyncBatchNorm(1).cuda(0)
        net = ranks.DistributedDataParallel(norm, device_ids=[0], output_device=0)
        net(torch.tensor([[1.0], [3.0]]).cuda()).sum().backward()
    assert norm.running_mean.item() == pytest.approx(0.2) and norm.bias.grad == 2


def test_what_gloo_lacks_is_refused(start):
    with gpupickle.redirect(), pytest.raises(gpupickle.DeviceError, match="use new_group"):
        start("nccl", device_id=0)
        dist.split_group(split_ranks=[[0]])


def test_a_gpu_that_is_here_keeps_nccl(one_gpu):
    def backends():
        found = []
        for device in "auto", "cpu":
            with gpupickle.redirect(device):
                dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
                found.append(dist.get_backend_config().partition(",")[0])
                dist.destroy_process_group()
        return found

    def on_loopback():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            patch.setenv("NCCL_SOCKET_IFNAME", "lo")
            return backends()

    assert one_gpu(on_loopback) == ["cuda:nccl", "cpu:gloo"]
