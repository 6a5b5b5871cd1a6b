"""A Trainer that is made from a GPU's settings runs on what is here."""

import importlib

import pytest
import torch

import gpupickle

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
PACKAGES = ["lightning", "pytorch_lightning"]
X = torch.arange(6.0).reshape(2, 3)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Forecaster:
    def __init__(self, package, settings):
        self.package, self.settings, self.line = package, settings, torch.nn.Linear(3, 1)

    def predict(self, x):
        lightning = importlib.import_module(self.package)

        class Net(lightning.LightningModule):
            def forward(self, x):
                return self.line(x)

        net = Net()
        net.line = self.line
        trainer = lightning.Trainer(**QUIET, **self.settings)
        return trainer.predict(net, torch.utils.data.DataLoader(x, batch_size=2))[0]


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize(
    "settings",
    [
        {"accelerator": "gpu", "devices": 1},
        {"accelerator": "cuda", "devices": [2], "precision": "16-mixed"},
        {"accelerator": "gpu", "devices": "0,1", "strategy": "ddp", "sync_batchnorm": True},
        {"accelerator": "gpu", "devices": -1},
        {"accelerator": "mps"},
        {"devices": [0]},
    ],
)
def test_stored_settings_predict_on_the_cpu(package, settings):
    model = gpupickle.loads(gpupickle.dumps(Forecaster(package, settings)))
    assert torch.equal(model.predict(X), model.line(X))
    assert model.settings == settings


def test_settings_for_the_cpu_are_left_alone():
    import lightning

    with gpupickle.redirect():
        assert lightning.Trainer(precision="bf16-mixed", **QUIET).precision == "bf16-mixed"
        assert lightning.Trainer(accelerator="cpu", devices=2, **QUIET).num_devices == 2


def test_fabric_is_redirected():
    import lightning

    with gpupickle.redirect(pretend_gpu=True):
        assert lightning.Fabric(accelerator="cuda", devices=4).device.type == "cpu"


def test_absent_gpus_lead_to_those_that_are_here(two_gpus):
    def run(devices):
        with gpupickle.redirect():
            import pytorch_lightning

            return pytorch_lightning.Trainer(accelerator="gpu", devices=devices, **QUIET).device_ids

    assert two_gpus(run, [3]) == [0]
    assert two_gpus(run, [1]) == [1]
    assert two_gpus(run, 4) == [0, 1]
