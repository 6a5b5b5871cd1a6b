"""NumPy's random generators, as a later NumPy pickled them.

NumPy 2 names a generator's class where NumPy 1 has a string, and adds the seeds to its state.
"""

from typing import Any

import numpy as np

from gpupickle.registry import BACKENDS, NAME_RULES, ReplaceWith, Upgrade, Upgrades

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


def _with_seeds(bits: Any, state: Any) -> Any:
    """Only a constructor can set the seeds, from which `spawn` makes further generators."""
    if type(state) is not tuple:
        return state
    made = type(bits)(state[1])
    made.state = state[0]
    return ReplaceWith(made)


_ROWS = [Upgrade("BitGenerator", "2.0", None, undo=_with_seeds)]

if np.__version__ < "2":
    NAME_RULES.add("use", "numpy.random._pickle.__bit_generator_ctor")(_bits)
    NAME_RULES.add("use", "numpy.random._pickle.__generator_ctor")(_generator)
    NAME_RULES.add("use", "numpy.random._pickle.__randomstate_ctor")(_random_state)
    BACKENDS.add("upgrades", "numpy")(Upgrades(_ROWS, proven=("1.22", "2.6"), goes_back=True))
