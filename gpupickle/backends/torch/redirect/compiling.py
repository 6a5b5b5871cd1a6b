"""Have `torch.compile` trace a redirected model, and never the steps that redirect it."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from gpupickle.imports import import_name
from gpupickle.patching import original_of, wrap_for_good
from gpupickle.redirecting import models


@functools.cache
def install() -> None:
    """These serve calls from outside any scope, and act only on a redirected model."""
    models.Compiler.is_tracing = torch.compiler.is_dynamo_compiling
    models.Compiler.untraced = torch.compiler.disable
    wrap_for_good(torch, "compile", _compile)
    if "torch._dynamo" in sys.modules:  # which takes seconds to import
        _skip_lookups()


def _skip_lookups() -> None:
    """Compiled on its own, the lookup of a method would give that method by looking it up."""
    import_name("torch._dynamo.eval_frame", "skip_code")(models.LOOKUP)


def _compile(original: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    """Enter the redirect around what is compiled, which then needs no break in its graph."""
    _skip_lookups()
    is_method = type(model) is MethodType
    bare = (
        MethodType(original_of(model.__func__), model.__self__) if is_method else original_of(model)
    )
    compiled = original(bare, **options)
    if not isinstance(compiled, torch.nn.Module):
        return models.like(model, compiled)
    if callable(forward := vars(compiled).get("forward")):
        vars(compiled)["forward"] = models.like(model, forward)
    return compiled
