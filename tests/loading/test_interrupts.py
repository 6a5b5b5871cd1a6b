"""A load that is interrupted leaves nothing behind that would change the next."""

import gc
import pickle

import pytest
import torch

import gpupickle
from tests.support.interrupts import is_interrupted, keeping_interrupts

SAVERS = {"ours": gpupickle.dump, "torch": torch.save}


# An interrupt that comes as a generator is collected is only printed.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("saver", SAVERS)
def test_ctrl_c_at_each_call_of_a_load(tmp_path, saver, safe):
    SAVERS[saver](torch.ones(3), path := tmp_path / "file")
    code, rename = torch.load.__code__, {"builtins.min": max}
    with keeping_interrupts(lambda: gpupickle.load(path, safe=safe, rename=rename)) as load:
        load()  # so that the imports are done
        for moment in range(2000):
            if not is_interrupted(load, moment, "call", ("gpupickle", "contextlib")):
                break
            assert gc.isenabled()
            assert gpupickle.loads(pickle.dumps([min, print])) == [min, print]
            assert torch.load.__code__ is code
    assert 100 < moment < 1999  # there would be no end of calls if wrappers piled up
