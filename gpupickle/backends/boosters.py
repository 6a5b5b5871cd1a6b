"""XGBoost, LightGBM and CatBoost, whose settings name the device that the next fit is to use.

Their trees predict alike on any device. So each such setting follows the placement, as an array
on that device would, and a model that is fitted again or cloned finds a device that is here.
"""

import ctypes
import functools
import importlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gpupickle.arrays.library import Library, is_host
from gpupickle.backends.old_defaults import stored_defaults
from gpupickle.imports import import_name
from gpupickle.objects.recipes import DeviceValue
from gpupickle.registry import BACKENDS, NAME_RULES, TYPE_RULES, Path, State, Upgrade, Upgrades
from gpupickle.unpickling.session import current_session
from gpupickle.unpickling.upgrades import CannotUpgrade

_GPU = r"(cuda|gpu)(:\d+)?"
_GPU_STATISTICS = ".*(FeatureFreq|FloatTargetMeanValue|CtrBorderType=Median).*"
# For each library: a setting, the values of it that ask for a GPU, and its value for the CPU.
_SETTINGS: dict[str, dict[str, tuple[str, Any]]] = {
    "xgboost": {
        "device": (_GPU, "cpu"),
        "tree_method": ("gpu_.*", "hist"),
        "predictor": ("gpu_predictor", None),
        "updater": ("grow_gpu_.*", None),
        "gpu_id": (r"\d+", None),
    },
    "lightgbm": {
        "device": (_GPU, "cpu"),
        "device_type": (_GPU, "cpu"),
        "gpu_device_id": (r"\d+", -1),
    },
    "catboost": {
        "task_type": ("GPU", "CPU"),
        # These have values that only the GPU's trainer takes.
        "bootstrap_type": ("Poisson", "Bernoulli"),
        "score_function": ("NewtonL2|NewtonCosine|LOOL2|SolarL2|SatL2", "Cosine"),
        "data_partition": ("DocParallel", "FeatureParallel"),
        "grow_policy": ("Region", "SymmetricTree"),
        "leaf_estimation_backtracking": ("Armijo", "AnyImprovement"),
        "ctr_history_unit": ("Group", "Sample"),
        "fixed_binary_splits": (r"\d+", ()),
        "simple_ctr": (_GPU_STATISTICS, ("Borders", "Counter")),
        "combinations_ctr": (_GPU_STATISTICS, ("Borders", "Counter")),
    },
}
_TABLES = "kwargs", "_other_params", "params", "_init_params"  # the dicts that hold more settings
_CLASSES = {  # subclasses too, since a stub has no bases
    "xgboost": """sklearn.XGBModel sklearn.XGBClassifier sklearn.XGBRegressor sklearn.XGBRanker
        sklearn.XGBRFClassifier sklearn.XGBRFRegressor""",
    "lightgbm": """sklearn.LGBMModel sklearn.LGBMClassifier sklearn.LGBMRegressor
        sklearn.LGBMRanker basic.Booster""",
    "catboost": "core.CatBoost core.CatBoostClassifier core.CatBoostRegressor core.CatBoostRanker",
}


def _fields(package: str, attributes: State) -> Mapping[Path, DeviceValue]:
    found = {}
    for path, table in _tables(attributes):
        for name, (pattern, on_host) in _SETTINGS[package].items():
            value = table.get(name)
            items = value if isinstance(value, list | tuple) else [value]
            texts = (str(item) for item in items if type(item) in (str, int))
            if any(re.fullmatch(pattern, text, re.IGNORECASE) for text in texts):
                saved_on = f"cuda:{_number_of_gpu(attributes)}"
                found[(*path, name)] = DeviceValue(on_host, f"{package}.setting", saved_on, value)
    return found


def _tables(attributes: State) -> Iterator[tuple[Path, State]]:
    yield (), attributes
    yield from (((key,), attributes[key]) for key in _TABLES if type(attributes.get(key)) is dict)


def _number_of_gpu(attributes: State) -> int:
    """The GPU that an XGBoost model names. All of its settings must go where that one goes."""
    values = (table.get(name) for _, table in _tables(attributes) for name in ("device", "gpu_id"))
    numbers = (str(value).rpartition(":")[2] for value in values if type(value) in (str, int))
    return next((int(number) for number in numbers if number.isdecimal()), 0)


def _bind(package: str, on_host: Any, device: str, saved: Any) -> Any:
    target = current_session().placer.follow(device, package)
    if is_host(target):
        return on_host
    if target == device or package != "xgboost":  # the others number their GPUs otherwise
        return saved
    if type(saved) is int:
        return int(target.partition(":")[2])
    return target if re.fullmatch(_GPU, saved) else saved


@TYPE_RULES.add("after_load", "xgboost.core.Booster")
def place_booster(booster: Any) -> None:
    """Move the trees' own settings, which are inside their bytes."""
    if booster.handle is None:
        return
    follow = functools.partial(current_session().placer.follow, library="xgboost")
    if not hasattr(booster, "save_config"):  # until 1.0, which without its GPU predicts a constant
        if booster.attr("SAVED_PARAM_predictor") == "gpu_predictor" and is_host(follow("cuda:0")):
            booster.set_param("predictor", "cpu_predictor")
        return
    settings = json.loads(booster.save_config())["learner"]["generic_param"]
    if not is_host(device := settings.get("device", "cpu")):
        booster.set_param("device", follow(device))
    elif (number := int(settings.get("gpu_id", -1))) >= 0 and is_host(follow(f"cuda:{number}")):
        booster.set_param({"gpu_id": -1, "predictor": "auto", "tree_method": "hist"})  # until 2.0


def _new_parameters(model: Any, state: Any) -> Any:
    """Add those that an XGBoost wrapper lacks, and needs to be printed, cloned or fitted."""
    return stored_defaults(type(model), "xgboost") | state if type(state) is dict else state


def _has_readable_leaves(booster: Any, state: Any) -> Any:
    """Leaves that hold vectors now have a table of their own. Without it, XGBoost crashes."""
    trees = state.get("handle") if type(state) is dict else None
    if isinstance(trees, bytes | bytearray):
        sizes = re.findall(rb"size_leaf_vectorSL.{8}(\d+)", trees, re.DOTALL)
        if any(size not in (b"0", b"1") for size in sizes) and b"leaf_weights" not in trees:
            raise CannotUpgrade("the trees of multi_output_tree are now stored in another way")
    return state


_ROWS = [
    Upgrade("XGBModel", "", _new_parameters),
    Upgrade("core.Booster", "3.2", _has_readable_leaves),
]
BACKENDS.add("upgrades", "xgboost")(Upgrades(_ROWS, proven=("2.0", "3.2")))


# Which GPUs each library can use. None of them needs torch or CuPy, so neither is asked.


class _Booster(Library):
    """Says only which GPUs a library can use. It has no arrays."""

    numpy_on_cpu = True

    def __init__(self, package: str, count: Callable[[], int]) -> None:
        self.package, self._count = package, functools.cache(count)

    def devices(self) -> list[str]:
        try:
            return [f"cuda:{index}" for index in range(self._count())]
        except Exception:  # the library is absent, or says in its own way that it has no GPU
            return []


def _cuda_devices() -> int:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def _xgboost_devices() -> int:
    """Until 1.6 XGBoost did not say how it was built, and PyPI's builds had CUDA."""
    build: dict[str, Any] = getattr(importlib.import_module("xgboost"), "build_info", dict)()
    return _cuda_devices() if build.get("USE_CUDA", True) else 0


def _lightgbm_devices() -> int:
    """LightGBM has no way to ask but to train, and is built for either OpenCL or CUDA."""
    train, rows = import_name("lightgbm", "train"), np.arange(4.0).reshape(4, 1)
    for kind in ("cuda", "gpu") if _cuda_devices() else ("gpu",) * _has_opencl():
        try:
            data = import_name("lightgbm", "Dataset")(rows, rows[:, 0])
            train({"device": kind, "verbose": -1, "min_data": 1, "min_data_in_bin": 1}, data, 1)
        except import_name("lightgbm.basic", "LightGBMError"):
            continue
        return 1
    return 0


def _has_opencl() -> bool:
    """Whether OpenCL has a platform. Without one, LightGBM would print a fatal error."""
    count = ctypes.c_uint()
    loader = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else "libOpenCL.so.1")
    return not loader.clGetPlatformIDs(0, None, ctypes.byref(count)) and count.value > 0


def _catboost_devices() -> int:
    """Without a driver, CatBoost would print an error."""
    return _cuda_devices() and int(import_name("catboost.utils", "get_gpu_device_count")())


for _package, _count in (
    ("xgboost", _xgboost_devices),
    ("lightgbm", _lightgbm_devices),
    ("catboost", _catboost_devices),
):
    _names = [f"{_package}.{name}" for name in _CLASSES[_package].split()]
    TYPE_RULES.add("device_fields", *_names)(functools.partial(_fields, _package))
    NAME_RULES.add("bind", f"{_package}.setting")(functools.partial(_bind, _package))
    BACKENDS.add("library", _package)(_Booster(_package, _count))
