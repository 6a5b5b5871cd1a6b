"""Models, adapters and tokenizers that earlier releases of transformers and PEFT saved."""

import copy
import io
import sys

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


def load(name, how=gpupickle.loads):
    return how(releases.data(name), rename={"users": users})


def assert_same(saved):
    if saved["inputs"] is None:
        assert users.encoded(saved["model"]) == saved["answer"]
    else:
        answer = users.answer_of(saved["model"], saved["inputs"])
        torch.testing.assert_close(answer, saved["answer"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", sorted({*releases.names("transformers-*.pt")} - {*REFUSED}))
def test_it_gives_its_old_answers(name):
    assert_same(load(name))


@pytest.mark.parametrize(
    "case", ["DebertaForMaskedLM", "BioGptForCausalLM", "lora-head", "BertTokenizer", "subclass"]
)
def test_it_does_so_in_safe_mode_and_when_it_is_saved_again(case):
    saved = load(f"transformers-4.46.3/{case}.pt", releases.load_safely)
    assert_same(saved)
    assert_same(gpupickle.loads(gpupickle.dumps(saved)))
    assert_same(copy.deepcopy(saved))


def test_the_hooks_for_padding_as_a_release_saved_them():
    for saved in gpupickle.load(ROOT / "tests/data/golden/0.3.0/hooked.pkl.xz"):
        assert_same(saved)


@pytest.mark.parametrize(("name", "why"), REFUSED.items())
def test_what_cannot_give_them_is_refused_with_the_remedy(name, why):
    with pytest.raises(gpupickle.LoadError, match=f"(?s){why}.*gpupickle env"):
        load(name)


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
