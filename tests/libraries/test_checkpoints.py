"""Checkpoints that transformers, Lightning and MLflow write, and those that they read of ours."""

import lightning
import mlflow.pytorch
import mlflow.sklearn
import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import Ridge

import gpupickle
from tests.support.checkpoints import X, listed, net

NAME = "distilbert/distilgpt2"
TOKENS = torch.tensor([[464, 3290, 318, 257]])


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


@pytest.fixture(scope="module")
def pretrained():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_from_pretrained_opens_a_cast_and_sharded_conversion(pretrained, tmp_path, name):
    torch.save({"step": 1, "model": pretrained.state_dict()}, source := tmp_path / "last.pt")
    options = {"key": "model", "dtype": "bfloat16", "max_shard_size": "80MB"}
    gpupickle.convert(source, tmp_path / "out" / name, **options)
    pretrained.config.save_pretrained(tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*-of-*"))) > 2
    loaded, expected = (
        transformers.AutoModelForCausalLM.from_pretrained(place, dtype=torch.bfloat16)
        for place in (tmp_path / "out", NAME)
    )
    assert logits(loaded).equal(logits(expected))


def test_a_saved_folder_fills_a_model_on_the_meta_device(pretrained, tmp_path):
    pretrained.save_pretrained(tmp_path, max_shard_size="100MB")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(pretrained.config)
    assert gpupickle.set_weights(model, tmp_path) == []
    assert model.lm_head.weight is model.transformer.wte.weight
    assert logits(model).equal(logits(pretrained))


def test_a_snapshot_in_the_hubs_cache_is_read(pretrained):
    folder = transformers.utils.cached_file(NAME, "config.json").removesuffix("config.json")
    with gpupickle.open_weights(folder, key="transformer", library="torch") as tensors:
        assert tensors["ln_f.bias"].equal(pretrained.transformer.ln_f.bias)


class Regressor(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.save_hyperparameters()
        self.net = net(seed)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(model, steps, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=steps, enable_checkpointing=False, **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(X, batch_size=2), **options)
    return trainer


def test_lightning_loads_and_resumes_a_converted_checkpoint(one_gpu, no_frameworks, tmp_path):
    fit(model := Regressor(0), 2).save_checkpoint(source := tmp_path / "gpu.ckpt")
    one_gpu(lambda: torch.save(gpupickle.load(source, device={"cpu": "cuda"}), source))
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(source, weights_only=True)
    no_frameworks(gpupickle.convert, source, target := tmp_path / "cpu.ckpt")
    loaded = Regressor.load_from_checkpoint(target, weights_only=True)
    assert loaded.net(X).equal(model.net(X))
    assert fit(Regressor(1), 3, ckpt_path=target).global_step == 3


@pytest.mark.parametrize("kind", ["pickle", "pt2"])
def test_mlflows_torch_folders_give_their_weights(tmp_path, kind):
    options = {"serialization_format": kind, "input_example": X.numpy(), "pip_requirements": []}
    mlflow.pytorch.save_model(net(), folder := tmp_path / "model", **options)
    assert listed(gpupickle.weights(folder)) == listed(net().state_dict())
    assert gpupickle.inspect(folder)["containers"][0] == "MLflow folder"
    if kind == "pickle":
        assert gpupickle.load(folder)(X).equal(net()(X))
    else:
        with pytest.raises(gpupickle.LoadError, match=r"torch\.export"):
            gpupickle.load(folder)


def test_mlflows_sklearn_folder_loads(tmp_path):
    model = Ridge().fit(X.numpy(), [1, 2])
    options = {"serialization_format": "cloudpickle", "pip_requirements": []}
    mlflow.sklearn.save_model(model, tmp_path / "model", **options)
    loaded = gpupickle.load(tmp_path / "model", safe=True, trusted=["sklearn"])
    assert np.array_equal(loaded.predict(X.numpy()), model.predict(X.numpy()))


@pytest.mark.parametrize(
    "kind", ["bert", "roberta", "llama", "gemma", "gpt_neo", "clip_text_model"]
)
def test_a_model_on_the_meta_device_gets_the_buffers_that_no_checkpoint_holds(tmp_path, kind):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    options = {"attention_types": [[["global", "local"], 1]]} if kind == "gpt_neo" else {}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **options)
    model = transformers.AutoModel.from_config(config).eval()
    torch.save(model.state_dict(), tmp_path / "file")
    with torch.device("meta"):
        empty = transformers.AutoModel.from_config(config).eval()
    assert gpupickle.set_weights(empty, tmp_path / "file") == []
    assert empty(TOKENS).last_hidden_state.equal(model(TOKENS).last_hidden_state)
