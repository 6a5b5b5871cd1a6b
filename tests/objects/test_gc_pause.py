import gc
import threading

import pytest

from gpupickle.patching import gc_paused

is_enabled_in_pause = gc_paused(gc.isenabled)


def test_collection_resumes_only_when_the_outer_pause_ends():
    assert gc_paused(lambda: (is_enabled_in_pause(), gc.isenabled()))() == (False, False)
    assert gc.isenabled()


def test_collection_resumes_when_the_first_of_two_threads_ends_first():
    entered, released = threading.Event(), threading.Event()

    @gc_paused
    def second():
        entered.set()
        released.wait()

    @gc_paused
    def first():
        was_enabled = gc.isenabled()
        thread.start()
        entered.wait()
        return was_enabled, gc.isenabled()

    thread = threading.Thread(target=second)
    meanwhile = first()
    released.set()
    thread.join()
    assert meanwhile == (False, False) and gc.isenabled()


def test_ctrl_c_as_a_pause_begins_leaves_collection_on(monkeypatch):
    def disable(disable=gc.disable):
        disable()
        raise KeyboardInterrupt

    monkeypatch.setattr(gc, "disable", disable)
    with pytest.raises(KeyboardInterrupt):
        is_enabled_in_pause()
    assert gc.isenabled()


def test_collection_that_was_off_stays_off():
    gc.disable()
    try:
        assert not is_enabled_in_pause() and not gc.isenabled()
    finally:
        gc.enable()
