"""Find the models that an earlier release saved, and have each rebuilt when the load is done."""

import inspect
import re
from typing import Any

from gpupickle.backends.transformers.configs import OldConfigs
from gpupickle.errors import warn
from gpupickle.imports import exists, import_name, imported, ours, package_of
from gpupickle.objects.stubs import make_stub
from gpupickle.objects.walk import reach
from gpupickle.registry import TYPE_RULES, State
from gpupickle.unpickling.session import Doubt, current_session
from gpupickle.unpickling.upgrades import CannotUpgrade, Upgrader, refusal
from gpupickle.versions import ENV_ADVICE

_HAS_PARTS = (
    r"transformers\.(activations|(cache|pytorch)_utils|(.*\.)?modeling_\w+|integrations\.\w+)"
)


class _Found:
    """What one load has met."""

    def __init__(self) -> None:
        self.models: list[Any] = []  # the old ones, each after those within it
        self.retired: list[Any] = []  # the objects whose classes are gone
        self.dropped: list[Any] = []  # what has been taken out of the models
        session = current_session()
        session.later(self.rebuild)
        # An architecture may compute in another way, so an example is replayed if there is one.
        cause = "it was rebuilt for the installed transformers"
        session.findings.doubts.append(Doubt(cause, ENV_ADVICE, warns=False))

    def rebuild(self) -> None:
        done = set(map(id, self.dropped))
        session = current_session()
        written = session.local(Upgrader).writer.get("transformers")
        while self.models:
            if id(model := self.models.pop()) not in done:
                configs = model.config, vars(model).get("generation_config")
                states = session.local(OldConfigs).states(*configs)
                try:
                    done |= ours("backends.transformers.rebuilding.rebuild")(model, states, written)
                except CannotUpgrade as reason:
                    _refuse(model, str(reason))
        for part in self.retired:
            if id(part) not in done:
                _refuse(part, "that class is gone, and it is not within a whole model")


def _refuse(obj: Any, why: str) -> None:
    session = current_session()
    written = session.local(Upgrader).writer.get("transformers")
    error = refusal(f"its {type(obj).__name__}", why, "transformers", written)
    if session.options.missing != "stub":
        raise error from None
    warn(f"a model only holds its weights, because {error}")
    obj.forward = make_stub(type(obj).__module__, type(obj).__name__)()


def note_model(model: Any, state: Any) -> Any:
    """A model is rebuilt later, since the one that holds it may have another layout too."""
    session = current_session()
    if type(state) is dict and id(state.get("config")) in session.local(OldConfigs):
        session.local(_Found).models.append(model)
        _drop_cache(state)
    return state


def _drop_cache(state: State) -> None:
    """Drop what `generate` kept for its next call, whose classes may be gone."""
    parts = [state.pop("_cache", None), state.get("_modules", {}).pop("_cache", None)]
    current_session().local(_Found).dropped += reach(_present(parts), _caches_in)


def _caches_in(cache: Any) -> list[Any]:
    held = {**vars(cache), **vars(cache).get("_modules", {})}
    inner = [held.get(f"{kind}_attention_cache") for kind in ("self", "cross")]
    return _present([*inner, *held.get("layers", ())])


def _present(parts: list[Any]) -> list[Any]:
    return [part for part in parts if part is not None]


def resolve(module: str, qualname: str) -> Any:
    """Give a part of a model whose class is gone a plain one, which holds it until the rebuild."""
    names = current_session().names
    if not re.fullmatch(_HAS_PARTS, module) or not names.may_import(module, qualname):
        return NotImplemented
    if not names.can_import("transformers") or exists(module, qualname):
        return NotImplemented

    def set_state(part: Any, state: Any) -> None:
        base.__setstate__(part, state)
        current_session().local(_Found).retired.append(part)

    base = import_name("torch.nn", "Module")
    return type(qualname, (base,), {"__module__": module, "__setstate__": set_state})


@TYPE_RULES.add("after_load", "torch.nn.modules.module.Module")
def check_attention(module: Any) -> None:
    """Refuse an old attention layer that no model holds. It lacks the config that it now reads."""
    cls = type(module)
    if cls.__name__.endswith("Attention") and "config" not in vars(module):
        reads = getattr(getattr(inspect.unwrap(cls.forward), "__code__", None), "co_names", ())
        if package_of(cls) == "transformers" and "config" in reads:
            _refuse(module, "it is not within a whole model, from whose config it could be rebuilt")


@TYPE_RULES.add("after_load", "transformers.modeling_utils.PreTrainedModel")
def register_outputs(model: Any) -> None:
    """Do what only a constructor does, or a new process gets no hidden states and attentions."""
    registry = imported("transformers.utils.output_capturing", "_CAN_RECORD_REGISTRY")
    if registry is not None:
        registry[str(type(model)) if type(registry) is dict else model] = model._can_record_outputs
