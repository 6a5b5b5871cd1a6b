"""Methods with which a rebuilt model of version 4 answers as it did, or else refuses the call.

They are attributes of the model, and not hooks, since PEFT calls `forward` itself.
"""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from gpupickle.backends.transformers import old_generation
from gpupickle.backends.transformers.dating import ignored_mask
from gpupickle.imports import frozen, package_of
from gpupickle.registry import State
from gpupickle.unpickling.upgrades import CannotUpgrade, refusal


@frozen
class OldCall:
    """Takes the place of a model's method. Files name it, so its attributes are frozen.

    :ivar releases: the minor numbers of those that may have written the model.
    :ivar unsure: the options of `generate` for which the old value is not known.
    """

    def __init__(self, model: Any, name: str, releases: list[int], unsure: list[str]) -> None:
        self.model, self.name, self.releases, self.unsure = model, name, releases, unsure

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self.__func__(self.model, *args, **options)

    @property
    def __func__(self) -> Callable[..., Any]:
        """As a method has. accelerate wraps it, and binds the result to the model."""

        def method(model: Any, /, *args: Any, **options: Any) -> Any:
            try:
                return _METHODS[self.name](self, model, *args, **options)
            except CannotUpgrade as reason:
                written = " to ".join(f"4.{n}" for n in sorted({*self.releases[:1], self.latest}))
                what = f"this call of a {type(model).__name__}"
                raise refusal(what, str(reason), "transformers", written) from None

        return method

    @property
    def __signature__(self) -> inspect.Signature:
        """By which `Trainer` and `generate` choose what to pass."""
        return inspect.signature(getattr(type(self.model), self.name).__get__(self.model))

    def __getattr__(self, name: str) -> Any:
        """Describe the class's own method, as `torch.export` asks a `forward` to."""
        if name not in ("__code__", "__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(getattr(type(self.model), self.name), name)

    @property
    def latest(self) -> int:
        return self.releases[-1]


def known_to(model: Any) -> OldCall | None:
    """Any of the methods that a model was given when it was rebuilt before."""
    values = (value for part in model.modules() for value in vars(part).values())
    return next((value for value in values if type(value) is OldCall), None)


def give(model: Any, releases: list[int], unsure: list[str]) -> None:
    """Give a rebuilt model, and those within it, the methods that they need."""
    for part in model.modules() if releases else ():
        names = []
        if isinstance(part, GenerationMixin) and isinstance(part, PreTrainedModel):
            names += ["generate"]
        if any(way(part, releases) for way in (_poolings, _window, _saw_ahead, _saw_padding)):
            names += ["forward", "_replicate_for_data_parallel"]
        vars(part).update({name: OldCall(part, name, releases, unsure) for name in names})


def _forward(call: OldCall, model: Any, /, *args: Any, **options: Any) -> Any:
    given = dict(zip(call.__signature__.parameters, args, strict=False)) | options
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    if (inputs := given.get("inputs_embeds") if ids is None else ids) is not None:
        _check_attention(model, call.releases, inputs.shape[1], given)
    if _saw_padding(model, call.releases) and mask is not None and not mask.all():
        ignored_mask(call.releases, _MAMBA_UNMASKED_UNTIL)
        args, options = (), given | {"attention_mask": None}
    poolings = _poolings(model, call.releases)
    if poolings and ids is not None and model.config.pad_token_id is not None:
        model = _pooling_at(model, _old_tokens(model, poolings, ids, mask))
    return type(model).forward(model, *args, **options)


def _replicate(call: OldCall, model: Any) -> Any:
    """Make a copy for one of `DataParallel`'s devices, whose methods do not lead back here."""
    replica = type(model)._replicate_for_data_parallel(model)
    for name in _METHODS:
        if type(vars(replica).get(name)) is OldCall:
            vars(replica)[name] = OldCall(replica, name, call.releases, call.unsure)
    return replica


_METHODS: dict[str, Callable[..., Any]] = {
    "forward": _forward,
    "generate": old_generation.generate,
    "_replicate_for_data_parallel": _replicate,
}


# The token by which a decoder classifies. It is now the last one that is not padding.

Pooling = Callable[[Any], Any]  # from where the padding is, to a position for each row


def _by_count(is_padding: Any) -> Any:
    return (~is_padding).sum(-1) - 1


def _before_padding(is_padding: Any) -> Any:
    return is_padding.int().argmax(-1) - 1


# By architecture: the last release that counted tokens. For the others it was 4.31.
_COUNTED_UNTIL = {"bloom": 36, "falcon": 36, "mpt": 36, "biogpt": 57}


def _poolings(model: Any, releases: list[int]) -> set[Pooling]:
    """The rules other than today's by which a classifier may have picked its token."""
    names = (base.__name__ for base in type(model).__mro__ if package_of(base) == "transformers")
    if not (next(names, "").endswith("ForSequenceClassification") and _head_of(model)):
        return set()
    counted = _COUNTED_UNTIL.get(model.config.model_type, 31)
    old = (minor for minor in releases if minor <= max(counted, 48))
    return {_by_count if minor <= counted else _before_padding for minor in old}


def _head_of(model: Any) -> str | None:
    """The layer that scores every token. An encoder's has another name."""
    name = "classifier" if model.config.model_type == "ctrl" else "score"
    return name if name in model._modules else None


def _old_tokens(model: Any, poolings: Iterable[Pooling], ids: Any, mask: Any) -> Any:
    tokens, *others = (rule(ids == model.config.pad_token_id) % ids.shape[1] for rule in poolings)
    if any((other != tokens).any() for other in others):
        raise CannotUpgrade(
            "those releases classify by different tokens unless all padding is on the right, "
            "and the file does not say which of them wrote it"
        )
    is_flat = getattr(mask, "shape", None) == ids.shape
    if _by_count in poolings and is_flat and not mask.cumsum(-1).gather(1, tokens[:, None]).all():
        raise CannotUpgrade("it classified a row by the padding on its left: pad on the right")
    return tokens


def _pooling_at(model: Any, tokens: Any) -> Any:
    """A copy for one call, whose head gives the scores of those tokens at every position."""
    name, copied = str(_head_of(model)), copy.copy(model)

    def head(states: Any) -> Any:
        scores = model._modules[name](states)
        rows = torch.arange(len(scores), device=scores.device)
        return scores[rows, tokens.to(scores.device)][:, None].expand_as(scores)

    vars(copied)[name] = head
    return copied


# What a token attends to

# By architecture: the releases in which its window was one token wider, or was not always applied.
_OTHER_WINDOW = {
    "mistral": range(34, 42),
    **dict.fromkeys(("mixtral", "phi3", "starcoder2"), range(36, 46)),
    "phimoe": range(55, 58),
}
_MAMBA_UNMASKED_UNTIL = 44


def _body_of(model: Any) -> str:
    """The architecture of a model that has no head. For any other module it is empty."""
    is_body = isinstance(model, PreTrainedModel) and model.base_model is model
    return str(model.config.model_type) if is_body else ""


def _window(model: Any, releases: list[int]) -> int | None:
    """The length beyond which a model slid its window otherwise, if it did."""
    if not set(releases).intersection(_OTHER_WINDOW.get(_body_of(model), ())):
        return None
    was_right = model.config._attn_implementation == "eager" and set(releases) <= {35, 36, 37, 38}
    return None if was_right else model.config.sliding_window


def _saw_ahead(model: Any, releases: list[int]) -> bool:
    """Whether it is the decoder that applied no mask when it was to fill a cache."""
    return _body_of(model) == "bert-generation" and model.config.is_decoder and releases[0] <= 46


def _saw_padding(model: Any, releases: list[int]) -> bool:
    return _body_of(model) == "mamba" and releases[0] <= _MAMBA_UNMASKED_UNTIL


def _check_attention(model: Any, releases: list[int], length: int, given: State) -> None:
    if window := _window(model, releases):
        caches = (given.get(name) for name in ("cache", "past_key_values"))
        if length + sum(cache.get_seq_length() for cache in caches if cache is not None) > window:
            raise CannotUpgrade(f"beyond {window} tokens it now slides its window otherwise")
    elif _saw_ahead(model, releases) and length > 1:
        use_cache = given.get("use_cache")
        if model.config.use_cache if use_cache is None else use_cache:
            raise CannotUpgrade("its tokens attended to later ones unless use_cache was False")
