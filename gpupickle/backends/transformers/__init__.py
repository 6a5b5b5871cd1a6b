"""transformers: the models, configs and tokenizers that another of its releases saved."""

from gpupickle.backends.transformers import devices, kernels, table

__all__ = ["devices", "kernels", "table"]
