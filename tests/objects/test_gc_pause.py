import gc

import pytest

from gpupickle.objects.gc_pause import gc_paused


@pytest.mark.parametrize("order", [list, reversed], ids=["two threads", "nested"])
def test_collection_resumes_in_whichever_order_two_pauses_end(order):
    pauses = gc_paused(), gc_paused()
    for pause in pauses:
        pause.__enter__()
        assert not gc.isenabled()
    for pause in order(pauses):
        pause.__exit__(None, None, None)
    assert gc.isenabled()


def test_ctrl_c_as_a_pause_begins_leaves_collection_on(monkeypatch):
    def disable(disable=gc.disable):
        disable()
        raise KeyboardInterrupt

    monkeypatch.setattr(gc, "disable", disable)
    with pytest.raises(KeyboardInterrupt), gc_paused():
        pass
    assert gc.isenabled()


def test_collection_that_was_off_stays_off():
    gc.disable()
    try:
        with gc_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
