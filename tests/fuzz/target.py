"""What the fuzzer calls: any bytes give a result or an error of ours, and nothing else."""

import contextlib
import io
import re
import tempfile
import warnings
import zipfile
from pathlib import Path

import gpupickle
import gpupickle.backends.joblib
import gpupickle.backends.own
import gpupickle.backends.python
import gpupickle.backends.torch.rules
import gpupickle.keras.files
from gpupickle.format import framing

DATA = Path(__file__).parent.parent / "data"
LIMITS = {"decompressed_bytes": 1 << 24}
# An input that begins so is several files, each of them this mark, a name, a new line and bytes.
FILE = b"\n--file--"
_NAME = re.compile(rb"(\.?\w[\w.-]{0,60}/){0,4}\.?\w[\w.-]{0,60}")


def seeds():
    patterns = (
        "seeds/*",
        "bundles/*",
        "python2/*.pkl",
        "cupy/*.pkl",
        "cupy/cupy_dict.npz",
        "bytecode/*3.11.pkl",
    )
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


def bundled(files):
    return b"".join(FILE + name.encode() + b"\n" + data for name, data in files.items())


def check(data):
    if not data.startswith(FILE):
        data = resealed(data)
        read_in_each_way(lambda: io.BytesIO(data))
        return
    parts = (part.partition(b"\n") for part in data.split(FILE)[1:])
    files = {name.decode(): body for name, _, body in parts if _NAME.fullmatch(name)}
    if any("/" in name for name in files):  # a zip, whose checksums are thus right
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, body in files.items():
                archive.writestr(name, body)
        read_in_each_way(lambda: io.BytesIO(file.getvalue()))
        return
    with tempfile.TemporaryDirectory() as folder:
        for name, body in files.items():
            Path(folder, name).write_bytes(body)
        read_in_each_way(lambda: folder)


def read_in_each_way(source):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for call in gpupickle.inspect, gpupickle.weights:
            with contextlib.suppress(gpupickle.GPUPickleError):
                call(source(), limits=LIMITS)
        with contextlib.suppress(gpupickle.GPUPickleError):
            gpupickle.load(source(), safe=True, missing="stub", limits=LIMITS)
