"""Ways to save and load that the tests of several environments share."""

import io
import pickle
import zipfile


def by_bytes(dumps, loads=pickle.loads):
    """A pair of functions that save to and load from a path."""
    return lambda obj, path: path.write_bytes(dumps(obj)), lambda path: loads(path.read_bytes())


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def joblib_saved(obj):
    import joblib

    joblib.dump(obj, file := io.BytesIO())
    return file.getvalue()


def torch_saved(obj, **options):
    import torch

    torch.save(obj, file := io.BytesIO(), **options)
    return file.getvalue()
