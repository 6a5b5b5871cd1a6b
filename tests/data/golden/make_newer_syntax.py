"""Write code that only Python 3.14 and later can read.

python3.14 tests/data/golden/make_newer_syntax.py
"""

import linecache
from pathlib import Path

import gpupickle

CELL = """
class Net:
    def predict(self, x):
        return x
    def label(self):
        return t"{self}"
class Newer:
    def predict(self, x):
        return t"{x}"
"""
linecache.cache["<cell>"] = len(CELL), None, CELL.splitlines(True), "<cell>"
exec(compile(CELL, "<cell>", "exec"))
with open(Path(__file__).with_name("source-newer-syntax.pkl"), "wb") as file:
    for name in "Net", "Newer":
        gpupickle.dump(globals()[name](), file)
