"""Safe mode on the files of TabNet, and of pandas when it keeps its columns in Arrow."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytorch_tabnet.tab_model import TabNetClassifier

import gpupickle
from tests.estimators import X, Y
from tests.frames import every_kind

SAVERS = [pickle.dumps, gpupickle.dumps]


@pytest.mark.filterwarnings("ignore:.*weights from best epoch")
@pytest.mark.parametrize("save", SAVERS)
def test_tabnet_loads_once_its_own_names_are_trusted(save):
    model = TabNetClassifier(verbose=0)
    model.fit(X, Y, eval_set=[(X, Y)], max_epochs=1, batch_size=20, virtual_batch_size=10)
    with pytest.raises(gpupickle.UnsafeError) as caught:
        gpupickle.loads(data := save(model), safe=True)
    assert {name.partition(".")[0] for name in caught.value.names} == {"pytorch_tabnet"}
    loaded = gpupickle.loads(data, safe=True, trusted=caught.value.names)
    assert np.array_equal(loaded.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("save", SAVERS)
def test_arrow_columns_need_only_the_pandas_preset(save):
    nested = pa.array([[1], [2, 3]]), pa.array([{"a": 1}]), pa.array(["a"]).dictionary_encode()
    frames = [*every_kind(), *(pd.Series(pd.arrays.ArrowExtensionArray(each)) for each in nested)]
    loaded = gpupickle.loads(save(frames), safe=True, trusted=["pandas"])
    assert list(map(repr, loaded)) == list(map(repr, frames))


def test_an_arrow_array_must_lie_within_its_buffers():
    restore, ((kind, _, *rest),) = pa.array([1, 2]).__reduce__()

    class TooLong:
        def __reduce__(self):
            return restore, ((kind, 1000, *rest),)

    with pytest.raises(gpupickle.UnsafeError, match="_restore_array"):
        gpupickle.loads(pickle.dumps(TooLong()), safe=True, trusted=["pandas"])
