"""What the fuzzer calls: any bytes give a result or an error of ours, and nothing else."""

import contextlib
import io
import warnings
from pathlib import Path

import gpupickle
import gpupickle.backends.joblib
import gpupickle.backends.python
import gpupickle.backends.torch
import gpupickle.keras.files
from gpupickle.format import framing

DATA = Path(__file__).parent.parent / "data"
LIMITS = {"decompressed_bytes": 1 << 24}


def seeds():
    patterns = "seeds/*", "python2/*.pkl", "cupy/*.pkl", "cupy/cupy_dict.npz", "bytecode/*3.11.pkl"
    return [path.read_bytes() for pattern in patterns for path in sorted(DATA.glob(pattern))]


def resealed(data):
    """A file of ours with its checksums mended, so that damage gets past them to the parsers."""
    if not framing.begins_ours(data) or len(data) < framing.HEADER_SIZE:
        return data
    header = framing.Header(*framing._FIELDS.unpack_from(data, len(framing.SIGNATURE)))
    index = data[framing.HEADER_SIZE :][: header.index_size]
    graph = data[: data.rfind(b"\x8e", 0, len(data) - framing.END_SIZE)][-header.graph_size :]
    sums = {"index_checksum": framing.checksum(index), "graph_checksum": framing.checksum(graph)}
    return header._replace(**sums).encode() + data[framing.HEADER_SIZE :]


def check(data):
    data = resealed(data)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for call in gpupickle.inspect, gpupickle.weights:
            with contextlib.suppress(gpupickle.GPUPickleError):
                call(io.BytesIO(data), limits=LIMITS)
        with contextlib.suppress(gpupickle.GPUPickleError):
            gpupickle.loads(data, safe=True, missing="stub", limits=LIMITS)
