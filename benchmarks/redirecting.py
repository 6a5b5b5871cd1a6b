"""What a redirect adds to a forward pass."""

import statistics
import time

import torch
from torch.overrides import TorchFunctionMode

import gpupickle

MOST_SHARE, MOST_SECONDS = 0.05, 0.06e-3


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


# Each with whether its target is a share of the pass, and not a time.
MODELS = {
    "ResNet-18, one image": (resnet, True),
    "MiniLM-L6, 128 tokens": (lambda: minilm(128), True),
    "MiniLM-L6, 32 tokens": (lambda: minilm(32), True),
    "one small layer": (one_layer, False),
}


class EmptyMode(TorchFunctionMode):
    """What torch charges any code for seeing its operations, and so the least a redirect costs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs) if kwargs else function(*args)


def seconds(model, inputs):
    start = time.thread_time()
    model(inputs)
    return time.thread_time() - start


@torch.no_grad()
def compare(make, pairs):
    """The median time of a plain pass, and of what a redirect and an empty mode add to it."""
    model, inputs = make()
    data = gpupickle.dumps(model.eval())
    plain, redirected = (gpupickle.loads(data, redirect=each) for each in (False, True))
    # Where its weights lie in memory changes a model's speed by a few percent.
    plain.load_state_dict(redirected.state_dict(), assign=True)

    def watched(inputs):
        with EmptyMode():
            return plain(inputs)

    calls = plain, redirected, watched
    timings = [[seconds(call, inputs) for call in calls] for _ in range(pairs + 3)][3:]
    return map(statistics.median, zip(*((a, b - a, c - a) for a, b, c in timings), strict=True))


def report(pairs=100):
    torch.set_num_threads(1)
    print(f"\nredirect: CPU time on one thread, medians of {pairs} alternating passes")
    for title, (make, is_share) in MODELS.items():
        plain, added, least = compare(make, pairs)
        if is_share:
            target, is_met = (
                f"{added / plain:>+8.1%}  <= {MOST_SHARE:.0%}",
                added <= MOST_SHARE * plain,
            )
        else:
            target, is_met = f"  <= {1000 * MOST_SECONDS:.2f} ms", added <= MOST_SECONDS
        times = f"{1000 * plain:>8.2f} ms{1000 * added:>+8.3f} ms"
        verdict = f"{'met' if is_met else 'MISSED'}; an empty mode adds {1000 * least:.3f} ms"
        print(f"  {title:<24}{times}{target}  {verdict}", flush=True)
