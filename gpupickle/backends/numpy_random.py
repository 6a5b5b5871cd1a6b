"""NumPy's random generators, as a later NumPy pickled them.

NumPy 2 names a generator's class where NumPy 1 has a string, and adds the seeds to its state.
"""

import functools
from typing import Any

import numpy as np

from gpupickle.objects.stubs import make_stub
from gpupickle.registry import BACKENDS, NAME_RULES, ReplaceWith, Upgrade, Upgrades
from gpupickle.unpickling.session import current_session

_MODULE = "numpy.random._pickle"
_KINDS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"


def _bits(kind: Any = "MT19937", *maker: Any) -> Any:
    """A bit generator, of its name, its class or itself."""
    if isinstance(kind, np.random.BitGenerator):
        return kind
    cls = getattr(np.random, kind) if kind in _KINDS else kind
    if not (isinstance(cls, type) and issubclass(cls, np.random.BitGenerator)):
        raise ValueError(f"{kind!r} is not a bit generator")
    return cls()


def _generator(*args: Any) -> Any:
    return np.random.Generator(_bits(*args))


def _random_state(*args: Any) -> Any:
    return np.random.RandomState(_bits(*args))


_MAKERS: dict[str, Any] = {
    "__bit_generator_ctor": _bits,
    "__generator_ctor": _generator,
    "__randomstate_ctor": _random_state,
}


def _make(name: str, *args: Any) -> Any:
    """A load that leaves its arrays in the file gets a stub, as it does on NumPy 2."""
    make = make_stub(_MODULE, name) if current_session().is_lazy else _MAKERS[name]
    return make(*args)


def _with_seeds(bits: Any, state: Any) -> Any:
    """Only a constructor can set the seeds, from which `spawn` makes further generators."""
    if type(state) is not tuple:
        return state
    made = type(bits)(state[1])
    made.state = state[0]
    return ReplaceWith(made)


_ROWS = [Upgrade("BitGenerator", "2.0", None, undo=_with_seeds)]

if np.__version__ < "2":
    for _name in _MAKERS:
        NAME_RULES.add("use", f"{_MODULE}.{_name}")(functools.partial(_make, _name))
    BACKENDS.add("upgrades", "numpy")(Upgrades(_ROWS, proven=("1.22", "2.6"), goes_back=True))
