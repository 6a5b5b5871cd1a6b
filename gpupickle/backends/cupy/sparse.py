"""CuPy's sparse matrices, which on the CPU are SciPy's."""

from typing import Any

from gpupickle.arrays.devices import is_host
from gpupickle.backends.cupy.arrays import on_device
from gpupickle.imports import import_real
from gpupickle.objects.recipes import DeviceValue, Name
from gpupickle.objects.stand_ins import construct, is_stand_in
from gpupickle.registry import NAME_RULES, TYPE_RULES, Placeholder
from gpupickle.unpickling.session import current_session

_PARTS = {
    "csr": ("indices", "indptr"),
    "csc": ("indices", "indptr"),
    "coo": ("row", "col"),
    "dia": ("offsets",),
}
_CLASSES = [f"{form}_{kind}" for form in _PARTS for kind in ("matrix", "array")]
_MODULES = ("cupyx.scipy.sparse._{}", "cupyx.scipy.sparse.{}", "cupy.sparse.{}")  # newest first


def _arguments(name: str, state: dict[str, Any]) -> tuple[Any, Any]:
    """What both libraries' constructors take."""
    data, *rest = (state[part] for part in ("data", *_PARTS[name[:3]]))
    return (data, tuple(rest)) if name[:3] == "coo" else (data, *rest), tuple(state["_shape"])


@TYPE_RULES.add("reduce", *(f"{_MODULES[0].format(name[:3])}.{name}" for name in _CLASSES))
def reduce_sparse(matrix: Any) -> Any:
    name = next(cls.__name__ for cls in type(matrix).__mro__ if cls.__name__ in _CLASSES)
    device = f"cuda:{matrix.data.device.id}"
    constructor = DeviceValue(Name("scipy.sparse", name), "cupy.sparse", device, name)
    return constructor, _arguments(name, vars(matrix))


@NAME_RULES.add("bind", "cupy.sparse")
def bind_sparse(on_host: Any, device: str, name: str) -> Any:
    """Return the constructor for wherever the matrix's arrays went."""
    target = current_session().placer.follow(device, "cupy")
    if is_host(target) or name not in _CLASSES:
        return on_host
    cls = getattr(import_real("cupyx.scipy.sparse"), name)

    def make(parts: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
        with on_device(target):
            if len(parts) == 3 and hasattr(cls, "_from_parts"):  # which runs no kernel
                return cls._from_parts(*parts, shape)
            return cls(parts, shape)

    return current_session().names.allow_call(make)


class _Pickled(Placeholder):
    """A sparse matrix in a plain pickle. A subclass for each format bears its name."""

    def finish(self, state: Any) -> Any:
        session, name = current_session(), type(self).__name__
        on_host = session.names.find("scipy.sparse", name)
        make = session.placer.bind(DeviceValue(on_host, "cupy.sparse", "cuda:0", name))
        args = _arguments(name, state)
        return construct(make, args, None, "call") if is_stand_in(make) else make(*args)


@NAME_RULES.add("use", "cupy.cusparse.MatDescriptor", "cupyx.cusparse.MatDescriptor")
class _MatDescriptor:
    """A handle of cuSPARSE, which a matrix's constructor makes anew."""

    @staticmethod
    def create() -> None:
        return None


for _name in _CLASSES:
    NAME_RULES.add("use", *(f"{module.format(_name[:3])}.{_name}" for module in _MODULES))(
        type(_name, (_Pickled,), {"__module__": __name__})
    )
