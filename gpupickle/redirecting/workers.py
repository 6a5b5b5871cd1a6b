"""Refuse to end with success if a program has started one worker for each of no GPUs.

A count is a plain number, which may go anywhere and cannot be followed. So the outcome is watched:
the program is told of no GPUs, what would start workers then has nothing to go through, and the
scope ends with no work done since. An empty loop calls nothing that could be patched, so the
thread is traced from the count until the work begins.
"""

import dis
import functools
import itertools
import operator
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpupickle.errors import NeedsGPUError
from gpupickle.imports import is_third_party
from gpupickle.objects.code import names_in
from gpupickle.objects.walk import reach
from gpupickle.patching import callers, frames_from, original_of
from gpupickle.redirecting.patcher import at_end

Tracer = Callable[[FrameType, str, Any], Any]
_Place = tuple[Any, Collection[str], Mapping[str, Any]]  # a value, of these names, in this space

_STARTERS = {
    *("Process", "Thread", "subprocess", "Popen", "popen", "system", "fork", "submit"),
    *("apply_async", "delayed", "remote", "create_subprocess_exec", "create_subprocess_shell"),
}
_QUERY = "nvidia-smi"  # a process that only looks at a GPU, and so is no worker
# The modules that have pools, and the arguments that are the size of one.
_POOLS = {"multiprocessing.pool", "joblib.parallel"}
_POOLS |= {f"concurrent.futures.{name}" for name in ("_base", "process", "thread")}
_SIZES = ("processes", "max_workers", "n_jobs")
# The functions, by name, whose call is work: to train, to run a model, to compute with tensors.
_TRAINING = {"backward", "fit"}
# torch calls one of the first two before it compiles, and its compiler would trace the tracer.
_ALWAYS_WORK = {"is_fx_tracing", "compile_wrapper", *_TRAINING}
_RUNNING = {*_ALWAYS_WORK, "_call_impl"}
_COMPUTING = {*_RUNNING, "__torch_function__"}
# Tracing slows a program, so after so many steps it is taken to be at work. A library's call is
# one step, and a line or a call of the program's own costs more.
_MOST_STEPS, _OWN_STEP = 5_000_000, 20


class NoWorkersError(NeedsGPUError, ValueError):
    """A pool's own error for having no workers is a `ValueError`."""

    def __str__(self) -> str:
        return (
            "the program starts one worker for each GPU, and there is none, so it does nothing. "
            "Run it with `gpupickle run --pretend-gpu`, or in redirect(pretend_gpu=True), "
            "to give it one"
        )


class _Thread(threading.local):
    is_told = False  # of no GPUs, since its outermost scope began


_THREAD = _Thread()


def count_of_none() -> int:
    """Tell some code that there are no GPUs.

    An installed library may only be looking at them, and a debugger's tracing is left in place.
    """
    frame = next(callers(), None)
    if frame and _is_own(frame.f_globals) and not (_THREAD.is_told or sys.gettrace()):
        _Watch().begin(frame)
    return 0


class _Watch:
    """Follows one thread until it does some work."""

    def __init__(self) -> None:
        self._is_idle = False  # whether there has been no worker to start, and no work since
        self._work = _RUNNING
        self._tasks: set[int] = set()  # the ids of the code that the workers would have run
        self._steps = 0
        self._plain: set[str] = set()  # the files that have nothing to follow
        self._outer: set[_Loop] = set()  # the loops within which the GPUs were counted

    def begin(self, frame: FrameType) -> None:
        _THREAD.is_told = True
        at_end(self._conclude)
        self._outer = _loops_around(frame)
        for each in _own_frames(frame):
            if follow := self._follower(each):
                each.f_trace = follow(each, "line", None)  # which may be the head of the loop
        sys.settrace(self._on_call)

    def _stop(self) -> None:
        self._is_idle = False
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def _conclude(self) -> None:
        is_idle = self._is_idle and sys.gettrace() == self._on_call  # or a debugger has taken over
        error, _THREAD.is_told = sys.exc_info()[1], False
        self._stop()
        if is_idle and (error is None or (isinstance(error, SystemExit) and not error.code)):
            raise NoWorkersError

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Tracer | None:
        code, self._steps = frame.f_code, self._steps + 1
        if code.co_name in self._work or self._steps > _MOST_STEPS:
            self._stop()
        elif code.co_filename in self._plain:
            pass
        elif id(code) in self._tasks:
            self._stop()
        elif frame.f_globals.get("__name__") in _POOLS:
            return self._on_pool(code.co_name, frame.f_locals)
        elif _is_own(frame.f_globals):
            self._steps += _OWN_STEP
            return self._follower(frame)
        elif code.co_filename != "<string>":  # which anyone's code may be in
            self._plain.add(code.co_filename)
        return None

    def _on_pool(self, method: str, given: Mapping[str, Any]) -> Tracer | None:
        if method == "__init__" and any(given.get(name) == 0 for name in _SIZES):
            return _refuse_at_its_end
        tasks = given.get("iterable", next(iter(given.get("iterables", ())), None))
        count = given.get("length", operator.length_hint(tasks, -1))  # most iterators have none
        if count > 0 or method == "submit":
            self._stop()
        elif count == 0:
            self._fall_idle({"func", "fn"}, given)
        return None

    def _follower(self, frame: FrameType) -> Tracer | None:
        """What is told of each line of one call of the program's own code."""
        loops, starting_lines = _outline(frame.f_code)
        begun: list[_Loop] = []  # those that are about to take their first item
        last = frame.f_lasti

        def follow(frame: FrameType, event: str, _: Any) -> Tracer:
            nonlocal begun, last
            at, line = frame.f_lasti, frame.f_lineno if event == "line" else -1
            self._steps += _OWN_STEP
            entered = [loop for loop in begun if at in loop.body]
            for loop in begun if event != "exception" else ():
                is_in_head = last < at < loop.body.start  # which may have several lines
                if not (is_in_head or loop in entered):
                    self._on_empty(loop, frame)
            # Each turn of a loop comes back to its head, and is no new beginning.
            heads = (x for x in loops if x.line == line and at <= x.body.start)
            begun, last = [x for x in heads if x not in entered and last not in x.body], at
            starts = line in starting_lines and not begun
            is_work = starts and (self._is_idle or _loops_around(frame) - self._outer)
            if is_work or self._steps > _MOST_STEPS:
                self._stop()
            return follow

        return follow if loops or starting_lines else None

    def _on_empty(self, loop: "_Loop", frame: FrameType) -> None:
        methods: Any = map(vars, type(frame.f_locals.get("self")).__mro__)
        space = ChainMap(frame.f_locals, frame.f_globals, *methods)
        reached = _reached(loop.names, space)
        if _STARTERS & reached and (_QUERY not in reached or _TRAINING & reached):
            self._fall_idle(loop.names, space)

    def _fall_idle(self, names: Collection[str], space: Mapping[str, Any]) -> None:
        """Note that no worker was given these. The program may yet do their work by itself."""
        functions = (space.get(name) for name in names)
        self._tasks |= {id(each.__code__) for each in functions if type(each) is FunctionType}
        self._work = _ALWAYS_WORK if _TRAINING & _reached(names, space) else _COMPUTING
        self._is_idle = True


def _refuse_at_its_end(frame: FrameType, event: str, _: Any) -> Tracer:
    """To refuse at once would leave a pool that fails when it is collected."""
    if event != "line":
        raise NoWorkersError
    return _refuse_at_its_end


# The program's own code


def _is_own(namespace: Mapping[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), str(namespace.get("__file__"))
    return (name == "__main__" or is_third_party(name)) and "-packages" not in file


def _own_frames(innermost: FrameType) -> Iterator[FrameType]:
    return (frame for frame in frames_from(innermost) if _is_own(frame.f_globals))


class _Loop(NamedTuple):
    line: int
    body: range  # of offsets
    names: frozenset[str]  # that the body uses


@functools.lru_cache(maxsize=1024)
def _outline(code: CodeType) -> tuple[list[_Loop], set[int | None]]:
    """A function's loops, and the lines on which it starts a worker."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    steps = list(dis.get_instructions(code))
    names = {step.offset: _names_loaded_by(step) for step in steps if "LOAD" in step.opname}
    heads = (pair for pair in itertools.pairwise(steps) if pair[1].opname == "FOR_ITER")
    bodies = (range((a if a.opname == "EXTENDED_ARG" else b).offset, b.argval) for a, b in heads)
    loops = [
        _Loop(lines[body.start] or 0, body, frozenset(x for at in body for x in names.get(at, ())))
        for body in bodies
    ]
    named = (step for step in steps if step.offset in names and step.opcode in dis.hasname)
    return loops, {lines[step.offset] for step in named if step.argval in _STARTERS}


def _names_loaded_by(step: dis.Instruction) -> Collection[str]:
    if type(step.argval) is CodeType:  # a comprehension or a lambda
        return _words_in(step.argval)
    if "CONST" in step.opname:
        return [_QUERY] if _QUERY in str(step.argval) else []
    names = step.argval if type(step.argval) is tuple else [step.argval]  # two may load at once
    return [name for name in names if type(name) is str]


def _words_in(code: CodeType) -> set[str]:
    return {*names_in(code), *([_QUERY] if _QUERY in str(code.co_consts) else [])}


def _loops_around(innermost: FrameType) -> set[_Loop]:
    frames = _own_frames(innermost)
    return {loop for x in frames for loop in _outline(x.f_code)[0] if x.f_lasti in loop.body}


def _reached(names: Collection[str], space: Mapping[str, Any]) -> set[str]:
    """Some names, and those in the program's functions, classes and modules that they lead to."""
    found = set(names)

    def look_into(place: _Place) -> list[_Place]:
        value, wanted, where = place
        if type(value) is FunctionType and _is_own(value.__globals__):
            found.update(inner := _words_in(value.__code__))
            return _places(inner, ChainMap(value.__globals__, dict(where)))
        if type(value) is FunctionType:  # such as `run`, of `subprocess`
            found.update([value.__module__, value.__name__])
        elif type(value) is ModuleType and _is_own(vars(value)):
            return _places(wanted, vars(value))
        elif issubclass(type(value), type):
            found.update(base.__name__ for base in value.__mro__)
            return _places(vars(value), vars(value))
        return []

    reach(_places(names, space), look_into, key=lambda place: id(place[0]))
    return found


def _places(wanted: Collection[str], where: Mapping[str, Any]) -> list[_Place]:
    return [(original_of(where[name]), wanted, where) for name in wanted if name in where]
