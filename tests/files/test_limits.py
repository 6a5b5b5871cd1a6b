"""The limits on a read come from the caller and from the file's real size, never from its word."""

import gzip
import io
import pickle
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest

import gpupickle

FREE = 1 << 20
ZEROS = np.zeros(8 * FREE, "u1")
READS = {
    "safe": lambda path: gpupickle.load(path, safe=True),
    "inspect": gpupickle.inspect,
    "weights": gpupickle.weights,
    "open_weights": gpupickle.open_weights,
    "verify": gpupickle.verify,
    "convert": lambda path: gpupickle.convert(path, path.with_name("out.npz")),
}
each_read = pytest.mark.parametrize("read", READS.values(), ids=READS)


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    for name, value in ("BYTES", FREE), ("RATIO", 2), ("OPCODES", 1000):
        monkeypatch.setattr(f"gpupickle.files.limits._FREE_{name}", value)


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def test_a_trusted_load_opens_whatever_dump_wrote():
    obj = {"replay": ZEROS, "flags": [None] * 50_000}
    loaded = gpupickle.loads(gpupickle.dumps(obj, compress="zlib"))
    assert np.array_equal(loaded["replay"], ZEROS) and loaded["flags"] == obj["flags"]


@each_read
def test_a_header_does_not_raise_the_limit_on_bytes(tmp_path, read):
    start = gpupickle.dumps({"w": ZEROS})[:4096]  # so nothing but the header can be the cause
    (path := tmp_path / "cut.gz").write_bytes(gzip.compress(start))
    with pytest.raises(gpupickle.LoadError, match=r"limits=\{'decompressed_bytes'"):
        read(path)


@each_read
def test_a_header_does_not_raise_the_limit_on_opcodes(tmp_path, read):
    gpupickle.dump([None] * 50_000, path := tmp_path / "flags", compress="zlib")
    with pytest.raises(gpupickle.LoadError, match=r"limits=\{'opcodes'"):
        read(path)


def test_the_caller_can_raise_them():
    data = gpupickle.dumps(ZEROS, compress="zlib")
    loaded = gpupickle.loads(data, safe=True, limits={"decompressed_bytes": 9 * FREE})
    assert np.array_equal(loaded, ZEROS)


PART = pickle.dumps(bytes(FREE // 2))  # which alone is within the limit
STREAM = zlib.compress(PART)
NESTED = {
    "streams in a zip": zipped(dict.fromkeys("abcd", STREAM)),
    "zips in a zip": zipped(dict.fromkeys("abcd", zipped({"a": PART}, zipfile.ZIP_DEFLATED))),
    "a stream in a stream": zlib.compress(zlib.compress(pickle.dumps(bytes(FREE * 3 // 4)), 0)),
}


@each_read
@pytest.mark.parametrize("data", NESTED.values(), ids=NESTED)
def test_all_that_is_nested_in_a_file_shares_one_limit(tmp_path, read, data):
    (path := tmp_path / "nested").write_bytes(data)
    with pytest.raises(gpupickle.LoadError, match=r"limits=\{'decompressed_bytes'"):
        read(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_is_not_expanded_beyond_the_size_that_it_gives(method):
    assert gpupickle.loads(zipped({"a": PART}, method), safe=True) == {"a": bytes(FREE // 2)}
    data = bytearray(zipped({"a": bytes(64 * FREE)}, method))
    struct.pack_into("<L", data, data.rindex(b"PK\1\2") + 24, 1000)
    tracemalloc.start()
    try:
        with pytest.raises(gpupickle.DamagedFileError):
            gpupickle.loads(data, safe=True)
        assert tracemalloc.get_traced_memory()[1] < 32 * FREE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [{"shape": (8 * FREE,)}, {"shape": (1,), "chunks": (8 * FREE,)}])
def test_hdf5_datasets_and_their_chunks_count(tmp_path, shape):
    with pytest.importorskip("h5py").File(path := tmp_path / "w.h5", "w") as file:
        file.create_dataset("w", dtype="u1", maxshape=(None,), compression="gzip", **shape)[0] = 1
    with pytest.raises(gpupickle.LoadError, match=r"limits=\{'decompressed_bytes'"):
        gpupickle.weights(path)
    assert gpupickle.weights(path, limits={"decompressed_bytes": 9 * FREE})["w"].sum() == 1


@pytest.mark.parametrize(
    "read",
    [
        READS["convert"],
        lambda path: gpupickle.weights(path, library="torch"),
    ],
)
def test_an_expanded_tensor_counts_where_it_would_be_written_out(tmp_path, read):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.ones(1).expand(8 * FREE)}, path := tmp_path / "wide.pt")
    assert gpupickle.weights(path)["w"].strides == (0,)
    with pytest.raises(gpupickle.LoadError, match=r"limits=\{'decompressed_bytes'"):
        read(path)
