"""Put packages in a folder as pip would, and make interpreters that have only some of ours."""

import sys
import sysconfig
import textwrap
import venv
from importlib import metadata
from pathlib import Path


def install(folder, module, source, name=None, version="1.0"):
    """Write a module. With a `name` it is a distribution's, in place of any earlier version."""
    (folder / f"{module}.py").write_text(textwrap.dedent(source))
    if name:
        info = folder / f"{name.replace('-', '_')}.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (info / "RECORD").write_text(f"{module}.py,,\n")


def interpreter(folder, *distributions):
    """A new virtual environment's Python, which has links to these distributions alone."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for found in map(metadata.distribution, distributions):
        for entry in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            (site / entry).symlink_to(found.locate_file(entry))
    return folder / "bin" / Path(sys.executable).name, site
