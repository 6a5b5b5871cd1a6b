"""Settle a load's doubts about a model, by making the call that its file recorded."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from gpupickle import replay
from gpupickle.errors import (
    DeviceError,
    GPUPickleError,
    OtherAnswersError,
    SaveError,
    listing,
    warn,
)
from gpupickle.files.source import Source
from gpupickle.format.compare import Comparison, Tolerance, precision_of_model
from gpupickle.format.example import StoredExample
from gpupickle.imports import ours
from gpupickle.loading.native import load_native
from gpupickle.objects.arrays import named_arrays
from gpupickle.objects.undo import left_as_it_was
from gpupickle.replay.outputs import Outputs
from gpupickle.unpickling.adapt import adapt
from gpupickle.unpickling.session import Doubt, Session

_MOST_SHOWN = 3


class _Untested(Exception):
    """Why no example can tell whether the model is as it was."""


class _CallFailed(Exception):
    """The model's own error, which is the cause of this one."""


def settle_doubts(obj: Any, example: bytes | None, session: Session, outer: Session | None) -> None:
    """Replay the file's example, and raise with each doubt's remedy unless it answers as it did.

    Where no example can tell, there is one warning. `outer` is the load that this one is within.
    """
    doubts = list(dict.fromkeys(session.findings.doubts))
    if outer and example is None:
        outer.findings.doubts += doubts
        return
    try:
        mismatches = _replay(obj, example, session)
    except _Untested as reason:
        if warned := [doubt for doubt in doubts if doubt.warns]:
            warn(
                _message(warned, f"it may give other answers, which was not tested, since {reason}")
            )
    except _CallFailed as failure:
        raise _error(obj, doubts, f"its example fails: {failure}") from failure.__cause__
    else:
        if mismatches:
            shown = listing(mismatches, _MOST_SHOWN, str)
            raise _error(obj, doubts, f"its example gives other answers: {shown}")


def _message(doubts: Sequence[Doubt], outcome: str) -> str:
    causes = "; ".join(doubt.cause for doubt in doubts)
    return "\n".join([f"{causes}; {outcome}.", *dict.fromkeys(doubt.remedy for doubt in doubts)])


def _error(obj: Any, doubts: Sequence[Doubt], outcome: str) -> OtherAnswersError:
    error = OtherAnswersError(_message(doubts, outcome))
    error.model = obj
    return error


def _replay(obj: Any, stored: bytes | None, session: Session) -> list[str]:
    """The ways in which the model's answers differ from the recorded ones."""
    if stored is None:
        raise _Untested("the file has no example")
    if not session.runs_code:
        raise _Untested("safe mode does not replay an example")
    if session.names.missing:
        raise _Untested("parts of it are stubs")
    if session.options.dtype is not None:
        raise _Untested("dtype= has cast its arrays")
    example = StoredExample.decode(stored)
    if session.options.unwrap and "." in str(example.method):
        raise _Untested("its example may call a wrapper that unwrap= has taken away")
    arguments = _arguments(example, session)
    call = functools.partial(_call, obj, str(example.method), arguments, session.options.device)
    tolerance = Tolerance(None, None, precision_of_model(named_arrays(obj).values()))
    outputs = call(seed=0)
    mismatches = Comparison(example.outputs or {}, outputs, tolerance).mismatches
    # One seed gives other numbers on another device, and some models take no seed at all.
    seed = int(session.placer.placement.has_moved)
    if mismatches and Comparison(outputs, call(seed=seed), tolerance).mismatches:
        raise _Untested("its example's answers are random")
    return mismatches


def _arguments(example: StoredExample, session: Session) -> replay.Arguments:
    """Load the arguments as the model was loaded. The load is not to fail for want of them."""
    session.options = session.options._replace(mmap=False, progress=False)
    if session.names.program:
        session.names.program.fix_classes()
    missing = session.names.missing
    try:
        args, kwargs = adapt(load_native(Source.of(example.arguments), session), session, session)
    except GPUPickleError as error:
        if not missing:
            raise _Untested(f"its example's arguments do not load ({error})") from error
    if lacked := [*missing]:
        missing.clear()
        raise _Untested(f"its example needs {listing(lacked, show=str)}")
    return args, kwargs


def _call(obj: Any, method: str, arguments: replay.Arguments, device: Any, seed: int) -> Outputs:
    """Make the call and undo it. If it fails only for want of a GPU, the doubts are not why."""
    errors = []
    for scope in contextlib.nullcontext, lambda: ours("redirecting.api.redirect")(device):
        try:
            with left_as_it_was((obj, arguments)), scope():
                try:
                    return replay.call(obj, method, *arguments, seed)
                except MemoryError:
                    raise _Untested("there is not enough memory for its example") from None
                except Exception as error:
                    errors.append(error)
        except SaveError as error:
            raise _Untested(str(error)) from error
    if isinstance(errors[-1], DeviceError):
        raise _Untested(f"its example needs a GPU ({errors[-1]})")
    raise _CallFailed(f"{method} raised {errors[-1]!r:.300}") from errors[-1]
