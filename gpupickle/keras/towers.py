"""Find multi-GPU towers and put one call in their place.

Towers are N calls of one model. Call k reads the k-th share of the batch from Lambdas, and the
results are joined along the batch axis, in order, and used for nothing else.
"""

from gpupickle.keras.graph import Call, Graph, Layer, Tensor
from gpupickle.keras.usercode import outline

# All that a function needs in order to cut rows out of a batch.
_SLICING_NAMES = {
    *("tf", "tensorflow", "K", "KB", "keras", "backend", "array_ops", "math_ops", "compat", "v1"),
    *("shape", "get_shape", "as_list", "int_shape", "set_shape", "ndim", "len", "reshape"),
    *("slice", "strided_slice", "split", "gather", "range", "arange", "concat", "concatenate"),
    *("cast", "int", "int32", "to_int32", "div", "floordiv", "floor_div", "minimum", "stack"),
    *("pack", "constant", "cond", "equal", "zeros_like", "device", "Ellipsis"),
}
_SLICER_NAMES = {"get_slice", "slice_batch"}


def remove_towers(model: Layer) -> Layer:
    """Return the single-device model. `model` is used up."""
    if model.graph is None:
        model.inner = {key: remove_towers(layer) for key, layer in model.inner.items()}
        return model
    graph = model.graph
    for layer in graph.layers:
        single = remove_towers(layer)
        if single is not layer:  # in place and under the same name, since calls refer to it
            layer.kind, layer.graph = single.kind, single.graph
            layer.config = single.config | ({} if layer.trainable else {"trainable": False})
    # A list, so that every template is tried.
    templates = [x for x in list(graph.layers) if x.graph and _collapse(graph, x)]
    return next((x for x in templates if _hoist(model, graph, x)), model)


def _collapse(graph: Graph, template: Layer) -> bool:
    calls = graph.calls()
    found = False
    for join in calls:
        towers = [x.call for x in join.inputs]
        if not _is_join(join) or any(tower.layer is not template for tower in towers):
            continue
        if join not in graph.calls() or (sources := _sources(towers)) is None:
            continue
        readers = [call for call in calls if any(x.call in towers for x in call.sources)]
        if any(x.call in towers for x in graph.outputs):
            continue
        if all(_is_join(x) and [y.call for y in x.inputs] == towers for x in readers):
            single = Call(template, sources, towers[0].kwargs)
            for reader in readers:
                graph.replace(Tensor(reader), Tensor(single, reader.inputs[0].slot))
            found = True
    return found


def _is_join(call: Call) -> bool:
    is_concatenation = call.layer.kind == "Concatenate" and call.layer.config.get("axis") == 0
    return is_concatenation and len(call.inputs) > 1 and len({x.slot for x in call.inputs}) == 1


def _sources(towers: list[Call]) -> list[Tensor] | None:
    """The whole batches, if tower k reads the k-th share of each."""
    if len({len(tower.inputs) for tower in towers}) > 1:
        return None
    sources = []
    for shares in zip(*(tower.inputs for tower in towers), strict=True):
        slicers = [share.call for share in shares]
        if not all(_is_slicer(call, k, len(towers)) for k, call in enumerate(slicers)):
            return None
        if len({call.inputs[0] for call in slicers}) > 1:
            return None
        sources.append(slicers[0].inputs[0])
    return sources


def _is_slicer(call: Call, index: int, parts: int) -> bool:
    config = call.layer.config
    if call.layer.kind != "Lambda" or len(call.inputs) != 1:
        return False
    arguments = list((config.get("arguments") or {}).values())
    if arguments not in ([index, parts], [parts, index]):
        return False
    given = config.get("output_shape") if config.get("output_shape_type") == "raw" else None
    source = call.inputs[0].call.layer
    whole = source.config.get("batch_input_shape") if source.kind == "InputLayer" else None
    if given and whole and len(given) == len(whole) - 1 and list(given) != whole[1:]:
        return False
    code = outline(config["function"]) if config.get("function_type") == "lambda" else None
    if code is None:
        return config["function"] in list(_SLICER_NAMES)
    reads_batch_size = "shape" in code.names and 0 in code.integers
    splits_rows = "split" in code.names and not any(code.integers)
    is_plain = code.names <= _SLICING_NAMES or code.name in _SLICER_NAMES
    return is_plain and (reads_batch_size or splits_rows)


def _hoist(model: Layer, graph: Graph, template: Layer) -> bool:
    """Prepare the template to stand alone, if the model does nothing but call it."""
    inner, call = template.graph, graph.outputs[0].call
    if inner is None or call.layer is not template or call.inputs != graph.inputs or call.kwargs:
        return False
    if graph.outputs != [Tensor(call, slot) for slot in range(len(inner.outputs))]:
        return False
    for outside, inside in zip(graph.inputs, inner.inputs, strict=True):
        if inside.call.layer.config.get("batch_input_shape") is None:
            inside.call.layer.config = outside.call.layer.config
    if not model.trainable:
        template.config["trainable"] = False
    return True
