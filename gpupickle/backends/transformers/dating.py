"""Tell which releases of version 4 may have written a model. They are given by their minor numbers.

Another tool's file has no version, and a config's own is that of the files which it was first read
from. But constructors have gained and lost attributes.
"""

from typing import Any

from gpupickle.imports import package_of
from gpupickle.registry import State
from gpupickle.unpickling.upgrades import CannotUpgrade, release

FIRST, LAST = 30, 57

Marks = dict[str, tuple[int, int]]  # by an attribute: the first and the last release to set it

_OF_ALL: Marks = {
    "_attn_implementation_internal": (36, LAST),
    "_attn_implementation_autoset": (46, 53),
    "_tp_plan": (47, LAST),
    "loss_type": (48, LAST),
    "_pp_plan": (49, LAST),
    "_no_split_modules": (50, LAST),
    "_output_attentions": (53, LAST),
    "_ep_plan": (56, LAST),
}
# By an attribute that only some models have: the marks of those.
_OF_SOME: dict[str, Marks] = {
    "_from_model_config": {  # those that generate
        "num_assistant_tokens": (35, LAST),
        "prompt_lookup_num_tokens": (37, LAST),
        "max_matching_ngram_size": (39, LAST),
        "token_healing": (42, LAST),
        "dola_layers": (43, LAST),
        "is_assistant": (45, LAST),
        "compile_config": (47, 51),  # to something other than None
    },
    "is_loaded_in_8bit": {  # those that `from_pretrained` made
        "is_loaded_in_8bit": (FIRST, 37),
        "is_quantized": (FIRST, 31),
    },
}


def releases_of(model: Any, configs: list[State], written: str | None) -> list[int]:
    """The releases that may have written a model. There are none for one of version 5.

    The `configs` are the states of the model's config and generation config, as they were saved.
    """
    if len(stated := release(written or "")) > 1:
        return [max(stated[1], FIRST)] if stated[0] == 4 else []
    stock = [vars(part) for part in model.modules() if package_of(type(part)) == "transformers"]
    return fitting([vars(model), *configs, *stock])


def fitting(states: list[State]) -> list[int]:
    """The releases that best fit the states of a model's modules and configs."""
    names: set[str] = set().union(*states)
    if "torchscript" not in names or "all_tied_weights_keys" in names:
        return []
    if all(state.get("compile_config") is None for state in states):
        names.discard("compile_config")
    marks = dict(_OF_ALL)
    for name in names & _OF_SOME.keys():
        marks |= _OF_SOME[name]
    misfits = {
        minor: sum((name in names) != (low <= minor <= high) for name, (low, high) in marks.items())
        for minor in range(FIRST, LAST + 1)
    }
    return [minor for minor, count in misfits.items() if count == min(misfits.values())]


def ignored_mask(releases: list[int], last: int) -> bool:
    """Whether the writer is among the releases, up to `last`, in which a model ignored its mask."""
    if releases[0] <= last < releases[-1]:
        raise CannotUpgrade(
            f"until 4.{last} it ignored its mask, and the file does not say which release wrote it"
        )
    return releases[0] <= last
