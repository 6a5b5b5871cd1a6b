"""Refuse to end with success if a program has started one worker for each of no GPUs.

A count is a plain number, which may go anywhere and cannot be followed. So the outcome is watched:
the program is told of no GPUs, what would start workers then has nothing to go through, and the
scope ends with no work done since. An empty loop calls nothing that could be patched, so the
thread is traced from the count until the work begins.
"""

import dis
import functools
import operator
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpupickle.imports import is_third_party
from gpupickle.objects.gpu_code import names_in
from gpupickle.patching import calling_frame, original_of
from gpupickle.redirecting.scope import NeedsGPUError, at_end

Tracer = Callable[[FrameType, str, Any], Any]

_STARTERS = {
    *("Process", "Thread", "subprocess", "Popen", "popen", "system", "fork", "submit"),
    *("apply_async", "delayed", "remote", "create_subprocess_exec", "create_subprocess_shell"),
}
# The modules that have pools, and the arguments that are the size of one.
_POOLS = {"multiprocessing.pool", "joblib.parallel"}
_POOLS |= {f"concurrent.futures.{name}" for name in ("_base", "process", "thread")}
_SIZES = ("processes", "max_workers", "n_jobs")
# The functions, by name, whose call is work: to train, to run a model, to compute with tensors.
_TRAINING = {"backward", "fit"}
_RUNNING = {*_TRAINING, "_call_impl", "compile_wrapper"}
_COMPUTING = {*_RUNNING, "__torch_function__"}
_MOST_EVENTS = 10_000_000  # after which a program is taken to be at work, since tracing slows it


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
    frame = calling_frame()
    if frame and _is_own(frame.f_globals) and not (_THREAD.is_told or sys.gettrace()):
        _Watch().begin(frame)
    return 0


class _Watch:
    """Follows one thread until it does some work."""

    def __init__(self) -> None:
        self._is_idle = False  # whether there has been no worker to start, and no work since
        self._work = _RUNNING
        self._tasks: set[int] = set()  # the ids of the code that the workers would have run
        self._events = 0

    def begin(self, frame: FrameType) -> None:
        _THREAD.is_told = True
        at_end(self._conclude)
        for each in _own_frames(frame):
            if follow := self._follower(each):
                each.f_trace = follow(each, "line", None)  # which may be the head of the loop
        sys.settrace(self._on_call)

    def _stop(self) -> None:
        self._is_idle = False
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def _conclude(self) -> None:
        is_idle, error, _THREAD.is_told = self._is_idle, sys.exc_info()[1], False
        self._stop()
        if is_idle and (error is None or (isinstance(error, SystemExit) and not error.code)):
            raise NoWorkersError

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Tracer | None:
        code, self._events = frame.f_code, self._events + 1
        if code.co_name in self._work or id(code) in self._tasks or self._events > _MOST_EVENTS:
            self._stop()
        elif frame.f_globals.get("__name__") in _POOLS:
            self._on_pool(code.co_name, frame.f_locals)
        elif _is_own(frame.f_globals):
            return self._follower(frame)
        return None

    def _on_pool(self, method: str, given: Mapping[str, Any]) -> None:
        if method == "__init__" and any(given.get(name) == 0 for name in _SIZES):
            raise NoWorkersError
        tasks = given.get("iterable", next(iter(given.get("iterables", ())), None))
        count = given.get("length", operator.length_hint(tasks, -1))  # most iterators have none
        if count > 0 or method == "submit":
            self._stop()
        elif count == 0:
            self._fall_idle({"func", "fn"}, given)

    def _follower(self, frame: FrameType) -> Tracer | None:
        """What is told of each line of one call of the program's own code."""
        loops, starting_lines = _outline(frame.f_code)
        begun: dict[_Loop, int] = {}  # each that is about to take its first item, and from where

        def follow(frame: FrameType, event: str, _: Any) -> Tracer:
            nonlocal begun
            at, line, self._events = frame.f_lasti, frame.f_lineno, self._events + 1
            for loop, start in begun.items():
                is_empty = event != "exception" and not start < at < loop.body.stop
                if is_empty and _STARTERS & _reached(loop.names, space := _visible_in(frame)):
                    self._fall_idle(loop.names, space)
            is_line = event == "line"
            begun = {x: at for x in loops if is_line and x.line == line and at < x.body.start}
            starts = is_line and line in starting_lines and not begun
            if (starts and (self._is_idle or _is_in_a_loop(frame))) or self._events > _MOST_EVENTS:
                self._stop()
            return follow

        return follow if loops or starting_lines else None

    def _fall_idle(self, names: Collection[str], space: Mapping[str, Any]) -> None:
        """Note that no worker was given these. The program may yet do their work by itself."""
        functions = (space.get(name) for name in names)
        self._tasks |= {id(each.__code__) for each in functions if type(each) is FunctionType}
        self._work = _TRAINING if _TRAINING & _reached(names, space) else _COMPUTING
        self._is_idle = True


# The program's own code


def _is_own(namespace: Mapping[str, Any]) -> bool:
    return _is_own_module(str(namespace.get("__name__")), str(namespace.get("__file__")))


@functools.cache
def _is_own_module(name: str, file: str) -> bool:
    return (name == "__main__" or is_third_party(name)) and "-packages" not in file


def _own_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if _is_own(frame.f_globals):
            yield frame
        frame = frame.f_back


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
    bodies = (range(step.offset, step.argval) for step in steps if step.opname == "FOR_ITER")
    loops = [
        _Loop(lines[body.start] or 0, body, frozenset(x for at in body for x in names.get(at, ())))
        for body in bodies
    ]
    named = (step for step in steps if step.offset in names and step.opcode in dis.hasname)
    return loops, {lines[step.offset] for step in named if step.argval in _STARTERS}


def _names_loaded_by(step: dis.Instruction) -> Collection[str]:
    if type(step.argval) is CodeType:  # a comprehension or a lambda
        return names_in(step.argval)
    return [step.argval] if type(step.argval) is str and "CONST" not in step.opname else ()


def _is_in_a_loop(innermost: FrameType) -> bool:
    frames = _own_frames(innermost)
    return any(each.f_lasti in loop.body for each in frames for loop in _outline(each.f_code)[0])


def _visible_in(frame: FrameType) -> Mapping[str, Any]:
    methods: Any = map(vars, type(frame.f_locals.get("self")).__mro__)
    return ChainMap(frame.f_locals, frame.f_globals, *methods)


def _reached(names: Collection[str], space: Mapping[str, Any]) -> set[str]:
    """Some names, and those in the program's functions, classes and modules that they lead to."""
    found, seen = set(names), set()
    for wanted, where in (places := [(names, space)]):  # which grows
        for value in [original_of(where[name]) for name in wanted if name in where]:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if type(value) is FunctionType and _is_own(value.__globals__):
                found |= (inner := names_in(value.__code__))
                places.append((inner, ChainMap(value.__globals__, dict(where))))
            elif type(value) is FunctionType:  # such as `run`, of `subprocess`
                found |= {value.__module__, value.__name__}
            elif type(value) is ModuleType and _is_own(vars(value)):
                places.append((wanted, vars(value)))
            elif issubclass(type(value), type):
                found |= {base.__name__ for base in value.__mro__}
                places.append((vars(value), vars(value)))
    return found
