"""What the rest of gpupickle asks of Keras files. None of it imports Keras."""

import contextlib
from collections.abc import Iterator, Mapping

from gpupickle.errors import LoadError, OptionError, as_damage, warn
from gpupickle.files.atomic import write_file
from gpupickle.files.limits import Budget, Limits
from gpupickle.files.open import File, StorageOptions, open_source
from gpupickle.files.source import Source
from gpupickle.keras import archive, keras2, keras3, masks, matching, recovery, usercode, writer
from gpupickle.keras.archive import Archive, Arrays
from gpupickle.keras.graph import Graph, Layer, refusal
from gpupickle.keras.live import FileWeights
from gpupickle.keras.recovery import Architecture, Recovered

_SYMPTOMS = LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError
_DAMAGED = "it is damaged, or not as Keras writes files"


def convert(
    src: File | Source,
    dst: File,
    *,
    keras: int = 3,
    architecture: Architecture = None,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | Budget | None = None,
) -> None:
    """Write the single-device model as an HDF5 file for Keras 3, or for tf_keras with `keras=2`."""
    check_target(keras)
    stored = recovery.read_architecture(architecture)
    with reading(src, storage_options, limits) as content:
        if content.config is None and stored is None:
            image = writer.image(content.version, _loose_groups(content, keras))
        else:
            found = recovery.recover(content, stored, keras)
            _prepare_for_keras(found)
            groups = writer.groups_of(found.model)
            image = writer.image(writer.VERSIONS[keras], groups, found.config(), found.training)
    write_file(dst, lambda file: file.write(image), storage_options=storage_options)


def _prepare_for_keras(found: Recovered) -> None:
    """Allow for what `load_model` sees to, but Keras's own loader does not."""
    if found.needs:
        warn(f"The model uses code that a file cannot carry:\n{usercode.describe(found.needs)}")
    if found.keras == 3:
        keras3.refuse_frozen_conv_lstms(found.model)
        return
    for layer in masks.repeating(found.model):
        raise refusal(
            layer,
            "repeats its last output at padded steps, where tf_keras's own loader would give "
            f"zeros. Convert it for Keras 3, or {keras3.IN_PLACE}",
        )


def read_weights(
    src: File | Source,
    architecture: Architecture = None,
    *,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | Budget | None = None,
) -> FileWeights:
    """Return the single-device model's weights, named as those of a live model are."""
    stored = recovery.read_architecture(architecture)
    with reading(src, storage_options, limits) as content:
        if content.config is None and stored is None:
            return FileWeights(_guessed_model(content), content, is_guessed=True)
        return FileWeights(recovery.single_device(content, stored)[0], content, is_guessed=False)


def check_target(keras: int) -> None:
    if keras not in (2, 3):
        raise OptionError(f"keras must be 3, or 2 for tf_keras, not {keras!r}")


@contextlib.contextmanager
def reading(
    file: File | Source, storage_options: StorageOptions, limits: Mapping[str, int] | Budget | None
) -> Iterator[Archive]:
    """Read a file. What goes wrong while the block takes it at its word is the file's fault."""
    with _opened(file, storage_options) as opened:
        source = opened.spooled()
        if not isinstance(limits, Budget):
            limits = Budget(Limits.of(limits), lambda: source.size or 0)
        with as_damage(_DAMAGED, (*_SYMPTOMS, OSError)), contextlib.ExitStack() as stack:
            if source is not opened:
                stack.enter_context(source.file)
            content = archive.read(source, limits)
        with as_damage(_DAMAGED, _SYMPTOMS):
            yield content


@contextlib.contextmanager
def _opened(file: File | Source, storage_options: StorageOptions) -> Iterator[Source]:
    if isinstance(file, Source):
        yield file
    else:
        with open_source(file, storage_options) as source:
            yield source


# Weights-only files for which no architecture is given


def _guessed_model(archive: Archive) -> Layer:
    """The file's layers, as far as the names of its variables show them."""
    layers = []
    for name, arrays in recovery.groups_of(archive).items():
        found = matching.bundles(arrays, [])
        leaves = [_leaf(bundle.scope, bundle.arrays) for bundle in found]
        if _is_wrapper(archive):
            layers += leaves
        elif len(leaves) > 1 and not all(x.scope.startswith(f"{name}/") for x in found):
            layers.append(Layer("Functional", name, {}, Graph(leaves, [], [])))
        else:
            layers.append(_leaf(name, arrays))
    return Layer("Functional", "model", {}, Graph(layers, [], []))


def _loose_groups(archive: Archive, keras: int) -> dict[str, Arrays]:
    """The groups for a new weights-only file, which Keras will read by position."""
    if _is_wrapper(archive) or archive.release < (2,):
        raise LoadError(f"only the model can tell the order of its weights. {recovery.PASS_IT}")
    new = {name: array for leaf in _guessed_model(archive).leaves() for name, array in leaf.arrays}
    old = {name: array for arrays in archive.groups.values() for name, array in arrays}
    # Some names are told apart only by their group.
    if len(old) != sum(map(len, archive.groups.values())):
        return {name: keras2.from_cudnn(arrays) for name, arrays in archive.groups.items()}
    has_gates = any(
        "recurrent_kernel" in name and new[name] is array and array.shape[-1] > array.shape[-2]
        for name, array in old.items()
    )
    if has_gates and keras == 3 and archive.release < (3,):
        raise LoadError(
            "only the model can tell whether its recurrent layers have hard_sigmoid gates, whose "
            f"weights need scaling for Keras 3. {recovery.PASS_IT}"
        )
    return {layer: [(x, new[x]) for x, _ in arrays] for layer, arrays in archive.groups.items()}


def _is_wrapper(archive: Archive) -> bool:
    """Whether the file has the signs of one: a single group of arrays, among Lambdas."""
    is_alone = sum(map(bool, archive.groups.values())) == 1
    return is_alone and sum(name.startswith("lambda") for name in archive.groups) > 1


def _leaf(name: str, arrays: Arrays) -> Layer:
    is_two_way = any("/backward_" in variable for variable, _ in arrays)
    kind = "Bidirectional" if is_two_way else "Layer"
    return Layer(kind, name, {}, arrays=keras2.from_cudnn(arrays), custom=True)
