"""The layout of scikit-learn's trees, and the edits for the releases that changed it.

The edits also run in safe mode, so they follow a tree's links with NumPy, which checks bounds.
"""

from typing import Any

import numpy as np

from gpupickle.format.strides import Array
from gpupickle.imports import import_name
from gpupickle.registry import State
from gpupickle.unpickling.upgrades import CannotUpgrade

MODULE = "sklearn.tree._tree"
# What a fitted tree or forest has if none of its features is a category.
NO_CATEGORIES = "is_categorical_", "_preprocessor", "_categorical_encoder", "_categorical_counts"
_MISSING_LEFT, _KIND = "missing_go_to_left", "split_kind"


def _node_dtype() -> np.dtype[Any]:
    found: np.dtype[Any] = import_name(MODULE, "NODE_DTYPE")
    return found


def has_categories() -> bool:
    """Whether the installed trees can split on categories."""
    return _KIND in (_node_dtype().names or ())


def empty_tree(width: int, n_classes: Array, n_outputs: int, *categories: Array) -> Any:
    """A `Tree`, which now takes each feature's number of categories, or -1."""
    if has_categories() and not categories:
        categories = (np.broadcast_to(np.intp(-1), width),)
    return import_name(MODULE, "Tree")(width, n_classes, n_outputs, *categories)


def add_node_fields(_: Any, state: State) -> None:
    if set(state["nodes"].dtype.names) < set(_node_dtype().names or ()):
        state["nodes"] = _as_installed(state["nodes"])


def drop_side_for_missing(_: Any, state: State) -> None:
    if _MISSING_LEFT in state["nodes"].dtype.names:
        _refuse_missing_values(state["nodes"])
        state["nodes"] = _as_installed(state["nodes"])


def refuse_missing_values(_: Any, state: State) -> None:
    """Some trees could take missing values before the others, and the forests, could."""
    for holder in state, *map(vars, state.get("estimators_", ())):
        nodes = holder["tree_"].__getstate__()["nodes"] if "tree_" in holder else None
        if nodes is not None and _MISSING_LEFT in nodes.dtype.names:
            _refuse_missing_values(nodes)


def _refuse_missing_values(nodes: Array) -> None:
    """A tree that was fitted without any would send them to the larger side of each split."""
    splits, sizes = nodes[nodes["left_child"] >= 0], nodes["n_node_samples"]
    to_larger = sizes[splits["left_child"]] > sizes[splits["right_child"]]
    if (splits[_MISSING_LEFT] != to_larger).any() or np.isinf(splits["threshold"]).any():
        raise CannotUpgrade("it was fitted to missing values, which this release cannot take")


def new_nodes(**fields: Array) -> Array:
    """Nodes that split on numbers, with those of these fields that the installed release has."""
    nodes = np.zeros(len(fields["left_child"]), _node_dtype())
    for name in fields.keys() & set(nodes.dtype.names or ()):
        nodes[name] = fields[name]
    if has_categories():
        nodes[_KIND] = np.where(nodes["left_child"] < 0, -1, 0)
    return nodes


def _as_installed(nodes: Array) -> Array:
    return new_nodes(**{name: nodes[name] for name in nodes.dtype.names or ()})


def counts_to_fractions(_: Any, state: State) -> None:
    """A classifier's leaves held counts, which each prediction divided by their sum."""
    if "tree_" in state and "monotonic_cst" not in state:
        values = state["tree_"].value
        totals = values.sum(axis=2, keepdims=True)
        values /= np.where(totals == 0, 1, totals)


def add_path_lengths(_: Any, state: State) -> None:
    if "estimators_" in state and "_decision_path_lengths" not in state:
        trees = [each.tree_ for each in state["estimators_"]]
        average = import_name("sklearn.ensemble._iforest", "_average_path_length")
        state["_average_path_length_per_tree"] = [average(tree.n_node_samples) for tree in trees]
        state["_decision_path_lengths"] = list(map(_depths, trees))


def _depths(tree: Any) -> Array:
    depths = np.ones(len(left := tree.children_left), np.int64)
    right = tree.children_right
    for node in np.flatnonzero(left >= 0):  # each comes before its children
        depths[left[node]] = depths[right[node]] = depths[node] + 1
    return depths
