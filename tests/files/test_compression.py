"""Compressed streams as they are really met: padded, joined, on pipes, and very well compressed."""

import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpupickle
from gpupickle.files.codecs import CODECS

each_codec = pytest.mark.parametrize("codec", CODECS)


def compressed(codec, data):
    compressor = CODECS[codec].compressor()
    return compressor.compress(data) + compressor.flush()


@each_codec
def test_zeros_may_follow_a_stream(tmp_path, codec):
    (path := tmp_path / "padded").write_bytes(gpupickle.dumps(1, compress=codec) + bytes(100_000))
    assert gpupickle.load(path) == 1
    with open(path, "rb") as file:
        assert gpupickle.load(file) == 1
        with pytest.raises(EOFError):
            gpupickle.load(file)


@each_codec
def test_one_object_may_span_several_streams(codec):
    data = gpupickle.dumps(list(range(1000)))
    joined = compressed(codec, data[:900]) + bytes(4) + compressed(codec, data[900:])
    assert gpupickle.loads(joined) == list(range(1000))


def test_a_skippable_frame_is_passed_over():
    data, note = pickle.dumps("abcdef"), b"\x50\x2a\x4d\x18\x02\0\0\0hi"
    assert (
        gpupickle.loads(compressed("zstd", data[:5]) + note + compressed("zstd", data[5:]))
        == "abcdef"
    )


@each_codec
@pytest.mark.parametrize("buffering", [0, -1])
def test_each_object_loads_from_a_pipe_as_soon_as_it_is_there(codec, buffering):
    reading, writing = os.pipe()
    noise = np.random.default_rng(0).bytes(5000)
    with (
        open(reading, "rb", buffering) as pipe,
        ThreadPoolExecutor(1) as pool,
        open(writing, "wb", 0) as sink,
    ):
        for obj in 1, noise:
            sink.write(gpupickle.dumps(obj, compress=codec))
            assert pool.submit(gpupickle.load, pipe).result(timeout=20) == obj
        sink.write(compressed(codec, pickle.dumps(2)) + pickle.dumps(3) + pickle.dumps(4))
        assert [pool.submit(gpupickle.load, pipe).result(timeout=20) for _ in range(3)] == [2, 3, 4]


@each_codec
def test_a_compressed_object_may_be_followed_by_any_other(codec):
    file = io.BytesIO(
        b"".join(gpupickle.dumps(n, compress=c) for n, c in enumerate([codec, "xz", None]))
    )
    assert [gpupickle.load(file) for _ in range(3)] == [0, 1, 2]


@each_codec
def test_a_stream_that_lacks_its_end_is_damaged(codec):
    with pytest.raises(gpupickle.DamagedFileError, match="truncated"):
        gpupickle.loads(compressed(codec, pickle.dumps(list(range(1000))))[:-1])
