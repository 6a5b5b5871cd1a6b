"""gnumpy, which only Python 2 had. Its arrays load as NumPy's."""

from typing import Any

from gpupickle.registry import REPAIRS, REPLACEMENTS, Become
from gpupickle.unpickling.session import current_session


@REPLACEMENTS.add("gnumpy.garray")
class _Pickled:
    """An array, until its state arrives."""


@REPAIRS.add(f"{__name__}._Pickled")
def repair_array(array: _Pickled, state: Any) -> Become:
    shape, flat = state
    return Become(current_session().array(flat.reshape(shape), "gnumpy"))
