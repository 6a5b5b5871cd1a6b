"""Which upgrade serves which of transformers' classes, and which names are gone."""

from gpupickle.backends.transformers import configs, models, processors, tokenizers
from gpupickle.registry import BACKENDS, Upgrade, Upgrades

# No state says which release wrote it: a config's `transformers_version` is that of the files
# which it was first read from. So each row tells an old state by its keys.
_ROWS = [
    Upgrade("PreTrainedConfig", "", configs.upgrade_config),
    Upgrade("GenerationConfig", "", configs.upgrade_generation_config),
    Upgrade("PreTrainedModel", "", models.note_model),
    Upgrade("PreTrainedTokenizerBase", "5.0", tokenizers.upgrade_tokenizer),
    Upgrade("TorchvisionBackend", "5.0", processors.upgrade_image_processor),
    Upgrade("FeatureExtractionMixin", "", processors.upgrade_feature_extractor),
    Upgrade("Pipeline", "", processors.upgrade_pipeline),
]
BACKENDS.add("upgrades", "transformers")(Upgrades(_ROWS, proven=("4.30", "5.27")))


@BACKENDS.add("resolve", "transformers")
def resolve(module: str, qualname: str) -> object:
    """Find what takes the place of a name that the installed release lacks."""
    if ".tokenization_" in module:
        return tokenizers.resolve(module, qualname)
    return models.resolve(module, qualname)
