"""What `load(redirect=True)` adds to a forward pass."""

import statistics
import time

import torch

import gpupickle

TARGET = 0.10


def resnet():
    from torchvision.models import resnet18

    return resnet18(), torch.rand(1, 3, 224, 224)


def minilm(tokens):
    from transformers import BertConfig, BertModel

    shape = {"num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    return BertModel(BertConfig(hidden_size=384, **shape)), torch.randint(30_000, (1, tokens))


def one_layer():
    """So little work that what is added is the fixed cost of a call."""
    return torch.nn.Linear(8, 8), torch.rand(1, 8)


# Each with whether the target applies to it.
MODELS = {
    "ResNet-18, one image": (resnet, True),
    "MiniLM-L6, 128 tokens": (lambda: minilm(128), True),
    "MiniLM-L6, 32 tokens": (lambda: minilm(32), True),
    "one small layer": (one_layer, False),
}


def seconds(model, inputs):
    start = time.thread_time()
    model(inputs)
    return time.thread_time() - start


@torch.no_grad()
def compare(make, pairs):
    """The median time of a plain pass, and of what a redirected pass beside it adds."""
    model, inputs = make()
    data = gpupickle.dumps(model.eval())
    plain, redirected = gpupickle.loads(data), gpupickle.loads(data, redirect=True)
    # Where its weights lie in memory changes a model's speed by a few percent.
    redirected.load_state_dict(plain.state_dict(), assign=True)
    timings = [(seconds(plain, inputs), seconds(redirected, inputs)) for _ in range(pairs + 3)][3:]
    return statistics.median(a for a, _ in timings), statistics.median(b - a for a, b in timings)


def report(pairs=100):
    torch.set_num_threads(1)
    print(f"\nredirect: CPU time on one thread, medians of {pairs} alternating passes")
    for title, (make, has_target) in MODELS.items():
        plain, added = compare(make, pairs)
        line = f"  {title:<24}{1000 * plain:>8.2f} ms{1000 * added:>+8.2f} ms"
        if has_target:
            verdict = "met" if added <= TARGET * plain else "MISSED"
            line += f"{added / plain:>+8.1%}  <= {TARGET:.0%}  {verdict}"
        print(line, flush=True)
