"""pandas, whose objects share memory only until one of them is written to.

pandas keeps track of that apart from the arrays, and pickles none of it. So no array of a frame,
a series or an index may come back sharing memory with another.
"""

from gpupickle.registry import TYPE_RULES

TYPE_RULES.add(
    "copies_on_write",
    "pandas._libs.internals.Block",
    "pandas._libs.internals.SharedBlock",
    "pandas._libs.internals.BlockManager",
    "pandas.core.internals.managers.BaseBlockManager",
    "pandas.core.indexes.base.Index",
    "pandas.core.arrays.base.ExtensionArray",
    # From pandas 3 on, public classes bear their public names.
    "pandas.Index",
    "pandas.api.extensions.ExtensionArray",
)(True)
