"""The names of devices, such as "cpu" and "cuda:1"."""

import re
from collections.abc import Mapping
from typing import Any

ACCELERATORS = ("cuda", "mps", "xpu", "tpu", "xla", "hpu", "mtia", "npu", "mlu", "musa", "opencl")

DEVICE_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}(:\d{1,4})?")

_DEVICE_ATTRIBUTES = ("device", "device_", "device_name")


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def is_host(device: str) -> bool:
    return kind_of(device) == "cpu"


def normalize(device: str) -> str:
    """The one spelling used inside gpupickle: "cpu", or "kind:index"."""
    if device in ("cpu", "cpu:0"):
        return "cpu"
    return device if ":" in device else f"{device}:0"


def device_attributes(state: Mapping[Any, Any]) -> list[str]:
    """The keys of a state that are named for a device and hold a string that may name one."""
    return [
        key
        for key, value in state.items()
        if type(value) is str
        and type(key) is str
        and (key in _DEVICE_ATTRIBUTES or key.endswith("_device"))
        and DEVICE_NAME.fullmatch(value)
    ]
