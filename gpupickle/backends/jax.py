"""JAX. Its arrays are immutable, so they are made from whole host arrays."""

import importlib
from typing import Any

import numpy as np

from gpupickle.arrays.library import Library, OutOfMemoryError, is_host, normalize
from gpupickle.arrays.memory import Deferred
from gpupickle.arrays.record import Record
from gpupickle.backends.numpy import array_from
from gpupickle.errors import SaveError, warn
from gpupickle.format.strides import Array, Layout, dtype_name, view
from gpupickle.objects.recipes import DeviceValue
from gpupickle.objects.stubs import ARGS, is_stub
from gpupickle.registry import BACKENDS, NAME_RULES, TYPE_RULES, Accessor, ReplaceWith
from gpupickle.unpickling.session import current_session

_ARRAYS = ("jaxlib._jax.ArrayImpl", "jaxlib.xla_extension.ArrayImpl")
_KEYS = ("jax._src.prng.PRNGKeyArray", "jax._src.random.prng.PRNGKeyArray")
_KINDS = {"gpu": "cuda", "rocm": "cuda", "metal": "mps"}


def _jax() -> Any:
    return importlib.import_module("jax")


def _devices() -> dict[str, Any]:
    """This process's devices by our names, the default one first."""
    found = {}
    for devices in (_jax().local_devices(), _host_devices()):
        for index, device in enumerate(devices):
            kind = _KINDS.get(device.platform.lower(), device.platform)
            found[normalize(f"{kind}:{index}")] = device
    return found


def _host_devices() -> Any:
    try:
        return _jax().local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return []


def _name(device: Any) -> str:
    return next(name for name, found in _devices().items() if found == device)


class _Warned(set[Any]):
    """The dtypes of which this load has warned."""


class Jax(Library):
    package = "jax"

    def devices(self) -> list[str]:
        return [name for name in _devices() if name != "cpu"]

    def view(self, block: Any, layout: Layout, offset: int, device: str) -> Any:
        jax, host, devices = _jax(), view(block, layout, offset), _devices()
        if jax.dtypes.canonicalize_dtype(host.dtype) != host.dtype:
            if not (warned := current_session().local(_Warned)):
                warned.add(host.dtype)
                warn(f"JAX would round {host.dtype} without jax_enable_x64, so it stays NumPy")
            return host
        # An array on the default device stays uncommitted, free to meet arrays from any other.
        target = None if device == next(iter(devices)) else devices.get(device)
        try:
            return jax.device_put(np.asarray(host, order="C"), target).block_until_ready()
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise OutOfMemoryError.on(device, host.nbytes) from error


BACKENDS.add("library", "jax")(Jax())


@TYPE_RULES.add("reduce", *_ARRAYS)
def reduce_array(array: Any) -> Any:
    if not array.is_fully_addressable:
        raise SaveError(
            "parts of this array are on other hosts; gather it first, "
            "with jax.experimental.multihost_utils.process_allgather"
        )
    array.block_until_ready()
    device = _name(min(array.devices(), key=lambda device: device.id))
    layout = Layout.dense(dtype_name(array.dtype), array.shape)
    if is_host(device) and len(array.devices()) == 1:
        record = Record.of(np.asarray(array), "jax", device, array)
    else:
        record = Record(layout, "jax", device, Deferred(lambda: _to_host(array)), 0, array)
    extra = {"weak_type": array.weak_type, "sharding": _describe(array.sharding)}
    return DeviceValue(record, "jax.array", device, extra) if any(extra.values()) else record


def _to_host(array: Any) -> Array:
    """Copy an array to the host. `np.asarray` would leave that copy cached on the live array."""
    host = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            host[shard.index] = _jax().device_put(shard.data, *_host_devices()[:1])
    return host


def _describe(sharding: Any) -> dict[str, Any] | None:
    if not isinstance(sharding, _jax().sharding.NamedSharding):
        return None
    mesh = sharding.mesh
    return {
        "devices": [_name(device) for device in mesh.devices.flat],
        "shape": mesh.devices.shape,
        "axes": mesh.axis_names,
        "types": [kind.name for kind in getattr(mesh, "axis_types", None) or ()],
        "spec": tuple(sharding.spec),
    }


def _sharding(description: dict[str, Any]) -> Any:
    """The sharding over the devices that the saved ones map to, if those are all distinct."""
    sharding, session = _jax().sharding, current_session()
    names = [normalize(session.placer.follow(name, "jax")) for name in description["devices"]]
    if len(set(names)) < len(names):
        return None
    devices = np.array([_devices()[name] for name in names]).reshape(description["shape"])
    options = {}
    if description["types"] and hasattr(sharding, "AxisType"):
        options["axis_types"] = tuple(sharding.AxisType[name] for name in description["types"])
    mesh = sharding.Mesh(devices, description["axes"], **options)
    return sharding.NamedSharding(mesh, sharding.PartitionSpec(*description["spec"]))


@NAME_RULES.add("bind", "jax.array")
def bind_array(array: Any, device: str, extra: dict[str, Any]) -> Any:
    if isinstance(array, np.ndarray):
        return array
    if extra["weak_type"]:
        lax = importlib.import_module("jax._src.lax.lax")
        array = lax._convert_element_type(array, array.dtype, weak_type=True)
    sharding = extra["sharding"] and _sharding(extra["sharding"])
    return _jax().device_put(array, sharding) if sharding else array


@TYPE_RULES.add("reduce", *_KEYS)
def reduce_key(key: Any) -> DeviceValue:
    random = _jax().random
    return DeviceValue(random.key_data(key), "jax.key", "cpu", str(random.key_impl(key)))


@TYPE_RULES.add("repair", *_KEYS)
def repair_key(key: Any, state: dict[str, Any]) -> Any:
    """Load a plain-pickled key as one of ours where JAX's private classes are not to be had."""
    if not is_stub(key):
        return state
    fields = vars(state["_impl"])[ARGS] if is_stub(state["_impl"]) else state["_impl"]
    *_, algorithm, _ = fields
    return ReplaceWith(
        current_session().placer.bind(
            DeviceValue(state["_base_array"], "jax.key", "cpu", algorithm)
        )
    )


@NAME_RULES.add("bind", "jax.key")
def bind_key(data: Any, device: str, algorithm: str) -> Any:
    if isinstance(data, np.ndarray):
        return data
    return _jax().random.wrap_key_data(data, impl=algorithm)


@NAME_RULES.add(
    "use", "jax._src.array._reconstruct_array", "jax._src.device_array.reconstruct_device_array"
)
def rebuild_array(function: Any, args: Any, state: Any, aval: Any) -> Any:
    """Load an array from JAX's own pickle, of any age. It names no device, and gets the default."""
    session = current_session()
    host = array_from(state)  # `function` is NumPy's `_reconstruct`, and need not be called
    device = next(iter(_devices())) if session.names.can_import("jax") else "cpu"
    array = session.placer.array(host, "jax", device)
    if not aval.get("weak_type"):
        return array
    return session.placer.bind(
        DeviceValue(array, "jax.array", device, {"weak_type": True, "sharding": None})
    )


def _remake(array: Any, values: Array) -> Any:
    sharding = array.sharding if array.committed else None
    return _jax().device_put(np.array(values, array.dtype), sharding)


TYPE_RULES.add("accessor", *_ARRAYS)(Accessor(np.array, remake=_remake))
