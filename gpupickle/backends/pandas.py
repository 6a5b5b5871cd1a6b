"""pandas, whose objects share memory only until one of them is written to.

pandas keeps track of that apart from the arrays, and pickles none of it. So no array of a frame,
a series or an index may come back sharing memory with another.
"""

import sys
from typing import Any

import numpy as np

from gpupickle.backends import pandas_upgrades
from gpupickle.registry import TYPE_RULES
from gpupickle.unpickling.upgrades import release

__all__ = ["pandas_upgrades"]

_BLOCKS = "pandas._libs.internals.Block", "pandas._libs.internals.SharedBlock"

TYPE_RULES.add(
    "copies_on_write",
    *_BLOCKS,
    "pandas._libs.internals.BlockManager",
    "pandas.core.internals.managers.BaseBlockManager",
    "pandas.core.indexes.base.Index",
    "pandas.core.arrays.base.ExtensionArray",
    # From pandas 3 on, public classes bear their public names.
    "pandas.Index",
    "pandas.api.extensions.ExtensionArray",
)(True)


@TYPE_RULES.add("reduce", *_BLOCKS, "pandas.core.internals.managers.SingleBlockManager")
def reduce_with_own_arrays(holder: Any) -> Any:
    """Give a block or a series new views of its values.

    Frames that copy on a write may hold the very same array, which any pickler would store once.
    """
    pandas = sys.modules["pandas"]
    major = release(pandas.__version__)[0]
    if major < 2 or (major == 2 and pandas.options.mode.copy_on_write is not True):
        return NotImplemented
    views: dict[int, Any] = {}

    def renewed(part: Any) -> Any:
        if isinstance(part, np.ndarray | pandas.api.extensions.ExtensionArray):
            return views.setdefault(id(part), part[:])
        if type(part) is dict:
            return {key: renewed(value) for key, value in part.items()}
        return type(part)(map(renewed, part)) if type(part) in (tuple, list) else part

    return renewed(holder.__reduce_ex__(5))
