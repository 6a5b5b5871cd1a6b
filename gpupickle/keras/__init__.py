"""Open multi-GPU and CuDNN Keras files on one device."""

from collections.abc import Mapping
from typing import Any

from gpupickle.files.open import File, StorageOptions
from gpupickle.keras import building, files, recovery

__all__ = ["load_model"]


def load_model(
    path: File,
    custom_objects: Mapping[str, Any] | None = None,
    architecture: recovery.Architecture = None,
    *,
    keras: int | None = None,
    storage_options: StorageOptions = None,
    limits: Mapping[str, int] | None = None,
) -> Any:
    """Return the single-device model in an old Keras file, built in the installed Keras.

    Bytecode that the file holds is never run.

    :param path: An HDF5 file of a model or of its weights, or a Keras 2.2 pickle.
    :param custom_objects: The model's own layers and functions, by name. An error lists them.
    :param architecture: For a weights-only file, the result of ``to_json()`` or a path to it.
    :param keras: 3, or 2 for tf_keras. By default tf_keras is used if the program has imported it
        or ``TF_USE_LEGACY_KERAS`` is set.
    :param storage_options: For fsspec, when `path` is a URL.
    :param limits: As for :func:`gpupickle.load`.
    """
    if keras is not None:
        files.check_target(keras)
    stored = recovery.read_architecture(architecture)
    library = building.choose_library(keras)
    objects = building.known_objects(library, custom_objects)
    with files.reading(path, storage_options, limits) as content:
        recovered = recovery.recover(content, stored, building.version_of(library), objects)
        return building.build(recovered, library, objects)
