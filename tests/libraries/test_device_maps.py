"""Loading onto a GPU that is not here, with transformers, accelerate and safetensors."""

import inspect
import json
import pickle

import accelerate
import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import gpupickle
from tests import models
from tests.support.savers import torch_saved

FLASH = "flash_attention_2"
BATCH = {
    "input_ids": torch.tensor([[1, 5, 2, 7], [0, 0, 3, 4]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]]),
}
SIZES = {"vocab_size": 16, "hidden_size": 16, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
KINDS = {
    "llama": {**LAYERS, "intermediate_size": 16},
    "gemma2": {**LAYERS, "intermediate_size": 16, "head_dim": 8, "attn_logit_softcapping": 0.1},
    "gpt_neo": {"num_layers": 1, "num_heads": 2, "attention_types": [[["global"], 1]]},
}


def built(kind="llama"):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **KINDS[kind], initializer_range=0.5)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def logits(model, device="cpu"):
    """Those of the tokens that are not padding."""
    found = model(**{name: x.to(device) for name, x in BATCH.items()}).logits
    return found[BATCH["attention_mask"].bool()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    built().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


SPLIT = {"model": 0, "lm_head": "cuda:1"}


@pytest.mark.parametrize(
    "device_map", ["cuda", "cuda:0", 0, torch.device("cuda:1"), {"": 0}, SPLIT, "auto"]
)
def test_a_device_map_in_half_precision(folder, device_map):
    options = {"device_map": device_map, "dtype": torch.float16, "max_memory": {0: "1GB"}}
    with gpupickle.redirect(pretend_gpu=True):
        model = AutoModelForCausalLM.from_pretrained(folder, **options, attn_implementation=FLASH)
        weight = model.lm_head.weight
        assert weight.type() == "torch.cuda.HalfTensor" and weight.cuda() is weight
        found = logits(model, "cuda")
    assert_close(found, logits(built()).half(), atol=0.05, rtol=0)


def test_layers_on_a_disk_stay_there(folder, tmp_path):
    options = {"device_map": {**SPLIT, "lm_head": "disk"}, "offload_folder": tmp_path}
    with gpupickle.redirect():
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert model.lm_head.weight.is_meta
    assert_close(logits(model), logits(built()))


@pytest.mark.parametrize("kind", KINDS)
def test_flash_attention_in_a_config(kind, tmp_path):
    built(kind).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "attn_implementation": FLASH}))
    with gpupickle.redirect():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
        model.set_attn_implementation("kernels-community/flash-attn2")
        assert not transformers.utils.is_flash_attn_2_available()
    assert_close(logits(model), logits(built(kind)))


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps, torch_saved])
@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_model_that_was_saved_with_flash_attention(kind, dumps):
    model = built(kind)
    model.config._attn_implementation = FLASH
    if kind == "gpt_neo":
        layer = transformers.models.gpt_neo.modeling_gpt_neo.GPTNeoFlashAttention2
        model.transformer.h[0].attn.attention.__class__ = layer
    assert_close(logits(gpupickle.loads(dumps(model))), logits(built(kind)))


def test_sequences_that_are_packed_in_a_row_stay_apart(folder):
    tokens, positions = BATCH["input_ids"][:1], torch.tensor([[0, 1, 0, 1]])
    with gpupickle.redirect():
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=FLASH)
        found = model(tokens, position_ids=positions).logits
    assert_close(found.view(2, 2, -1), built()(tokens.view(2, 2)).logits)


@pytest.mark.parametrize("place", [{"device": 0}, {"device": "cuda:0"}, {"device_map": "cuda"}])
def test_a_pipeline(folder, place):
    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 3, "b": 4}, merges=[])

    def generated(**place):
        pipe = transformers.pipeline("text-generation", str(folder), tokenizer=tokenizer, **place)
        return pipe("ab", max_new_tokens=4, do_sample=False, return_tensors=True)

    with gpupickle.redirect():
        found = generated(**place)
    assert found == generated(device="cpu")


def test_a_trainer_for_mixed_precision_trains(folder, tmp_path):
    rows = [dict.fromkeys(("input_ids", "labels"), BATCH["input_ids"][0])]
    with gpupickle.redirect():
        model = AutoModelForCausalLM.from_pretrained(folder, device_map={"": 0})
        options = transformers.TrainingArguments(tmp_path, bf16=True, tf32=True, report_to=[])
        trainer = transformers.Trainer(model, options, train_dataset=rows)
        before = trainer.evaluate(rows)["eval_loss"]
        trainer.train()
        assert trainer.evaluate(rows)["eval_loss"] < before


@pytest.mark.parametrize("device", ["cuda", "cuda:1", 0])
def test_safetensors(tmp_path, device):
    safetensors.torch.save_file({"x": models.FEATURES}, path := tmp_path / "x.safetensors")
    with gpupickle.redirect(), safetensors.safe_open(path, "pt", device=device) as file:
        found = [file.get_tensor("x"), file.get_slice("x")[:]]
        found.append(safetensors.torch.load_file(path, device=device)["x"])
    assert_close(found, [models.FEATURES] * 3)


@pytest.mark.parametrize("last", [1, "cpu", "disk"])
def test_accelerate_dispatches(tmp_path, last):
    places, path = {"layers.0": 0, "layers.1": 0, "layers.2": last}, tmp_path / "x.safetensors"
    safetensors.torch.save_model(models.MLP(), path)
    with gpupickle.redirect():
        assert "skip_keys" in inspect.signature(accelerate.dispatch_model).parameters
        with accelerate.init_empty_weights():
            empty = models.MLP()
        nets = [
            accelerate.load_checkpoint_and_dispatch(empty, str(path), places, None, None, tmp_path),
            accelerate.dispatch_model(models.MLP(), places, offload_dir=tmp_path / "more"),
        ]
    for net in nets:
        assert_close(net(models.FEATURES), models.MLP()(models.FEATURES))


def test_a_map_follows_the_redirect_where_there_is_a_gpu(one_gpu, folder):
    def placed(device, device_map):
        with gpupickle.redirect(device):
            model = AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, **options)
        return str(model.lm_head.weight.device)

    options = {"use_kernels": False}
    assert one_gpu(placed, "auto", {"": 1}) == "cuda:0"
    assert one_gpu(placed, "cpu", "cuda") == one_gpu(placed, "cpu", "auto") == "cpu"
