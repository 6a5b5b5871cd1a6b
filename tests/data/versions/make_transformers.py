"""Write tiny models and tokenizers with the installed transformers and PEFT, with their answers.

Usage: python make_transformers.py FOLDER [NAME ...]. Without names it writes every case.
The name "example" gives a file of gpupickle's instead, which records a call.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers as tf
from users import Headed, Tagger, answer_of, encoded

import gpupickle

SIZES = {
    "hidden_size d_model n_embd dim embedding_size pooler_hidden_size projection_dim": 8,
    "intermediate_size d_ff hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim d_inner": 8,
    "moe_intermediate_size shared_expert_intermediate_size word_embed_proj_dim": 8,
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers": 2,
    "num_decoder_layers num_attention_heads num_heads n_head n_heads num_key_value_heads": 2,
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok": 2,
    "head_dim d_kv d_head rotary_dim patch_size num_local_experts num_experts num_mel_bins": 4,
    "vocab_size max_position_embeddings n_positions max_target_positions": 24,
    "image_size max_source_positions": 8,
    "pad_token_id bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
    "rotary_pct partial_rotary_factor": 0.5,
    "initializer_range init_std": 0.3,
}
IDS = torch.tensor([[3, 5, 7, 9, 11, 2], [4, 6, 8, 2, 1, 1]])
TEXT = {"input_ids": IDS, "attention_mask": (IDS != 1).long()}
GAPS = {"input_ids": IDS, "attention_mask": (IDS % 3 != 2).long()}
LEFT = {"input_ids": IDS.flip(1), "attention_mask": (IDS != 1).long().flip(1), "max_new_tokens": 6}
# Padding before a row, and within one, as where it is also the token that ends a turn.
MIXED = torch.tensor([[3, 5, 1, 9, 11, 2], [1, 4, 6, 8, 10, 2], [4, 6, 8, 2, 1, 1]])
MIXED = {"input_ids": MIXED, "attention_mask": (MIXED != 1).long()}
BEAMS = {
    "input_ids": torch.arange(36).reshape(12, 3) ** 2 % 19 + 3,
    "max_new_tokens": 7,
    "num_beams": 3,
    "num_return_sequences": 2,
    "eos_token_id": [5, 7, 9, 11],
    "pad_token_id": 0,
}
PAIR = {**TEXT, "decoder_input_ids": IDS[:, :3]}
IMAGE = {"pixel_values": torch.linspace(-1, 1, 384).sin().reshape(2, 3, 8, 8)}
SOUND = {"input_features": torch.linspace(-1, 1, 128).reshape(2, 4, 16)}
AS_TENSORS = {"return_tensors": "pt"}
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2, "patch_size": 2}
ARCHITECTURES = [
    (
        """BertForSequenceClassification BertForMaskedLM BertForTokenClassification
        RobertaForSequenceClassification XLMRobertaForMaskedLM DistilBertForSequenceClassification
        AlbertForMaskedLM ElectraForQuestionAnswering DebertaV2ForSequenceClassification
        DebertaForMaskedLM DebertaV2ForMaskedLM RecurrentGemmaForCausalLM
        MPNetModel ModernBertForSequenceClassification XLNetLMHeadModel
        GPT2LMHeadModel GPT2DoubleHeadsModel GPTNeoXForCausalLM GPTJForCausalLM OPTForCausalLM
        BloomForCausalLM FalconForCausalLM LlamaForCausalLM MistralForCausalLM MixtralForCausalLM
        Qwen2ForCausalLM Qwen3ForCausalLM Qwen2MoeForCausalLM GemmaForCausalLM Gemma2ForCausalLM
        StableLmForCausalLM Olmo3ForCausalLM
        PhiForCausalLM Phi3ForCausalLM MambaForCausalLM T5EncoderModel CLIPTextModel""",
        TEXT,
        {},
    ),
    (
        """T5ForConditionalGeneration MT5ForConditionalGeneration BartForConditionalGeneration
        MarianMTModel PegasusForConditionalGeneration M2M100ForConditionalGeneration
        BigBirdPegasusForConditionalGeneration""",
        PAIR,
        {"scale_embedding": True, "decoder_vocab_size": 24, "tie_word_embeddings": False},
    ),
    (
        """ViTForImageClassification DeiTModel BeitForImageClassification Dinov2Model
        CLIPVisionModel SiglipVisionModel""",
        IMAGE,
        {},
    ),
    ("BioGptForCausalLM GPTBigCodeForCausalLM", GAPS, {}),
    ("ResNetForImageClassification ConvNextForImageClassification", IMAGE, STAGES),
    (
        "SwinForImageClassification",
        IMAGE,
        {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2, "patch_size": 2},
    ),
    ("WhisperForConditionalGeneration", {**SOUND, "decoder_input_ids": IDS[:, :3]}, {}),
]


def config(cls, **options):
    known = vars(cls())
    sizes = {name: size for names, size in SIZES.items() for name in names.split() if name in known}
    return cls(**{**sizes, **options})


def tiny(name="BertForSequenceClassification", **options):
    cls = getattr(tf, name)
    return cls(config(cls.config_class, **options))


def clip():
    text, vision = config(tf.CLIPTextConfig).to_dict(), config(tf.CLIPVisionConfig).to_dict()
    return tf.CLIPModel(tf.CLIPConfig(text, vision, projection_dim=4)), {**TEXT, **IMAGE}


def edited():
    model = tiny()
    model.classifier = torch.nn.Sequential(torch.nn.Linear(8, 5), torch.nn.Tanh())
    model.bert.encoder.layer = model.bert.encoder.layer[:1]
    model.bert.embeddings.requires_grad_(False)
    model.resize_token_embeddings(30)
    return model, TEXT


def pretrained(name):
    """A model that was read from its files, as most are. That leaves a mark of the release."""
    with tempfile.TemporaryDirectory() as folder:
        tiny(name).save_pretrained(folder)
        return getattr(tf, name).from_pretrained(folder)


def configured(**in_generation_config):
    """A model with options for `generate` in its own config."""
    model = tiny("GPT2LMHeadModel", **in_generation_config)
    model.config.num_beams, model.config.no_repeat_ngram_size = 3, 1
    return model, LEFT


def paired():
    """An encoder and a decoder, set up as the library's tutorials do."""
    decoder = tiny("BertLMHeadModel", is_decoder=True, add_cross_attention=True)
    model = tf.EncoderDecoderModel(encoder=tiny("BertModel"), decoder=decoder)
    model.config.update({"decoder_start_token_id": 3, "eos_token_id": 5, "pad_token_id": 1})
    model.config.num_beams = 3
    return model, {**TEXT, "max_new_tokens": 6}


def adapted(name, kind="LoraConfig", inputs=TEXT, **options):
    import peft

    model = peft.get_peft_model(tiny(name), getattr(peft, kind)(**options))
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight)
    return model, inputs


def tokenizer(name, **options):
    """A tokenizer of a few words, which is made of files that are then deleted."""
    letters = list("abcdefghijklmnopqrstuvwxyzHW,!")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "##ld", "wor", *letters]
    pairs = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>", "Ġ", "ll", "Ġw", *letters]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("\n".join(pieces))
        Path(folder, "vocab.json").write_text(json.dumps({p: n for n, p in enumerate(pairs)}))
        Path(folder, "merges.txt").write_text("#version: 0.2\nl l\nĠ w\n")
        made = getattr(tf, name).from_pretrained(folder, model_max_length=12, **options)
    made.add_tokens(["zebra"])
    made.add_special_tokens({"additional_special_tokens": ["<x>"]})
    made.pad_token = made.pad_token or made.eos_token
    return made, None


def piped():
    words = tokenizer("GPT2TokenizerFast")[0]
    model = tiny("GPT2LMHeadModel", vocab_size=len(words)).eval()
    return tf.pipeline("text-generation", model, tokenizer=words)


CASES = {
    name: lambda name=name, inputs=inputs, options=options: (tiny(name, **options), inputs)
    for names, inputs, options in ARCHITECTURES
    for name in names.split()
} | {
    "clip": clip,
    "edited": edited,
    "half": lambda: (tiny("LlamaForCausalLM").to(torch.bfloat16), TEXT),
    "relative": lambda: (tiny(position_embedding_type="relative_key"), TEXT),
    "one-rotation": lambda: (tiny("StableLmForCausalLM", partial_rotary_factor=0.25), TEXT),
    "window": lambda: (tiny("Qwen2ForCausalLM", use_sliding_window=True, sliding_window=2), TEXT),
    "generate-llama": lambda: (tiny("LlamaForCausalLM"), LEFT),
    "generate-gpt2": lambda: (tiny("GPT2LMHeadModel"), {**LEFT, "num_beams": 2}),
    "generate-ctrl": lambda: (tiny("CTRLLMHeadModel", dff=8), LEFT),
    "generate-roberta": lambda: (tiny("RobertaForCausalLM", is_decoder=True), LEFT),
    "generate-right": lambda: (tiny("GPT2LMHeadModel"), {**TEXT, "max_new_tokens": 6}),
    "generate-penalty": lambda: (tiny("GPT2LMHeadModel"), {**LEFT, "repetition_penalty": 0.1}),
    "generate-default": lambda: (tiny("LlamaForCausalLM"), {**TEXT, "max_new_tokens": None}),
    "generate-beams": lambda: (tiny("GPT2LMHeadModel"), BEAMS),
    "generate-configured": configured,
    "generate-configured-twice": lambda: configured(num_beams=2),
    "generate-bart": lambda: (tiny("BartForConditionalGeneration"), LEFT),
    "generate-gemma": lambda: (
        tiny("Gemma2ForCausalLM", sliding_window=8, initializer_range=1.0),
        {"input_ids": IDS + 2, "max_new_tokens": 12},
    ),
    "generate-whisper": lambda: (
        tiny("WhisperForConditionalGeneration", begin_suppress_tokens=None, pad_token_id=2),
        {**SOUND, "max_new_tokens": 9},
    ),
    "generate-configured-pair": paired,
    "generate-static": lambda: (
        tiny("LlamaForCausalLM"),
        {**LEFT, "cache_implementation": "static"},
    ),
    "generate-prefix": lambda: adapted(
        "LlamaForCausalLM", "PrefixTuningConfig", LEFT, task_type="CAUSAL_LM", num_virtual_tokens=2
    ),
    "pipeline": lambda: (piped(), {"text_inputs": "hello", "max_length": 9}),
    "rotary": lambda: (tiny("EsmModel", vocab_size=24, position_embedding_type="rotary"), TEXT),
    "uncapped": lambda: (
        tiny("Gemma2ForCausalLM", attn_logit_softcapping=0.01, attn_implementation="sdpa"),
        TEXT,
    ),
    "wider": lambda: (tiny("MistralForCausalLM", sliding_window=6), TEXT),
    "unmasked": lambda: (
        tiny("BertGenerationDecoder", is_decoder=True),
        {**TEXT, "use_cache": False},
    ),
    "pooled": lambda: (pretrained("GPT2ForSequenceClassification"), MIXED),
    "pooled-new": lambda: (tiny("LlamaForSequenceClassification"), TEXT),
    "pooled-lora": lambda: adapted(
        "LlamaForSequenceClassification", inputs=MIXED, task_type="SEQ_CLS", r=2
    ),
    "loose": lambda: (
        tf.models.bert.modeling_bert.BertLayer(config(tf.BertConfig)),
        {"hidden_states": torch.ones(1, 2, 8)},
    ),
    "held": lambda: (Headed(tiny("BertModel")), TEXT),
    "subclass": lambda: (Tagger(config(tf.BertConfig), 3), TEXT),
    "lora": lambda: adapted("LlamaForCausalLM", task_type="CAUSAL_LM", r=2),
    "lora-gpt2": lambda: adapted("GPT2LMHeadModel", task_type="CAUSAL_LM", fan_in_fan_out=True),
    "lora-head": lambda: adapted("RobertaForSequenceClassification", task_type="SEQ_CLS", r=2),
    "dora": lambda: adapted("BertForMaskedLM", use_dora=True, r=2),
    "lora-embedding": lambda: adapted("BertModel", target_modules=["word_embeddings"], r=2),
    "ia3": lambda: adapted("LlamaForCausalLM", "IA3Config", task_type="CAUSAL_LM"),
    "prompt": lambda: adapted(
        "GPT2LMHeadModel", "PromptTuningConfig", task_type="CAUSAL_LM", num_virtual_tokens=2
    ),
    "images": lambda: (
        tf.ViTImageProcessor(size=8),
        {"images": (torch.arange(1200) ** 2).byte().reshape(20, 20, 3).numpy(), **AS_TENSORS},
    ),
    "sounds": lambda: (
        tf.WhisperFeatureExtractor(4, chunk_length=1),
        {"raw_speech": torch.arange(800.0).sin().numpy(), "sampling_rate": 16000, **AS_TENSORS},
    ),
    "cased": lambda: tokenizer("BertTokenizer", do_lower_case=False, padding_side="left"),
    "ByT5Tokenizer": lambda: (tf.ByT5Tokenizer(extra_ids=2), None),
}
for family in "Bert", "DistilBert", "GPT2", "Roberta":
    for name in f"{family}Tokenizer", f"{family}TokenizerFast":
        CASES[name] = lambda name=name: tokenizer(name)

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or CASES:
        torch.manual_seed(0)
        if name == "example":
            gpupickle.dump(tiny("DebertaForMaskedLM").eval(), folder / "example.pkl", example=IDS)
            continue
        try:
            model, inputs = CASES[name]()
            if isinstance(model, torch.nn.Module):
                model.eval()
            # A call would copy these options to the generation config.
            called = copy.deepcopy(model) if name.startswith("generate-configured") else model
            answer = answer_of(called, inputs) if inputs else encoded(model)
            torch.save({"model": model, "inputs": inputs, "answer": answer}, folder / f"{name}.pt")
        except Exception as error:  # this release lacks it
            print(f"left out {name}: {error!r:.150}")
