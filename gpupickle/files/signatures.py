"""What marks a file as HDF5, or as Keras's. Here, telling that does not import its reader."""

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
KERAS_ATTRIBUTES = {"model_config", "layer_names", "layer_names0"}
KERAS_KEYS = ("_is_group", "keras_version", "model_weights", "optimizer_weights")  # of a pickle
