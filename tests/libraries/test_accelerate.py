"""Models that accelerate has dispatched, offloaded or prepared."""

import io
import pickle
import shutil

import accelerate
import cloudpickle
import pytest
import torch
import transformers

import gpupickle
from tests import models
from tests.support.savers import torch_saved
from tests.support.workers import fresh

X = models.FEATURES
TOKENS = torch.tensor([[1, 5, 2, 7]])


def dispatched(first, last, folder=None):
    places = {"layers.0": first, "layers.1": first, "layers.2": last}
    return accelerate.dispatch_model(models.MLP(), places, offload_dir=folder)


MODELS = {
    "two GPUs": lambda folder: dispatched(0, 1),
    "by name": lambda folder: dispatched("cuda:1", "cuda:0"),
    "part on the CPU": lambda folder: dispatched(0, "cpu"),
    "part on a disk": lambda folder: dispatched(0, "disk", folder),
    "cpu_offload": lambda folder: accelerate.cpu_offload(models.MLP(), 0),
    "disk_offload": lambda folder: accelerate.disk_offload(models.MLP(), folder, torch.device(0)),
    "cpu_offload_with_hook": lambda folder: accelerate.cpu_offload_with_hook(models.MLP(), 0)[0],
}


@pytest.mark.parametrize("name", MODELS)
def test_our_file_has_the_whole_model_and_no_code(two_gpus, tmp_path, name):
    data = two_gpus(lambda: gpupickle.dumps(MODELS[name](tmp_path)))
    shutil.rmtree(tmp_path)
    for loads in gpupickle.loads, pickle.loads:
        assert loads(data)(X).equal(models.MLP()(X))
    gpupickle.set_weights(models.MLP(), io.BytesIO(data))


@pytest.mark.parametrize("name", MODELS)
def test_cloudpickles_file_predicts(two_gpus, tmp_path, name):
    data = two_gpus(lambda: cloudpickle.dumps(MODELS[name](tmp_path)))
    assert gpupickle.loads(data)(X).equal(models.MLP()(X))


def test_a_module_that_offloads_its_children_keeps_their_weights(one_gpu, tmp_path):
    def save():
        model = accelerate.disk_offload(
            models.MLP(), tmp_path, 0, preload_module_classes=["Sequential"]
        )
        return gpupickle.dumps(model)

    data = one_gpu(save)
    shutil.rmtree(tmp_path)
    assert gpupickle.loads(data)(X).equal(models.MLP()(X))


def test_the_hooks_come_back_on_the_gpus_that_the_weights_go_to(two_gpus):
    def reload(first, last, device):
        model = gpupickle.loads(gpupickle.dumps(dispatched(first, last)), device=device)
        layers = model.layers[0], model.layers[2]
        inputs = [layer._hf_hook.pre_forward(layer, X)[0][0] for layer in layers]
        assert all("_old_forward" in vars(layer) for layer in layers)
        assert [x.device for x in inputs] == [layer.weight.device for layer in layers]
        return [str(x.device) for x in inputs], list(model.hf_device_map.values())

    swap = {"cuda:0": "cuda:1", "cuda:1": "cuda:0"}
    assert two_gpus(reload, 0, 1, swap) == (["cuda:1", "cuda:0"], [1, 1, 0])
    assert two_gpus(reload, 0, "cpu", "cuda:1") == (["cuda:1", "cuda:1"], [1, 1, "cpu"])


def test_a_model_prepared_for_mixed_precision_predicts():
    def save():
        model = accelerate.Accelerator(mixed_precision="fp16").prepare(models.MLP())
        return gpupickle.dumps(model), torch_saved(model)

    for data in fresh(save, gpus=1):
        assert gpupickle.loads(data)(X).equal(models.MLP()(X))


def language_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=16, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def test_a_language_model_from_a_device_map_generates(two_gpus):
    def save():
        places = {f"transformer.{part}": 0 for part in ("wte", "wpe", "drop", "ln_f")}
        places |= {"transformer.h.0": 1, "transformer.h.1": "cpu", "lm_head": 0}
        return gpupickle.dumps(accelerate.dispatch_model(language_model(), places))

    loaded = gpupickle.loads(two_gpus(save))
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert loaded(TOKENS).logits.equal(language_model()(TOKENS).logits)
    assert loaded.generate(TOKENS, max_length=8).equal(
        language_model().generate(TOKENS, max_length=8)
    )


def test_wav2vec2_with_its_weight_norm_predicts(one_gpu):
    def make():
        torch.manual_seed(0)
        sizes = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [4], "hidden_size": 16}
        layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, **layers)).eval()

    sound = torch.linspace(-1, 1, 64)[None]
    loaded = gpupickle.loads(one_gpu(lambda: gpupickle.dumps(make().cuda())))
    assert loaded(sound).logits.equal(make()(sound).logits)
