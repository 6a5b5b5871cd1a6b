"""For generated object graphs, every route gives what plain pickle gives.

Pickle unties views, and we keep them. So that one difference is judged by the live object: a write
may reach what it reaches after pickle, or else just what it reached before saving.
"""

import collections
import copy
import io
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import gpupickle
from tests.support.savers import torch_saved


class Net(gpupickle.PortableNet):
    def __init__(self, **parts):
        vars(self).update(parts)


class Renaming(Net):
    def __getstate__(self):
        return {key.upper(): value for key, value in super().__getstate__().items()}

    def __setstate__(self, state):
        vars(self).update({key.lower(): value for key, value in state.items()})


class Table(gpupickle.PortableNet, dict):
    pass


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


ROOTS = [
    lambda: np.arange(6.0).reshape(2, 3),
    lambda: np.asfortranarray(np.arange(6).reshape(3, 2)),
    lambda: torch.arange(6.0).reshape(2, 3),
    lambda: pd.DataFrame({"a": [1.0, 2], "b": [3.0, 4]}),
]
DERIVED = {
    np.ndarray: [
        lambda array: array[::-1],
        lambda array: array[:1],
        lambda array: array.T,
        lambda array: array.copy(),
        lambda array: np.broadcast_to(array[:1], (2, array.shape[1])),
        read_only,
    ],
    torch.Tensor: [lambda tensor: tensor[:1], torch.t, torch.clone],
    pd.DataFrame: [lambda frame: frame.rename(columns=str.upper), lambda frame: frame[:1]],
}
HOLDERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    *(
        lambda a, b, cls=cls: cls(a=a, b=b)
        for cls in (dict, collections.OrderedDict, SimpleNamespace, Net, Renaming, Table)
    ),
]


def generate(seed):
    """Some arrays and their views, in holders that share parts and have cycles."""
    rng = random.Random(seed)
    leaves = [rng.choice(ROOTS)() for _ in range(3)]
    for _ in range(6):
        leaf = rng.choice(leaves)
        leaves.append(rng.choice(DERIVED[type(leaf)])(leaf))
    holders = []
    for _ in range(8):
        holders.append(rng.choice(HOLDERS)(*rng.choices(leaves + holders, k=2)))
    for holder in holders:
        if type(holder) is not tuple and rng.random() < 0.3:
            parts_of(holder)[0 if type(holder) is list else "a"] = rng.choice(holders)
    return holders[-4:]


def parts_of(holder):
    return holder if isinstance(holder, list | tuple | dict) else vars(holder)


def survey(root):
    """The shape of a graph, in which each object has a number, and its arrays in that order."""
    objects, numbers, shape = [root], {id(root): 0}, []
    for obj in objects:
        parts = {} if type(obj) in DERIVED else parts_of(obj)
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            if id(part) not in numbers:
                numbers[id(part)] = len(objects)
                objects.append(part)
            shape.append((numbers[id(obj)], key, type(part), numbers[id(part)]))
    return shape, [obj for obj in objects if type(obj) in DERIVED]


def values(leaves):
    return [(np.asarray(leaf).dtype, np.asarray(leaf).tolist()) for leaf in leaves]


def reach(leaves, number):
    """The values of all the arrays after a write to one, or None if it refuses the write."""
    leaf = leaves[number]
    if type(leaf) is np.ndarray and not leaf.flags.writeable:
        return None
    cells = leaf.iloc if type(leaf) is pd.DataFrame else leaf
    before, cells[0, 0] = copy.deepcopy(cells[0, 0]), -1
    after, cells[0, 0] = values(leaves), before
    return after


def converted(data, folder):
    gpupickle.convert(io.BytesIO(data), folder / "new.pkl", force=True)
    return gpupickle.load(folder / "new.pkl")


ROUTES = {
    "dump": lambda obj, _: gpupickle.loads(gpupickle.dumps(obj)),
    "opened by pickle": lambda obj, _: pickle.loads(gpupickle.dumps(obj)),
    "compressed": lambda obj, _: gpupickle.loads(gpupickle.dumps(obj, compress=1)),
    "converted": lambda obj, folder: converted(gpupickle.dumps(obj), folder),
    "protocol 2": lambda obj, _: pickle.loads(gpupickle.dumps(obj, 2)),
    "protocol 4": lambda obj, _: gpupickle.loads(gpupickle.dumps(obj, 4)),
    "pickle file": lambda obj, _: gpupickle.loads(pickle.dumps(obj)),
    "torch file": lambda obj, _: gpupickle.loads(torch_saved(obj)),
    "mixin": lambda obj, _: pickle.loads(pickle.dumps(Net(obj=obj))).obj,
}


def by_pickle_alone(obj, monkeypatch):
    with monkeypatch.context() as patch:
        for method in "__reduce_ex__", "__setstate__":
            patch.delattr(gpupickle.PortableNet, method)
        patch.setattr(gpupickle.PortableNet, "__getstate__", lambda net: dict(vars(net)))
        return pickle.loads(pickle.dumps(obj, 4))


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_gives_what_pickle_gives(route, tmp_path, monkeypatch):
    for seed in range(60):
        shape, expected = survey(by_pickle_alone(generate(seed), monkeypatch))
        found_shape, found = survey(ROUTES[route](generate(seed), tmp_path))
        assert found_shape == shape, seed
        assert values(found) == values(expected), seed
        _, live = survey(generate(seed))
        for number in range(len(found)):
            got, *allowed = (reach(each, number) for each in (found, expected, live))
            if route == "protocol 4" and None not in (got, *allowed):
                # A view that only a `__getstate__` gives may be a copy beside others that are tied.
                assert all(one in others for one, *others in zip(got, *allowed, strict=True)), seed
            else:
                assert got in allowed, seed
