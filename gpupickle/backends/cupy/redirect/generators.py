"""NumPy's random numbers, drawn as CuPy's are."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpupickle.backends.cupy.redirect import arrays


def with_dtype(draw: Callable[..., Any]) -> Callable[..., Any]:
    """All of CuPy's distributions take a dtype, and few of NumPy's."""

    @functools.wraps(draw)
    def call(*args: Any, **kwargs: Any) -> Any:
        takes_it = "dtype" in (draw.__doc__ or "").strip().partition("\n")[0]
        dtype = None if takes_it else kwargs.pop("dtype", None)
        drawn = draw(*args, **kwargs)
        return np.asarray(drawn, dtype) if isinstance(drawn, int | float | np.ndarray) else drawn

    return call


class Generator:
    """One of NumPy's generators, drawing arrays as CuPy's does."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._generator, name)
        return arrays.returning_cupy(with_dtype(value)) if callable(value) else value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._generator,), 0)

    def __deepcopy__(self, memo: Any) -> "Generator":
        return Generator(copy.deepcopy(self._generator, memo))


class RandomState(Generator):
    def __init__(self, seed: Any = None, method: Any = None) -> None:
        super().__init__(np.random.RandomState(seed))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Of a real one, only the seed means anything away from its GPU."""
        self._generator = np.random.RandomState(int(state.get("_rk_seed", 0)) % 2**32)
