"""Redirect TorchScript, whose graphs run without Python and have devices written into them.

A graph that names an absent GPU is run as an edited copy. The original is left as it is, so
that the module still asks for a GPU when it is saved again.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpupickle.backends.torch.redirect.devices import gpu, moved, name_of
from gpupickle.backends.torch.script import gpus_in_archive
from gpupickle.redirecting.patcher import RedirectPatcher

Function = Callable[..., Any]


def install(patcher: RedirectPatcher) -> None:
    patcher.wrap(torch.jit, "load", _load)
    patcher.wrap(torch._C.ScriptMethod, "__call__", _call)
    patcher.wrap(torch._C.ScriptFunction, "__call__", _call)


def _load(original: Function, f: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
    if map_location is None:  # torch can only put all of the tensors on one device
        map_location = next((each for each in gpus_in_archive(f) if moved(each) != each), None)
    return original(f, moved(map_location), *args, **options)


class _Script:
    """The devices that a method or function names, and its copies for other devices."""

    def __init__(self, script: Any) -> None:
        self.devices = [device for _, device in _requests(script.inlined_graph, script)]
        self.copies: dict[tuple[str, ...], Function] = {}


_SCRIPTS: "weakref.WeakKeyDictionary[Any, _Script]" = weakref.WeakKeyDictionary()


def _call(original: Function, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    known = _SCRIPTS.get(script) or _SCRIPTS.setdefault(script, _Script(script))
    targets = tuple(str(moved(device)) for device in known.devices)
    args = tuple(moved(each) if isinstance(each, torch.device) else each for each in args)
    if targets == tuple(known.devices):
        return original(script, *args, **kwargs)
    if targets not in known.copies:
        known.copies[targets] = _edited_copy(script)
    owner = [script.owner] if isinstance(script, torch._C.ScriptMethod) else []
    rest = script.schema.arguments[len(owner) + len(args) :]  # whose defaults a copy lacks
    defaults = {each.name: each.default_value for each in rest if each.has_default_value()}
    given = {**defaults, **kwargs}
    if given.keys() != {each.name for each in rest}:
        return original(script, *args, **kwargs)  # for torch to say what is wrong
    return known.copies[targets](*owner, *args, *(given[each.name] for each in rest))


def _edited_copy(script: Any) -> Any:
    graph = script.inlined_graph  # which is a new one each time
    for node, device in list(_requests(graph, script)):
        with graph.insert_point_guard(node):
            target = graph.insertConstant(gpu(device))
            if node.kind() == "aten::cuda":
                target = graph.insert("aten::to", [node.input(), target])
        node.output().replaceAllUsesWith(target)
    torch._C._jit_pass_dce(graph)
    return torch._C._create_function_from_graph(script.name, graph)


def _requests(graph: Any, script: Any) -> Iterator[tuple[Any, str]]:
    """The nodes that ask for an accelerator, each with its name."""
    for node in graph.findAllNodes("aten::cuda"):
        yield node, "cuda"
    for kind in ("prim::Constant", "prim::GetAttr", "aten::device"):
        for node in graph.findAllNodes(kind):
            is_device = node.output().type().kind() == "DeviceObjType"
            if is_device and (name := name_of(_known(node.output(), script))):
                yield node, name


def _known(value: Any, script: Any) -> Any:
    """What a value of a graph will be, or None if that cannot be told before it runs."""
    node = value.node()
    if node.kind() == "aten::device":
        return ":".join(str(_known(each, script)) for each in node.inputs())
    if node.kind() == "prim::GetAttr":
        holder = _known(node.input(), script)
        return holder.getattr(node.s("name")) if isinstance(holder, torch._C.ScriptModule) else None
    if node.kind() == "prim::Param" and value.offset() == 0:
        return getattr(script, "owner", None)
    return value.toIValue()
