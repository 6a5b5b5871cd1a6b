"""What prepares images and sound for a model, and the pipelines that hold both."""

from typing import Any

from gpupickle.backends.old_defaults import stored_defaults
from gpupickle.imports import exists, import_name, package_of
from gpupickle.registry import ReplaceWith
from gpupickle.unpickling.session import current_session
from gpupickle.unpickling.upgrades import CannotUpgrade


def upgrade_image_processor(processor: Any, state: Any) -> Any:
    """A class that resized with PIL now does so with torchvision, which gives other pixels.

    The old way has another name.
    """
    if type(state) is not dict or "_valid_kwargs_names" in state:
        return state
    current_session().check_change(processor, state)
    name = f"{type(processor).__name__}Pil"
    if package_of(type(processor)) != "transformers" or not exists("transformers", name):
        raise CannotUpgrade("it would now resize with torchvision, and give other pixels")
    options = {key: value for key, value in state.items() if not key.startswith("_")}
    return ReplaceWith(import_name("transformers", name)(**options))


def upgrade_feature_extractor(extractor: Any, state: Any) -> Any:
    added = stored_defaults(type(extractor), "transformers")
    return added | state if type(state) is dict else state


def upgrade_pipeline(pipeline: Any, state: Any) -> Any:
    """Have a pipeline generate with the options that it had, and none of today's defaults."""
    if type(state) is not dict or "_generate_kwargs" in state:
        return state
    options = {name: state[name] for name in state.keys() & {"generation_config"}}
    added = dict.fromkeys(("assistant_model", "assistant_tokenizer", "prefix", "processor"))
    return {**added, "_generate_kwargs": options, "_generation_defaults": {}, **state}
