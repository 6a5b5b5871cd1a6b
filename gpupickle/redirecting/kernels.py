"""What it takes to run a kernel that is written in Python, in Triton's or Numba's interpreter."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from gpupickle.errors import warn


@functools.cache
def note_slowness(maker: str) -> None:
    """Warn once in a process."""
    warn(
        f"{maker} kernels are running on the CPU, in {maker}'s own interpreter. "
        "That is very slow, so keep their inputs small"
    )


class KernelGlobals(dict[str, Any]):
    """The globals of a kernel for one launch: those of its module, each as `translate` gives it.

    Left to themselves, both interpreters write into the module, which other code is using.
    """

    def __init__(self, module: Mapping[str, Any], translate: Callable[[Any], Any]) -> None:
        super().__init__(__builtins__=module.get("__builtins__", __builtins__))
        self._module, self._translate = module, translate

    def __missing__(self, name: str) -> Any:
        value = self[name] = self._translate(self._module[name])
        return value
