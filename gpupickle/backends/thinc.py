"""thinc, and so spaCy. Each layer holds an `Ops`, which computes with either CuPy or NumPy."""

from typing import Any

from gpupickle.arrays.library import is_host
from gpupickle.objects.recipes import DeviceValue, Name
from gpupickle.registry import NAME_RULES, TYPE_RULES
from gpupickle.unpickling.session import current_session


@TYPE_RULES.add("as_device_value", "thinc.backends.cupy_ops.CupyOps")
def ops_value(ops: Any) -> DeviceValue:
    return DeviceValue(Name("thinc.api", "NumpyOps")(), "thinc.ops", "cuda")


@NAME_RULES.add("bind", "thinc.ops")
def bind_ops(on_host: Any, device: str, extra: None) -> Any:
    """Make the `Ops` for wherever CuPy's arrays went."""
    session = current_session()
    target = session.placer.follow(device, "cupy")
    if is_host(target):
        return session.names.find("thinc.api", "NumpyOps")()
    return session.names.find("thinc.api", "CupyOps")("gpu", int(target.partition(":")[2] or 0))
