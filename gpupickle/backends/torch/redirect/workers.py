"""Refuse to start one worker for each GPU where there is none.

Such a program would end with success, having done nothing.
"""

import ast
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpupickle.backends.torch.redirect.devices import has_cuda, with_arguments
from gpupickle.objects.gpu_code import is_installed
from gpupickle.patching import calling_frame
from gpupickle.redirecting.scope import NeedsGPUError, RedirectPatcher

_NO_WORKERS = (
    "the program starts one worker for each GPU, and there is none, so it would do nothing. "
    "Run it with `gpupickle run --pretend-gpu`, or in redirect(pretend_gpu=True), to give it one"
)
_STARTERS = {"Process", "Thread", "Popen", "fork", "system", "submit", "apply_async", "remote"}


def install(patcher: RedirectPatcher) -> None:
    patcher.wrap_everywhere(torch.multiprocessing, "start_processes", _start_processes)
    patcher.wrap_after_import("torch.distributed.run", {"determine_local_world_size": _per_node})


@with_arguments
def _start_processes(arguments: dict[str, Any]) -> None:
    if arguments["nprocs"] == 0 and not has_cuda():
        raise NeedsGPUError(_NO_WORKERS)


def _per_node(original: Callable[[str], int], nproc_per_node: str) -> int:
    return 1 if nproc_per_node == "gpu" and not has_cuda() else original(nproc_per_node)


# A loop over no GPUs calls nothing that could be patched, so the code that counts them is read.


def check_count_of_none() -> None:
    """Raise if the code that is being told of no GPUs goes straight on to a worker for each.

    An installed library is left alone, since it may only be watching the GPUs.
    """
    frame = calling_frame()
    if frame is None or is_installed(sys.modules.get(frame.f_globals.get("__name__", ""))):
        return
    if _starts_workers(frame.f_code.co_filename, frame.f_lineno):
        raise NeedsGPUError(_NO_WORKERS)


@functools.cache
def _starts_workers(file: str, line: int) -> bool:
    source = "".join(linecache.getlines(file))
    if "range(" not in source or not any(f"{name}(" in source for name in _STARTERS):
        return False
    try:
        tree = ast.parse(source)
    except SyntaxError:  # it has been edited since
        return False
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    *_, rest = [], *_blocks_from(tree, line)
    return _loops_over({"device_count"}, rest, functions)


def _blocks_from(tree: ast.AST, line: int) -> Iterator[list[ast.stmt]]:
    """Each statement that spans a line, with those that follow it. The innermost comes last."""
    for node in ast.walk(tree):
        for block in (getattr(node, field, None) for field in ("body", "orelse")):
            for index, each in enumerate(block if isinstance(block, list) else ()):
                if each.lineno <= line <= each.end_lineno:
                    yield block[index:]  # type: ignore[index]


def _loops_over(counts: set[str], block: list[ast.stmt], functions: dict[str, Any]) -> bool:
    """Whether statements are sure to start a worker for each of `range(count)`.

    `counts` are the names that hold it. Code that may have a path for the CPU is left to run.
    """
    for statement in block:
        parts = list(ast.walk(statement))
        calls = [part for part in parts if isinstance(part, ast.Call)]
        tests = [part.test for part in parts if isinstance(part, ast.If | ast.IfExp)]
        asked = {_name(part) for test in tests for part in ast.walk(test)}
        if asked & {*counts, "is_available"} or any(type(part) is ast.Return for part in parts):
            return False
        if isinstance(statement, ast.If | ast.Try | ast.FunctionDef):
            continue
        ranges = {_name(call.args[0]) for call in calls if _name(call) == "range" and call.args}
        if ranges & counts and _STARTERS.intersection(map(_name, calls)):
            return True
        for call in calls:
            if function := functions.get(_name(call)):
                given = zip(function.args.args, call.args, strict=False)
                inner = {own.arg for own, value in given if _name(value) in counts}
                if inner and _loops_over(inner, function.body, {}):
                    return True
        if isinstance(statement, ast.Assign):
            names = set(map(_name, statement.targets)) - {""}
            counts = counts | names if _name(statement.value) in counts else counts - names
    return False


def _name(node: ast.AST) -> str:
    """The last word of a name such as `args.world_size`, or of the function that is called."""
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "attr", getattr(node, "id", "")))
