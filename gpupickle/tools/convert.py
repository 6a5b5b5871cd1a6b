"""`convert`: write a file's object, or its arrays, in another format."""

import os
from collections.abc import Mapping
from typing import Any

from gpupickle.errors import ExistsError, OptionError, SaveError
from gpupickle.files import compression, remote
from gpupickle.files.open import File, StorageOptions, is_path, open_sink, open_source
from gpupickle.files.progress import progress_bar
from gpupickle.format.framing import with_example
from gpupickle.loading.contents import Contents
from gpupickle.loading.hdf5 import Named
from gpupickle.objects.unwrap import unwrap as without_wrappers
from gpupickle.saving import write_graph
from gpupickle.saving.pickler import Hooks, pickle_graph
from gpupickle.tools.writers import EXPORTS, fitted

_PICKLES = (".pkl", ".pickle")


def convert(
    src: File,
    dst: str | os.PathLike[str],
    *,
    unwrap: bool = False,
    rename: Mapping[str, str] | None = None,
    compress: str | None = None,
    force: bool = False,
    progress: bool = False,
    keras: int = 3,
    architecture: Any = None,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | None = None,
) -> None:
    """Convert any file that `load` reads, without importing or calling anything that it names.

    :param dst: a path or URL. ``.pkl`` gives the same object as a portable file;
        ``.safetensors``, ``.npz`` and ``.h5`` give its arrays. From a Keras file, ``.h5`` gives
        the single-device model.
    :param unwrap: take torch's wrappers and their key prefixes off.
    :param rename: maps dotted names and module prefixes to others.
    :param compress: a codec, as for `dump`. ``.npz`` and ``.h5`` have only "gzip".
    :param force: replace `dst` if it exists.
    :param keras: the Keras that a converted Keras model is for: 3, or 2 for tf_keras.
    :param architecture: for a Keras weights-only file, its ``to_json()`` or a path to that.
    """
    extension = _check_target(src, dst, force, compress, storage_options)
    with open_source(src, storage_options) as source:
        if extension in (".h5", ".hdf5"):
            from gpupickle.keras import archive, files

            source = source.spooled()
            if archive.is_keras(source.file):
                options: dict[str, Any] = {"keras": keras, "architecture": architecture}
                files.convert(
                    source, dst, **options, storage_options=storage_options, limits=limits
                )
                return
        contents = Contents(source, rename=rename, limits=limits)
        examples = list(map(contents.session.findings.example_of, contents.objects))
        if unwrap:
            contents.objects = without_wrappers(contents.objects)
        if extension in EXPORTS:
            _export(contents, dst, extension, bool(compress), progress, storage_options)
            return
        if isinstance(contents.objects[0], Named):
            raise OptionError(
                "a Keras model converts to .h5, and its weights to .safetensors or .npz"
            )
        graphs = [pickle_graph(obj, Hooks(by_value=False)) for obj in contents.objects]
        for graph, example in zip(graphs, examples, strict=True):
            graph.opcodes = with_example(example, graph.opcodes)
            graph.inherited = contents.session.findings.versions
        with open_sink(dst, None, storage_options) as sink, contents.checking():
            for graph in graphs:
                write_graph(graph, sink, compress, progress=progress)


def _export(
    contents: Contents,
    dst: Any,
    extension: str,
    compress: bool,
    shown: bool,
    options: StorageOptions,
) -> None:
    arrays = fitted(contents.read_arrays(), extension)
    if not arrays:
        raise SaveError(f"there are no arrays to write to {dst}")
    total = sum(array.nbytes for array in arrays.values())
    with open_sink(dst, None, options) as sink, progress_bar(shown, "Saving", total) as bar:
        EXPORTS[extension].write(arrays, sink, compress, bar or (lambda _: None))


def _check_target(
    src: Any, dst: Any, force: bool, compress: str | None, options: StorageOptions
) -> str:
    """Refuse what can be refused before the work. Returns the extension."""
    extension = os.path.splitext(os.fsdecode(dst))[1].lower() if is_path(dst) else ""
    if extension not in (*_PICKLES, *EXPORTS):
        raise OptionError(f"the target must end in .pkl, .safetensors, .npz or .h5, unlike {dst}")
    if compress is not None and extension in _PICKLES:
        compression.compressor(compress)
    elif compress is not None and not (EXPORTS[extension].compresses and compress == "gzip"):
        only = "only with gzip" if EXPORTS[extension].compresses else "by no codec"
        raise OptionError(f"a {extension} file is compressed {only}")
    if remote.is_url(dst):
        system, path = remote.locate(dst, options)
        exists, same = system.exists(path), src == dst
    else:
        exists, origin = os.path.exists(dst), src if is_path(src) else getattr(src, "name", "")
        same = exists and os.path.exists(origin) and os.path.samefile(origin, dst)
    if same:
        raise OptionError(f"{dst} is the source itself; choose another name")
    if exists and not force:
        raise ExistsError(f"{dst} exists; pass --force (force=True) to replace it")
    return extension
