"""Run in this folder with Python 3.6, NumPy 1.13 and Chainer 1.3.2, 1.24, 2.1, 4.5 and 6.7.

Chainer is the real one, on the CPU. Its pickles are then spelled as they are after `to_gpu(1)`.
"""

import copyreg
import pickle
import sys
import types

import chainer
import chainer.functions as F
import numpy as np

version = __import__("pkg_resources").get_distribution("chainer").version
has_links = version != "1.3.2"
L = chainer.links if has_links else F
np.random.seed(0)
parts = {
    "conv": L.Convolution2D(2, 3, 3, stride=2, pad=1),
    "bn": L.BatchNormalization(3),
    "embed": L.EmbedID(5, 4),
    "fc": L.Linear(27, 4),
}
model = chainer.Chain(**parts) if has_links else chainer.FunctionSet(**parts)
x, ids = np.random.randn(4, 2, 6, 6).astype("f"), np.array([0, 4, 2, 2], "i")


def forward(**mode):
    hidden = F.relu(model.bn(model.conv(chainer.Variable(x)), **mode))
    return (model.fc(hidden) + model.embed(chainer.Variable(ids))).data


for _ in range(20):
    forward()  # to fill the running statistics
if version < "2":
    y = forward(test=True)
else:
    chainer.config.train = False
    y = forward()
np.savez("chainer" + version + ".npz", x=x, ids=ids, y=y)


def array(host):
    pass


array.__module__ = "cupy.core.core"
for name in "cupy", "cupy.core", "cupy.core.core":
    sys.modules[name] = types.SimpleNamespace(array=array)
for link in model.links() if has_links and version < "6" else ():
    vars(link).update(_cpu=False, _device_id=1)

with open("chainer" + version + ".pkl", "wb") as file:
    pickler = pickle._Pickler(file, 2)
    hosts = type("Host", (), {"__reduce__": lambda self: self.array.__reduce__()})

    def on_gpu(values):
        host = hosts()
        host.array = values
        return array, (host,)

    pickler.dispatch_table = dict(copyreg.dispatch_table)
    pickler.dispatch_table[np.ndarray] = on_gpu
    pickler.dump(model)
