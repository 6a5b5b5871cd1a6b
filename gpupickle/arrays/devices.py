"""The names of devices, such as "cpu" and "cuda:1"."""

import re

ACCELERATORS = ("cuda", "mps", "xpu", "tpu", "xla", "hpu", "mtia", "npu", "mlu", "musa", "opencl")

DEVICE_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}(:\d{1,4})?")


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def is_host(device: str) -> bool:
    return kind_of(device) == "cpu"


def normalize(device: str) -> str:
    """Write a device as gpupickle does inside: "cpu", or "kind:index"."""
    if device in ("cpu", "cpu:0"):
        return "cpu"
    return device if ":" in device else f"{device}:0"
