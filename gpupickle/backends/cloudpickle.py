"""cloudpickle's own files, in which the device fields of stored code follow as they do in ours."""

from collections.abc import Callable
from typing import Any

from gpupickle.objects.code_devices import with_devices
from gpupickle.objects.stand_ins import is_stand_in
from gpupickle.registry import BACKENDS
from gpupickle.unpickling.session import current_session

_SETTERS = ("_function_setstate", "_class_setstate")


@BACKENDS.add("resolve", "cloudpickle")
def resolve(module: str, qualname: str) -> Any:
    session = current_session()
    if qualname not in _SETTERS or not session.runs_code:
        return NotImplemented
    setter = session.names.original(module, qualname)

    def set_state(code: Any, state: Any) -> Any:
        kept = state[0], dict(state[1])  # the setter takes its argument apart
        session.later(lambda: _follow(setter, code, kept))
        return setter(code, state)

    return set_state


def _follow(setter: Callable[[Any, Any], Any], code: Any, state: Any) -> None:
    """Set the state again if it names a device that has moved, which is known only at the end."""
    placement, moves = current_session().placer.placement, []

    def target(text: str) -> str:
        moves.append((placement.of_text(text) or text) != text)
        return placement.of_text(text) or text

    if placement.has_moved and not is_stand_in(code):
        followed = with_devices(code, state, target)
        if any(moves):
            setter(code, followed)
