"""Archives of several files, and files of several objects."""

import io
import pickle
import zipfile

import numpy as np
import pytest
import torch

import gpupickle
from tests.support.savers import torch_saved


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def test_two_snapshots_of_an_unchanged_layer_are_independent():
    data = pickle.dumps(model := torch.nn.Linear(2, 2))
    loaded = gpupickle.loads(zipped({"best.pkl": data, "last.pkl": data}))
    loaded["last.pkl"].weight.data.add_(1)
    assert loaded["best.pkl"].weight.equal(model.weight)
    arrays = gpupickle.weights(io.BytesIO(data + data))
    assert not np.shares_memory(arrays["0.weight"], arrays["1.weight"])


@pytest.mark.parametrize(
    "note", ["N.B. trained on x", "x^2 + y", 'see the ":serialized:" key', "BZh", "(t.b.d.) é"]
)
def test_a_note_beside_a_model_stays_text(note):
    members = {"text": pickle.dumps({"a": 1}, 0), "number": pickle.dumps(1, 0), "notes": note}
    assert gpupickle.loads(zipped(members)) == {"text": {"a": 1}, "number": 1, "notes": note}


def test_empty_tensors_that_share_a_storage_keep_their_dtypes():
    empty = torch.empty(0)
    loaded = gpupickle.loads(torch_saved([empty, empty.view(torch.int32)]))
    assert [tensor.dtype for tensor in loaded] == [torch.float32, torch.int32]
