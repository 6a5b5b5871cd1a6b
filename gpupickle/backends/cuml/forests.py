"""cuML's random forests as scikit-learn's."""

from typing import Any

import numpy as np

from gpupickle.backends.cuml import treelite
from gpupickle.backends.cuml.state import Saved, fitted, sklearn
from gpupickle.backends.rapids import Refusal
from gpupickle.backends.sklearn import trees as layout
from gpupickle.format.strides import Array

# By cuML's names, and by the numbers that it had for those. The others are the default.
_CRITERIA = {"entropy": "entropy", 1: "entropy", "poisson": "poisson", 4: "poisson"}


def options(saved: Saved, cls: Any) -> dict[str, Any]:
    features = saved.get("max_features")
    if features == "auto":
        features = cls().max_features
    share = saved.get("max_samples", "rows_sample") if saved.get("bootstrap") else None
    depth, leaves = (saved.number(name, default=-1) for name in ("max_depth", "max_leaves"))
    return {
        "criterion": _CRITERIA.get(saved.get("split_criterion"), cls().criterion),
        "max_features": features,
        "max_samples": None if share == 1 else share,
        "max_depth": depth if depth > 0 else None,
        "max_leaf_nodes": leaves if leaves > 1 else None,
    }


def forest(model: Any, saved: Saved) -> Any:
    trees, width = read_trees(saved), saved.need("n_features_in_", "n_cols")
    shared: dict[str, Any] = {"n_features_in_": width, "n_outputs_": 1}
    shared |= dict.fromkeys(layout.NO_CATEGORIES if layout.has_categories() else ())
    if is_classifier := sklearn("base.is_classifier")(model):
        count = saved.number("n_classes_", "num_classes")
        # The workers of Dask keep no labels, and take only indices.
        classes = saved.classes("classes_") if "classes_" in saved else np.arange(count)
        shared |= {"classes_": classes, "n_classes_": len(classes)}
        trees = [tree._replace(value=_shares(tree.value)) for tree in trees]
    if {tree.value.shape[1] for tree in trees} != {shared.get("n_classes_", 1)}:
        raise Refusal("its leaves do not have a value for each class")
    model.n_estimators, model.estimator_ = len(trees), model.estimator
    settings = {name: getattr(model, name) for name in model.estimator_params}
    own = {**shared, "classes_": np.arange(len(classes), dtype=float)} if is_classifier else shared
    members = [
        fitted(type(model.estimator)(**settings), **own, tree_=_tree(tree, width, is_classifier))
        for tree in trees
    ]
    return fitted(model, estimators_=members, **shared, **saved.take("oob_score_"))


def read_trees(saved: Saved) -> list[treelite.Tree]:
    if data := saved.get("treelite_model_bytes", "treelite_serialized_bytes"):
        return treelite.read_bytes(data)
    if saved.get("model_pbuf_bytes") and "treelite_serialized_model" not in saved:
        raise Refusal("its trees are in the protobuf format that cuML had until 0.14")
    frames = Saved(saved.need("treelite_serialized_model")).need("frames")
    return treelite.read_frames(frames)


def _shares(values: Array) -> Array:
    """Each class's share of a leaf. Old forests of two classes have only the second's vote."""
    return np.hstack([1 - values, values]) if values.shape[1] == 1 else values


def _tree(tree: treelite.Tree, width: int, is_classifier: bool) -> Any:
    levels, splits = _levels(tree, width), tree.left >= 0
    nodes = layout.new_nodes(
        left_child=np.where(splits, tree.left, -1),
        right_child=np.where(splits, tree.right, -1),
        feature=np.where(splits, tree.feature.astype(np.intp), -2),
        threshold=np.where(splits, _thresholds(tree), -2),
        missing_go_to_left=tree.default_left,
    )
    values = _fill_splits(nodes, tree, levels, is_classifier)
    made = layout.empty_tree(width, np.array(values.shape[1:], np.intp), 1)
    state = {"max_depth": len(levels), "node_count": len(nodes), "nodes": nodes}
    made.__setstate__({**state, "values": values[:, None, :]})
    return made


def _levels(tree: treelite.Tree, width: int) -> list[Array]:
    """The splits at each depth. This checks the indices, which scikit-learn follows blindly."""
    splits = np.flatnonzero(tree.left >= 0)
    children = np.sort(np.concatenate([tree.left[splits], tree.right[splits]]))
    features = tree.feature[splits].astype(np.intp)
    is_tree = np.array_equal(children, np.arange(1, len(tree.left)))
    if not is_tree or ((features < 0) | (features >= width)).any():
        raise Refusal("its nodes do not form a tree over its features")
    if not np.isin(tree.comparison[splits], (treelite.LESS, treelite.LESS_OR_EQUAL)).all():
        raise Refusal("its trees compare in a way that scikit-learn's do not")
    levels, level = [], np.zeros(1, np.intp)
    while (level := level[tree.left[level] >= 0]).size:
        levels.append(level)
        level = np.concatenate([tree.left[level], tree.right[level]])
    return levels


def _thresholds(tree: treelite.Tree) -> Array:
    """Thresholds for input that has been rounded to float32, as scikit-learn's is.

    cuML's thresholds are values from the training rows. Unless they are rounded likewise, half
    of the rows that equal one go the wrong way.
    """
    if tree.is_imported and (tree.comparison != treelite.LESS).all():
        return tree.threshold
    with np.errstate(over="ignore"):
        rounded = tree.threshold.astype(np.float32)
    below = np.nextafter(rounded, np.float32(-np.inf))
    return np.where(tree.comparison == treelite.LESS, below, rounded)


def _fill_splits(
    nodes: Array, tree: treelite.Tree, levels: list[Array], is_classifier: bool
) -> Array:
    """Work out each split's value and impurity from its leaves, and return all the values.

    What a split gains, in Gini impurity or in variance, is the spread of its two sides' means.
    Without the counts of rows that cannot be known, and `feature_importances_` is then NaN.
    """
    values = tree.value.copy()
    counts = np.ones(len(nodes)) if tree.counts is None else np.maximum(tree.counts, 1.0)
    impurity = 1 - (values**2).sum(1) if is_classifier else np.zeros(len(nodes))
    for level in reversed(levels):
        left, right = tree.left[level], tree.right[level]
        counts[level] = counts[left] + counts[right]
        share = counts[left] / counts[level]
        step = values[left] - values[right]
        values[level] = values[right] + share[:, None] * step
        within = share * impurity[left] + (1 - share) * impurity[right]
        impurity[level] = within + share * (1 - share) * (step**2).sum(1)
    nodes["n_node_samples"] = nodes["weighted_n_node_samples"] = counts
    nodes["impurity"] = np.nan if tree.counts is None else impurity
    return values
