"""`dump_async`."""

import ctypes
import gc
import io
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import gpupickle
from gpupickle.format.writer import Writer
from gpupickle.saving import background, writing
from tests.support.docs import examples
from tests.support.workers import Worker, launcher, script

MIB = 1 << 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pkl"


@pytest.fixture
def disk(monkeypatch):
    """An event. Until it is set, whatever is written in the background stands still."""
    ready, write = threading.Event(), Writer.write

    def held(*args):
        if threading.current_thread().name.startswith("gpupickle"):
            assert ready.wait(60)
        write(*args)

    monkeypatch.setattr(Writer, "write", held)
    yield ready
    ready.set()


def test_the_object_is_captured_as_it_is_at_the_call(path, disk):
    from tests import models

    model, optimizer = models.trained()
    run = {"model": model, "optimizer": optimizer, "losses": [1.0], "large": np.zeros(3 * MIB)}
    future = gpupickle.dump_async(run, path)
    models.step(model, optimizer)
    run["losses"].append(0.5)
    run["large"] += 1
    assert isinstance(future, Future)
    assert not future.cancel()
    assert not path.exists()
    disk.set()
    assert future.result() is None
    loaded = gpupickle.load(path)
    assert models.outputs(loaded["model"], loaded["optimizer"]) == models.outputs(*models.trained())
    assert loaded["losses"] == [1.0]
    assert not loaded["large"].any()


@pytest.mark.parametrize("options", [{}, {"compress": "gzip"}, {"unwrap": True}], ids=str)
def test_the_file_is_the_one_that_dump_writes(path, options):
    import torch

    from tests import models

    base = np.arange(2.0 * MIB).reshape(-1, 1024)
    views = [base[::2, ::3], base[:0], torch.arange(5, dtype=torch.uint8)[1:], torch.ones(())]
    for obj in None, [torch.nn.DataParallel(models.Tied()), views], [base, base.T[3]]:
        gpupickle.dump_async(obj, path, **options).result()
        assert path.read_bytes() == gpupickle.dumps(obj, **options)


def test_an_open_file_and_a_url(tmp_path):
    gpupickle.dump_async(1, file := io.BytesIO())
    gpupickle.dump(2, file)
    gpupickle.dump_async(3, f"memory://{tmp_path}/run.pkl").result()
    assert file.getvalue() == gpupickle.dumps(1) + gpupickle.dumps(2)
    assert gpupickle.load(f"memory://{tmp_path}/run.pkl") == 3


def test_a_relative_path_is_taken_at_the_call(path, monkeypatch):
    def change_folder_first(*args, write_file=writing.write_file):
        os.chdir("other")
        write_file(*args)

    (path.parent / "other").mkdir()
    monkeypatch.chdir(path.parent)
    monkeypatch.setattr(writing, "write_file", change_folder_first)
    gpupickle.dump_async(1, path.name).result()
    assert gpupickle.load(path) == 1


def test_the_live_arrays_are_not_held_meanwhile(path, disk):
    import torch

    alive = weakref.ref(tensor := torch.ones(MIB))
    gc.disable()
    try:
        future = gpupickle.dump_async({"weights": tensor}, path)
        del tensor
        assert alive() is None
    finally:
        gc.enable()
    disk.set()
    future.result()


@pytest.mark.parametrize("save", [gpupickle.dump_async, gpupickle.dump])
def test_the_next_save_to_a_file_waits_and_lands_last(path, disk, save):
    (link := path.with_name("link")).symlink_to(path)
    gpupickle.dump_async("first", path)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(save, "second", link)
        time.sleep(0.2)
        assert not call.done()
        disk.set()
    if future := call.result():
        future.result()
    assert gpupickle.load(path) == "second"


READS = {
    "load": lambda path: gpupickle.load(path)["w"].size == 2,
    "load of a URL": lambda path: gpupickle.load(f"file://{path}")["w"].size == 2,
    "weights": lambda path: gpupickle.weights(path)["w"].size == 2,
    "inspect": lambda path: len(gpupickle.inspect(path)["arrays"]) == 1,
    "verify": gpupickle.verify,
    "check": lambda path: gpupickle.check(path)["ok"],
    "convert": lambda path: gpupickle.convert(path, new := f"{path}.npz") or gpupickle.load(new),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_waits_for_the_save(path, disk, read):
    gpupickle.dump_async({"w": np.ones(2)}, path)
    threading.Timer(0.1, disk.set).start()
    assert READS[read](path)


def test_a_read_of_a_folder_waits_for_a_save_into_it(tmp_path, disk):
    (tmp_path / "model.index.json").write_text('{"weight_map": {"w": "shard"}}')
    gpupickle.dump_async({"w": np.ones(2)}, tmp_path / "shard")
    threading.Timer(0.1, disk.set).start()
    assert gpupickle.load(tmp_path / "model.index.json")["w"].tolist() == [1, 1]


def test_a_conversion_does_not_land_under_a_save(path, disk):
    gpupickle.dump("converted", source := path.with_name("source"))
    future = gpupickle.dump_async("saved", path)
    threading.Timer(0.3, disk.set).start()
    gpupickle.convert(source, path, force=True)
    future.result()
    assert gpupickle.load(path) == "converted"


def test_a_read_warns_that_it_gets_the_file_from_before_a_failed_save(path, monkeypatch):
    gpupickle.dump("old", path)
    monkeypatch.setattr(Writer, "write", lambda *_: 1 / 0)
    future = gpupickle.dump_async("new", path)
    with pytest.warns(gpupickle.GPUPickleWarning, match="run.pkl failed: ZeroDivision") as caught:
        assert gpupickle.load(path) == "old"
    assert len(caught) == 1
    assert future.exception()


def test_another_file_does_not_wait(path, disk):
    future = gpupickle.dump_async(1, path)
    gpupickle.dump(2, path.with_name("metrics.pkl"))
    assert gpupickle.load(path.with_name("metrics.pkl")) == 2
    assert not future.done()
    disk.set()
    future.result()


def test_saves_from_many_threads_keep_their_own_values(tmp_path):
    def save(number):
        gpupickle.dump_async(np.full(MIB // 4, number), tmp_path / str(number)).result()
        return np.unique(gpupickle.load(tmp_path / str(number))).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(save, range(16))) == [[number] for number in range(16)]


@pytest.mark.parametrize(
    ("obj", "options", "error"),
    [
        (threading.Lock(), {}, gpupickle.SaveError),
        (1, {"compress": "zip"}, ValueError),
        (1, {"gather": True}, ValueError),
        (1, {"colour": "red"}, TypeError),
    ],
)
def test_what_cannot_be_saved_raises_at_the_call(path, obj, options, error):
    with pytest.raises(error):
        gpupickle.dump_async(obj, path, **options)
    assert not path.exists()


def test_a_failure_reaches_the_future_and_is_then_not_repeated(path):
    with pytest.raises(FileNotFoundError):
        gpupickle.dump_async(1, path / "absent" / "run.pkl").result()
    gpupickle.dump_async(2, path).result()  # a warning would be an error


def test_the_next_call_warns_of_a_failure_that_nobody_asked_for(path):
    failed = gpupickle.dump_async(1, path / "absent" / "run.pkl")
    with pytest.warns(gpupickle.GPUPickleWarning, match="absent.*FileNotFoundError"):
        gpupickle.dump_async(2, path).result()
    assert gpupickle.load(path) == 2
    assert isinstance(failed.exception(), FileNotFoundError)


SLOWLY = """
import atexit, multiprocessing, sys, time, warnings, numpy, gpupickle
from gpupickle.format.writer import Writer
warnings.simplefilter("ignore")
write = Writer.write
Writer.write = lambda *args: time.sleep(0.3) or write(*args)
def save(path=sys.argv[1]):
    return gpupickle.dump_async(numpy.ones(2 << 20), path)
"""
ENDINGS = {
    "the end": "save()",
    "an error": "save(); 1 / 0",
    "an exit handler": "atexit.register(save)",
    "a child forked in mid-save": """
save(sys.argv[1] + ".parent")
(child := multiprocessing.get_context("fork").Process(target=save)).start()
child.join()
sys.exit(child.exitcode)
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_program_waits_for_its_save(path, ending):
    script(SLOWLY + ENDINGS[ending], path, check=ending != "an error")
    assert gpupickle.load(path).all()


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_failure_that_nobody_asked_for_fails_the_program(path, ending):
    target = path.with_name("folder")
    target.mkdir()
    done = script(SLOWLY + ENDINGS[ending], target, check=False)
    assert done.returncode
    assert done.stderr.count(f"the background save to {target} failed") == 1
    assert "IsADirectoryError" in done.stderr


def test_a_program_that_fails_so_loses_nothing_else(path):
    source = """
log = open(sys.argv[1] + ".log", "w")
atexit.register(setattr, sys, "stderr", sys.stderr)
atexit.register(lambda: print("handler", file=sys.stderr, flush=True) or log.write(" and last"))
log.write("first")
print("buffered", end="")
save(sys.argv[1] + "/absent")
"""
    done = script(SLOWLY + f"exec({source!r}, dict(globals()))", path, check=False)
    assert (done.returncode, done.stdout) == (120, "buffered")
    assert done.stderr.endswith("handler\n")
    assert path.with_suffix(".pkl.log").read_text() == "first and last"


@pytest.mark.parametrize("asks", ["save().exception()", "atexit.register(save().exception)"])
def test_a_failure_that_was_asked_for_is_the_programs_own_affair(path, asks):
    script(SLOWLY + asks, path / "absent")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot leave memory out")
def test_a_forked_child_gets_none_of_the_copy(path):
    source = """
import os
from gpupickle.saving import background
save().result()
[(buffer, _)] = background._queue.spares
if not os.fork():
    os._exit(int(buffer.bytes.any()))
assert os.wait()[1] == 0 and buffer.bytes.any()
"""
    script(SLOWLY + source, path)


def test_the_copy_is_used_again_and_then_given_back(path, monkeypatch):
    def buffer_after(nbytes):
        gpupickle.dump_async(np.ones(nbytes, np.uint8), path).result()
        [(buffer, _)] = background._queue.spares
        return weakref.ref(buffer)

    first = buffer_after(40 * MIB)
    assert buffer_after(40 * MIB + 1000)() is first()
    assert buffer_after(MIB)() is first()
    monkeypatch.setattr(background, "KEPT_SECONDS", 1)
    larger = buffer_after(50 * MIB)
    assert first() is None
    background._queue.spares[0][1].join()
    assert larger() is None


@pytest.fixture(scope="module")
def simulated():
    with Worker(2, simulated=True) as worker:
        yield worker


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_gpu_gives_one_pinned_copy_and_none_of_its_own_memory(simulated, path, library):
    import torch

    def run():
        import counters
        import cupy

        values = np.arange(4.0 * MIB)
        with cupy.cuda.Device(1):
            array = cupy.asarray(values) if library == "cupy" else torch.tensor(values).to("cuda:1")
        before = counters.reset()
        for _ in range(2):
            gpupickle.dump_async(array, path).result()
        after = counters.read()
        assert after.total_peak == before.total_now
        assert after.d2h == 2 * values.nbytes
        assert after.pinned_peak - before.pinned_now == pytest.approx(values.nbytes, rel=0.03)
        assert path.read_bytes() == gpupickle.dumps(array)
        pinned = counters.read().pinned_now
        background._queue.spares.clear()
        assert pinned - counters.read().pinned_now >= values.nbytes

    simulated(run)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_refusal_to_pin_spoils_neither_the_save_nor_the_next_kernel(simulated, path, library):
    import torch

    def run():
        import cupy

        values = np.arange(1.0 * MIB)
        array = cupy.asarray(values) if library == "cupy" else torch.tensor(values).cuda()
        background._queue.spares.clear()
        gpupickle.dump_async(np.zeros_like(values), path).result()
        [(buffer, _)] = background._queue.spares
        cupy.cuda.runtime.hostRegister(buffer.address, 4096, 0)  # nothing can be pinned twice
        gpupickle.dump_async(array, path).result()
        assert ctypes.CDLL(None).cudaPeekAtLastError() == 0
        cupy.cuda.runtime.hostUnregister(buffer.address)
        assert np.array_equal(gpupickle.load(path, device="cpu"), values)

    simulated(run)


def test_a_model_on_two_gpus_with_work_pending(two_gpus, path):
    import torch

    from tests import models

    def save():
        target, ones = torch.zeros(1000).cuda(), torch.ones(1000).pin_memory()
        run = models.trained_on_gpus()
        with torch.cuda.stream(torch.cuda.Stream()):
            target.copy_(ones, non_blocking=True)
        future = gpupickle.dump_async((*run, target, target[::100]), path)
        target.copy_(torch.zeros(1000))
        future.result()

    two_gpus(save)
    model, optimizer, target, _ = gpupickle.load(path)
    assert models.outputs(model, optimizer) == models.outputs(*models.trained())
    assert target.tolist() == [1] * 1000


def test_the_manuals_loop_resumes_bit_for_bit_after_a_kill(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    source = examples("checkpoints", "Saving in the background")
    (whole := tmp_path / "whole").mkdir()
    (killed := tmp_path / "killed").mkdir()
    with subprocess.Popen([sys.executable, "-c", source], cwd=killed, env=launcher()[1]) as loop:
        while not (killed / "run.pkl").exists():
            assert loop.poll() is None
            time.sleep(0.005)
        loop.kill()
    assert gpupickle.load(killed / "run.pkl")["step"] < 1000
    weights = []
    for folder in whole, killed:
        monkeypatch.chdir(folder)
        exec(source, {})
        gpupickle.dump_async(None, tmp_path / "after").result()
        run = gpupickle.load("run.pkl")
        assert run["step"] == 1000
        weights.append([weight.tolist() for weight in run["model"].parameters()])
    assert weights[0] == weights[1]
