"""What a file says of itself, without being run."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from gpupickle.arrays.lazy import record_of_host
from gpupickle.files.location import Local
from gpupickle.files.open import File, locate, open_source, wait_for_saves
from gpupickle.files.source import Source
from gpupickle.format.compare import Precision, precision_of_model
from gpupickle.format.example import StoredExample
from gpupickle.imports import is_third_party, ours
from gpupickle.inspecting.api import stored_example
from gpupickle.inspecting.summary import loader_of
from gpupickle.inspecting.survey import Survey
from gpupickle.loading.checkpoint import Checkpoint
from gpupickle.loading.detect import open_checkpoint
from gpupickle.loading.folder import Folder
from gpupickle.versions import Versions

_CHUNK = 1 << 24


class Known(NamedTuple):
    example: StoredExample | None
    packages: set[str]
    frames: set[str]  # those among them that no load imports, but that a caller needs
    versions: Versions
    bytecode: dict[str, str]
    precision: Precision | None
    containers: list[str]
    nbytes: int
    held: set[str]  # the packages whose code it has
    guesses: list[str]  # if it does not say: the releases of transformers that fit, oldest first

    @property
    def loader(self) -> str:
        return loader_of(self.containers)


def read_known(path: str, name: str, given: StoredExample | None = None) -> Known:
    """Test the file's checksums, which plain pickle would not, and see what it names."""
    with open_checkpoint(path) as source:
        source.name = name
        checkpoint = Checkpoint(source)
        checkpoint.check()
        example, findings = given or stored_example(checkpoint), checkpoint.session.findings
        survey = Survey(checkpoint)
        packages = _packages(checkpoint, survey)
        precision = precision_of_model(checkpoint.arrays().values())
    versions, containers, nbytes = findings.versions, findings.containers, source.size or 0
    if example:
        with open_source(io.BytesIO(example.arguments)) as source:
            arguments = Checkpoint(source)
            packages |= _packages(arguments, Survey(arguments))
        versions.companions += example.distributions
    held = {module.partition(".")[0] for module in survey.listing.held}
    return Known(
        example,
        packages,
        survey.frames,
        versions,
        survey.bytecode,
        precision,
        containers,
        nbytes,
        held,
        [] if "transformers" in versions.writer else _guesses(survey),
    )


def _guesses(survey: Survey) -> list[str]:
    states = survey.states_of("transformers")
    has_model = any("warnings_issued" in state for state in states)  # and not only its config
    minors = ours("backends.transformers.dating.fitting")(states) if has_model else ()
    return [f"4.{minor}" for minor in minors]


def _packages(checkpoint: Checkpoint, survey: Survey) -> set[str]:
    named = (name for name in checkpoint.session.names.needed if not survey.holds(*name))
    modules = {module for module, _ in named} | survey.needed_imports
    for array in checkpoint.arrays().values():  # those of other libraries load as NumPy's
        modules |= {"numpy", *{record_of_host(array).library} & {"torch", "jax"}}
    return {module.partition(".")[0] for module in filter(is_third_party, modules | survey.frames)}


@contextlib.contextmanager
def local_path(file: File) -> Iterator[tuple[str, str]]:
    """The name of a file or a folder, and a path at which another process finds it."""
    place = locate(file) if isinstance(file, str | os.PathLike) else None
    wait_for_saves(place or file)
    if isinstance(place, Local) and place.kind() in ("file", "directory"):
        yield place.shown, os.path.abspath(place.path)
        return
    with tempfile.TemporaryDirectory(prefix="gpupickle-") as folder:
        with open_checkpoint(file) as source:
            if isinstance(source, Folder):
                Checkpoint(source)  # which finds the files that make up the model
                for name in source.used():
                    _copy(source.open(name), os.path.join(folder, name))
                path = os.path.join(folder, source.index)
            else:
                _copy(source, path := os.path.join(folder, "copy"))
        yield source.name, path


def _copy(source: Source, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as copy:
        while data := source.read_some(_CHUNK):
            copy.write(data)
