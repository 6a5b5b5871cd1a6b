"""What each release of scikit-learn changed in the states of its estimators.

A row has the classes, the edit for an older state and, if one is needed, the edit or the refusal
for a newer state on an older release. A new parameter needs no row, so long as its default does
what was done before. tests/sklearn_sweep finds and proves the rows.
"""

from typing import Any

import numpy as np

from gpupickle.backends.sklearn import predictors, transformers, trees
from gpupickle.backends.sklearn.rows import (
    adds,
    copies,
    counts,
    lacks,
    moves,
    passes,
    refuses,
    renames,
    respells,
    row,
    settle,
)
from gpupickle.registry import BACKENDS, Upgrade, Upgrades

_TREES = "BaseDecisionTree BaseForest BaseGradientBoosting"
_TREE_CLASSIFIERS = "DecisionTreeClassifier ForestClassifier GradientBoostingClassifier"
_BAYES = "BayesianRidge ARDRegression"
_WITH_BASE = "BaseEnsemble RANSACRegressor CalibratedClassifierCV"
_WITH_LOSS = "BaseSGD BaseGradientBoosting BaseHistGradientBoosting RANSACRegressor"
_LOSSES = {
    **dict.fromkeys(("ls", "least_squares", "squared_loss", "mse"), "squared_error"),
    **dict.fromkeys(("lad", "least_absolute_deviation", "absolute_loss", "mae"), "absolute_error"),
    **dict.fromkeys(("log", "deviance", "auto"), "log_loss"),
    **dict.fromkeys(("binary_crossentropy", "categorical_crossentropy"), "log_loss"),
}
_FINITE = "force_all_finite", "ensure_all_finite"
_FROM_BASE = renames("base_estimator", "estimator")
_TO_BASE = renames("estimator", "base_estimator")
_HAS_NO_NOTICE = adds("_deprecation_msg", needs="_score_func")
_HAS_PASSTHROUGHS = adds("_name_to_fitted_passthrough", lambda _: {})
_HAS_NO_RARE = adds("_infrequent_enabled", False)
_STOPS_ELSEWHERE = refuses("lasso_cd would stop at other codes", transformers.codes_by_descent)

_RELEASES: dict[str, list[tuple[Any, ...]]] = {
    "1.1": [
        ("BaseEstimator", None, refuses("too much has changed since this release")),
        ("KMeans MiniBatchKMeans", counts("cluster_centers_", 0)),
        ("Birch", counts("subcluster_centers_", 0)),
        ("BernoulliRBM Nystroem NeighborhoodComponentsAnalysis", counts("components_", 0)),
        ("RBFSampler SkewedChi2Sampler", counts("random_weights_", 1)),
        ("Isomap LocallyLinearEmbedding", counts("embedding_", 1)),
        ("_PLS PLSSVD", counts("x_weights_", 1)),
        ("LinearDiscriminantAnalysis", copies("_max_components", "_n_features_out")),
        (_WITH_LOSS, respells("loss", _LOSSES)),
        ("BaseGradientBoosting", copies("loss_", "_loss")),
        ("BaseHistGradientBoosting", predictors.remake_histogram_loss),
        ("_GeneralizedLinearRegressor", predictors.remake_linear_loss),
        ("OneVsOneClassifier", refuses("it always chose one class", predictors.is_fitted_pair)),
        ("FastICA", copies("whiten", "_whiten")),
        ("KBinsDiscretizer", transformers.keep_tolerant_bins),
        ("OneHotEncoder", _HAS_NO_RARE),
        ("OneHotEncoder", adds("_n_features_outs", transformers.one_hot_widths)),
        ("KNNImputer", adds("_valid_mask", lambda state: ~np.all(state["_mask_fit_X"], axis=0))),
    ],
    "1.1.3": [("SimpleImputer", adds("_fit_dtype", lambda state: state["statistics_"].dtype))],
    "1.2": [
        ("BaseEstimator", None, lacks("_sklearn_output_config", {}, {"transform": "default"})),
        (_WITH_BASE, _FROM_BASE, _TO_BASE),
        ("BaseEnsemble", *moves("base_estimator_", "estimator_")),
        ("_CalibratedClassifier", *moves("base_estimator", "estimator")),
        ("StackingClassifier", *moves("_le", "_label_encoder")),
        ("KernelDensity", copies("bandwidth", "bandwidth_"), renames("bandwidth_", "bandwidth")),
        ("OneHotEncoder", renames("sparse", "sparse_output"), renames("sparse_output", "sparse")),
        ("ColumnTransformer", _HAS_PASSTHROUGHS),
        ("_BaseImputer", None, lacks("keep_empty_features", False)),
        ("FunctionTransformer", transformers.forget_unknown_names),
        ("BaseLibSVM", None, adds("class_weight_", lambda _: np.empty(0))),
        ("MiniBatchNMF", None, refuses("it now works out its penalties as it runs")),
        ("SimpleImputer", None, lacks("strategy", "mean", "median", "most_frequent", "constant")),
        ("StackingClassifier", None, refuses("it has many labels", predictors.has_many_labels)),
        ("NMF", transformers.scale_nmf_penalty),
        ("_BaseSparseCoding", transformers.pin_transform_alpha, transformers.pin_transform_alpha),
        (_BAYES, predictors.unscale_uncertainty),
        (_TREES, respells("criterion", _LOSSES)),
    ],
    "1.2.2": [
        (
            "OneHotEncoder",
            copies("drop_idx_", "_drop_idx_after_grouping"),
            transformers.regroup_drops,
        ),
        ("BaseEnsemble", *moves("_estimator", "estimator_")),
    ],
    "1.3": [
        ("_tree.Tree", trees.add_node_fields, trees.drop_side_for_missing),
        (_TREE_CLASSIFIERS, respells("max_features", {"auto": "sqrt"})),
        (_TREES, respells("max_features", {"auto": 1.0})),
        (_WITH_LOSS, respells("loss", _LOSSES)),
        ("BaseSGD", respells("penalty", {"none": None})),
        ("MissingIndicator", copies("_n_features", "n_features_in_")),
        ("AdditiveChi2Sampler", None, refuses("it now works out its interval as it runs")),
        ("IsolationForest", trees.add_path_lengths),
        ("BaseRandomProjection", counts("components_", 0)),
        ("FastICA", respells("whiten", {True: "arbitrary-variance"}), copies("whiten", "_whiten")),
        ("KernelPCA", transformers.keep_open_gamma, renames("gamma_", "gamma")),
        ("OrdinalEncoder", _HAS_NO_RARE, lacks("_infrequent_enabled", False)),
        ("OneHotEncoder", None, lacks("feature_name_combiner", "concat")),
        ("SplineTransformer", None, lacks("sparse_output", False)),
        ("SequentialFeatureSelector", respells("n_features_to_select", {None: "auto"})),
    ],
    "1.3.1": [
        ("AdaBoostClassifier", predictors.keep_plain_votes, refuses("its scores would change"))
    ],
    "1.4": [
        ("DecisionTreeClassifier", trees.counts_to_fractions),
        (
            "BaseGradientBoosting",
            predictors.remake_boosting_loss,
            refuses("its loss is of a new kind"),
        ),
        ("BaseHistGradientBoosting", adds("_preprocessor"), lacks("_preprocessor", None)),
        (_WITH_BASE, _FROM_BASE),
        ("BaseForest", None, trees.refuse_missing_values),
        ("TargetEncoder", None, lacks("target_type_", "binary", "continuous")),
        ("BaseSearchCV", predictors.searches(predictors.for_base_estimator)),
        ("OneHotEncoder", renames("sparse", "sparse_output")),
        ("ColumnTransformer", transformers.fit_passthroughs, _HAS_PASSTHROUGHS),
        ("LogisticRegression", respells("penalty", {"none": None})),
        ("QuantileRegressor", respells("solver", {"interior-point": "highs"})),
        ("AgglomerativeClustering", renames("affinity", "metric")),
        ("KMeans", respells("algorithm", {"auto": "lloyd", "full": "lloyd"})),
        ("_BaseNMF NMF", None, respells("n_components", {"auto": None})),
    ],
    "1.4.1": [("NeighborhoodComponentsAnalysis", None, counts("components_", 0))],
    "1.5": [
        ("TfidfTransformer", transformers.idf_from_matrix, transformers.idf_to_matrix),
        (_BAYES, renames("n_iter", "max_iter")),
        (_BAYES, respells("max_iter", {None: 300})),
        ("ClassifierChain", None, lacks("chain_method_", "predict")),
        ("FeatureUnion", None, lacks("verbose_feature_names_out", True)),
    ],
    "1.6": [
        ("LogisticRegression", *map(predictors.names_cholesky_scheme, ("ovr", "multinomial"))),
        ("AdaBoostClassifier", predictors.keep_real_votes, adds("algorithm", "SAMME")),
        ("SelfTrainingClassifier", *moves("base_estimator_", "estimator_")),
        ("CalibratedClassifierCV", predictors.freeze_prefit),
        ("NearestCentroid", adds("class_prior_", predictors.equal_priors)),
        (
            "NearestCentroid",
            None,
            refuses("this release would ignore priors", predictors.has_priors),
        ),
        ("IterativeImputer", transformers.find_empty_features, lacks("keep_empty_features", False)),
        ("ColumnTransformer", transformers.keep_plain_prefixes),
        ("ColumnTransformer", None, lacks("verbose_feature_names_out", True, False)),
        ("OneHotEncoder", None, respells("handle_unknown", {"warn": "infrequent_if_exist"})),
        ("AgglomerativeClustering", respells("metric", {None: "euclidean"})),
        ("MiniBatchDictionaryLearning MiniBatchSparsePCA", respells("max_iter", {None: 1000})),
        ("FunctionTransformer", passes(*_FINITE), passes(*reversed(_FINITE))),
        ("SelfTrainingClassifier", None, _TO_BASE),
        ("_BaseScorer", _HAS_NO_NOTICE),
        ("RidgeClassifier RidgeClassifierCV", None, predictors.as_row),
        ("ExtraTreeClassifier ExtraTreeRegressor", None, trees.refuse_missing_values),
        ("GroupKFold", adds("shuffle", False, needs="n_splits")),
    ],
    "1.7": [
        ("_BaseChain", None, _TO_BASE),
        ("TSNE", renames("n_iter", "max_iter")),
        ("TSNE", respells("max_iter", {None: 1000})),
        ("_BaseRidgeCV", renames("store_cv_values", "store_cv_results")),
        ("_BaseRidgeCV", respells("store_cv_results", {None: False})),
    ],
    "1.8": [
        ("LogisticRegression", predictors.keep_logistic_scheme),
        (
            "OneVsRestClassifier",
            predictors.keep_last_of_ties,
            refuses("ties differ", predictors.can_tie),
        ),
        ("SelfTrainingClassifier", _FROM_BASE),
        ("CalibratedClassifierCV", predictors.freeze_prefit),
        (
            "_RidgeClassifierMixin",
            adds("classes_", predictors.label_classes, needs="_label_binarizer"),
        ),
        ("SimpleImputer", transformers.keep_unfilled_columns, transformers.retype_constant),
        ("BaseSGD", respells("eta0", {0.0: 0.01})),
        ("_BaseSparseCoding", _STOPS_ELSEWHERE, _STOPS_ELSEWHERE),
        ("SparseCoder", transformers.measure_dictionary),
        ("_BaseScorer", None, _HAS_NO_NOTICE),
        ("IterativeImputer", transformers.drop_empty_constants),
        ("MDS", transformers.split_mds_metric),
        ("MaxAbsScaler", None, lacks("clip", False)),
        ("SplineTransformer", None, lacks("handle_missing", "error")),
    ],
    "1.9": [
        ("BaseLibSVM", predictors.settle_probability),
        ("_BaseChain", _FROM_BASE),
        ("LinearModelCV", predictors.count_alphas),
        ("BaseGradientBoosting", predictors.retire_criterion),
        ("BaseDecisionTree BaseForest", respells("criterion", {"friedman_mse": "squared_error"})),
        ("BaseBagging BaseForest", adds("_sample_weight")),
        ("loss.BaseLoss", adds("xp", needs="closs")),
        ("loss.BaseLoss", adds("device", needs="closs")),
        (_BAYES, predictors.keep_uncentred, refuses("its deviations would change")),
    ],
    "1.10": [
        ("_tree.Tree", trees.add_node_fields),
        *(("BaseDecisionTree BaseForest", adds(name)) for name in trees.NO_CATEGORIES),
        ("MDS", transformers.split_mds_metric),
        ("LogisticRegression", predictors.drop_penalty),
        ("BaseSearchCV", predictors.searches(predictors.for_penalty)),
        ("SplineTransformer", adds("_unique_knot_mask", transformers.no_constant_features)),
        ("SplineTransformer", transformers.wrap_periodic_splines),
        (
            "_CalibratedClassifier",
            predictors.keep_calibrated_scores,
            refuses("this release would calibrate other scores", predictors.takes_logits),
        ),
    ],
    "": [  # for any release but the one that is here
        ("_PLS", predictors.recompute_pls),
        ("SplineTransformer", transformers.remake_splines),
        ("BaseSGD", predictors.drop_descent_loss),
        ("SelectFromModel", transformers.pin_threshold),
        ("BaseEstimator", settle),
    ],
}

BACKENDS.add("upgrades", "sklearn")(
    Upgrades(
        [
            Upgrade("MinkowskiDistance MinkowskiDistance64", "1.1", predictors.drop_unused_weights),
            Upgrade("MahalanobisDistance", "1.3", None, predictors.add_room_to_work),
            *(row(release, *each) for release, rows in _RELEASES.items() for each in rows),
        ],
        proven=("1.0", "1.10"),
        goes_back=True,
        version_in=lambda state: state.get("_sklearn_version") if type(state) is dict else None,
        distribution="scikit-learn",
    )
)
