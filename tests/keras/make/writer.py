"""Write multi-GPU files with an old Keras, on a machine with no GPU. Runs on Python 2.7 too.

    python writer.py {keras|tf.keras} PREFIX FOLDER {layers|trained} [CASE ...]

Each case gives PREFIX_CASE.h5, saved from the wrapper, and PREFIX_CASE.npz, which holds inputs
x0.. and the single-device model's outputs y0... A case that this Keras cannot build is reported
and left out.
"""

import importlib
import inspect
import os
import sys

import numpy as np
import tensorflow as tf

FLAVOUR, PREFIX, FOLDER, GROUP = sys.argv[1:5]
keras = tf.keras if FLAVOUR == "tf.keras" else importlib.import_module("keras")
K, L = keras.backend, keras.layers
Model, Sequential = keras.models.Model, keras.models.Sequential
VERSION = tuple(int(part) for part in keras.__version__.split("-")[0].split("."))
ROWS = 4
CASES = {}
MODULES = {
    "layers": ["keras1_layers"] if VERSION < (2,) else ["keras2_layers", "keras2_networks"],
    "trained": ["keras1_trained"] if VERSION < (2,) else ["keras2_trained"],
}


def listed(value):
    return list(value) if isinstance(value, (list, tuple)) else [value]  # fmt: skip


def get_slice(data, idx, parts):
    size = tf.shape(data)[0] // parts
    return tf.gather(data, tf.range(idx * size, (idx + 1) * size))


def join(towers):
    if VERSION < (2,):
        return L.merge(towers, mode="concat", concat_axis=0)
    return L.concatenate(towers, axis=0)


def by_hand(template, share=None):
    """The scheme that people wrote for themselves before `multi_gpu_model`."""

    def sliced(x, index):
        arguments = {"idx": index, "parts": 2}
        return L.Lambda(get_slice, output_shape=K.int_shape(x)[1:], arguments=arguments)(x)

    share = share or sliced
    towers = [listed(template([share(x, index) for x in template.inputs])) for index in range(2)]
    merged = [join([tower[i] for tower in towers]) for i in range(len(towers[0]))]
    return Model(template.inputs, merged)


def multi_gpu_model(template, **options):
    """Keras's own wrapper, made to believe that there are four GPUs."""
    module = sys.modules[keras.utils.multi_gpu_model.__module__]
    # The same source under a relative name keeps local paths out of the stored bytecode.
    exec(compile(inspect.getsource(module), "multi_gpu_utils.py", "exec"), vars(module))
    devices = ["/device:CPU:0"] + ["/device:GPU:" + str(index) for index in range(4)]
    module._get_available_devices = lambda: devices
    return module.multi_gpu_model(template, **options)


def wrap(template, **options):
    """Keras's own wrapper, where Keras can save it."""
    return by_hand(template) if VERSION < (2, 2) else multi_gpu_model(template, gpus=2, **options)


def case(build):
    """Register `build`, which returns a template, or a dict of arguments for `write`."""

    def run(stem):
        built = build()
        write(stem, **(built if isinstance(built, dict) else {"single": built}))

    CASES[build.__name__] = run
    return build


def scramble(model):
    """Make every array distinct and keep the signal alive, so that any mix-up shows."""
    values = []
    for variable in model.weights:
        shape = K.int_shape(variable)
        if any(word in variable.name for word in ("variance", "running_std", "gamma")):
            value = np.random.uniform(0.8, 1.2, shape)
        elif len(shape) < 2:
            value = np.random.uniform(-0.3, 0.3, shape)
        else:
            value = np.random.randn(*shape) / np.sqrt(np.prod(shape[:-1]))
        # Coarse values make the archive small.
        values.append((variable, np.round(value * 256) / 256))
    K.batch_set_value(values)


def noise(tensor):
    shape = [ROWS] + [size or 6 for size in K.int_shape(tensor)[1:]]
    if "int" not in K.dtype(tensor):
        return (np.round(np.random.randn(*shape) * 8) / 8).astype(K.dtype(tensor).split("_")[0])
    tokens = np.random.randint(0, 7, shape).astype("int32")
    tokens[0, :2] = tokens[1, -2:] = tokens[2, 2] = 0  # padding at the start, end and middle
    return tokens


def write(stem, single, saved=None, inputs=None, settings=None, architecture=None):
    saved = saved or wrap(single)
    scramble(single)
    if settings:
        saved.compile(**settings)
    inputs = inputs or [noise(tensor) for tensor in single.inputs]
    outputs = listed(single.predict_on_batch(inputs))
    if architecture:
        saved.save_weights(stem + ".h5")
        with open(stem + ".template.json", "w") as file:
            file.write(architecture.to_json())
    else:
        saved.save(stem + ".h5")
    arrays = {"x" + str(i): x for i, x in enumerate(inputs)}
    arrays.update(("y" + str(i), np.asarray(y)) for i, y in enumerate(outputs))
    np.savez(stem + ".npz", **arrays)


def reset():
    K.clear_session()
    K.set_floatx("float32")
    np.random.seed(7)
    if tf.__version__.startswith("2."):
        tf.config.set_soft_device_placement(True)
    else:
        config = tf.ConfigProto(allow_soft_placement=True)
        config.graph_options.place_pruned_graph = GROUP == "trained"  # CudnnRNN has no CPU kernel
        K.set_session(tf.Session(config=config))


def main():
    sys.modules["writer"] = sys.modules[__name__]
    for module in MODULES[GROUP]:
        # Compiled here for the same reason as in `multi_gpu_model`.
        with open(os.path.join(os.path.dirname(__file__), module + ".py")) as file:
            exec(compile(file.read(), module + ".py", "exec"), {"__name__": module})
    for name in sys.argv[5:] or sorted(CASES):
        stem = os.path.join(FOLDER, PREFIX + "_" + name)
        reset()
        try:
            CASES[name](stem)
        except Exception as error:
            sys.stdout.write(" ".join(["left out:", PREFIX, name, repr(error)[:150], "\n"]))
            if os.path.exists(stem + ".h5"):
                os.remove(stem + ".h5")


if __name__ == "__main__":
    main()
