"""torchvision: the models and transforms that an earlier release saved."""

from collections import OrderedDict
from typing import Any

from gpupickle.backends.old_defaults import adding, stored_defaults
from gpupickle.imports import exists, import_name, ours
from gpupickle.registry import BACKENDS, Change, State, Upgrade, Upgrades
from gpupickle.unpickling.session import current_session
from gpupickle.unpickling.upgrades import CannotUpgrade, Upgrader

_MISC = "torchvision.ops.misc"
# The classes that are gone from `torchvision.models`, and those that do the same with their parts.
_MOVED = {
    "ConvBNActivation": (_MISC, "Conv2dNormActivation"),
    "ConvBNReLU": (_MISC, "Conv2dNormActivation"),
    "SqueezeExcitation": (_MISC, "SqueezeExcitation"),
}


@BACKENDS.add("resolve", "torchvision")
def resolve(module: str, qualname: str) -> Any:
    names = current_session().names
    is_moved = qualname in _MOVED and names.may_import(module, qualname)
    if is_moved and names.can_import("torchvision") and not exists(module, qualname):
        return import_name(*_MOVED[qualname])
    return NotImplemented


def _layer(name: str, *args: Any) -> Any:
    return import_name("torch.nn", name)(*args)


def _no_antialias(transform: Any, state: State) -> State:
    """Until 0.17 only PIL's images were smoothed unless that was asked for, as with None today."""
    is_unset = state.get("antialias", "warn") == "warn"
    return {**state, "antialias": None} if is_unset else state


def _keeps_its_rounding(newer_key: str) -> Change:
    """Make a transform one of the retired subclasses.

    Another tool's file has no version. But each release needs its own torch, and a module of
    an older one lacks `newer_key`.
    """

    def change(transform: Any, state: State) -> State:
        cls = type(transform)
        is_old = newer_key not in state or "torchvision" in current_session().local(Upgrader).writer
        if is_old and not cls.__module__.startswith("gpupickle."):
            if cls.__module__ != "torchvision.transforms.transforms":
                raise CannotUpgrade("it would round its pixels otherwise")
            transform.__class__ = ours(f"backends.torchvision_retired.{cls.__name__}")
        return state

    return change


def _excitation(block: Any, state: State) -> State:
    """MobileNet's own class called the functions that are layers in today's."""
    old = state["_modules"]
    if "avgpool" in old:
        return state
    layers = OrderedDict(avgpool=_layer("AdaptiveAvgPool2d", 1), fc1=old["fc1"], fc2=old["fc2"])
    layers.update(activation=_layer("ReLU"), scale_activation=_layer("Hardsigmoid"))
    return {**state, "_modules": layers}


def _proposal_head(head: Any, state: State) -> State:
    """The activation after the convolution has moved from `forward` into a layer."""
    conv = state["_modules"].get("conv")
    if type(conv) is not import_name("torch.nn", "Conv2d") or not _is_stock_forward(head):
        return state
    block = _layer("Sequential", _layer("Sequential", conv, _layer("ReLU")))
    return {**state, "_modules": OrderedDict(state["_modules"], conv=block)}


def _swin(model: Any, state: State) -> State:
    """Two more steps of `forward` have become layers."""
    steps = {"permute": import_name(_MISC, "Permute")([0, 3, 1, 2]), "flatten": _layer("Flatten")}
    old = state["_modules"]
    return {**state, "_modules": OrderedDict(old, **{n: steps[n] for n in steps if n not in old})}


def _is_stock_forward(module: Any) -> bool:
    return str(type(module).forward.__module__).startswith("torchvision.")


def _new_options(obj: Any, state: State) -> State:
    """An option's default does what was done before there was one, unless a row above says not."""
    held = {
        name for table in ("_modules", "_parameters", "_buffers") for name in state.get(table, ())
    }
    defaults = stored_defaults(type(obj), "torchvision")
    return {name: defaults[name] for name in defaults.keys() - held} | state


_WITH_OPTIONS = """Resize RandomResizedCrop RandomRotation RandomAffine RandomPerspective
    GeneralizedRCNNTransform RegionProposalNetwork RoIHeads MultiScaleRoIAlign RoIAlign RetinaNet
    SSD FrozenBatchNorm2d RandomChoice"""
_ROWS = [
    Upgrade("SqueezeExcitation", "0.11", _excitation),
    Upgrade("AutoAugment", "0.11", adding(lambda state: {"policies": state.get("transforms")})),
    Upgrade("RPNHead", "0.13", _proposal_head),
    Upgrade("GaussianBlur", "0.13", _keeps_its_rounding("_load_state_dict_post_hooks")),
    Upgrade("SwinTransformer", "0.14", _swin),
    Upgrade("Resize RandomResizedCrop ImageClassification", "0.17", _no_antialias),
    Upgrade("RandomPerspective", "0.18", _keeps_its_rounding("_forward_hooks_always_called")),
    Upgrade("GeneralizedRCNNTransform", "", adding(lambda _: {"_skip_resize": False})),
    Upgrade(_WITH_OPTIONS, "", _new_options),
]
BACKENDS.add("upgrades", "torchvision")(Upgrades(_ROWS, proven=("0.9", "0.29")))
