"""The stand-in for `cupy.random`: NumPy's generators, apart from the host's."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupickle.backends.cupy.standin import arrays
from gpupickle.redirecting.host import SEED_MASK


def _with_dtype(method: Callable[..., Any]) -> Callable[..., Any]:
    """All of CuPy's distributions take a dtype, and few of NumPy's."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        takes_it = "dtype" in (method.__doc__ or "").strip().partition("\n")[0]
        dtype = None if takes_it else kwargs.pop("dtype", None)
        drawn = method(*args, **kwargs)
        return np.asanyarray(drawn, dtype) if isinstance(drawn, int | float | np.ndarray) else drawn

    return call


class Generator:
    """One of NumPy's generators, drawing arrays as CuPy's does."""

    def __init__(self, bit_generator: Any) -> None:
        self._generator: Any = np.random.default_rng(bit_generator)

    @property
    def bit_generator(self) -> Any:
        return self._generator.bit_generator

    @bit_generator.setter
    def bit_generator(self, bits: Any) -> None:
        """CuPy's can be replaced, and NumPy's cannot."""
        self._generator.bit_generator.state = bits.state

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._generator, name)
        return arrays.returning_cupy(_with_dtype(value)) if callable(value) else value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._generator,), 0)

    def __deepcopy__(self, memo: Any) -> "Generator":
        twin = object.__new__(type(self))
        twin._generator = copy.deepcopy(self._generator, memo)
        return twin


class RandomState(Generator):
    def __init__(self, seed: Any = None, method: Any = None) -> None:
        self._generator = np.random.RandomState(seed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Of a real one, only the seed means anything away from its GPU."""
        self._generator = np.random.RandomState(int(state.get("_rk_seed", 0)) % 2**32)


_STATE = [RandomState()]  # the pretended GPU's, which is apart from NumPy's own


def draw(name: str, /, *args: Any, **options: Any) -> Any:
    method = "random_sample" if name in ("ranf", "sample") else name
    return getattr(_STATE[0], method)(*args, **options)


def _seed(seed: Any = None) -> None:
    _STATE[0].seed(None if seed is None else (int(seed) ^ SEED_MASK) % 2**32)


def _set_state(rs: Any) -> None:
    if not isinstance(rs, RandomState):
        raise TypeError(f"the random state must be a RandomState, not {type(rs).__name__}")
    _STATE[0] = rs


def _bits(seed: Any = None, *, size: Any = -1) -> Any:
    return np.random.PCG64(seed)


NAMES = {
    **dict.fromkeys(["XORWOW", "MRG32k3a", "Philox4x3210"], _bits),
    "Generator": Generator,
    "RandomState": RandomState,
    "default_rng": lambda seed=None: seed if type(seed) is Generator else Generator(seed),
    "seed": _seed,
    "get_random_state": lambda: _STATE[0],
    "set_random_state": _set_state,
    "reset_states": lambda: _set_state(RandomState()),
}
