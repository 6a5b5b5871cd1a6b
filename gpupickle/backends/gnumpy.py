"""gnumpy, which only Python 2 had. Its arrays load as NumPy's."""

from typing import Any

import numpy as np

from gpupickle.registry import NAME_RULES, Placeholder
from gpupickle.unpickling.session import current_session


@NAME_RULES.add("use", "gnumpy.garray")
class _Pickled(Placeholder):
    def finish(self, state: Any) -> Any:
        shape, flat = state
        return current_session().placer.array(np.asarray(flat).reshape(shape), "gnumpy")
