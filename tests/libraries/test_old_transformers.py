"""Models, adapters and tokenizers that earlier releases of transformers and PEFT saved."""

import copy
import inspect
import io
import sys
import types

import pytest
import torch
import transformers

import gpupickle
from tests.data.versions import users
from tests.support import releases
from tests.support.workers import ROOT, fresh

pytestmark = pytest.mark.slow

REFUSED = {
    "transformers-4.57.1/Olmo3ForCausalLM.pt": "now gives other outputs",
    "transformers-4.46.3/one-rotation.pt": "now gives other outputs",
    "transformers-4.46.3/window.pt": "now gives other outputs",
    "transformers-4.46.3/BigBirdPegasusForConditionalGeneration.pt": "now gives other outputs",
    "transformers-4.46.3/RecurrentGemmaForCausalLM.pt": "a call now fails .*Attention layers",
    "transformers-4.46.3/loose.pt": "not within a whole model",
    "transformers-4.46.3/relative.pt": "no place for its .*distance_embedding",
    "transformers-4.30.2/lora.pt": "until 0.7 an adapter",
}
# These load, and it is their call that is refused.
REFUSED_CALLS = {
    "transformers-4.46.3/generate-configured-twice.pt": "differ in no_repeat_ngram_size, num_beams",
    "transformers-4.49.0/generate-bart.pt": "4.49, .* attended to the padding",
}


def load(name, how=gpupickle.loads):
    return how(releases.data(name), rename={"users": users})


def assert_same(saved):
    if saved["inputs"] is None:
        assert users.encoded(saved["model"]) == saved["answer"]
    else:
        answer = users.answer_of(saved["model"], saved["inputs"])
        torch.testing.assert_close(answer, saved["answer"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", sorted({*releases.names("transformers-*.pt")} - {*REFUSED, *REFUSED_CALLS})
)
def test_it_gives_its_old_answers(name):
    assert_same(load(name))


@pytest.mark.parametrize(
    "case",
    [
        *("DebertaForMaskedLM", "BioGptForCausalLM", "lora-head", "BertTokenizer", "subclass"),
        *("pooled-lora", "generate-beams"),
    ],
)
def test_it_does_so_in_safe_mode_and_when_it_is_saved_again(case):
    saved = load(f"transformers-4.46.3/{case}.pt", releases.load_safely)
    assert_same(saved)
    assert_same(gpupickle.loads(gpupickle.dumps(saved)))
    assert_same(copy.deepcopy(saved))


@pytest.mark.parametrize("name", ["hooked", "calls"])
def test_the_old_ways_as_a_release_saved_them(name):
    for saved in gpupickle.load(ROOT / f"tests/data/golden/0.3.0/{name}.pkl.xz"):
        assert_same(saved)


@pytest.mark.parametrize(("name", "why"), REFUSED.items())
def test_what_cannot_give_them_is_refused_with_the_remedy(name, why):
    with pytest.raises(gpupickle.LoadError, match=f"(?s){why}.*gpupickle env"):
        load(name)


@pytest.mark.parametrize(("name", "why"), REFUSED_CALLS.items())
def test_a_call_that_cannot_give_them_is_refused(name, why):
    saved = load(name)
    with pytest.raises(gpupickle.LoadError, match=f"(?s){why}.*gpupickle env"):
        assert_same(saved)


def test_the_advice_in_those_refusals_works():
    saved = load("transformers-4.46.3/generate-configured-twice.pt")
    saved["inputs"].update(num_beams=3, no_repeat_ngram_size=1)
    assert_same(saved)
    saved = load("transformers-4.49.0/generate-bart.pt")
    found = saved["model"].generate(saved["inputs"]["input_ids"][:1], max_new_tokens=6)
    assert found[0].tolist() == saved["answer"][0, : found.shape[1]].tolist()


@pytest.mark.parametrize(
    ("name", "row", "why"),
    [
        ("4.30.2/pooled-new", [1, 4, 6, 8], "4.30 to 4.35, .* which of them wrote it"),
        ("4.30.2/pooled", [1, 1, 1, 8], "4.30 to 4.31, .* by the padding on its left"),
        ("4.41.2/wider", [3] * 7, "beyond 6 tokens"),
        ("4.46.3/unmasked", [3, 4], "unless use_cache was False"),
    ],
)
def test_only_the_inputs_that_would_give_other_answers_are_refused(name, row, why):
    saved, ids = load(f"transformers-{name}.pt"), torch.tensor([row])
    with pytest.raises(gpupickle.LoadError, match=f"(?s){why}.*gpupickle env"):
        saved["model"](ids, attention_mask=(ids != 1).long())
    assert_same(saved)


def test_an_old_default_length_draws_no_warning(caplog, monkeypatch):
    model = load("transformers-4.46.3/generate-beams.pt")["model"]
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    model.generate(torch.tensor([[4, 6]]), max_new_tokens=2)
    assert "max_length" not in caplog.text
    model.generate(torch.tensor([[4, 6]]), max_new_tokens=2, max_length=9)
    assert "max_length" in caplog.text


def test_a_padded_batch_is_refused_only_once_it_outgrows_the_window():
    model = load("transformers-4.46.3/generate-gemma.pt")["model"]
    ids = torch.tensor([[1, 4, 6, 8]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 1).long(), "eos_token_id": None}
    assert model.generate(**inputs, max_new_tokens=5).shape == (1, 9)
    with pytest.raises(gpupickle.LoadError, match="beyond 8 tokens"):
        model.generate(**inputs, max_new_tokens=6)


def test_a_classifier_with_its_old_rule_is_still_an_ordinary_model():
    saved = load("transformers-4.30.2/pooled.pt")
    model, inputs = saved["model"], saved["inputs"]
    assert type(model) is transformers.GPT2ForSequenceClassification
    assert [*inspect.signature(model.forward).parameters][:1] == ["input_ids"]
    model(**inputs, labels=torch.tensor([0, 1, 0])).loss.backward()
    assert model.score.weight.grad.any()
    model.config.use_cache, ids = False, inputs["input_ids"]
    exported = torch.export.export(model, (ids,)).module()
    torch.testing.assert_close(exported(ids).logits, model(ids).logits)
    replica = model._replicate_for_data_parallel()
    replica.score = torch.nn.Identity()
    assert replica(**inputs).logits.shape == (3, 8)  # so it does not call the original
    model.forward = types.MethodType(model.forward.__func__, model)  # as accelerate does
    assert_same(saved)


@pytest.mark.parametrize("case", ["pooled-lora", "generate-beams"])
def test_the_old_calls_last_through_a_second_upgrade(case, monkeypatch):
    data = gpupickle.dumps(load(f"transformers-4.46.3/{case}.pt"))
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.99.0")
    with pytest.warns(gpupickle.GPUPickleWarning, match="5.99.0"):
        assert_same(gpupickle.loads(data))


def test_a_class_that_the_library_has_dropped_names_the_remedy():
    with pytest.raises(gpupickle.MissingCodeError, match=r"(?s)MegaConfig.*gpupickle env"):
        gpupickle.loads(b"ctransformers.models.mega.configuration_mega\nMegaConfig\n.")


@pytest.mark.filterwarnings("error::gpupickle.GPUPickleWarning")
def test_a_rebuilt_model_replays_the_example_in_its_file(monkeypatch):
    data = releases.data("transformers-4.46.3/example.pkl")
    norm = gpupickle.loads(data).deberta.embeddings.LayerNorm
    monkeypatch.setattr(type(norm), "forward", lambda self, states: states)  # as a release might
    with pytest.raises(gpupickle.LoadError, match=r"(?s)rebuilt.*other answers.*gpupickle env"):
        gpupickle.loads(data)


def test_plain_pickle_cannot_load_such_a_model():
    with pytest.raises(AttributeError, match="BertSdpaSelfAttention"):
        torch.load(io.BytesIO(releases.data("transformers-4.46.3/edited.pt")), weights_only=False)


def test_ties_frozen_layers_and_the_mode_are_kept():
    model = load("transformers-4.46.3/GPT2LMHeadModel.pt")["model"]
    assert model.lm_head.weight is model.transformer.wte.weight
    assert not any(module.training for module in model.modules())
    model = load("transformers-4.46.3/edited.pt")["model"]
    assert not model.bert.embeddings.word_embeddings.weight.requires_grad
    assert model.classifier[0].weight.requires_grad


def test_an_adapted_model_generates_trains_and_merges(tmp_path):
    saved = load("transformers-4.46.3/lora.pt")
    model, ids = saved["model"], saved["inputs"]["input_ids"][:1]
    assert model.generate(ids, max_new_tokens=1)[0, -1] == saved["answer"][0, -1].argmax()
    model(ids, labels=ids).loss.backward()
    assert all((w.grad is not None) == ("lora" in name) for name, w in model.named_parameters())
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_same({**saved, "model": transformers.AutoModelForCausalLM.from_pretrained(tmp_path)})


def test_a_new_process_without_kernels_gets_answers_and_hidden_states():
    def use(data):
        sys.modules.update(dict.fromkeys(["kernels", "sklearn", "torchvision"]))  # as if absent
        saved = gpupickle.loads(data)
        found = saved["model"](**saved["inputs"], output_hidden_states=True)
        return torch.allclose(found.logits, saved["answer"], atol=1e-5), len(found.hidden_states)

    data = releases.data("transformers-5.27.1/with-kernels.pt")
    assert b"_rebuild_kernel_func" in data
    assert fresh(use, data) == (True, 3)
