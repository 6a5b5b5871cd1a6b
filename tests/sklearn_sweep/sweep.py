"""Fit and pickle the sweep's models, and judge what a load makes of them."""

import contextlib
import functools
import math
import pickle
import re
import tarfile
from pathlib import Path

import sklearn

from tests.sklearn_sweep.cases import cases, fit, make, plain, questions

HERE = Path(__file__).parent
# An older release is not asked for what it never offered.
NEWER_METHODS = re.compile(
    "get_feature_names_out|no attribute 'inverse_transform'|'NearestCentroid' object has no attr"
    "|'ClassifierChain' object has no attribute 'predict_log_proba'"
)


def write(folder, wide):
    """Write a file, named after this release, of each model's pickle and its answers."""
    models = {}
    for case in cases((HERE / "models.txt").read_text(), wide):
        with contextlib.suppress(Exception):  # it is not for this release
            data = pickle.dumps(fit(make(case), case), 4)
            first, second = (_answers(pickle.loads(data), case) for _ in range(2))
            models[case] = data, {q: a for q, a in first.items() if is_close(a, second[q])}
    (folder / sklearn.__version__).write_bytes(pickle.dumps(models, 4))
    print(sklearn.__version__, len(models))


def _answers(model, case):
    answers = {}
    for name, question in questions(model, case).items():
        with contextlib.suppress(Exception):
            answers[name] = plain(question())
    return _without_slips(answers)


def _without_slips(answers):
    """Two old transformers gave more names than columns, which is no answer to keep."""
    row = answers.get("transform", [None])[0]
    if isinstance(row, list) and len(answers.get("names", ())) > len(row):
        del answers["names"]
    return answers


@functools.cache
def stored():
    """The stored sweep: for each release, what `write` wrote."""
    with tarfile.open(HERE.parent / "data" / "sklearn" / "sweep.tar.xz") as archive:
        return {member.name: pickle.load(archive.extractfile(member)) for member in archive}


def is_close(old, new):
    if isinstance(old, list):
        return isinstance(new, list) and len(old) == len(new) and all(map(is_close, old, new))
    if isinstance(old, float) and isinstance(new, (float, int)):
        both_nan = math.isnan(old) and math.isnan(new)
        return both_nan or math.isclose(old, new, rel_tol=2e-5, abs_tol=2e-5)
    return old == new


def judge(version, case, data, answers, loads, refit=False):
    """Say "right", "refused" by the load, "fails" later, or "wrong" with no error, and why."""
    is_newer = _minor(version) > _minor(sklearn.__version__)
    try:
        model = loads(data)
    except Exception as error:
        return "refused", str(error)
    verdict = _compare(model, case, answers, is_newer)
    if refit and verdict[0] == "right":
        try:
            repr(model)
            unasked = loads(data)  # a model that draws samples has moved on
            verdict = _compare(pickle.loads(pickle.dumps(unasked)), case, answers)
            fit(sklearn.clone(model), case)
            fit(model, case)
        except Exception as error:
            return "fails", f"to print, save, clone or refit: {error!r}"
    return verdict


def _minor(version):
    return int(version.split(".")[1])


def _compare(model, case, answers, is_newer=False):
    verdict, asked = ("right", ""), questions(model, case)
    for name, old in answers.items():
        try:
            new = plain(asked[name]())
            if name == "inverse" and case.startswith(("text", "sets")):  # words, in any order
                old, new = list(map(sorted, old)), list(map(sorted, new))
            if not is_close(old, new):
                return "wrong", f"{name}: {old!s:.70} is now {new!s:.70}"
        except Exception as error:
            if not (is_newer and NEWER_METHODS.search(str(error))):
                verdict = "fails", f"{name}: {error!r}"
    return verdict
