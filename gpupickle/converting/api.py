"""`convert`: write a file's object, or its arrays, in another format."""

import contextlib
import io
import math
import os
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np

from gpupickle.arrays.cast import Caster, float_dtype, is_floating, overflows
from gpupickle.arrays.lazy import LazyArray, LazyStorage, record_of_host
from gpupickle.converting import torch_file
from gpupickle.converting.targets import Target, shard_size, split
from gpupickle.converting.writers import EXPORTS, TORCH, Job, fitted
from gpupickle.errors import OptionError, SaveError, listing
from gpupickle.files import compression
from gpupickle.files.open import File, StorageOptions, is_path, wait_for_saves
from gpupickle.files.source import Source
from gpupickle.format.example import StoredExample
from gpupickle.format.framing import with_example
from gpupickle.format.workers import progress_bar
from gpupickle.loading.array_files import NamedArrays
from gpupickle.loading.checkpoint import Checkpoint
from gpupickle.loading.detect import open_checkpoint
from gpupickle.loading.folder import Folder
from gpupickle.objects.unwrap import unwrap as without_wrappers
from gpupickle.saving.builder import Hooks
from gpupickle.saving.options import SaveOptions
from gpupickle.saving.pickler import pickle_graph
from gpupickle.saving.writing import write_graph

_PICKLES = (".pkl", ".pickle")
_ONLY_ARRAYS = ("safetensors", "npz", "npy", "HDF5", "Keras HDF5", "Keras pickle")
# Only Windows can make a `WindowsPath`.
_PURE_PATHS = {f"{m}.WindowsPath": "pathlib.PureWindowsPath" for m in ("pathlib", "pathlib._local")}


def convert(
    src: File,
    dst: str | os.PathLike[str],
    *,
    key: str | None = None,
    dtype: Any = None,
    max_shard_size: int | str | None = None,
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
    """Convert any file or folder that `load` reads, and import or call nothing that it names.

    :param dst: a path or URL. ``.pkl`` gives the same object as a portable file, and ``.pt``,
        ``.pth``, ``.ckpt`` or ``.bin`` as a file of `torch.save`. ``.safetensors``, ``.npz`` and
        ``.h5`` give its arrays. From a Keras file, ``.h5`` gives the single-device model.
    :param key: the part to take, as for `weights`.
    :param dtype: what to cast floating-point arrays to, such as "bfloat16". A value that is too
        large for it is an error.
    :param max_shard_size: split the arrays into files of this size, such as "5GB", and write an
        index. It is for safetensors and torch's files.
    :param unwrap: take torch's wrappers and their key prefixes off.
    :param rename: maps dotted names and module prefixes to others.
    :param compress: a codec, as for `dump`. ``.npz`` and ``.h5`` have only "gzip".
    :param force: replace `dst`, or the shards of its name, if they exist.
    :param keras: the Keras that a converted Keras model is for: 3, or 2 for tf_keras.
    :param architecture: for a Keras weights-only file, its ``to_json()`` or a path to that.
    """
    extension = _check_options(dst, compress, max_shard_size)
    wanted = None if dtype is None else float_dtype(dtype)
    most = math.inf if max_shard_size is None else shard_size(max_shard_size)
    wait_for_saves(dst)  # which would land on top of the conversion
    target = Target(os.fsdecode(dst), force, storage_options)
    with open_checkpoint(src, storage_options) as source:
        target.sources = [source.name]
        target.check()
        if extension in (".h5", ".hdf5") and key is None and wanted is None:
            from gpupickle.keras import archive, files

            source = source.spooled()
            if archive.is_keras(source.file):
                options: dict[str, Any] = {"keras": keras, "architecture": architecture}
                target.make_folder()
                files.convert(
                    source, dst, **options, storage_options=storage_options, limits=limits
                )
                return
        if isinstance(rename or {}, Mapping):
            rename = {**_PURE_PATHS, **(rename or {})}
        keeps_objects = extension in _PICKLES or EXPORTS[extension] is TORCH
        checkpoint = Checkpoint(source, rename=rename, limits=limits, makes_twins=keeps_objects)
        if isinstance(source, Folder):
            target.sources = source.paths
            target.check()
        is_keras = isinstance(checkpoint.objects[0], NamedArrays)
        if is_keras and extension in (*_PICKLES, ".h5", ".hdf5"):
            raise OptionError(
                "a Keras model converts to .h5, whole and as it is, "
                "and its weights to .safetensors, .npz or .pt"
            )
        checkpoint.select(key)
        example_of = checkpoint.session.findings.example_of  # a part of an object has none
        examples = [example_of(obj) for obj in checkpoint.objects]
        if unwrap and not is_keras:
            checkpoint.objects = without_wrappers(checkpoint.objects)
        casting = _Casting(checkpoint, wanted)
        has_object = checkpoint.session.findings.containers[-1] not in _ONLY_ARRAYS
        if extension in _PICKLES:
            examples = [x and _converted_example(x, casting, rename, limits) for x in examples]
            target.write(_as_ours(casting, examples, compress, progress), casting.checking())
        elif EXPORTS[extension] is TORCH and has_object and max_shard_size is None:
            _write_torch(casting, target, progress)
        else:
            _export(casting, target, extension, most, bool(compress), progress)


def _check_options(dst: Any, compress: str | None, max_shard_size: Any) -> str:
    """Refuse what can be refused before the work. Returns the extension."""
    extension = os.path.splitext(os.fsdecode(dst))[1].lower() if is_path(dst) else ""
    if extension not in (*_PICKLES, *EXPORTS):
        raise OptionError(
            f"the target must end in one of {', '.join((*_PICKLES, *EXPORTS))}, unlike {dst}"
        )
    if compress is not None and extension in _PICKLES:
        compression.compressor(compress)
    elif compress is not None and not (EXPORTS[extension].compresses and compress == "gzip"):
        only = "only with gzip" if EXPORTS[extension].compresses else "by no codec"
        raise OptionError(f"a {extension} file is compressed {only}")
    if max_shard_size is not None and not (extension in EXPORTS and EXPORTS[extension].has_shards):
        raise OptionError(f"a {extension} file has no shards; a .safetensors or .pt file can")
    return extension


class _Casting:
    """A checkpoint, with its floating-point arrays in another dtype if one is given."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: np.dtype[Any] | None,
        only: Container[Any] | None = None,
    ) -> None:
        """`only` narrows down the dtypes that are cast."""
        self.checkpoint, self.dtype = checkpoint, dtype
        self.floats = {
            name: array
            for name, array in ({} if dtype is None else checkpoint.arrays()).items()
            if is_floating(array.dtype) and (only is None or array.dtype in only)
        }
        self._caster = Caster()
        self.named = {
            name: self._caster(array, dtype)
            for name, array in self.floats.items()
            if dtype is not None and array.dtype != dtype
        }
        self._by_id = {
            id(old): self.named[name]
            for name, old in self.floats.items()
            if name in self.named and type(old) is not LazyStorage
        }

    def substitute(self, obj: Any) -> Any:
        return self._by_id.get(id(obj), obj)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """After a block that writes the arrays, raise if they were damaged or did not fit."""
        with self.checkpoint.checking():
            yield
        if self.dtype is None or not self._caster.may_have_overflowed:
            return
        if names := [name for name, x in self.floats.items() if overflows(x, self.dtype)]:
            raise SaveError(
                f"some values of {listing(names)} are too large for {self.dtype}: choose a "
                "wider dtype, or with key= a part that lacks them"
            )


def _as_ours(
    casting: _Casting, examples: list[bytes | None], compress: str | None, shown: bool
) -> Callable[[Any], None]:
    """The function that writes the objects as a file of ours."""

    def reduce(obj: Any) -> Any:
        return NotImplemented if (new := casting.substitute(obj)) is obj else new.record

    checkpoint = casting.checkpoint
    hooks = Hooks(reduce, by_value=False, annexes=checkpoint.session.findings.annexes[::-1])
    graphs = [pickle_graph(obj, hooks) for obj in checkpoint.objects]
    for graph, example in zip(graphs, examples, strict=True):
        graph.opcodes = with_example(example, graph.opcodes)
        graph.inherited = checkpoint.session.findings.versions

    def fill(sink: Any) -> None:
        for graph in graphs:
            write_graph(graph, sink, SaveOptions(compress=compress, progress=shown))

    return fill


def _converted_example(data: bytes, model: _Casting, rename: Any, limits: Any) -> bytes:
    """An example whose arguments suit the converted model. Its answers stay the first model's."""
    example = StoredExample.decode(data)
    arguments = Checkpoint(Source.of(example.arguments), rename=rename, limits=limits)
    casting = _Casting(arguments, model.dtype, {x.dtype for x in model.floats.values()})
    casting.floats = {f"example.{name}": x for name, x in casting.floats.items()}
    with casting.checking():
        _as_ours(casting, [None], None, False)(file := io.BytesIO())
    # Answers are only as exact as the weights that gave them, which `check` can no longer see.
    largest = max(model.floats.values(), key=lambda array: array.nbytes, default=None)
    if largest is not None and largest.dtype.itemsize < 4:
        for output in (example.outputs or {}).values():
            if isinstance(output, dict) and output.get("dtype") in ("float", "float32", "float64"):
                output["dtype"] = largest.dtype.name
    return example._replace(arguments=file.getvalue()).encode()


def _write_torch(casting: _Casting, target: Target, shown: bool) -> None:
    checkpoint, substitute = casting.checkpoint, casting.substitute
    if len(checkpoint.objects) > 1:
        raise SaveError(
            f"the source holds {len(checkpoint.objects)} objects, and a file of torch's only one: "
            "choose it by its number, as key='0' does"
        )
    total = sum(substitute(array).nbytes for array in checkpoint.arrays().values()) if shown else 0

    def fill(sink: Any) -> None:
        with progress_bar(shown, "Saving", total) as bar:
            torch_file.write_object(checkpoint.objects[0], sink, bar or _ignore, substitute)

    target.write(fill, casting.checking())


def _export(
    casting: _Casting, target: Target, extension: str, most: float, compress: bool, shown: bool
) -> None:
    checkpoint = casting.checkpoint
    stored, texts = checkpoint.arrays_and_texts()
    checkpoint.limit_copies(stored)
    arrays = fitted(stored | casting.named, texts, extension)
    if not arrays:
        raise SaveError(f"there are no arrays to write to {target.path}")
    metadata = dict(checkpoint.metadata)
    if any(record_of_host(array).library == "torch" for array in arrays.values()):
        metadata["format"] = "pt"
    shards, total = split(arrays, most), sum(array.nbytes for array in arrays.values())

    def write(shard: dict[str, LazyArray], sink: Any) -> None:
        EXPORTS[extension].write(shard, sink, Job(compress, metadata, bar or _ignore))

    with progress_bar(shown, "Saving", total) as bar:
        if len(shards) > 1:
            target.write_shards(shards, write, casting.checking())
            return
        target.write(lambda sink: write(arrays, sink), casting.checking())


def _ignore(nbytes: int) -> None:
    """Take the place of a progress bar."""
