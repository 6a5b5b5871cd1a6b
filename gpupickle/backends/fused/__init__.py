"""flash-attn, xformers and apex, which only fuse what torch has: each in its plain torch form."""

from gpupickle.backends.fused import modules

__all__ = ["modules"]
