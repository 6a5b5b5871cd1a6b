"""Objects that hold a Lightning `Trainer`, and Lightning's own checkpoints."""

import pickle

import lightning
import pytest
import pytorch_lightning
import torch

import gpupickle
from tests import models
from tests.configs import Model

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
X = models.FEATURES


class Steps:
    def __init__(self, hidden=5):
        super().__init__()
        self.save_hyperparameters()
        self.mlp = models.MLP(hidden)

    def forward(self, x):
        return self.mlp(x)

    def training_step(self, x):
        return self(x)[0, 0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class Net(Steps, lightning.LightningModule):
    pass


class OldNet(Steps, pytorch_lightning.LightningModule):
    pass


PACKAGES = {
    "lightning": (lightning.Trainer, Net),
    "pytorch_lightning": (pytorch_lightning.Trainer, OldNet),
}


def holder(package, **settings):
    trainer, net = PACKAGES[package]
    held = Model(net=net(), trainer=trainer(**QUIET, max_epochs=1, **settings))
    held.trainer.strategy.connect(held.net.to(held.trainer.strategy.root_device))
    return held


def predictions(held):
    """Before and after an epoch of training."""
    batches = torch.utils.data.DataLoader(X, batch_size=3)
    (before,) = held.trainer.predict(held.net, batches)
    held.trainer.fit(held.net, batches)
    return before.tolist(), held.net(X).tolist()


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize(
    "settings",
    [
        {"devices": 1},
        {"devices": [1], "precision": "16-mixed"},
        {"devices": 2, "strategy": "ddp_spawn"},
    ],
    ids=str,
)
def test_a_gpu_trainer_predicts_and_fits_on_the_cpu(two_gpus, dumps, package, settings):
    loaded = gpupickle.loads(
        two_gpus(lambda: dumps(holder(package, accelerator="gpu", **settings)))
    )
    assert predictions(loaded) == predictions(holder(package, accelerator="cpu"))


def test_a_trainer_keeps_the_gpus_that_are_here(two_gpus):
    def reload(device):
        data = gpupickle.dumps(
            holder("lightning", accelerator="gpu", devices=2, strategy="ddp_spawn")
        )
        trainer = gpupickle.loads(data, device=device).trainer
        return type(trainer.strategy).__name__, trainer.device_ids

    assert two_gpus(reload, "auto") == ("DDPStrategy", [0, 1])
    assert two_gpus(reload, "cuda:1") == ("SingleDeviceStrategy", [1])


@pytest.mark.parametrize("save", [torch.save, gpupickle.dump])
@pytest.mark.parametrize("options", [{}, {"weights_only": False}, {"map_location": "cuda"}])
def test_load_from_checkpoint_predicts_in_a_block(one_gpu, tmp_path, save, options):
    def write():
        trainer = holder("lightning", accelerator="gpu", devices=1).trainer
        save(trainer._checkpoint_connector.dump_checkpoint(), tmp_path / "last.ckpt")

    one_gpu(write)
    with gpupickle.portable():
        net = Net.load_from_checkpoint(tmp_path / "last.ckpt", **options)
    assert net(X).equal(models.MLP()(X))
