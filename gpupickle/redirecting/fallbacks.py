"""Give a loaded model the fused function that its module tried to import, and went on without.

On the GPU machine the import worked, and the model may have kept that answer, as in
``self.flash = HAS_FLASH``. Here it would then call a name that is None, or was never set.
"""

import ast
import contextlib
import functools
import linecache
import sys
from collections.abc import Callable
from importlib.util import resolve_name
from typing import Any

from gpupickle.objects.attributes import vars_of
from gpupickle.packages import FUSED_PACKAGES

Namespace = dict[str, Any]


def supply(module: str, enter: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    """Import again, inside `enter()`, the fused names that a module lacks and may call."""
    space = vars_of(sys.modules.get(module))
    for name, (statement, bound) in _fused_imports(space).items():
        if space.get(name) is None and _is_needed(name, space):
            found: Namespace = {}
            with enter(), contextlib.suppress(ImportError):
                exec(statement, found)
                space[name] = found[bound]


def _fused_imports(space: Namespace, outer: tuple[int, ...] = ()) -> dict[str, tuple[str, str]]:
    """For each name that is from a fused package, a statement that imports it, and as what."""
    found = {}
    for node in _nodes(space, (ast.Import, ast.ImportFrom)):
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            source = getattr(node, "module", alias.name) or ""
            level, start = getattr(node, "level", 0), f"from {source} " * hasattr(node, "module")
            if not level and source.partition(".")[0] in FUSED_PACKAGES:
                found[name] = f"{start}import {ast.unparse(alias)}", name
            elif start and space.get(name, True) is None and id(space) not in outer:
                # Another module has done the probing.
                with contextlib.suppress(ImportError):  # a script has no package
                    source = resolve_name("." * level + source, space.get("__package__"))
                theirs = _fused_imports(vars_of(sys.modules.get(source)), (*outer, id(space)))
                found |= {name: theirs[alias.name]} if alias.name in theirs else {}
    return found


def _is_needed(name: str, space: Namespace) -> bool:
    """Whether a function uses a name, and has no branch for a probe that has failed."""
    for function in _nodes(space, (ast.FunctionDef,)):
        if name in _names(function):
            branches: Any = (x for x in ast.walk(function) if _chooses(x, name))
            asked = (space.get(flag, True) for each in branches for flag in _names(each.test))
            if not any(value is None or value is False for value in asked):
                return True
    return False


def _chooses(node: ast.AST, name: str) -> bool:
    """Whether a node is a branch by which a call could do without a name."""
    if isinstance(node, ast.If) and isinstance(last := node.body[-1], ast.Raise | ast.Return):
        return isinstance(last, ast.Return)
    return isinstance(node, ast.If | ast.IfExp) and name in _names(node)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _nodes(space: Namespace, kinds: tuple[type, ...]) -> list[Any]:
    has_none = any(value is None and name[:1] != "_" for name, value in list(space.items()))
    nodes = _parsed(str(space.get("__file__")), has_none)
    return [each for each in nodes if isinstance(each, kinds)]


@functools.lru_cache(maxsize=64)
def _parsed(file: str, has_none: bool) -> list[ast.AST]:
    """To parse is slow, so a file is passed over if it shows no sign of a probe."""
    source = "".join(linecache.getlines(file))
    with contextlib.suppress(SyntaxError):  # it has been edited since it was imported
        if has_none or any(package in source for package in FUSED_PACKAGES):
            return list(ast.walk(ast.parse(source)))
    return []
