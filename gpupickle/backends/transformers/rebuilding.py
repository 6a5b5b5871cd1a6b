"""Rebuild an old model for the installed release, by one rule for every architecture.

An empty model is made from the config. The old one's layers and weights are then moved into it,
under the names to which the library converts its old checkpoints. They stay the same objects, so
ties, optimizers, adapters and a head that the user has replaced are all kept.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel, core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from gpupickle.backends.old_defaults import stored_names
from gpupickle.backends.transformers import old_calls, old_ways
from gpupickle.backends.transformers.dating import releases_of
from gpupickle.backends.transformers.old_generation import settle_options
from gpupickle.imports import exists, package_of
from gpupickle.registry import State
from gpupickle.unpickling.upgrades import CannotUpgrade

_TABLES = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"
_BOOKKEEPING = vars(nn.Module()).keys() - _TABLES  # its hooks, and whether it is training
_KEPT = "config", "generation_config", "_hf_peft_config_loaded"
_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential


def rebuild(model: Any, configs: list[State], written: str | None) -> set[int]:
    """Rebuild a model in place. Returns the ids of the old modules that have been seen to.

    The `configs` are the saved states of its config and of any generation config.
    """
    releases, unsure = releases_of(model, configs, written), []
    if not releases and (known := old_calls.known_to(model)):
        releases, unsure = known.releases, known.unsure
    elif releases and len(configs) > 1:
        unsure = settle_options(model.generation_config, configs[0], releases)
    new = _empty_like(model)
    _check_runs(new)
    old_ways.keep(model, releases)
    move = _Move(model, new, get_model_conversion_mapping(new, add_legacy=False))
    move.run()
    old = {name: value for name, value in vars(model).items() if value is not None}
    is_users = not _is_stock(model)  # its constructor is not run, so what that has set must stay
    kept = {n: old[n] for n in old if n in _KEPT or (is_users and not n.startswith("_"))}
    added = {name: value for name, value in vars(model).items() if not hasattr(type(new), name)}
    model.__dict__ = added | vars(new) | kept
    old_calls.give(model, releases, unsure)
    return move.done


def _empty_like(model: Any) -> Any:
    """A model of the nearest stock class, which has its computed buffers but no weights."""
    stock = next(base for base in type(model).__mro__ if package_of(base) == "transformers")
    try:
        with torch.device("meta"):
            new = stock(model.config)
        if not hasattr(new, "all_tied_weights_keys"):  # a base class leaves this to its subclass
            new.post_init()
        for module in new.modules():
            for name in module._non_persistent_buffers_set:
                if (buffer := module._buffers.get(name)) is not None:
                    module._buffers[name] = torch.zeros_like(buffer, device="cpu")
        with torch.random.fork_rng(devices=[]):
            new.initialize_weights()
    except Exception as error:
        raise CannotUpgrade(f"it cannot be made from its config ({error!r})") from error
    device = next((weight.device for weight in model.parameters()), "cpu")
    return new._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))


def _check_runs(empty: Any) -> None:
    """Refuse a language model whose config this release accepts, and then cannot compute with.

    A copy is given one token, which is all that such a model needs. Its weights are views of one
    block of zeros, which takes no memory while nothing is written to it.
    """
    if type(empty).__name__ not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return
    size = max(tensor.nbytes for tensor in (*empty.parameters(), *empty.buffers()))
    zeros = torch.from_numpy(np.zeros(size, np.uint8))

    def filled(tensor: Any) -> Any:
        if not tensor.is_meta:
            return tensor.cpu()
        return zeros[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            copy.deepcopy(empty)._apply(filled).eval()(torch.zeros(1, 1, dtype=torch.long))
    except Exception as error:
        raise CannotUpgrade(f"with its config, a call now fails ({error!r})") from error


def _is_stock(module: Any) -> bool:
    return package_of(type(module)) == "transformers"


def _is_activation(module: Any) -> bool:
    return type(module).__module__ == "transformers.activations"


def _has_weights(module: Any) -> bool:
    return any(True for _ in module.parameters())


def _within(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class _Move:
    """Moves what one old module holds into a new one."""

    def __init__(self, old: Any, new: Any, conversions: list[Any]) -> None:
        self.old, self.new = old, new
        self.done: set[int] = set()
        self._slots = dict(new.named_modules(remove_duplicate=False))
        self._keys = new.state_dict()
        kind = core_model_loading.WeightConverter
        self._renamings = [each for each in conversions if not isinstance(each, kind)]
        self._converters = [each for each in conversions if isinstance(each, kind)]
        self._converting: dict[str, Any] = {}  # by a new name: the converter with its weights
        self._twins: list[tuple[Any, Any]] = []  # each old module, and the one in its place

    def run(self) -> None:
        self._move_parts("", self.old, self.new)
        for name, converter in self._converting.items():
            config = self.new.config
            for key, made in converter.convert(name, model=self.new, config=config).items():
                value = made[0] if type(made) is list else made
                self._put(key, nn.Parameter(value.detach(), value.requires_grad))
        self._check_filled()
        for old, new in self._twins:  # whoever else holds the old one now has the new one
            old.__class__, old.__dict__ = type(new), vars(new)
        for module in self.new.modules():
            if _is_stock(module):
                module.training = vars(module).pop("_was_training", self.old.training)

    def _renamed(self, key: str) -> tuple[str, str | None]:
        """A weight's new name, and the pattern of the converter that it needs, if any."""
        prefix = getattr(self.new, "base_model_prefix", None)
        found: tuple[str, str | None] = core_model_loading.rename_source_key(
            key, self._renamings, self._converters, prefix, self._keys
        )
        return (key, None) if key in self._keys and found[0] not in self._keys else found

    def _move_parts(self, path: str, old: Any, new: Any) -> None:
        """Move a module's tensors and children. `new` is None if nothing has its place."""
        self.done.add(id(old))
        if new is not None:
            self._move_settings(old, new)
        for name, tensor in (*old._parameters.items(), *old._buffers.items()):
            if tensor is not None:
                self._move_tensor(_within(path, name), tensor, old)
        for name, child in old._modules.items():
            if child is not None:
                self._move_child(_within(path, name), child, old)

    def _move_settings(self, old: Any, new: Any) -> None:
        """Keep the hooks and numbers, and leave out what the old module was without."""
        # Asking for hidden states can leave a module's own method among its attributes.
        is_own = getattr(old.forward, "__func__", None) is type(old).forward
        is_own = is_own or type(old.forward) is old_calls.OldCall
        if "forward" in vars(old) and not is_own and "_hf_hook" not in vars(old):
            raise CannotUpgrade(f"the forward method of its {type(old).__name__} was replaced")
        for name, value in (*vars(old).items(), *old._modules.items(), *old._parameters.items()):
            is_number = type(value) in (int, float) and type(vars(new).get(name)) is type(value)
            if name in _BOOKKEEPING or is_number:
                vars(new)[name] = value
            elif value is None and (name in new._modules or name in new._parameters):
                setattr(new, name, None)
        if isinstance(old, nn.ModuleList) and isinstance(new, nn.ModuleList):
            del new[len(old) :]
        if _is_stock(new):
            new._was_training = old.training

    def _move_child(self, path: str, child: Any, parent: Any) -> None:
        key, pattern = self._renamed(f"{path}.weight")
        place = key.rpartition(".")[0]
        slot = None if pattern else self._slots.get(place)
        if self._is_taken_apart(child, slot, pattern, parent):
            self._move_parts(path, child, slot)
            if slot is not None and _is_stock(child):
                self._twins.append((child, slot))
            return
        holder, _, name = place.rpartition(".")
        is_lost = slot is None and parent is not self.old and _has_weights(child)
        if pattern or (is_lost and not self._was_unused(place)):
            raise CannotUpgrade(f"there is no place for its {path}, a {type(child).__name__}")
        if slot is not None or parent is self.old:
            self._mend(child, slot)
            vars(self._slots[holder]).pop(name, None)
            self._slots[holder]._modules[name] = child
        else:  # such as a dropout that has become a number
            self.done |= set(map(id, child.modules()))

    def _was_unused(self, place: str) -> bool:
        """ESM made an embedding for positions even where it rotated by them instead."""
        kind = getattr(getattr(self.new, "config", None), "position_embedding_type", None)
        return kind == "rotary" and place.endswith("embeddings.position_embeddings")

    def _is_taken_apart(self, child: Any, slot: Any, pattern: str | None, parent: Any) -> bool:
        """Whether a child is the library's to lay out, and not a layer to be moved whole."""
        if _is_activation(child) or (slot is None and parent is self.old and self._is_added(child)):
            return False
        if isinstance(child, PreTrainedModel) and slot is not None:
            return _is_stock(child) and (type(child) is type(slot) or bool(self._renamings))
        if type(child) is nn.Identity:  # in whose place there may now be an empty list
            return type(slot) is nn.ModuleList and not slot
        if type(child) in _CONTAINERS:
            return any(_is_stock(part) and not _is_activation(part) for part in child.modules())
        is_layer = type(child).__module__.startswith("torch.nn.") and bool(child._parameters)
        return _is_stock(child) or (is_layer and bool(pattern or _is_stock(slot)))

    def _is_added(self, child: Any) -> bool:
        """Whether the new model has a place for none of the weights of a child of the old one."""
        name = next(name for name, each in self.old._modules.items() if each is child)
        return not any(
            self._renamed(f"{name}.{key}")[0] in self._keys for key in child.state_dict()
        )

    def _mend(self, module: Any, slot: Any) -> None:
        """See to the library's modules within one that is moved whole, as an adapter's are."""
        if isinstance(module, PreTrainedModel):  # which is rebuilt in its own turn
            return
        if _is_stock(slot) and type(module) is type(slot) and not _is_activation(module):
            move = _Move(module, new := copy.deepcopy(slot), [])
            move.run()
            module.__dict__ = vars(new)
            self.done |= move.done
            return
        if _is_stock(module):
            _check_usable(module)
        elif type(module) is nn.Embedding and _is_stock(slot) and isinstance(slot, nn.Embedding):
            raise CannotUpgrade("an adapter wraps an embedding that now does more than look up")
        for child in module.children():
            self._mend(child, slot)

    def _move_tensor(self, key: str, tensor: Any, holder: Any) -> None:
        new_key, pattern = self._renamed(key)
        path, _, name = new_key.rpartition(".")
        slot = self._slots.get(path)
        if pattern:
            converter = next(each for each in self._converters if pattern in each.source_patterns)
            converter = self._converting.setdefault(new_key, copy.deepcopy(converter))
            converter.add_tensor(new_key, key, pattern, tensor)
        elif new_key in self._keys or (slot is not None and name in slot._parameters):
            self._put(new_key, tensor)
        elif slot is not None and (computed := slot._buffers.get(name)) is not None:
            slot._buffers[name] = tensor if tensor.shape == computed.shape else computed
        elif holder is self.old:
            table = self.new._parameters if key in holder._parameters else self.new._buffers
            table[key] = tensor
            self.new._non_persistent_buffers_set |= {key} & holder._non_persistent_buffers_set
        elif isinstance(tensor, nn.Parameter):
            raise CannotUpgrade(f"there is no place for its weight {key}")

    def _put(self, key: str, tensor: Any) -> None:
        path, _, name = key.rpartition(".")
        slot = self._slots[path]
        (slot._parameters if name in slot._parameters else slot._buffers)[name] = tensor

    def _check_filled(self) -> None:
        """Tie the weights that were not saved twice, and refuse a model that lacks any other."""
        tied = getattr(self.new, "all_tied_weights_keys", {})
        weights = self.new.state_dict(keep_vars=True)
        is_real = not any(weight.is_meta for weight in self.old.parameters())
        for key, weight in weights.items():
            if is_real and isinstance(weight, torch.Tensor) and weight.is_meta:
                source = weights.get(tied.get(key, key), weight)
                if source.is_meta:
                    raise CannotUpgrade(f"it has no weight to serve as {key}")
                self._put(key, source)


def _check_usable(part: Any) -> None:
    """Refuse a module of the library's that no config describes, unless it works as it is."""
    cls = type(part)
    if not exists(cls.__module__, cls.__name__):
        return  # which is reported for all such parts
    lacking = [name for name in stored_names(cls, "transformers") if not hasattr(part, name)]
    if lacking and _is_activation(part):
        vars(part).update({**vars(cls()), **vars(part)})
    elif lacking or "Attention" in cls.__name__:  # whose layers return other things than they did
        raise CannotUpgrade(f"it has a {cls.__name__} that is not within a whole model")
