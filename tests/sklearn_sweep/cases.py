"""The models of the sweep, their data, and the questions that are put to them.

This runs under every release from 1.0 on, and without gpupickle. A model is written as an
expression, so that one which a release cannot make or fit is simply not among its cases.
"""

import inspect
import re

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.stats
from sklearn import base, compose, feature_selection, metrics, model_selection, pipeline
from sklearn.experimental import enable_halving_search_cv, enable_iterative_imputer  # noqa: F401
from sklearn.gaussian_process import kernels
from sklearn.utils import all_estimators

ESTIMATORS = dict(all_estimators())
MODULES = compose, feature_selection, metrics, model_selection, pipeline, kernels
NAMES = {name: value for module in MODULES for name, value in vars(module).items()}
NAMES.update(ESTIMATORS, np=np, stats=scipy.stats, LR=ESTIMATORS["LogisticRegression"])
NAMES.update(DT=ESTIMATORS["DecisionTreeClassifier"], RF=ESTIMATORS["RandomForestClassifier"])
METHODS = [
    "predict",
    "predict_proba",
    "predict_log_proba",
    "decision_function",
    "transform",
    "score_samples",
    "kneighbors",
    "apply",
    "mahalanobis",
]
ATTRIBUTES = "classes_", "feature_importances_", "labels_", "embedding_"
SLOW = "Hist|Dict|SparsePCA|MLP|MDS|Dirichlet|GraphicalLasso|MeanShift"
SMALL = {"n_estimators": 3, "n_clusters": 3, "n_components": 2, "perplexity": 5, "cv": 2, "k": 2}
SMALL.update(n_quantiles=9, n_alphas=4, Cs=2, hidden_layer_sizes=(3,), n_features=16)
SMALL.update(min_samples_leaf=3, max_subpopulation=50, random_state=0)


def _data():
    """Each kind of data: 36 rows and their targets to fit, and 8 rows to ask about."""
    random = np.random.RandomState(0)
    x = (random.rand(44, 4) * [1, 2, 3, 4] + 0.1).round(1)
    real = x @ [2, -0.5, 1, 0.3] + random.rand(44) + 1
    three = (real + random.randn(44)).argsort().argsort() * 3 // 44
    two = (real + random.randn(44) > np.median(real)).astype(int)
    holes = np.where(random.rand(44, 4) < 0.2, np.nan, x)
    words = np.array(["red", "green", "blue", "cat", "dog", "fox", "runs", "sits", "the", "of"])
    text = np.array([" ".join(random.choice(words[n : n + 7], 5)) for n in three], object)
    kinds = random.choice(words[:4], (44, 2), p=[0.5, 0.3, 0.12, 0.08]).astype(object)
    numbers = pd.DataFrame(x, columns=list("abcd"))
    frame = numbers.assign(d=holes[:, 3], p=kinds[:, 0], q=kinds[:, 1], t=text)
    frame = frame.astype(dict.fromkeys("pqt", object))
    kinds[::9, 1] = np.nan
    data = {
        "two": (x, two),
        "three": (x, three),
        "named": (numbers, words[three].astype(object)),
        "labels": (x, np.c_[two, three == 1, three > 0].astype(int)),
        "partly": (x, np.where(np.arange(44) % 4, three, -1)),
        "real": (x, real),
        "reals": (x, np.c_[real, x[:, 0] * real]),
        "column": (x, real[:, None]),
        "line": (x[:, 2], real),
        "single": (x.astype("float32"), three),
        "sparse": (scipy.sparse.csr_matrix(x * (x > 0.6)), three),
        "holes": (holes, three),
        "empty": (np.c_[holes, np.full(44, np.nan)], three),
        "counts": (x.astype(int), three),
        "kinds": (kinds, two),
        "text": (text, three),
        "dicts": (np.array([{"p": p, "a": a} for p, a in frame[["p", "a"]].values]), three),
        "frame": (frame, three),
        "typed": (frame.drop(columns="t").astype(dict.fromkeys("pq", "category")), three),
        "words": (kinds[:, 0], None),
        "sets": (np.array([set(line.split()) for line in text]), None),
    }
    cut = {kind: (x[:36], y if y is None else y[:36], x[36:]) for kind, (x, y) in data.items()}
    gram = x @ x[:36].T
    return {**cut, "gram": (gram[:36], three[:36], gram[36:])}


DATA = _data()

# The data for the estimators that do not take a table of numbers.
KINDS = {
    "Imputer|MissingIndicator": "holes empty",
    "(Count|Tfidf|Hashing)Vectorizer": "text",
    "DictVectorizer|FeatureHasher": "dicts",
    "(OneHot|Ordinal|Target)Encoder": "kinds",
    "MultiLabelBinarizer": "sets",
    "LabelBinarizer|LabelEncoder": "words",
    "LabelPropagation|LabelSpreading|SelfTraining": "partly",
    "MultiTask|PLS|CCA|RegressorChain|MultiOutputRegressor": "reals",
    "ClassifierChain|MultiOutputClassifier": "labels",
    "CategoricalNB": "counts",
    "Isotonic": "line",
    "KernelCenterer": "gram",
}


def _kinds_for(name):
    for pattern, kinds in KINDS.items():
        if re.search(pattern, name):
            return kinds.split()
    if issubclass(ESTIMATORS[name], base.ClassifierMixin):
        return ["three", "two"]
    return ["real" if issubclass(ESTIMATORS[name], base.RegressorMixin) else "three"]


def _options(cls):
    """Each other value of a flag, and each choice that the class's docstring lists."""
    for name, parameter in inspect.signature(cls).parameters.items():
        if re.match("verbose$|copy|warm_start|cache", name):
            continue
        if type(parameter.default) is bool:
            yield f"{name}={not parameter.default}"
        if listed := re.search(rf"^ *{name} ?:[^\n{{]*{{([^}}]*)}}", cls.__doc__, re.MULTILINE):
            choices = re.findall(r"""['"]([^'"]+)['"]""", listed[1])
            yield from (f"{name}={each!r}" for each in choices if each != parameter.default)


def cases(listed, wide=False):
    """Yield "kind: expression" for each estimator, and each listed one. `wide` adds each option."""
    for name, cls in ESTIMATORS.items():
        for kind in _kinds_for(name):
            yield f"{kind}: {name}()"
            yield from (f"{kind}: {name}({option})" for option in _options(cls) if wide)
    for line in re.sub(r"\n +", " ", listed).splitlines():
        kinds, _, expression = line.partition(": ")
        yield from (f"{kind}: {expression}" for kind in kinds.split() if not line.startswith("#"))


def make(case):
    """The model of a case, with a seed, and made small where the case does not say otherwise."""
    model = eval(case.partition(": ")[2], NAMES)
    for part in model, *model.get_params().values():
        if isinstance(part, base.BaseEstimator):
            small = {**SMALL, "max_iter": 4} if re.search(SLOW, case) else SMALL
            names = small.keys() & part.get_params(deep=False).keys()
            part.set_params(**{name: small[name] for name in names if f"{name}=" not in case})
    return model


def fit(model, case):
    x, y, _ = DATA[case.partition(":")[0]]
    np.random.seed(0)
    return model.fit(x.copy()) if y is None else model.fit(x.copy(), y.copy())


def questions(model, case):
    """What can be asked of a model, by name. Not every model has an answer to each."""
    fitted_x, y, x = DATA[case.partition(":")[0]]
    asked = {name: lambda name=name: getattr(model, name)(x.copy()) for name in METHODS}
    asked.update({name: lambda name=name: getattr(model, name) for name in ATTRIBUTES})
    return {
        **asked,
        "seen": lambda: (getattr(model, "predict", None) or model.transform)(fitted_x[:12].copy()),
        "std": lambda: model.predict(x, return_std=True),
        "staged": lambda: list(model.staged_decision_function(x)),
        "staged_proba": lambda: list(model.staged_predict_proba(x)),
        "score": lambda: model.score(fitted_x.copy(), y),
        "inverse": lambda: model.inverse_transform(model.transform(x.copy())),
        "names": lambda: model.get_feature_names_out(),
    }


def plain(value):
    """An answer as lists of numbers and strings, which any release of any library reads."""
    if isinstance(value, pd.DataFrame):
        return [plain(value.columns), plain(value.to_numpy())]
    if scipy.sparse.issparse(value):
        return ["sparse", plain(value.toarray())]
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return plain(sorted(value.items()))
    return float(f"{value:.7g}") if isinstance(value, float) else value
