"""Ways to save and load that the tests of several environments share."""

import io
import pickle


def by_bytes(dumps, loads=pickle.loads):
    """A pair of functions that save to and load from a path."""
    return lambda obj, path: path.write_bytes(dumps(obj)), lambda path: loads(path.read_bytes())


def torch_saved(obj, **options):
    import torch

    torch.save(obj, file := io.BytesIO(), **options)
    return file.getvalue()
