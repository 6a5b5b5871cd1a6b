"""Other libraries' own load functions, inside `portable()`."""

import mlflow.pyfunc
import mlflow.pytorch
import mlflow.sklearn
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular import all as fastai

import gpupickle
from tests import models

FEATURES = models.FEATURES.numpy()


class Net(models.MLP):
    """Remembers its device, as hand-written models do."""

    def on(self, device):
        self.device = device
        return self.to(device)

    def forward(self, x):
        return super().forward(x.to(self.device))


class Estimator:
    def __init__(self, device):
        self.net = Net().on(device)

    def fit(self, x, y):
        return self

    def predict(self, x):
        return self.net(torch.as_tensor(x, dtype=torch.float32)).detach().cpu().numpy()

    def __sklearn_is_fitted__(self):
        return True


class PythonModel(mlflow.pyfunc.PythonModel):
    def __init__(self, device):
        self.estimator = Estimator(device)

    def predict(self, context, model_input, params=None):
        return self.estimator.predict(model_input)


def save_with_mlflow(flavor, path):
    options = {"path": path, "pip_requirements": []}
    if flavor == "sklearn":
        mlflow.sklearn.save_model(Estimator("cuda"), serialization_format="cloudpickle", **options)
    elif flavor == "pytorch":
        mlflow.pytorch.save_model(Net().on("cuda"), serialization_format="pickle", **options)
    else:
        mlflow.pyfunc.save_model(python_model=PythonModel("cuda"), **options)


@pytest.mark.parametrize("flavor", ["sklearn", "pytorch", "pyfunc"])
def test_mlflows_load_model_predicts(one_gpu, tmp_path, flavor):
    one_gpu(save_with_mlflow, flavor, path := str(tmp_path / "model"))
    with gpupickle.portable():
        native, generic = getattr(mlflow, flavor).load_model(path), mlflow.pyfunc.load_model(path)
    found = native(models.FEATURES).detach() if flavor == "pytorch" else native.predict(FEATURES)
    assert np.array_equal(found, Estimator("cpu").predict(FEATURES))
    assert np.array_equal(generic.predict(FEATURES), Estimator("cpu").predict(FEATURES))


TABLE = pd.DataFrame(
    {"a": np.linspace(0, 1, 20), "kind": ["x", "y"] * 10, "label": ["p", "q"] * 10}
)


def learner(folder):
    torch.manual_seed(0)
    columns = {"cat_names": ["kind"], "cont_names": ["a"], "y_names": "label", "valid_idx": [0, 1]}
    loaders = fastai.TabularDataLoaders.from_df(
        TABLE, folder, [fastai.Categorify], bs=4, device="cpu", **columns
    )
    return fastai.tabular_learner(loaders, layers=[4])


@pytest.mark.parametrize("cpu", [True, False])
def test_fastais_load_learner_predicts(one_gpu, tmp_path, cpu):
    def export():
        learn = learner(tmp_path)
        learn.model.cuda()
        learn.dls.to("cuda")
        learn.export()

    one_gpu(export)
    with gpupickle.portable():
        loaded = fastai.load_learner(tmp_path / "export.pkl", cpu=cpu)
    assert loaded.predict(TABLE.iloc[3])[2].equal(learner(tmp_path).predict(TABLE.iloc[3])[2])
