"""A model as plain data: layers, the calls between them, and their arrays."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpupickle.errors import DamagedFileError, LoadError
from gpupickle.keras.archive import Arrays
from gpupickle.objects.walk import met_and_finished

WRAPPERS = {"Bidirectional", "TimeDistributed", "RNN", "StackedRNNCells"}
_INNER_KEYS = ("layer", "backward_layer", "cell")


@dataclass(eq=False)
class Layer:
    kind: str
    name: str
    config: dict[str, Any]
    graph: "Graph | None" = None  # of a model
    inner: "dict[str, Layer]" = field(default_factory=dict)  # of a wrapper, by config key
    arrays: Arrays = field(default_factory=list)  # a wrapper holds those of the layers inside it
    custom: bool = False
    fixed: int = 0  # how many of a custom layer's last arrays are known not to train
    is_operation: bool = False  # a node of a Keras 3 graph that is not a layer

    @property
    def trainable(self) -> bool:
        return bool(self.config.get("trainable", True))

    @property
    def children(self) -> "list[Layer]":
        return self.graph.layers if self.graph else list(self.inner.values())

    @property
    def core(self) -> "Layer":
        """The layer inside any `TimeDistributed`."""
        return self.inner["layer"].core if self.kind == "TimeDistributed" else self

    def walk(self) -> "Iterator[Layer]":
        yield self
        for child in self.children:
            yield from child.walk()

    def graphs(self) -> "list[Graph]":
        return [layer.graph for layer in self.walk() if layer.graph]

    def leaves(self) -> "list[Layer]":
        """The layers that hold arrays for themselves, if they have any: all but the models."""
        graph = self.core.graph
        return [leaf for layer in graph.layers for leaf in layer.leaves()] if graph else [self]


def refusal(layer: Layer, reason: str) -> LoadError:
    return LoadError(f"the {layer.kind} layer {layer.name!r} {reason}.")


@dataclass(eq=False)
class Call:
    layer: Layer
    inputs: "list[Tensor]"
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def sources(self) -> "list[Tensor]":
        return self.inputs + _tensors([self.kwargs[key] for key in sorted(self.kwargs)])


class Tensor(NamedTuple):
    call: Call
    slot: int = 0


@dataclass(eq=False)
class Graph:
    layers: list[Layer]
    inputs: list[Tensor]
    outputs: list[Tensor]
    sequential: bool = False

    @property
    def has_input(self) -> bool:
        """False for a Sequential that learns its input's shape when first called."""
        config = self.inputs[0].call.layer.config
        return not self.sequential or bool(
            config.get("batch_input_shape", config.get("batch_shape"))
        )

    def calls(self) -> list[Call]:
        """Every call that an input or output involves, each after those that feed it."""
        return list(dict.fromkeys([*(x.call for x in self.inputs), *self._search()[1]]))

    def replace(self, old: Tensor, new: Tensor) -> None:
        """Make everything that reads `old` read `new`, except what `new` is made from."""
        upstream = set(Graph([], [], [new]).calls())
        for call in self.calls():
            if call not in upstream:
                call.inputs = [new if x == old else x for x in call.inputs]
                call.kwargs = map_tensors(call.kwargs, lambda x: new if x == old else x)
        self.outputs = [new if x == old else x for x in self.outputs]
        self.sort()

    def add(self, kind: str, name: str, inputs: list[Tensor], **config: Any) -> Tensor:
        """Call a new layer, under `name` or a variation that is free."""
        taken = {layer.name for layer in self.layers}
        variations = (f"{name}_{number}" if number else name for number in itertools.count())
        self.layers.append(Layer(kind, next(x for x in variations if x not in taken), config))
        return Tensor(Call(self.layers[-1], inputs))

    def operate(self, kind: str, name: str, arguments: dict[str, Any], **config: Any) -> Tensor:
        """Call a new operation of Keras 3."""
        result = self.add(kind, name, [], **config)
        result.call.layer.is_operation, result.call.kwargs = True, arguments
        return result

    def sort(self) -> None:
        """List the layers in use as Keras does, which is the order it reads arrays in.

        That is by falling distance from the outputs, then in the order that a search meets them.
        """
        met, finished = self._search()
        call_depth: Counter[Call] = Counter()
        depth: Counter[Layer] = Counter()
        for call in reversed(finished):
            depth[call.layer] = max(call_depth[call], depth[call.layer])
            for source in call.sources:
                call_depth[source.call] = max(call_depth[source.call], depth[call.layer] + 1)
        layers = dict.fromkeys(call.layer for call in [*met, *(x.call for x in self.inputs)])
        self.layers = sorted(layers, key=lambda layer: -depth[layer])

    def _search(self) -> tuple[list[Call], list[Call]]:
        """Search depth first from the outputs; return the calls as met and as finished."""
        met, finished = met_and_finished((x.call for x in self.outputs), _feeding)
        places = {call: place for place, call in enumerate(finished)}
        for call in finished:
            if any(places[source] >= places[call] for source in _feeding(call)):
                raise DamagedFileError(f"the Keras layer {call.layer.name!r} feeds itself.")
        return met, finished


def _feeding(call: Call) -> list[Call]:
    return [source.call for source in call.sources]


def map_tensors(value: Any, function: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [map_tensors(item, function) for item in value]
    if isinstance(value, dict):
        return {key: map_tensors(item, function) for key, item in value.items()}
    return value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(value, found.append)
    return found


def parse(stored: Mapping[str, Any], wired: bool = True) -> Layer:
    """Read a stored config. `wired=False` reads the layers alone, which any Keras lists alike."""
    kind, config = stored["class_name"], _plain(stored["config"])
    config = {"layers": config} if isinstance(config, list) else dict(config)
    name = config.pop("name", None)
    layer = Layer(kind, stored.get("name") or name or kind.lower(), config)
    entries = config.get("layers")
    is_list = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
    # A subclass records its own name, so a model is known by its config.
    if is_list and kind != "Merge" and ("output_layers" in config or set(config) <= _SEQUENTIAL):
        layer.graph = _graph(config, wired)
        layer.kind = "Sequential" if layer.graph.sequential else "Functional"
        layer.config = {key: config[key] for key in config.keys() & _SEQUENTIAL - {"layers"}}
    elif kind == "StackedRNNCells":
        layer.inner = {str(i): parse(cell) for i, cell in enumerate(config.pop("cells"))}
    elif kind in WRAPPERS:
        layer.inner = {key: parse(config.pop(key), wired) for key in _INNER_KEYS if config.get(key)}
    return layer


_SEQUENTIAL = {"layers", "build_input_shape", "trainable", "dtype"}


def _plain(config: Any) -> Any:
    """Turn the tuples that tf.keras tags back into lists."""
    if not isinstance(config, dict):
        return config
    if config.get("class_name") == "__tuple__":
        return [_plain(item) for item in config["items"]]
    return {key: _plain(value) for key, value in config.items()}


def _graph(config: Mapping[str, Any], wired: bool) -> Graph:
    layers = [parse(entry, wired) for entry in config["layers"]]
    if not wired:
        return Graph(layers, [], [], sequential="output_layers" not in config)
    return _functional(config, layers) if "output_layers" in config else _sequential(layers)


def _sequential(layers: list[Layer]) -> Graph:
    """Chain the layers after an input, whose shape is None if the model was built on first use."""
    first = layers[0]
    if first.kind == "Merge" and "layers" in first.config:
        graph = _branches(first)
    else:
        start = first if first.kind == "InputLayer" else _implied_input(first)
        graph = Graph([start], [Tensor(Call(start, []))], [], sequential=True)
        graph.outputs = list(graph.inputs)
    for layer in layers:
        if layer.kind != "InputLayer":
            graph.layers.append(layer)
            graph.outputs = [Tensor(Call(layer, graph.outputs))]
    return graph


def _implied_input(first: Layer) -> Layer:
    source = first.graph.inputs[0].call.layer if first.graph else first
    shape = source.config.get("batch_input_shape")
    dtype = source.config.get("input_dtype") or source.config.get("dtype")
    return Layer("InputLayer", f"{first.name}_input", {"batch_input_shape": shape, "dtype": dtype})


def _branches(merge: Layer) -> Graph:
    """Lay out the models that a Sequential once could start from, and that its file lists flat."""
    graph = Graph([], [], [])
    for entry in merge.config.pop("layers"):
        branch = parse(entry).graph
        if branch is None:
            raise DamagedFileError(f"a branch of the Keras layer {merge.name!r} is not a model.")
        graph.layers += branch.layers
        graph.inputs += branch.inputs
        graph.outputs += branch.outputs
    return graph


def _functional(config: Mapping[str, Any], layers: list[Layer]) -> Graph:
    nodes = {
        layer.name: e["inbound_nodes"] for layer, e in zip(layers, config["layers"], strict=True)
    }
    calls = {x.name: [Call(x, []) for _ in nodes[x.name] or [None]] for x in layers}

    def is_reference(value: Any) -> bool:
        is_triple = isinstance(value, list) and len(value) in (3, 4) and type(value[1]) is int
        return is_triple and isinstance(value[0], str) and value[0] in calls

    def references(value: Any) -> list[list[Any]]:
        if is_reference(value):
            return [value, *references(value[3:])]
        if isinstance(value, dict):
            value = [value[key] for key in sorted(value)]
        return [x for item in value for x in references(item)] if isinstance(value, list) else []

    # Most nested models count their own construction as call 0, but some do not.
    first: dict[str, int] = {}
    for name, index, *_ in references([list(nodes.values()), config["output_layers"]]):
        first[name] = min(first.get(name, 1), index)

    def resolve(value: Any) -> Any:
        if is_reference(value):
            made = calls[value[0]]
            is_model = made[0].layer.graph is not None
            return Tensor(made[value[1] - (first[value[0]] if is_model else 0)], value[2])
        return [resolve(item) for item in value] if isinstance(value, list) else value

    def flat(value: Any) -> list[Any]:
        if is_reference(value):
            return [value]
        if not isinstance(value, list) or not all(isinstance(item, list) for item in value):
            raise LoadError(f"only lists of tensors can pass between layers, not {value!r:.80}.")
        return [x for item in value for x in flat(item)]

    for name, stored in nodes.items():
        for call, node in zip(calls[name], stored, strict=False):
            call.inputs = resolve(flat(node))
            for source in flat(node):
                given = dict(*source[3:]).items()
                call.kwargs.update({key: resolve(x) for key, x in given if x is not None})
    return Graph(layers, *(resolve(flat(config[key])) for key in ("input_layers", "output_layers")))
