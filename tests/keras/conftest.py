import importlib
import os
import tarfile

import pytest

from tests.support.workers import ROOT

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # which has convolutions with the channels first

import tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    library = importlib.import_module(request.param)
    yield library
    library.backend.clear_session()


@pytest.fixture(scope="session")
def layers(tmp_path_factory):
    """The files that tests/keras/make/all wrote."""
    folder = tmp_path_factory.mktemp("layers")
    with tarfile.open(ROOT / "tests" / "data" / "keras-layers.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
