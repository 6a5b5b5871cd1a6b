"""Where a scope applies, and what it leaves behind."""

import asyncio
import builtins
import contextlib
import copyreg
import importlib
import inspect
import itertools
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpupickle
from gpupickle import DeviceError, portable, redirect
from gpupickle.redirecting.patcher import PATCHER
from gpupickle.redirecting.scope import is_redirecting
from gpupickle.unpickling.placement import SCOPE_DEVICE
from tests.support.docs import examples
from tests.support.interrupts import is_interrupted, keeping_interrupts
from tests.support.workers import Worker, script


@pytest.fixture(autouse=True)
def without_models(monkeypatch):
    """The patches stand while a redirected model lives, as one of another test's may."""
    monkeypatch.setattr(PATCHER, "models", weakref.WeakSet())
    with redirect():
        pass


def is_redirected():
    try:
        return torch.ones(1).cuda().is_cpu and torch.cuda.synchronize() is None
    except (RuntimeError, AssertionError):
        return False


def snapshot():
    owners = [builtins, pickle, torch, torch.cuda, torch.Tensor, torch.cuda.Stream, torch.jit]
    return [
        *({name: id(value) for name, value in vars(owner).items()} for owner in owners),
        torch.cuda.synchronize.__code__,
        torch.overrides._get_current_function_mode_stack(),
    ]


def test_a_scope_undoes_everything_even_when_it_fails():
    with portable(), redirect():  # which import what they need
        pass
    before = snapshot()
    with pytest.raises(KeyError), redirect(pretend_gpu=True), portable():
        assert is_redirected()
        raise KeyError
    assert snapshot() == before
    assert not is_redirected()


def interrupt_at_every_call(manager):
    def enter_and_leave():
        with scope:
            pass

    def state():
        aliases = id(main.tensor_type), id(main.array)
        return (
            snapshot(),
            dict(copyreg.dispatch_table),
            SCOPE_DEVICE.get(),
            is_redirecting(),
            aliases,
        )

    main = sys.modules["__main__"]
    main.tensor_type, main.array = torch.cuda.FloatTensor, None
    with contextlib.suppress(ImportError):
        main.array = importlib.import_module("cupy").asarray
    scope, modules = manager("cpu"), ("patching", "redirecting.scope", "redirecting.patcher")
    packages = tuple(f"gpupickle.{name}" for name in modules)
    with keeping_interrupts(enter_and_leave) as action:
        action()  # so that the imports are done
        before = state()
        for moment in itertools.count():
            if not is_interrupted(action, moment, "call", (*packages, "contextlib")):
                break
            assert state() == before, moment
    assert moment > 20


def test_ctrl_c_at_the_edge_of_a_scope_leaves_nothing_behind():
    """In this process, the same few calls would come again for each of hundreds of aliases."""
    with Worker() as worker:
        for manager in portable, redirect:
            worker(interrupt_at_every_call, manager)


def test_an_alias_of_cupy_does_not_stop_a_scope_that_refuses_absent_gpus():
    pytest.importorskip("cupy")
    source = "import cupy, gpupickle\nwith gpupickle.redirect('same'): print('entered')"
    assert script(source).stdout == "entered\n"


def test_scopes_nest():
    scope = redirect()
    with scope:
        with redirect(pretend_gpu=True):
            assert torch.cuda.is_available()
        with scope:
            assert is_redirected()
        assert is_redirected()
        assert not torch.cuda.is_available()
    assert not is_redirected()


def test_other_threads_are_untouched():
    with ThreadPoolExecutor(1) as other, redirect(pretend_gpu=True):
        assert not other.submit(is_redirected).result()
        assert not other.submit(torch.cuda.is_available).result()
        assert other.submit(redirect()(is_redirected)).result()
        assert is_redirected()


@pytest.mark.parametrize(("first", "second"), [(portable, redirect), (redirect, portable)])
def test_a_scope_outlasts_one_that_another_thread_began_earlier(first, second):
    load, began, may_end = torch.jit.load, threading.Event(), threading.Event()

    def hold():
        with first():
            began.set()
            may_end.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    began.wait()
    with second():
        may_end.set()
        thread.join()
        assert torch.jit.load is not load
        assert is_redirected() == (second is redirect)
    assert torch.jit.load is load


def test_a_decorated_generator_is_redirected_only_while_it_runs():
    @redirect()
    def steps():
        try:
            sent = yield is_redirected()
            yield sent
        finally:
            closed.append(is_redirected())

    closed, running = [], steps()
    assert inspect.isgeneratorfunction(steps)
    assert next(running)
    assert not is_redirected()
    assert running.send("sent") == "sent"
    running.close()
    assert closed == [True]


def test_a_decorated_coroutine_leaves_other_tasks_alone():
    async def probe():
        await asyncio.sleep(0)
        return is_redirected()

    @redirect()
    async def stream():
        yield await probe()

    async def main():
        found = await asyncio.gather(redirect()(probe)(), probe(), redirect()(probe)())
        return [*found, *[item async for item in stream()]]

    assert asyncio.run(main()) == [True, False, True, True]


def test_a_bad_device_is_refused_at_once():
    with pytest.raises(DeviceError, match="unknown device 'gpu0'"):
        redirect("gpu0")
    with pytest.raises(ValueError, match="parentheses"):
        redirect(is_redirected)


def test_the_same_device_is_refused_when_it_is_absent():
    with redirect("same"), pytest.raises(DeviceError, match="absent"):
        torch.ones(1).cuda()


def test_a_load_inside_a_scope_takes_its_device(one_gpu):
    def run():
        data = gpupickle.dumps(torch.ones(1).cuda())
        with gpupickle.redirect("cpu"):
            return str(gpupickle.loads(data).device)

    assert one_gpu(run) == "cpu"


def test_a_library_is_patched_when_it_is_first_imported_inside_a_scope():
    source = """if True:
        import sys, gpupickle
        with gpupickle.redirect():
            with gpupickle.redirect():
                print("torch" in sys.modules, "cupy" in sys.modules)
                import torch
            print(torch.ones(1).cuda().device, torch.cuda.FloatTensor(1).device)
        print(torch.overrides._get_current_function_mode_stack())
    """
    assert script(source).stdout.split() == ["False", "False", "cpu", "cpu", "[]"]


@pytest.mark.filterwarnings("ignore:the code of")
def test_the_examples_in_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    exec(examples("redirect"), namespace)
    assert namespace["scores"].shape == (1, 2)
