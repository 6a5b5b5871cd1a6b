"""The names of ours that a file may contain, and where the code of each now is.

Files outlive releases: none of these may be renamed or given another signature.
"""

from typing import Any

from gpupickle.imports import ours

_HOMES = {
    "Definition": "stored_code.load",
    "use": "stored_code.load",
    "absent": "stored_code.absent",
    "restore_net": "mixin.net",
    "unpack_values": "mixin.state",
    "keras_model": "keras.snapshot",
    "open_parcel": "interop.transport",
    "blank_padding": "backends.transformers.old_ways",
    "skip_padding": "backends.transformers.old_ways",
    "AdaBoostClassifier": "backends.sklearn.retired",
    "CalibratedScores": "backends.sklearn.retired",
    "GaussianBlur": "backends.torchvision_retired",
    "LinearSVC": "backends.cuml.linear_svc",
    "LogisticRegression": "backends.sklearn.retired",
    "LogisticRegressionCV": "backends.sklearn.retired",
    "OldCall": "backends.transformers.old_calls",
    "OneVsRestClassifier": "backends.sklearn.retired",
    "RandomPerspective": "backends.torchvision_retired",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return ours(f"{_HOMES[name]}.{name}")
