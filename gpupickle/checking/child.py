"""The process of `check`. It is run as a script, by an interpreter that may have no gpupickle.

It loads the file as a program there would: with that interpreter's gpupickle, or else with pickle.
What it learns goes to a file as lines of JSON, each at once, so that a crash loses none of it.
Up to the example's call it runs on Python 3.8, which may be all that an old model works on.
"""

from __future__ import annotations

import builtins
import faulthandler
import importlib
import importlib.util
import inspect
import io
import json
import os
import platform
import sys
import traceback
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[1]
_STANDARD = getattr(sys, "stdlib_module_names", ())  # from 3.10 on; `check` leaves them out anyway


class Imports:
    """Notes which package imports which module, in which stage."""

    def __init__(self) -> None:
        self.stage = "load"
        self._seen: set[tuple[str, str, str]] = set()
        statement, function = builtins.__import__, importlib.import_module

        def by_statement(name: str, *args: Any, **kwargs: Any) -> Any:
            namespace, _, names, level = (*args, None, None, None, None)[:4]
            if not (level or kwargs.get("level")):
                self._note(namespace, name, *(f"{name}.{each}" for each in names or ()))
            return statement(name, *args, **kwargs)

        def by_function(name: str, package: str | None = None) -> Any:
            self._note(None, name)
            return function(name, package)

        builtins.__import__, importlib.import_module = by_statement, by_function

    def _note(self, namespace: Any, *modules: str) -> None:
        importer = namespace or sys._getframe(2).f_globals
        if importer is not globals():
            package = str(importer.get("__name__")).partition(".")[0]
            self._seen.update((package, module, self.stage) for module in modules)

    def found(self) -> list[tuple[str, str, str]]:
        """The importer, the outermost real package and the stage of each import that succeeded."""
        return sorted(
            {(by, owner, at) for by, name, at in [*self._seen] if (owner := _owner(name))}
        )


def _file(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def _owner(module: str) -> str | None:
    parts = module.split(".")
    prefixes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    return None if parts[0] in _STANDARD else next(filter(_file, prefixes), None)


def _place_of(package: str) -> str | None:
    """Where a package is, without importing it. Empty for a namespace; None if it is absent."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    return spec.origin if spec.has_location else ""


def _import_folder(name: str, folder: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load(file: Any, gpupickle: Any, redirect: bool | None, loader: str = "pickle") -> Any:
    if hasattr(gpupickle, "redirect"):
        return gpupickle.load(file, redirect=redirect)
    if gpupickle is not None and not redirect:
        return gpupickle.load(file)
    if redirect:
        raise ImportError("this interpreter has no gpupickle that can redirect")
    with open(file, "rb") if isinstance(file, str) else file as stream:
        load = importlib.import_module(loader).load
        is_wary = loader == "torch" and "weights_only" in inspect.signature(load).parameters
        return load(stream, **({"weights_only": False} if is_wary else {}))


def _call(replay: Any, model: Any, method: str, ways: list[Any]) -> Any:
    """Make the first call that works. If none does, the last error has the others as causes."""
    try:
        return replay.call(model, method, *ways[0])
    except Exception:
        if not ways[1:]:
            raise
        return _call(replay, model, method, ways[1:])


def _share_stored_classes() -> None:
    """Have the example's arguments use the classes that were stored by value with the model."""
    if stored := sys.modules.get("gpupickle.stored_code.load"):
        stored.ORIGINALS.update({token: cls for cls, token in stored.TOKENS.items()})


def _describe(error: BaseException) -> list[dict[str, Any]]:
    """An error and then its causes, each with its frames."""
    chain = [error]
    for link in chain:  # which grows
        cause = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
        if cause is not None and cause not in chain:
            chain.append(cause)
    return [
        {
            "type": type(link).__name__,
            "message": str(link),
            "lacks": link.name if isinstance(link, ModuleNotFoundError) else None,
            "frames": _frames(link),
        }
        for link in chain
    ]


def _frames(error: BaseException) -> list[dict[str, Any]]:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [
        {
            "module": str(frames[number].f_globals.get("__name__")),
            "file": step.filename,
            "line": step.lineno,
            "function": step.name,
            "code": step.line,
        }
        for number, step in enumerate(traceback.extract_tb(error.__traceback__))
        if step.filename != __file__ and not step.filename.startswith("<frozen ")
    ]


def main(folder: Path) -> None:
    job = json.loads((folder / "job").read_text())

    def tell(**facts: Any) -> None:
        with (folder / "facts").open("a") as file:
            print(json.dumps(facts), file=file)

    faulthandler.enable()
    faulthandler.dump_traceback_later(job["timeout"], exit=True)
    if sys.path[0] == os.path.dirname(__file__):
        sys.path[0] = os.getcwd()
    places = {package: _place_of(package) for package in (*job["packages"], "gpupickle")}
    tell(python=platform.python_version(), search_path=sys.path, places=places)
    arguments = (folder / "arguments").read_bytes()
    replay: Any = arguments and _import_folder("_gpupickle_replay", PACKAGE / "replay")
    imports = Imports()
    try:
        if job["is_our_interpreter"]:  # which may have found us only by its working folder
            gpupickle = sys.modules.get("gpupickle") or _import_folder("gpupickle", PACKAGE)
        else:
            is_usable = places["gpupickle"] and _STANDARD  # PYTHONPATH may show it to any Python
            gpupickle = None if not is_usable else importlib.import_module("gpupickle")
        tell(gpupickle=gpupickle and gpupickle.__version__)
        tell(can_redirect=hasattr(gpupickle, "redirect"))
        try:
            model = _load(job["file"], gpupickle or None, job["redirect"], job["loader"])
        except Exception as error:
            if type(error).__name__ != "OtherAnswersError":
                raise
            model = vars(error)["model"]  # whose call is made again, for a fuller report
            tell(refusal=_describe(error))
        tell(loaded=True)
        if arguments:
            _share_stored_classes()
            args, kwargs = _load(io.BytesIO(arguments), gpupickle or None, job["redirect"])
            method, imports.stage = replay.method_for(model, job["method"]), "call"
            tell(method=method)
            ways = [(args, kwargs)] if job["method"] else replay.ways_to_pass(*args)
            tell(outputs=_call(replay, model, method, ways))
    except BaseException as error:
        tell(errors=_describe(error))
    files = {name: _file(name) for name in [*sys.modules] if _owner(name) == name}
    tell(imports=imports.found(), files=files, finished=True)


if __name__ == "__main__":
    main(Path(sys.argv.pop()))
    os._exit(0)  # without waiting for any thread that the model has started
