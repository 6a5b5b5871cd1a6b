"""A damaged file of ours gives an error of ours or the exact original, and never anything else."""

import contextlib
import gzip
import io
import json
import pickle
import struct
import zlib

import numpy as np
import pytest

import gpupickle
from gpupickle.arrays.payloads import Packing
from gpupickle.arrays.record import Record
from gpupickle.format import framing
from gpupickle.format.index import Index, Payload, View
from gpupickle.format.strides import Layout
from gpupickle.format.writer import Writer
from gpupickle.versions import Versions
from tests.support.savers import zipped

CALLS = []


class Witness:
    def __reduce__(self):
        return _note, ()


def _note():
    CALLS.append(1)


def describe(obj):
    return obj["w"].tolist(), obj["b"].tolist(), obj["epoch"]


def checkpoint():
    import torch

    return {"witness": Witness(), "w": torch.arange(4.0), "b": np.arange(3), "epoch": 7}


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


@pytest.mark.slow
def test_every_truncation_and_bit_flip_is_found_before_any_code_runs():
    data = gpupickle.dumps(obj := checkpoint())
    cases = [data[:size] for size in range(len(data))]
    cases += [flipped(data, bit) for bit in range(8 * len(data))]
    CALLS.clear()
    for damaged in cases:
        with pytest.raises(gpupickle.LoadError):
            gpupickle.loads(damaged)
    assert not CALLS
    assert describe(gpupickle.loads(data)) == describe(obj) and CALLS


class Stream:
    def __init__(self, data):
        self.read = io.BytesIO(data).read


@pytest.mark.slow
@pytest.mark.parametrize("compress", [None, "zstd", "gzip", "lzma"])
def test_from_a_stream_or_compressed_no_flip_gives_other_values(compress):
    data = gpupickle.dumps(obj := checkpoint(), compress=compress)
    for bit in range(0, 8 * len(data), 7):
        with contextlib.suppress(gpupickle.GPUPickleError):
            assert describe(gpupickle.load(Stream(flipped(data, bit)))) == describe(obj)


def test_a_damaged_payload_is_named_and_mmap_skips_only_that_check(tmp_path):
    obj = {"layers": [np.zeros(2 << 20), np.full(2 << 20, 1.5)]}
    gpupickle.dump(obj, path := tmp_path / "file")
    data = path.read_bytes()
    path.write_bytes(flipped(data, 8 * (len(data) - (3 << 20))))
    with pytest.raises(gpupickle.DamagedFileError, match=r"array 'layers\.1' fails its checksum"):
        gpupickle.load(path)
    assert not gpupickle.load(path, mmap=True)["layers"][0].any()
    path.write_bytes(flipped(data, 8 * data.rindex(b"layers")))
    with pytest.raises(gpupickle.DamagedFileError, match="graph"):
        gpupickle.load(path, mmap=True)


def test_mapped_arrays_are_aligned_and_copy_on_write(tmp_path):
    import torch

    gpupickle.dump([np.ones(3, "u1"), np.ones(5), torch.ones(100_000)], path := tmp_path / "file")
    before = path.read_bytes()
    small, array, tensor = gpupickle.load(path, mmap=True)
    assert small.ctypes.data % 64 == array.ctypes.data % 64 == tensor.data_ptr() % 64 == 0
    array[:], tensor[:] = 5, 5
    assert path.read_bytes() == before


@pytest.mark.parametrize("change", [{"version": 2}, {"flags": 4}])
def test_a_newer_format_asks_for_an_upgrade(change):
    data = gpupickle.dumps(1)
    header = framing.Header.decode(data[: framing.HEADER_SIZE])._replace(**change)
    with pytest.raises(gpupickle.LoadError, match="upgrade gpupickle"):
        gpupickle.loads(header.encode() + data[framing.HEADER_SIZE :])


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("offset", "shape", "strides", "dtype"),
    [
        (8, (1,), (8,), "int64"),
        (0, (2,), (-8,), "int64"),
        (0, (1 << 62,), (8,), "int64"),
        (0, (1,), (8,), "O"),
    ],
)
def test_an_index_that_lies_is_refused_though_its_checksums_hold(
    monkeypatch, tmp_path, mmap, offset, shape, strides, dtype
):
    index = Index(
        [Payload(8, "numpy", "cpu")], [View(0, offset, Layout(dtype, shape, strides))], Versions()
    )
    with open(tmp_path / "file", "wb") as file, monkeypatch.context() as patch:
        patch.setattr("gpupickle.format.table.encode", lambda _: b"")
        Writer(index, pickle.NONE, lambda *_: None).write(file)
    with pytest.raises(gpupickle.DamagedFileError, match="index is not valid"):
        gpupickle.load(tmp_path / "file", mmap=mmap)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(("shape", "strides"), [((2,), (4,)), ((9,), (7,)), ((0,), (4,))])
def test_a_tensor_that_is_smaller_than_its_payload_has_room_for_all_of_it(
    tmp_path, mmap, shape, strides
):
    pytest.importorskip("torch")
    data = np.arange(1000, dtype=np.float32)
    view = View(0, 0, Layout("float32", shape, strides))
    index = Index([Payload(data.nbytes, "torch", "cpu")], [view], Versions())
    first_entry = b"h\x00h\x01K\x00\x86R"
    with open(tmp_path / "file", "wb") as file:
        Writer(index, first_entry, Packing([Record.of(data, "numpy", "cpu", data)]).fetch).write(
            file
        )
    tensor = gpupickle.load(tmp_path / "file", mmap=mmap)
    assert tensor.untyped_storage().nbytes() == data.nbytes
    assert tensor.equal(pickle.loads((tmp_path / "file").read_bytes()))


def test_a_table_that_differs_from_the_index_is_reported(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("gpupickle.format.table.encode", lambda _: b"cos\ngetcwd\n)R0")
        data = gpupickle.dumps(1)
    for check in gpupickle.inspect, gpupickle.verify:
        with pytest.raises(gpupickle.DamagedFileError, match=r"pickle.load would run"):
            check(io.BytesIO(data))


def safetensors(header):
    return struct.pack("<Q", len(text := json.dumps(header).encode())) + text


HUGE = 1 << 45


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x05\x8e" + struct.pack("<Q", HUGE),
        b"\x80\x05\x96" + struct.pack("<Q", HUGE),
        b"\x80\x05\x95" + struct.pack("<Q", HUGE),
        b"\x93NUMPY\x01\x00\x46\x00"
        + (b"{'descr':'u1','fortran_order':False,'shape':(%d,)}" % HUGE).ljust(70),
        safetensors({"a": {"dtype": "U8", "shape": [HUGE], "data_offsets": [0, HUGE]}}),
    ],
)
def test_a_declared_size_is_checked_before_it_is_allocated(data):
    with pytest.raises(gpupickle.DamagedFileError, match="truncated"):
        gpupickle.loads(data)


def test_nesting_and_decompression_have_adjustable_limits():
    data = pickle.dumps(7)
    for _ in range(40):
        data = zlib.compress(data)
    with pytest.raises(gpupickle.LoadError, match="nests files more than 32 deep"):
        gpupickle.loads(data)
    assert gpupickle.loads(data, limits={"nesting": 50}) == 7

    zeros = np.zeros(1 << 20)
    np.savez_compressed(npz := io.BytesIO(), zeros)
    opcodes = zlib.compress(b"\x80\x02" + b"N0" * 100_000 + b"N.")
    for data in gpupickle.dumps(zeros, compress="zstd"), npz.getvalue(), opcodes:
        with pytest.raises(gpupickle.LoadError, match="limit of 100,000 bytes"):
            gpupickle.loads(data, limits={"decompressed_bytes": 100_000})
        gpupickle.loads(data)
    with pytest.raises(gpupickle.GPUPickleError, match="limits must map"):
        gpupickle.loads(data, limits={"depth": 1})


BUSY = b"N0" * 1000
KERAS = b"\x80\x02ckeras.engine.training\nModel\n)\x81}(X\x09\0\0\0_is_group\x88"


@pytest.mark.parametrize(
    "data",
    [
        zlib.compress(b"\x80\x02" + BUSY + b"N."),
        zlib.compress(b"\x80\x02N." * 1000),
        zipped({f"{number}.pkl": b"\x80\x02" + BUSY[:400] + b"N." for number in range(5)}),
        zlib.compress(pickle.dumps(0x1950A86A20F9469CFC6C, 2) + BUSY),
        zlib.compress(KERAS + BUSY),
        gpupickle.dumps([None] * 2000, compress="zlib"),
    ],
    ids=["pickle", "many pickles", "many members", "torch legacy", "Keras", "ours"],
)
def test_the_opcodes_of_a_whole_file_count_against_one_limit(data):
    with pytest.raises(gpupickle.LoadError, match=r"limits=\{'opcodes'"):
        gpupickle.weights(io.BytesIO(data), limits={"opcodes": 1000})


@pytest.mark.parametrize(
    "stream", [io.BytesIO, lambda data: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data)))]
)
def test_by_default_an_untrusted_file_may_run_opcodes_in_step_with_its_size(monkeypatch, stream):
    monkeypatch.setattr("gpupickle.files.limits._FREE_OPCODES", 100)
    plain = pickle.dumps(obj := [None] * 20_000)
    assert gpupickle.load(stream(plain), safe=True) == obj
    assert gpupickle.load(stream(zlib.compress(plain))) == obj
    with pytest.raises(gpupickle.LoadError, match="more pickle opcodes"):
        gpupickle.load(stream(zlib.compress(plain)), safe=True)
    assert (
        gpupickle.load(stream(zlib.compress(plain)), safe=True, limits={"opcodes": 1 << 70}) == obj
    )
