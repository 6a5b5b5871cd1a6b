"""Write fitted XGBoost or UMAP models, or NumPy's generators, with their answers.

Usage: python make_fitted.py FOLDER xgboost|umap|numpy [CASES]. Compiling a UMAP takes a minute, so
the answers that the tests compare were written with NUMBA_DISABLE_JIT=1.
"""

import importlib
import pickle
import sys
from pathlib import Path

import numpy as np

X = np.random.RandomState(0).randn(40, 4).astype("float32")
LABELS = (X[:, 0] > 0).astype(int)


def xgboost_cases(xgb):
    few = {"n_estimators": 2, "max_depth": 2}
    stopping = xgb.XGBClassifier(n_estimators=9, max_depth=1, early_stopping_rounds=1)
    return {
        "binary": xgb.XGBClassifier(**few).fit(X, LABELS),
        "classes": xgb.XGBClassifier(**few).fit(X, LABELS + (X[:, 1] > 0)),
        "stopped": stopping.fit(X, LABELS, eval_set=[(X[::-1], LABELS)], verbose=False),
        "regressor": xgb.XGBRegressor(**few, missing=X[0, 0]).fit(X, X[:, 0] + 5),
        "counts": xgb.XGBRegressor(**few, objective="count:poisson").fit(X, LABELS * 3),
        "targets": xgb.XGBRegressor(**few).fit(X, X[:, :2] + [1, 9]),
        "linear": xgb.XGBRegressor(n_estimators=2, booster="gblinear").fit(X, X[:, 0]),
        "dart": xgb.XGBRegressor(**few, booster="dart", rate_drop=0.5).fit(X, X[:, 0]),
        "forest": xgb.XGBRFClassifier(**few).fit(X, LABELS),
        "ranker": xgb.XGBRanker(**few).fit(X, LABELS, qid=np.arange(40) // 20),
    }


def vectors_cases(xgb):
    model = xgb.XGBRegressor(n_estimators=2, max_depth=2, multi_strategy="multi_output_tree")
    return {"vectors": model.fit(X, X[:, :2])}


def umap_cases(umap):
    model = umap.UMAP(n_neighbors=5, n_epochs=12, random_state=0).fit(X)
    numba = importlib.import_module("numba")
    if numba.config.DISABLE_JIT:  # the function is pickled as it is with the compiler on
        compiled = numba.core.registry.CPUDispatcher(umap.distances.euclidean)
        umap.distances.euclidean = model._input_distance_func = compiled
    return {"euclidean": model}


def numpy_cases(_):
    cases = {"seeds": np.random.SeedSequence(5), "legacy": np.random.RandomState(5)}
    for name in "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64":
        kind = getattr(np.random, name)
        cases[name] = kind(5)
        cases[f"Generator({name})"] = np.random.Generator(kind(5))
        cases[f"RandomState({name})"] = np.random.RandomState(kind(5))
    for used in cases.values():
        answer_of(used)
    return cases


def answer_of(model):
    if isinstance(model, np.random.SeedSequence):
        return model.spawn(1)[0].generate_state(3)
    if isinstance(model, np.random.BitGenerator):
        return model.random_raw(3)
    if hasattr(model, "normal"):
        return model.normal(size=3)
    method = next(
        name for name in ("predict_proba", "predict", "transform") if hasattr(model, name)
    )
    return getattr(model, method)(X[:8] * 0.9)


if __name__ == "__main__":
    library = importlib.import_module(sys.argv[2])
    cases = globals()[f"{sys.argv[-1]}_cases"](library)
    written = {name: (pickle.dumps(m, 4), answer_of(m).tolist()) for name, m in cases.items()}
    name = f"{sys.argv[-1]}-{library.__version__}.pkl"
    Path(sys.argv[1], name).write_bytes(pickle.dumps(written, 4))
