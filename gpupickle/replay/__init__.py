"""Make an example's call, and turn what it returns into plain data.

`dump` and the process of `check` both run this, so that they make the very same call. That process
may have no gpupickle, so this package imports nothing but itself and the standard library.
"""

from .calling import Arguments, call, method_for, ways_to_pass

__all__ = ["Arguments", "call", "method_for", "ways_to_pass"]
