"""Generate as a release of version 4 did, by overriding the steps that have changed since."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import torch
from transformers import GenerationConfig, GenerationMixin

from gpupickle.backends.transformers.dating import ignored_mask
from gpupickle.registry import State
from gpupickle.unpickling.upgrades import CannotUpgrade, release

if TYPE_CHECKING:
    from gpupickle.backends.transformers.old_calls import OldCall

# By architecture: the last release in which the model numbered the positions, and not `generate`.
_NUMBERED_UNTIL = {
    name: last
    for last, names in {
        44: "gpt_neox_japanese",
        45: """bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert
            opt rembert roberta roberta-prelayernorm xlm-roberta xmod""",
        51: "biogpt",
        53: "blip_text_model",
        57: "ctrl flaubert openai-gpt roc_bert xlm xlm-roberta-xl",
    }.items()
    for name in names.split()
}
_UNMASKED = "ctrl", "openai-gpt"  # which were not passed the mask
_HYBRID = "cohere2", "gemma2", "gemma3_text"  # whose cache had a fixed size until 4.51
_CACHE_OPTIONS = {"cache", "past_key_values", "cache_implementation"}
_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"
# The library's names for the arguments of a step of beam search.
_IS_OPEN, _HAS_ENDED = "is_early_stop_heuristic_unsatisfied", "next_token_hits_stopping_criteria"
_KEPT = "sequences", "beam_scores", "beam_indices", "is_sent_finished"
_TO_END_A_ROW = (
    *(_IS_OPEN, "beam_scores", "is_sent_finished"),
    *("decoder_prompt_len", "early_stopping", "length_penalty"),
)


def settle_options(options: Any, config: State, releases: list[int]) -> list[str]:
    """Make a generation config say what was used. Returns the options for which that is not known.

    What was set on the model's own `config` counted too, unless the generation config had been
    edited. Whether it had can be seen only from the values.
    """
    usual = GenerationConfig._get_default_generation_params()
    defaults = {name: usual[name] for name in usual.keys() & config.keys() - {"use_cache"}}
    defaults["max_new_tokens"] = None

    def is_set(state: State, name: str) -> bool:
        return state.get(name) not in (None, defaults.get(name))

    own, unsure = vars(options), []
    names = [*defaults, *_TOKENS]
    differing = [name for name in names if is_set(config, name) and config[name] != own.get(name)]
    is_edited = any(is_set(own, name) and not is_set(config, name) for name in defaults)
    is_read = releases[-1] < 37 or any(is_set(config, name) for name in defaults)
    if own.get("_from_model_config") and is_read and not is_edited:
        # A composite model began with its decoder's tokens, so other tokens show no edit.
        clashing = {name for name in differing if is_set(own, name)}
        if clashing - {*_TOKENS} or clashing == {*differing}:
            unsure = sorted(differing)
        else:
            own.update({name: config[name] for name in differing})
    return unsure


def generate(call: "OldCall", model: Any, /, *args: Any, **options: Any) -> Any:
    chosen = options.get("generation_config", next(iter(args[1:]), None))
    if chosen is None and (unsure := [name for name in call.unsure if name not in options]):
        raise CannotUpgrade(
            f"its config and its generation config differ in {', '.join(unsure)}, and the file "
            "does not say which was set later: pass the values that you want"
        )
    is_whisper = hasattr(model, "detect_language")  # which works out its lengths by itself
    if chosen is None and options.get("max_new_tokens") and not is_whisper:
        options.setdefault("max_length", None)  # or its config's old default draws a warning
    cls: Any = type(model)
    view: Any = object.__new__(_with_old_steps(cls))
    view.__dict__ = vars(model)
    view._run = _Run(call.releases, has_own_cache=bool(options.keys() & _CACHE_OPTIONS))
    is_early_whisper = is_whisper and call.latest <= 47
    return (_transcribe if is_early_whisper else cls.generate)(view, *args, **options)


def _transcribe(view: Any, /, *args: Any, **options: Any) -> Any:
    """Have Whisper keep its prompt in what it gives for no more sound than it hears at once."""
    features = options.get("input_features", next(iter(args), None))
    if features is not None and features.shape[-1] > 2 * view.config.max_source_positions:
        return type(view).generate(view, *args, **options)
    found = type(view).generate(view, *args, **{"force_unique_generate_call": True, **options})
    # From 4.43 it dropped the token that ends the longest row, where that is the padding too.
    is_trimmed = view._run.releases[0] >= 43 and torch.is_tensor(found)
    is_padding = is_trimmed and (found[:, -1] == view._run.options.pad_token_id).all()
    return found[:, :-1] if is_padding else found


@functools.cache
def _with_old_steps(cls: type) -> type:
    """A subclass of the same name, since the library looks some things up by that."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (_OldSteps, cls), names)


def _positions(mask: Any) -> Any:
    return (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, 1)


@dataclasses.dataclass
class _Run:
    """What is known of one call."""

    releases: list[int]
    has_own_cache: bool
    has_numbered: bool = False  # whether `generate` numbers the positions by a plain mask
    is_padded: bool = False
    options: Any = None  # its generation config


class _OldSteps(GenerationMixin):  # type: ignore[misc]
    """Its instance shares a model's attributes for one call."""

    __slots__ = ("_run",)
    _run: _Run

    def _get_logits_processor(self, *args: Any, **options: Any) -> Any:
        """See to what comes before the first step, since this is given all that is prepared."""
        run, given = self._run, options.get("model_kwargs", {})
        run.options, mask = options.get("generation_config"), given.get("attention_mask")
        run.is_padded = torch.is_tensor(mask) and not mask.all()
        if run.is_padded:
            self._check_padded()
            if self.config.model_type in _UNMASKED and ignored_mask(run.releases, 56):
                given["attention_mask"] = torch.ones_like(given["attention_mask"])
        processors = super()._get_logits_processor(*args, **options)
        for processor in processors:
            if torch.is_tensor(getattr(processor, "prompt_ignore_length", None)):
                processor.prompt_ignore_length = None  # padding counted as a repetition too
        return processors

    def _check_padded(self) -> None:
        is_of_text = self.config.is_encoder_decoder and self.main_input_name == "input_ids"
        if is_of_text and self._run.releases == [49]:
            raise CannotUpgrade("its decoder attended to the padding of a batch: give it none")
        if self.config.model_type == "xlm-roberta-xl" and self._run.releases[-1] >= 48:
            raise CannotUpgrade("it numbered the tokens of a padded batch otherwise")

    def _prepare_position_ids_for_generation(self, inputs: Any, given: State) -> Any:
        is_early = self._run.releases[-1] <= _NUMBERED_UNTIL.get(self.config.model_type, 0)
        if is_early or self._has_an_old_prefix():
            return None
        positions = super()._prepare_position_ids_for_generation(inputs, given)
        mask = given.get("attention_mask")
        self._run.has_numbered = mask is not None and positions.shape == mask.shape
        return _positions(mask) if self._run.has_numbered else positions

    def _has_an_old_prefix(self) -> bool:
        """Whether PEFT is calling with a tuned prefix. It ignored positions until 0.19."""
        caller = getattr(self.prepare_inputs_for_generation, "__self__", None)
        config = getattr(caller, "active_peft_config", None)
        is_tuned = config is not None and config.peft_type == "PREFIX_TUNING"
        return is_tuned and release(vars(config).get("peft_version") or "") < (0, 19)

    def _update_model_kwargs_for_generation(self, *args: Any, **options: Any) -> Any:
        given = super()._update_model_kwargs_for_generation(*args, **options)
        if self._run.has_numbered and self._run.is_padded:  # go on from a row's last token
            given["position_ids"] = _positions(given["attention_mask"])
        cache = given.get("cache", given.get("past_key_values"))
        if cache is not None and self._had_a_fixed_cache():
            self._slide_early(cache)
        return given

    def _had_a_fixed_cache(self) -> bool:
        is_old = self._run.releases[-1] <= 51 and not self._run.has_own_cache
        is_hybrid = is_old and self.generation_config.cache_implementation == "hybrid"
        return is_hybrid and self.config.get_text_config().model_type in _HYBRID

    def _slide_early(self, cache: Any) -> None:
        """Drop the first token a step too soon, and leave zeros in the place that is freed."""
        run, size = self._run, self.config.get_text_config().sliding_window
        length = cache.get_seq_length()
        if run.is_padded and run.releases[-1] <= 47 and length > size:
            raise CannotUpgrade(f"beyond {size} tokens it masked other tokens of a padded batch")
        if run.releases[-1] >= 49:  # since when the last token of all has filled the cache
            size = min(size, run.options.max_length - 1)
        for layer in cache.layers if length == size - 1 else ():
            if layer.is_sliding:
                layer.keys, layer.values = (
                    torch.nn.functional.pad(held[:, :, 1:], (0, 0, 0, 1))
                    for held in (layer.keys, layer.values)
                )

    # Beam search. Until 4.49 a row ended by its best candidate, even one that had just ended.
    # From then until 4.53 no row ended before the others.

    def _check_early_stop_heuristic(self, **given: Any) -> Any:
        is_open = given[_IS_OPEN]
        if self._run.releases[-1] <= 49:
            return is_open  # as `_update_finished_beams` has left it
        is_open = super()._check_early_stop_heuristic(**given)
        return is_open | is_open.any() if self._run.releases[-1] <= 53 else is_open

    def _update_finished_beams(self, **given: Any) -> Any:
        if self._run.releases[-1] >= 50:
            return super()._update_finished_beams(**given)
        options, length = self._run.options, given["cur_len"]
        tokens, scores = given["topk_running_sequences"].clone(), given["topk_log_probs"]
        has_ended = torch.zeros_like(scores, dtype=torch.bool)
        if (ends := options._eos_token_tensor) is not None:
            has_ended = torch.isin(tokens[:, :, length], ends)
            tokens[:, :, length][has_ended] = ends[0]
            tokens[:, :, length + 1 :] = options._pad_token_tensor
        given["topk_running_sequences"] = tokens
        if self._run.releases[-1] <= 35:  # a beam's length had its prompt, and not its end
            given["decoder_prompt_len"] = 0
            penalty = ((length + 1) / length) ** given["length_penalty"]
            given["topk_log_probs"] = torch.where(has_ended, scores * penalty, scores)
        is_stopped = given[_HAS_ENDED].all()
        kept = super()._update_finished_beams(**given | {_HAS_ENDED: has_ended})
        given.update(zip(_KEPT, kept, strict=True))
        given[_IS_OPEN] &= super()._check_early_stop_heuristic(  # in place, for the caller
            **{name: given[name] for name in _TO_END_A_ROW},
            running_beam_scores=scores,
            cur_len=length + 1,
            max_length=options.max_length,
        )
        if not is_stopped:
            return kept
        every = torch.ones_like(given["top_num_beam_mask"])  # the best that still run compete
        given |= {_HAS_ENDED: ~has_ended, "top_num_beam_mask": every}
        return super()._update_finished_beams(**given)
