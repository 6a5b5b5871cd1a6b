"""The names of devices, such as "cpu" and "cuda:1"."""

import re
import sys

from gpupickle.imports import imported

ACCELERATORS = ("cuda", "mps", "xpu", "tpu", "xla", "hpu", "mtia", "npu", "mlu", "musa", "opencl")
ADDRESSABLE = ("cpu", "cuda", "mps", "xpu")  # the kinds on which torch's storages can be sliced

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


def has_peers() -> bool:
    """Whether a GPU's work may be waiting for another process, as a receive of NCCL's does.

    To wait for the whole device could then take for ever, since that process may be waiting for
    this one. So only the caller's stream is waited for, as in ``torch.save``.
    """
    is_initialized = imported("torch.distributed", "is_initialized")
    return bool(is_initialized and is_initialized()) or "cupy.cuda.nccl" in sys.modules
