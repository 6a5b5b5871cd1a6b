"""Ways to save and load that the tests of several environments share."""

import pickle


def by_bytes(dumps, loads=pickle.loads):
    """A pair of functions that save to and load from a path."""
    return lambda obj, path: path.write_bytes(dumps(obj)), lambda path: loads(path.read_bytes())
