"""A function's source: find it, prove that it is what runs, and compile it again elsewhere.

Only the ``def`` or ``lambda`` is kept, without its decorators and comments. Its defaults and
annotations are never run again, since the function object has their values.
"""

import __future__

import ast
import contextlib
import functools
import io
import linecache
import os
import sys
import tokenize
import warnings
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any, NamedTuple

import xxhash

from gpupickle.imports import imported
from gpupickle.stored_code import bytecode
from gpupickle.stored_code.absent import IN_SOURCE
from gpupickle.stored_code.credentials import is_credential, names_a_credential, scrubbed

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_OLDEST = 10  # the minor version of the oldest Python that we run on
_HERE = sys.version_info[1]
_TEXT_HINTS = __future__.annotations.compiler_flag
_LATE_HINTS_SINCE = 14
_NO_CLASS = "_"  # in a class of this name, private names stay as they are
_UNREADABLE = SyntaxError, ValueError, RecursionError, tokenize.TokenError

_LOADED: dict[str, "FunctionSource"] = {}  # by the file name under which each was compiled


class FunctionSource(NamedTuple):
    """One function, as a file stores it. See docs/format.rst."""

    text: str
    file: str
    line: int
    owner: str  # the class that its private names belong to
    free: tuple[str, ...]  # its variables from enclosing functions
    has_text_hints: bool  # by ``from __future__ import annotations``
    written_for: int  # the minor version of the Python that ran it
    oldest: int  # and that of the oldest whose grammar seems to have its syntax


def digest(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data.encode(errors="replace") if type(data) is str else data)


# Finding it


def source_of(code: CodeType) -> FunctionSource | None:
    """The source that compiles to this very code, or None."""
    return _source_of(code, code.co_filename)  # equal code may come from different files


@functools.lru_cache(maxsize=4096)
def _source_of(code: CodeType, filename: str) -> FunctionSource | None:
    loaded, wanted = _LOADED.get(filename), bytecode.behaviour(code)
    has_text_hints = bool(code.co_flags & _TEXT_HINTS)
    for document in [_in_place(loaded)] if loaded else _documents(filename):
        # The file may have been edited since, and a line may have several lambdas.
        found = _functions_in(document).get(code.co_name, [])
        for node, owner in sorted(found, key=lambda x: abs(x[0].lineno - code.co_firstlineno)):
            owner = loaded.owner if loaded and owner == _NO_CLASS else owner
            file = loaded.file if loaded else os.path.basename(filename)
            with contextlib.suppress(*_UNREADABLE):
                text = _without_comments(_text_of(node, document))
                source = FunctionSource(
                    text, file, node.lineno, owner, code.co_freevars, has_text_hints, _HERE, _HERE
                )
                if bytecode.behaviour(_compile(source, filename)) == wanted:
                    return source._replace(oldest=_oldest_for(text))
    return None


def _documents(filename: str) -> Iterator[str]:
    """The texts that code from this file may have been compiled from."""
    yield "".join(linecache.getlines(filename))  # where notebooks keep their cells, too
    with contextlib.suppress(OSError, *_UNREADABLE), tokenize.open(filename) as file:
        yield file.read()  # after a reload
    if filename == "<string>":
        yield from sys.orig_argv[1:]  # python -c
    for key, entry in list(getattr(linecache, "_interactive_cache", {}).items()):
        if key[0] == filename:  # the prompt of Python 3.13 and later
            yield "".join(entry[2])
    if filename.startswith("<timed") and (shell := imported("IPython", "get_ipython")):
        for cell in reversed(shell().history_manager.input_hist_raw):  # under %%time
            yield shell().transform_cell(cell.lstrip().partition("\n")[2])


@functools.lru_cache(maxsize=16)
def _functions_in(document: str) -> dict[str, list[tuple[Function, str]]]:
    """A text's functions by name, each with the class that it is in."""
    found: dict[str, list[tuple[Function, str]]] = {}
    try:
        pending: list[tuple[ast.AST, str]] = [(_parse(document), _NO_CLASS)]
    except _UNREADABLE:
        return found
    for node, owner in pending:  # which grows
        if isinstance(node, Function):
            found.setdefault(getattr(node, "name", "<lambda>"), []).append((node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += ((child, owner) for child in ast.iter_child_nodes(node))
    return found


def _parse(text: str, **options: Any) -> ast.Module:
    with warnings.catch_warnings():  # its author has seen them, as of a bad escape
        warnings.simplefilter("ignore")
        tree: ast.Module = ast.parse(text, **options)
    return tree


def _lines(text: str) -> list[str]:
    return io.StringIO(text).readlines()  # `splitlines` also breaks where Python does not


def _text_of(node: Function, document: str) -> str:
    """A function's lines. Its body keeps its indentation, which may be part of a string."""
    lines = [line.encode() for line in _lines(document)[node.lineno - 1 : node.end_lineno]]
    lines[-1] = lines[-1][: node.end_col_offset]
    text = b"".join(lines)[node.col_offset :].decode()
    return f"({text})" if isinstance(node, ast.Lambda) and lines[1:] else text


def _without_comments(text: str) -> str:
    lines = _lines(text)
    for token in tokenize.generate_tokens(io.StringIO(text).readline) if "#" in text else ():
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column].rstrip() + "\n"
    return "".join(lines)


def _oldest_for(text: str) -> int:
    for minor in range(_OLDEST, _HERE):
        with contextlib.suppress(SyntaxError):
            _parse(text, feature_version=(3, minor))
            return minor
    return _HERE


# Credentials


@functools.lru_cache(maxsize=4096)
def redacted(source: FunctionSource, function: str, keep: Collection[str] = ()) -> FunctionSource:
    """Source whose credentials have stayed behind, but for those whose names are to be kept."""
    tree, data = _parse(source.text), source.text.encode()
    starts = [0]
    for line in _lines(source.text):
        starts.append(starts[-1] + len(line.encode()))
    for node, text in sorted(_edits(tree, function, keep), key=_position, reverse=True):
        start = starts[node.lineno - 1] + node.col_offset
        end = starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
        breaks = "\n" * data.count(b"\n", start, end)  # so that the lines keep their numbers
        data = data[:start] + f"{text[:-1]}{breaks})".encode() + data[end:]
    return source._replace(text=data.decode())


def _position(edit: tuple[ast.expr, str]) -> tuple[int, int]:
    return edit[0].lineno, edit[0].col_offset


def _edits(tree: ast.AST, function: str, keep: Collection[str]) -> Iterator[tuple[ast.expr, str]]:
    """Each literal that is a credential, and the expression, ending in ")", to take its place."""
    pending: list[tuple[ast.AST, str]] = [(tree, "")]
    for node, name in pending:  # which grows
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            if type(text := node.value.value) is str and scrubbed(text) != text:
                yield node.value, f"({scrubbed(text)!r})"
        elif isinstance(node, ast.Constant | ast.JoinedStr):
            if name not in keep and _is_secret(node, name):
                arguments = repr(name) if name else f"'a text in {function}', keep={function!r}"
                yield node, f"{IN_SOURCE}({arguments})"
        else:
            named = {id(child): each for child, each in _named_parts(node, name)}
            pending += ((child, named.get(id(child), "")) for child in ast.iter_child_nodes(node))


def _is_secret(node: ast.Constant | ast.JoinedStr, name: str) -> bool:
    if isinstance(node, ast.Constant):
        return is_credential(name, node.value)
    pieces = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
    return any(is_credential("", piece) for piece in pieces)


def _named_parts(node: ast.AST, name: str) -> Iterator[tuple[Any, str]]:
    """The parts of a node that are the value of a name, each with that name."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            yield from zip(values, map(_name_in, targets), strict=False)
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target) | ast.NamedExpr(target):
            yield node.value, _name_in(target)
        case ast.keyword(arg=str(keyword)):
            yield node.value, keyword
        case ast.Dict(keys, values):
            inherited = name if names_a_credential(name) else ""
            yield from zip(values, (inherited or _name_in(key) for key in keys), strict=True)
        case ast.arguments():
            names = [each.arg for each in (*node.posonlyargs, *node.args)]
            yield from zip(reversed(node.defaults), reversed(names), strict=False)
            yield from zip(node.kw_defaults, (each.arg for each in node.kwonlyargs), strict=True)
        case ast.Call(func, [ast.Constant(str(key)), default]):
            if _name_in(func) in ("get", "getenv", "setdefault", "putenv"):
                yield default, key
        case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
            if names_a_credential(_name_in(left)):
                yield right, _name_in(left)
        case ast.IfExp(_, first, second):
            yield from ((first, name), (second, name))
        case ast.BoolOp(values=parts) | ast.Tuple(elts=parts) | ast.List(elts=parts):
            yield from ((part, name) for part in parts)


def _name_in(node: ast.AST | None) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.Constant(str(name)):
            return name
        case ast.Subscript(slice=key):
            return _name_in(key) if isinstance(key, ast.Constant) else ""
    return ""


# Compiling it


def compiled(source: FunctionSource, name: str) -> CodeType:
    """The code of stored source, whose lines a traceback then shows.

    Syntax that this Python lacks raises a `SyntaxError` that says all there is to say.
    """
    filename = f"<saved {source.file}, {name} {digest(repr(source))[:6]}>"
    try:
        code = _compile(source, filename)
    except SyntaxError as error:
        lines = _lines(source.text)
        number = min(error.lineno or 1, len(lines))
        needed = source.oldest if source.oldest > _HERE else source.written_for
        raise SyntaxError(
            f"{name} needs Python 3.{needed}, and this is 3.{_HERE}: {error.msg} in line "
            f"{source.line + number - 1} of {source.file}: {lines[number - 1].strip()!a}"
        ) from None
    _LOADED[filename] = source
    document = _in_place(source)
    linecache.cache[filename] = len(document), None, _lines(document + "\n"), filename
    return code


def _in_place(source: FunctionSource) -> str:
    return "\n" * (source.line - 1) + source.text


def _bare(source: FunctionSource) -> Any:
    """A function's tree, without the parts of its head that are run where it is defined."""
    statement: Any = _parse(source.text).body[0]
    node: Any = statement.value if isinstance(statement, ast.Expr) else statement
    node.returns, node.type_params, arguments = None, [], node.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for each in ast.iter_child_nodes(arguments):
        each.annotation = None  # type: ignore[attr-defined]
    return statement


def _compile(source: FunctionSource, filename: str) -> CodeType:
    """Compile a function inside a scaffold, which gives it its free variables and its class."""
    is_global = "" if source.owner in source.free else f"global {source.owner}"
    variables = ", ".join(filter(str.isidentifier, source.free))
    scaffold: Any = _parse(f"def _({variables}):\n {is_global}\n class {source.owner}: pass")
    scaffold.body[0].body[-1].body = [ast.increment_lineno(_bare(source), source.line - 1)]
    # Hints that were worked out late may use names that only a type checker has.
    as_text = source.has_text_hints or source.written_for >= _LATE_HINTS_SINCE > _HERE
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code: CodeType = compile(
            scaffold, filename, "exec", _TEXT_HINTS * as_text, dont_inherit=True
        )
    for _ in "module", "scaffold", "class":
        code = [each for each in code.co_consts if type(each) is CodeType][-1]
    return code


# Comparing it


@functools.lru_cache(maxsize=4096)
def meaning(source: FunctionSource) -> str:
    """A digest that is the same on every Python, however the function is laid out or documented."""

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(each) for each in node if not _is_docstring(each)]
        if isinstance(node, ast.Constant):
            return ascii(node.value)
        if isinstance(node, ast.JoinedStr):  # to which some Pythons add an empty piece
            node.values = [each for each in node.values if getattr(each, "value", None) != ""]
        if not isinstance(node, ast.AST):
            return node
        fields = ((name, plain(value)) for name, value in sorted(ast.iter_fields(node)))
        return type(node).__name__, [field for field in fields if field[1]]

    return digest(ascii(plain(_bare(source))))


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
