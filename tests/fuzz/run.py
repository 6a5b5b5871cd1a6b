"""Fuzz the parsers. Not part of CI: keep each finding as a file in tests/data/fuzz.

    pip install atheris
    python -m tests.fuzz.run FOLDER -max_total_time=600

FOLDER is filled with seeds, and keeps what the fuzzer learns.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gpupickle"]):
    from tests.fuzz import target

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
for number, seed in enumerate(target.seeds()):
    (folder / f"seed{number}").write_bytes(seed)
atheris.Setup(sys.argv, target.check)
atheris.Fuzz()
