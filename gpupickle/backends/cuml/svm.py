"""cuML's support vector machines as scikit-learn's, with the wrappers that they are built on."""

import importlib
from typing import Any

import numpy as np

from gpupickle.backends.cuml import linear
from gpupickle.backends.cuml.state import Saved, fitted, sklearn
from gpupickle.backends.rapids import Refusal
from gpupickle.format.strides import Array
from gpupickle.imports import ours
from gpupickle.objects.stubs import is_stub

_SPARSE_BELOW = 0.25  # the share of values other than zero at which rows are taken for sparse


def svc(model: Any, saved: Saved) -> Any:
    """cuML's SVC has two classes and no probabilities. It gets more from wrappers."""
    if saved.raw.get("prob_svc") is not None:  # until 25.12
        return _of_calibrated(saved.inner("prob_svc"))
    if (wrapper := saved.get("multiclass_svc", "multiclass")) is not None:
        # From 25.12 the wrapper was fitted on indices.
        model = _of_multiclass(wrapper, saved.array("classes_") if "classes_" in saved else None)
    else:
        model = _binary(model, saved)
    slopes, offsets = (saved.get(name, default=()) for name in ("probA", "probB"))
    if not len(slopes):
        return model
    if "prob_svc" in saved.raw or "target_dtype" in saved.raw:
        raise Refusal("it has probabilities from libsvm, which cuML of that release cannot give")
    return _calibrated([(model, slopes, offsets)], model.classes_, model)


def _binary(model: Any, saved: Saved) -> Any:
    classes = saved.classes("unique_labels_", "unique_labels", "classes_")
    if len(classes) != 2:
        raise Refusal(f"it has {len(classes)} classes, but only one set of support vectors")
    svr(model, saved)
    positive = int((model.dual_coef_ > 0).sum())
    return fitted(
        model,
        classes_=classes,
        class_weight_=saved.get("class_weight_", default=np.ones(2)),
        # libsvm scores the first class, and scikit-learn's public attributes the second.
        _dual_coef_=-model.dual_coef_,
        _intercept_=-model.intercept_,
        _n_support=np.array([len(model.support_) - positive, positive], np.int32),
        n_iter_=np.atleast_1d(model.n_iter_),
    )


def svr(model: Any, saved: Saved) -> Any:
    """Fill what libsvm predicts from, which it takes on trust."""
    dual = saved.array("dual_coef_").astype(np.float64).reshape(1, -1)
    support = saved.array("support_").astype(np.int32).reshape(dual.size)
    intercept = saved.array("intercept_").astype(np.float64).reshape(1)
    rows = saved.get("n_rows", default=support.max(initial=0) + 1)
    shape = tuple(saved.get("shape_fit_", default=(rows, saved.width)))
    if model.kernel == "precomputed":
        vectors: Any = np.empty((0, 0))
        if support.size and not 0 <= support.min() <= support.max() < shape[0]:
            raise Refusal("its support vectors are not among the rows that it was fitted on")
    else:
        vectors = saved.matrix("support_vectors_").astype(np.float64)
        vectors = vectors.reshape(dual.size, shape[1])
    if is_sparse := _takes_sparse_rows(saved, vectors):
        as_sparse = importlib.import_module("scipy.sparse").csr_matrix
        vectors = as_sparse(vectors).sorted_indices()
        dual = as_sparse((dual[0], np.arange(dual.size), [0, dual.size]), dual.shape)
    return fitted(
        model,
        support_vectors_=vectors,
        support_=support,
        dual_coef_=dual,
        _dual_coef_=dual,
        intercept_=intercept,
        _intercept_=intercept,
        _n_support=np.array([len(support)] * 2, np.int32),
        _gamma=float(np.asarray(saved.raw.get("_gamma_val", saved.raw.get("_gamma"))).item()),
        _sparse=is_sparse,
        _probA=np.empty(0),
        _probB=np.empty(0),
        _effective_probability=False,
        fit_status_=0,
        n_iter_=saved.get("n_iter_", default=0),
        shape_fit_=shape,
        n_features_in_=shape[1],
    )


def _takes_sparse_rows(saved: Saved, vectors: Any) -> bool:
    """Whether to use libsvm's sparse form, which gives the same answers and takes any input.

    Until 25.04 a fit on sparse rows left no trace but the zeros in its support vectors.
    """
    if not isinstance(vectors, np.ndarray):
        return True
    return bool(
        saved.get("sparse", default=np.count_nonzero(vectors) < _SPARSE_BELOW * vectors.size)
    )


def svm_options(saved: Saved, cls: Any) -> dict[str, Any]:
    """`max_iter` is left out: cuML's counts rounds over a working set, and libsvm's steps."""
    if saved.get("kernel") not in ("linear", "poly", "rbf", "sigmoid", "precomputed"):
        raise Refusal(f"scikit-learn has no kernel {saved.get('kernel')!r}")
    return linear.class_weight(saved, cls)


# Several classes, and probabilities. The wrappers in a file are of the scikit-learn that wrote
# it, or in a conversion mere stubs, so they are made anew.


def multiclass(model: Any, saved: Saved) -> Any:
    return _of_multiclass(saved.need("multiclass_estimator"), None)


def _of_multiclass(wrapper: Any, classes: Array | None) -> Any:
    saved, name = Saved(vars(wrapper)), type(wrapper).__name__
    if name not in ("OneVsOneClassifier", "OneVsRestClassifier"):
        raise Refusal(f"its {name} could not be converted")
    members = list(map(_live, saved.need("estimators_")))
    classes = saved.array("classes_") if classes is None else classes
    model = sklearn(f"multiclass.{name}")(sklearn("base.clone")(members[0]))
    fitted(model, estimators_=members, classes_=classes, n_features_in_=members[0].n_features_in_)
    if name == "OneVsOneClassifier":
        return fitted(model, pairwise_indices_=saved.get("pairwise_indices_"))
    if saved.inner("label_binarizer_").get("y_type_") not in ("binary", "multiclass"):
        raise Refusal("it has several labels for each row")
    binarizer = sklearn("preprocessing.LabelBinarizer")(sparse_output=True)
    return fitted(model, label_binarizer_=binarizer.fit(classes))


def _live(member: Any) -> Any:
    return _of_multiclass(member, None) if is_stub(member) else member


def _of_calibrated(saved: Saved) -> Any:
    folds = []
    for fold in (Saved(vars(each)) for each in saved.need("calibrated_classifiers_")):
        sigmoids = fold.need("calibrators", "calibrators_")
        member = _live(fold.need("estimator", "base_estimator"))
        folds.append((member, [each.a_ for each in sigmoids], [each.b_ for each in sigmoids]))
    return _calibrated(folds, saved.array("classes_"), folds[0][0])


def _calibrated(folds: list[tuple[Any, Any, Any]], classes: Array, template: Any) -> Any:
    """The mean over some classifiers of 1 / (1 + exp(slope * score + offset)), for each class.

    An `SVC` with the same numbers would shift the probabilities, and not predict by them.
    """
    members = []
    for member, slopes, offsets in folds:
        if not len(slopes) == len(offsets) == (1 if len(classes) == 2 else len(member.classes_)):
            raise Refusal("its probabilities are not calibrated once for each class")
        sigmoids = [
            fitted(sklearn("calibration._SigmoidCalibration")(), a_=float(a), b_=float(b))
            for a, b in zip(slopes, offsets, strict=True)
        ]
        pair = sklearn("calibration._CalibratedClassifier")
        members.append(pair(member, sigmoids, classes=classes))
    cls, unfitted = sklearn("calibration.CalibratedClassifierCV"), sklearn("base.clone")(template)
    return fitted(
        cls(unfitted, ensemble=len(folds) > 1),
        calibrated_classifiers_=members,
        classes_=classes,
        n_features_in_=template.n_features_in_,
    )


# Linear machines


def linear_options(saved: Saved, cls: Any) -> dict[str, Any]:
    """Until 25.12 two of the options had other names. liblinear lacks some of cuML's pairs."""
    loss = saved.get("loss", f"{cls.__name__}__loss", default=cls().loss)
    is_dual = "squared" not in loss
    options = {"loss": loss, "dual": is_dual, **linear.class_weight(saved, cls)}
    options["tol"] = saved.number("tol", "grad_tol", default=cls().tol)
    return {**options, "penalty": "l2" if is_dual else saved.get("penalty", default="l2")}


def linear_svr(model: Any, saved: Saved) -> Any:
    coef = saved.array("coef_").reshape(-1)
    return fitted(
        model,
        coef_=coef,
        intercept_=linear.intercepts(saved, saved, coef),
        n_features_in_=len(coef),
        n_iter_=saved.get("n_iter_", default=0),
    )


def linear_svc(model: Any, saved: Saved) -> Any:
    coef, classes = saved.array("coef_"), saved.classes("classes_")
    linear.classifier(model, coef, linear.intercepts(saved, saved, coef), classes)
    fitted(model, n_iter_=saved.get("n_iter_", default=0))
    if "prob_scale_" not in saved and "probScale_" not in saved:
        return model
    scales, rows = saved.array("prob_scale_", "probScale_").ravel("F"), len(model.coef_)
    slopes, offsets = scales[: 2 * rows].reshape(2, rows)
    by_chances = "prob_scale_" in saved  # from 25.12
    if by_chances and len(classes) == 2:
        return _calibrated([(model, -slopes, -offsets)], classes, model)
    model.__class__ = ours("backends.cuml.linear_svc.LinearSVC")
    return fitted(model, _slopes=slopes, _offsets=offsets, _predicts_by_chances=by_chances)
