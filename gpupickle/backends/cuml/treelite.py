"""Read the trees of a forest as Treelite 0.9 to 4 serializes them.

Treelite's own reader takes only what 3.9 and later wrote, and no list of frames at all.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpupickle.backends.rapids import Refusal
from gpupickle.format.strides import Array

LESS, LESS_OR_EQUAL = 2, 3

# The fields of version 4, in order. In bytes, each that is marked [] follows its length. "T" is
# the type of the thresholds, and "L" that of the leaves.
_MODEL = """major:i4 minor:i4 patch:i4 T:u1 L:u1 trees:u8 width:i4 task:u1 is_mean:? targets:i4
    classes:i4[] leaf_shape:i4[] target_ids:i4[] class_ids:i4[] transform:S1[] alpha:f4 ratio:f4
    bias:f8[] attributes:S1[] extensions:i4"""
_TREE = """size:i4 has_categories:? kind:i1[] left:i4[] right:i4[] feature:i4[] default_left:?[]
    leaf:L[] threshold:T[] comparison:i1[] categories_go_right:?[] vectors:L[] starts:u8[] ends:u8[]
    categories:u4[] category_starts:u8[] category_ends:u8[] count:u8[] has_count:?[] weight:f8[]
    has_weight:?[] gain:f8[] has_gain:?[] extensions:i4 node_extensions:i4"""
_FLOATS = {2: "f4", 3: "f8"}
_PLAIN_TRANSFORMS = b"identity", b"identity_multiclass", b"max_index"
_NODE_FIELDS = 13, 14  # of the record that a node was until version 4. Before 1, padding was one


class Tree(NamedTuple):
    """An array of each field, with an item for each node. A leaf's `left` is -1."""

    left: Array
    right: Array
    feature: Array
    threshold: Array
    comparison: Array
    default_left: Array  # whether a missing value goes left
    value: Array  # a row for each node, which matters only at a leaf
    counts: Array | None  # of the training rows that reached it
    is_imported: bool  # whether it came from scikit-learn, which alone records the rows' weights


def read_bytes(data: bytes) -> list[Tree]:
    """Read a checkpoint, as cuML has from 25.06 on."""
    position = 0
    types: dict[str, str] = {}

    def take(name: str, kind: str) -> Array:
        nonlocal position
        count = int(take("", "u8")[0]) if kind.endswith("[]") else 1
        kind = kind.removesuffix("[]")
        values = np.frombuffer(data, "<" + types.get(kind, kind), count, position)
        position += values.nbytes
        if name in ("T", "L"):
            types[name] = _FLOATS[values[0]]
        return values

    return _read_version_4(take)


def read_frames(frames: list[Array]) -> list[Tree]:
    """Read a list of arrays, one for each field, as cuML has until 25.04."""
    nodes = [at for at, frame in enumerate(frames) if len(frame.dtype.names or ()) in _NODE_FIELDS]
    if not nodes:
        rest = iter(frames)
        return _read_version_4(lambda name, kind: next(rest))
    # The headers of older versions differ, but all end alike, and the trees follow.
    header = frames[: nodes[0]]
    at = max(at for at, frame in enumerate(header) if frame.dtype.names)
    transform, _, *_, bias = header[at][0].tolist()
    is_mean = header[at - (2 if header[at - 1].dtype.names else 1)][0]
    _check_model(transform, bias, is_mean)
    return [_old_tree(*frames[at : at + 3]) for at in nodes]


def _old_tree(nodes: Array, vectors: Array, starts: Array) -> Tree:
    left, right, index, number, count, weight, _, kind, comparison, *_ = (
        nodes[name] for name in nodes.dtype.names or ()
    )
    if (kind[left >= 0] != 1).any():
        raise Refusal("its trees split on categories")
    feature, default_left = index & 0x7FFFFFFF, index >> 31
    value = _values(left, number, vectors, starts[: len(nodes)])
    counts, is_imported = _counts(left, count), bool(weight.any())
    return Tree(left, right, feature, number, comparison, default_left, value, counts, is_imported)


def _read_version_4(take: Any) -> list[Tree]:
    """`take(name, kind)` gives the next field."""

    def fields(layout: str) -> Iterator[tuple[str, Array]]:
        for name, kind in (field.split(":") for field in layout.split()):
            yield name, take(name, kind)

    header = fields(_MODEL)
    model = dict(itertools.islice(header, 1))
    if model["major"][0] != 4:
        raise Refusal(f"its trees are in the format of Treelite {model['major'][0]}")
    model.update(header)
    _check_model(model["transform"].tobytes(), model["bias"].any(), model["is_mean"][0])
    if model["targets"][0] != 1 or model["extensions"][0] or (model["class_ids"] > 0).any():
        raise Refusal("its trees do not each predict the one target")
    return [_new_tree(dict(fields(_TREE))) for _ in range(int(model["trees"][0]))]


def _new_tree(tree: dict[str, Array]) -> Tree:
    if tree["has_categories"][0] or tree["extensions"][0] or tree["node_extensions"][0]:
        raise Refusal("its trees split on categories, or have fields that are not known")
    fields: dict[str, Any] = {name: tree[name] for name in Tree._fields if name in tree}
    return Tree(
        **fields,
        value=_values(tree["left"], tree["leaf"], tree["vectors"], tree["starts"]),
        counts=_counts(tree["left"], tree["count"]),
        is_imported=bool(tree["has_weight"].any()),
    )


def _check_model(transform: bytes, bias: Any, is_mean: Any) -> None:
    if transform.partition(b"\0")[0] not in _PLAIN_TRANSFORMS or bias or not is_mean:
        raise Refusal("it does not predict the plain mean of its trees")


def _counts(left: Array, counts: Array) -> Array | None:
    """The counts, if every leaf has one. Those that were never set are absent or zero."""
    return counts if counts.size and counts[left < 0].all() else None


def _values(left: Array, numbers: Array, vectors: Array, starts: Array) -> Array:
    """A row for each node: a leaf's vector, or else its one number."""
    leaves = left < 0
    if not vectors.size:
        return np.where(leaves, numbers, 0).astype(np.float64)[:, None]
    width = vectors.size // leaves.sum()
    values = np.zeros((len(left), width))
    values[leaves] = vectors[starts[leaves].astype(np.intp)[:, None] + np.arange(width)]
    return values
