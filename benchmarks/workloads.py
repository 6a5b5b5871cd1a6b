"""What is saved and loaded. `scale` is 1, or 0.1 to show that time grows linearly."""

import numpy as np
import skorch
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def gpt2(scale):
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


WORKLOADS = {"GPT-2": gpt2, "small tensors": small, "one tensor": huge, "Pipeline": pipeline}


def tensors_of(obj):
    return list(obj.values() if isinstance(obj, dict) else obj[-1].module_.parameters())
