import io
import logging
import pickle
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import joblib
import numpy as np
import pytest

import gpupickle
from tests.support.workers import fresh, script

MIB = 1 << 20


def test_importing_imports_no_framework_and_changes_nothing():
    source = """
import copyreg, pickle, sys, numpy
before = dict(copyreg.dispatch_table), dict(vars(pickle)), sys.getrecursionlimit(), [*sys.meta_path]
from gpupickle import *
after = dict(copyreg.dispatch_table), dict(vars(pickle)), sys.getrecursionlimit(), [*sys.meta_path]
assert before == after
print(*sys.modules)
"""
    imported = set(script(source).stdout.split())
    assert not imported & {"torch", "cupy", "jax", "rich", "h5py", "fsspec", "sklearn", "scipy"}


@pytest.mark.parametrize("protocol", [6, "5"])
def test_other_protocols_are_refused(protocol):
    with pytest.raises(gpupickle.GPUPickleError, match="protocol must be None or a whole number"):
        gpupickle.dumps(1, protocol)


@pytest.mark.parametrize("make", [threading.Lock, socket.socket])
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(tmp_path, make):
    path = tmp_path / "model.pkl"
    gpupickle.dump("old", path)
    culprit = make()
    model = SimpleNamespace(steps=[1, SimpleNamespace(logger=SimpleNamespace(lock=culprit))])
    with pytest.raises(gpupickle.SaveError, match=r"\.steps\[1\]\.logger\.lock \("):
        gpupickle.dump(model, path)
    getattr(culprit, "close", int)()
    assert gpupickle.load(path) == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("load", [gpupickle.load, pickle.load, joblib.load])
def test_each_load_consumes_exactly_one_object(load, tmp_path):
    import torch

    with open(tmp_path / "two", "wb") as file:
        gpupickle.dump(np.arange(3), file)
        gpupickle.dump({"second": torch.ones(2)}, file)
        file.write(b"rest")
    with open(tmp_path / "two", "rb") as file:
        assert load(file).tolist() == [0, 1, 2]
        assert load(file)["second"].tolist() == [1, 1]
        assert file.read() == b"rest"


def test_a_pipe_can_be_written_and_read():
    source = "import gpupickle, numpy, sys\nfor n in 2, 10**6: gpupickle.dump(numpy.arange(n), %s)"
    command = [sys.executable, "-c", source % "sys.stdout.buffer"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        assert gpupickle.load(writer.stdout).tolist() == [0, 1]
        assert np.array_equal(gpupickle.load(writer.stdout), np.arange(10**6))
        with pytest.raises(EOFError):
            gpupickle.load(writer.stdout)


def test_two_processes_write_the_same_bytes(one_gpu, two_gpus):
    from tests import models

    def save():
        model = models.Tied().cuda()
        return gpupickle.dumps([model, model.state_dict(), np.arange(5)[::2]])

    first, second = one_gpu(save), two_gpus(save)
    assert first == second
    assert joblib.hash(first) == joblib.hash(second)


def test_resuming_is_exact(no_gpu, tmp_path):
    import torch

    from tests import models

    def start():
        model = torch.nn.Sequential(torch.nn.Dropout(0.3), models.MLP())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        return model, optimizer, scheduler, np.random.default_rng(0), torch.get_rng_state()

    def train(run, epochs):
        model, optimizer, scheduler, noise, state = run
        torch.set_rng_state(state)
        for _ in range(epochs):
            for row in torch.randperm(3):
                optimizer.zero_grad()
                (model(models.FEATURES[row])[0] - noise.random()).square().backward()
                optimizer.step()
            scheduler.step()
        return model, optimizer, scheduler, noise, torch.get_rng_state()

    def result(run):
        return [parameter.tolist() for parameter in run[0].parameters()]

    gpupickle.dump(train(start(), 2), tmp_path / "run.pkl")
    resumed = no_gpu(lambda: result(train(gpupickle.load(tmp_path / "run.pkl"), 2)))
    assert resumed == result(train(start(), 4))
    assert resumed != result(train(start(), 2))


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_large_device_array_streams_both_ways(tmp_path, library):
    import torch

    def host_peak(action):
        def status(field):
            with open("/proc/self/status") as lines:
                return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        before, result = status("VmRSS"), action()
        return status("VmHWM") - before, result

    def measure():
        import counters
        import cupy

        host = np.arange(128 * MIB, dtype=np.int32)
        array = torch.from_numpy(host).cuda() if library == "torch" else cupy.asarray(host)
        before = counters.reset()
        saving, _ = host_peak(lambda: gpupickle.dump(array, tmp_path / "big"))
        after = counters.read()
        loading, loaded = host_peak(lambda: gpupickle.load(tmp_path / "big"))
        assert type(loaded) is type(array) and loaded.device == array.device
        assert np.array_equal(loaded.cpu() if library == "torch" else loaded.get(), host)
        return after.total_peak - before.total_now, after.launches, saving, loading

    device_bytes, launches, saving, loading = fresh(measure, gpus=1, simulated=True)
    (tmp_path / "big").unlink()
    assert (device_bytes, launches) == (0, 0)
    assert max(saving, loading) <= 64 * MIB


def test_saving_leaves_the_live_model_alone(two_gpus):
    from tests import models

    def save():
        model, optimizer = models.trained_on_gpus()
        before = [(id(p), p.data_ptr(), p.device, p._version) for p in model.parameters()]
        gpupickle.dumps((model, optimizer))
        assert before == [(id(p), p.data_ptr(), p.device, p._version) for p in model.parameters()]
        return str(model.device), models.outputs(model, optimizer)

    assert two_gpus(save) == ("cuda:0", models.outputs(*models.trained()))


def test_pickler_and_unpickler_can_be_subclassed():
    import torch

    log = logging.getLogger("elsewhere")

    class Saver(gpupickle.Pickler):
        def persistent_id(self, obj):
            return "log" if obj is log else None

        def reducer_override(self, obj):
            return (complex, (1, 2)) if isinstance(obj, threading.Event) else NotImplemented

    class Loader(gpupickle.Unpickler):
        def persistent_load(self, pid):
            return f"<{pid}>"

        def find_class(self, module, name):
            return divmod if name == "complex" else super().find_class(module, name)

    file = io.BytesIO()
    Saver(file).dump([log, threading.Event(), torch.ones(1)])
    file.seek(0)
    assert Loader(file).load() == ["<log>", (0, 1), torch.ones(1)]
    assert issubclass(Saver, pickle.Pickler) and issubclass(Loader, pickle.Unpickler)


@pytest.mark.parametrize("codec", ["zstd", "lz4", "gzip", "zlib", "bz2", "xz", "lzma"])
def test_a_compressed_file_is_a_standard_stream_around_the_same_pickle(codec):
    import importlib

    import torch

    module = {"zstd": "zstandard", "lz4": "lz4.frame", "xz": "lzma"}.get(codec, codec)
    library = importlib.import_module(module)
    obj = {"w": torch.zeros(100_000)}
    data = gpupickle.dumps(obj, compress=codec)
    plain = library.open(io.BytesIO(data)).read() if codec == "zstd" else library.decompress(data)
    assert plain == gpupickle.dumps(obj)
    assert len(data) < len(plain) / 20
    assert gpupickle.loads(data)["w"].equal(obj["w"])


def test_an_unknown_codec_lists_the_choices():
    with pytest.raises(gpupickle.GPUPickleError, match="one of 'zstd', 'gzip'"):
        gpupickle.dumps(1, compress=10)


def test_progress_goes_to_the_error_stream(capsys):
    gpupickle.loads(gpupickle.dumps(np.zeros(MIB), progress=True), progress=True)
    out, err = capsys.readouterr()
    assert not out and "Saving" in err and "Loading" in err and "8.0/8.0 MiB" in err


def test_several_threads_can_be_the_first_to_use_it():
    source = """
import io, pickle, numpy, gpupickle
from concurrent.futures import ThreadPoolExecutor
data = pickle.dumps(numpy.ones(2))
uses = [
    lambda: gpupickle.loads(gpupickle.dumps(numpy.ones(2))),
    lambda: gpupickle.loads(data, safe=True),
    lambda: gpupickle.weights(io.BytesIO(data))["array"],
    lambda: gpupickle.convert and gpupickle.portable and gpupickle.loads(data),
]
print(*(result.sum() for result in ThreadPoolExecutor(8).map(lambda use: use(), uses * 2)))
"""
    assert script(source).stdout.split() == ["2.0"] * 8
