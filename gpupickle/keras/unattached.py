"""Weights-only files for which no architecture is given."""

from gpupickle.errors import LoadError
from gpupickle.keras import keras2, matching, recovery
from gpupickle.keras.archive import Archive, Arrays
from gpupickle.keras.graph import Graph, Layer


def model(archive: Archive) -> Layer:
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


def groups(archive: Archive, keras: int) -> dict[str, Arrays]:
    """The groups for a new weights-only file, which Keras will read by position."""
    if _is_wrapper(archive) or archive.release < (2,):
        raise LoadError(f"only the model can tell the order of its weights. {recovery.PASS_IT}")
    new = {name: array for leaf in model(archive).leaves() for name, array in leaf.arrays}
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
