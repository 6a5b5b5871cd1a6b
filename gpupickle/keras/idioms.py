"""Replace the code that the networks of `keras.applications` carry with stock layers."""

from collections.abc import Container

from gpupickle.keras.bytecode import outline
from gpupickle.keras.graph import Call, Graph, Layer

# The instructions of `lambda inputs, scale: inputs[0] + inputs[1] * scale`, which joins each block
# of InceptionResNetV2: up to Python 3.5, and from 3.6 to 3.10.
_SCALED_SUM = {
    bytes.fromhex("7c0000 640100 19 7c0000 640200 19 7c0100 14 17 53"),
    bytes.fromhex("7c00 6401 1900 7c00 6402 1900 7c01 1400 1700 5300"),
}


def replace_known(model: Layer, supplied: Container[str]) -> None:
    """What the user supplies is left to the user."""
    for layer in model.walk() if "relu6" not in supplied else []:
        if layer.kind == "Activation" and layer.config["activation"] == "relu6":  # of MobileNet
            del layer.config["activation"]
            layer.kind, layer.config["max_value"] = "ReLU", 6.0
    for graph in model.graphs():
        sums = [x for x in graph.calls() if x.layer.name not in supplied and _is_scaled_sum(x)]
        for call in sums:
            _scale_second_input(graph, call)
        for call in sums:
            kept = call.layer.config.keys() & {"trainable", "dtype"}
            call.layer.kind, call.layer.config = (
                "Add",
                {key: call.layer.config[key] for key in kept},
            )


def _is_scaled_sum(call: Call) -> bool:
    config = call.layer.config
    code = outline(config["function"]) if call.layer.kind == "Lambda" else None
    if code is None or code.instructions not in _SCALED_SUM or code.integers != [0, 1]:
        return False
    arguments = list((config.get("arguments") or {}).values())
    return len(call.inputs) == 2 and [type(argument) for argument in arguments] == [float]


def _scale_second_input(graph: Graph, call: Call) -> None:
    layer = call.layer
    (scale,) = layer.config["arguments"].values()
    options = {"scale": scale, "offset": 0.0, "dtype": layer.config.get("dtype")}
    call.inputs[1] = graph.add("Rescaling", f"{layer.name}_scale", call.inputs[1:], **options)
