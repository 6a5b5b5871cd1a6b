"""What is saved and loaded. `scale` is 1, or 0.1 to show that time grows linearly."""

import numpy as np
import skorch
import torch
from huggingface_hub import hf_hub_download, is_offline_mode
from safetensors.torch import load_file
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def random_gpt2():
    """The names and shapes of GPT-2's 160 tensors. No contender's work depends on the values."""
    width = 768
    shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    layers = {"ln_f": (width,)}
    for block in (f"h.{number}" for number in range(12)):
        shapes[f"{block}.attn.bias"] = (1, 1, 1024, 1024)
        layers |= {
            f"{block}.ln_1": (width,),
            f"{block}.ln_2": (width,),
            f"{block}.attn.c_attn": (width, 3 * width),
            f"{block}.attn.c_proj": (width, width),
            f"{block}.mlp.c_fc": (width, 4 * width),
            f"{block}.mlp.c_proj": (4 * width, width),
        }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {name: torch.rand(shapes[name]) for name in sorted(shapes)}


def gpt2(scale):
    if is_offline_mode():
        weights = random_gpt2()
    else:
        weights = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    if scale < 1:
        weights = {name: w.flatten()[: int(w.numel() * scale)] for name, w in weights.items()}
    return {name: weight.clone() for name, weight in weights.items()}


def small(scale):
    return {f"layer{number}": torch.rand(64) for number in range(int(10_000 * scale))}


def huge(scale):
    return {"tensor": torch.rand(int(scale * (1 << 28)))}


def pipeline(scale):
    width = int(2048 * scale**0.5)
    module = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))
    scaler = StandardScaler().fit(np.random.default_rng(0).random((10, width)))
    return make_pipeline(scaler, skorch.NeuralNetRegressor(module).initialize())


class Sample:
    def __init__(self, number):
        self.name, self.label, self.score = f"sample {number}", number % 10, number / 7


def vocabulary():
    layers = torch.nn.Embedding(50_000, 32), torch.nn.LSTM(32, 32), torch.nn.Linear(32, 2)
    return {"words": {f"word{n}": n for n in range(500_000)}, "net": torch.nn.ModuleList(layers)}


WORKLOADS = {"GPT-2": gpt2, "small tensors": small, "one tensor": huge, "Pipeline": pipeline}
# What other tools' files hold, and the tool.
THEIR_FILES = {
    "vocabulary": (vocabulary, "pickle"),
    "small objects": (lambda: [*map(Sample, range(100_000))], "pickle"),
    "large arrays": (lambda: {name: w.numpy() for name, w in gpt2(1).items()}, "joblib"),
}


def tensors_of(obj):
    return list(obj.values() if isinstance(obj, dict) else obj[-1].module_.parameters())
