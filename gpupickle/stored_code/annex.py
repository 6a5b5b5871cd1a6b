"""The annex of a graph: the code of the user's modules, which the graph has only by name."""

import functools
import json
from collections.abc import Callable
from typing import Any

from gpupickle.errors import as_damage
from gpupickle.format.index import Global
from gpupickle.stored_code.load import program_of
from gpupickle.stored_code.outline import Node
from gpupickle.unpickling.session import Session

Run = Callable[[bytes, list[Any], Session], Any]  # a graph, over a table


class Annex:
    """An annex that has been read. Its own graph runs only if its code is wanted."""

    def __init__(self, data: bytes, table: list[Any], run: Run) -> None:
        """`table` has the entries of the graph that it came with."""
        line, _, self.graph = data.partition(b"\n")
        with as_damage("the stored code of the user's modules is not valid"):
            self.head = head = json.loads(line)
            self.exports: dict[str, dict[str, Any]] = {
                k: dict(v) for k, v in head["exports"].items()
            }
            self.modules: list[str] = list(head["modules"])
            self.nodes = [Node(*row) for row in head["outline"]]
            self.table = [table[x] if type(x) is int else Global(*x) for x in head["table"]]
        self.contents = functools.cache(functools.partial(run, self.graph, self.table))

    def holds(self, module: str, qualname: str) -> bool:
        return qualname.partition(".")[0] in self.exports.get(module, ())


def add_annex(session: Session, data: bytes, table: list[Any], run: Run) -> None:
    """Let a load take code from an annex, or if it imports nothing, list it and carry it over."""
    annexes = session.findings.annexes if session.is_lazy else program_of(session).annexes
    annexes.insert(0, Annex(data, table, run))
