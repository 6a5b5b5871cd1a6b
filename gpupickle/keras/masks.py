"""Keep padded steps masked exactly as they were.

Masks travel unseen beside the tensors, and the rules have changed: in Keras 3 the wrappers
drop them, a backwards RNN reverses them, and a merge takes their union, not their intersection.
This follows each mask by the old rules. In Keras 3 the layers that read one are then given it as an
argument. Where that cannot be done and the new rules would differ, the model is refused.
"""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpupickle.keras import stock
from gpupickle.keras.archive import is_standalone
from gpupickle.keras.graph import Call, Graph, Layer, Tensor, refusal

_STEPWISE = re.compile(
    r"Dense|Activation|ActivityRegularization|.*Dropout.*|GaussianNoise|.*ELU|.*ReLU|Softmax"
    r"|(Batch|Layer)Normalization|Rescaling"
)
_MERGES = {"Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"}
_RECURRENT = re.compile(f"{stock.RECURRENT.pattern}|RNN|Bidirectional")
_READS = re.compile(f"{_RECURRENT.pattern}|GlobalAveragePooling1D|(Additive)?Attention")
_ALSO_TAKES = {"BatchNormalization", "Lambda", "TimeDistributed", "Functional", "Sequential"}


class Term(NamedTuple):
    """True where `tensor` differs from `value`, anywhere along its last `reduced` axes."""

    tensor: Tensor
    value: float | None  # None if a layer's own code makes the mask
    reduced: int = 0


@dataclass(frozen=True)
class Mask:
    terms: tuple[Term, ...] = ()  # all must hold
    is_unchanged: bool = True  # whether the new Keras arrives at this mask by itself


def preserve(model: Layer, version: str, keras: int) -> None:
    if model.graph:
        _Tracer(version, keras).model(model, [Mask()] * len(model.graph.inputs))


def repeating(model: Layer) -> list[Layer]:
    """The two-way layers whose padded steps must repeat an output. tf_keras zeroes them."""
    two_way = (layer for layer in model.walk() if layer.kind == "Bidirectional")
    return [x for x in two_way if x.children[0].config.get("zero_output_for_mask", 0) is None]


@dataclass
class _Tracer:
    version: str
    keras: int

    def model(self, model: Layer, given: list[Mask]) -> list[Mask]:
        graph = model.graph
        assert graph is not None
        masks = dict(zip(graph.inputs, given, strict=False))
        calls = graph.calls()
        for call in calls:
            if call.inputs:
                arriving = [masks.get(x, Mask()) for x in call.inputs]
                arriving = self.deliver(model, call, arriving, set(calls))
                leaving = self.layer(call.layer, call, arriving)
                masks.update({Tensor(call, slot): mask for slot, mask in enumerate(leaving)})
        return [masks.get(x, Mask()) for x in graph.outputs]

    def deliver(self, model: Layer, call: Call, masks: list[Mask], local: set[Call]) -> list[Mask]:
        """See to it that a layer gets the masks that it used to."""
        layer, graph = call.layer, model.graph
        assert graph is not None
        if all(mask == Mask() for mask in masks) or "mask" in call.kwargs:
            return masks
        _simplify(layer, self.keras)
        reads = any(x.custom or _READS.fullmatch(x.kind) for x in layer.walk())
        is_list = len(masks) > 1 and not _RECURRENT.fullmatch(layer.kind)
        masks = masks if is_list else masks[:1]
        is_needed = reads and not all(mask.is_unchanged for mask in masks)
        # A mask that Keras 3 adds by itself also moves layers in the order that weights load in.
        takes = (_READS.fullmatch(layer.kind) or layer.kind in _ALSO_TAKES) and not graph.sequential
        terms = [term for mask in masks for term in mask.terms]
        is_possible = (
            self.keras == 3
            and all(mask.terms or mask.is_unchanged for mask in masks)
            and all(term.value is not None and term.tensor.call in local for term in terms)
            and (not graph.sequential or graph.has_input)
        )
        if is_possible and terms and (is_needed or takes):
            model.kind, graph.sequential = "Functional", False
            built = [_build(graph, mask) for mask in masks]
            call.kwargs["mask"] = built if is_list else built[0]
            return [Mask(mask.terms) for mask in masks] if layer.graph else masks
        if is_needed:
            raise refusal(layer, f"would get another mask in Keras {self.keras} than it had")
        return masks

    def layer(self, layer: Layer, call: Call, masks: list[Mask]) -> list[Mask]:
        """The masks of a layer's outputs."""
        kind, mask = layer.kind, masks[0]
        if layer.graph:
            outside = dict(zip(layer.graph.inputs, call.inputs, strict=False))
            return [_moved(inner, outside) for inner in self.model(layer, masks)]
        if layer.custom:
            is_masked = any(x.terms for x in masks)
            return [Mask((Term(Tensor(call), None),) * is_masked)]
        if kind == "Embedding":
            return [Mask((Term(call.inputs[0], 0),) * bool(layer.config.get("mask_zero")))]
        if kind == "Masking":
            return [Mask((Term(call.inputs[0], layer.config["mask_value"], 1),))]
        if kind == "TimeDistributed":
            return [self.distributed(layer, call, mask)]
        if kind in _MERGES:
            return [_merged(layer, call, masks, self.keras)]
        if _RECURRENT.fullmatch(kind):
            config = layer.inner["layer"].config if kind == "Bidirectional" else layer.config
            if mask.terms and self.keras == 3 and (layer.inner or config.get("go_backwards")):
                mask = replace(mask, is_unchanged=False)
            if mask.terms and kind == "Bidirectional" and is_standalone(self.version):
                # Padded steps repeated the last output. Only None stops Keras 3 zeroing them.
                config["zero_output_for_mask"] = None if config.get("return_sequences") else False
            count = 2 if layer.config.get("merge_mode", "") is None else 1
            return [mask] * count if config.get("return_sequences") else []
        if kind == "ReLU" and self.version.endswith("-tf") and mask != Mask():
            return [Mask((), is_unchanged=False)]
        return [mask] if _STEPWISE.fullmatch(kind) or kind.endswith("Attention") else []

    def distributed(self, layer: Layer, call: Call, mask: Mask) -> Mask:
        inner = next(iter(self.layer(layer.inner["layer"], call, [mask])), Mask())
        if self.version < "2.2":  # the layer inside neither got a mask nor gave one
            if mask.terms and any(_READS.fullmatch(x.kind) for x in layer.walk()):
                raise refusal(
                    layer, "hid its mask from the layer inside, which no later Keras does"
                )
            is_same = inner.terms == mask.terms if self.keras == 2 else not mask.terms
            return Mask(mask.terms, mask.is_unchanged and is_same)
        terms = inner.terms or tuple(x._replace(reduced=x.reduced + 1) for x in mask.terms)
        return Mask(terms, mask.is_unchanged and (self.keras == 2 or not terms))


def _simplify(layer: Layer, keras: int) -> None:
    """Swap a masked layer for an equal one that passes its mask on, and does not apply it."""
    inner = layer.core
    is_last_axis = inner.config.get("axis", -1) == -1 and not inner.config.get("shared_axes")
    if inner.kind == "Softmax":
        if not is_last_axis:
            raise refusal(inner, "ignored its mask, which no later Keras does")
        del inner.config["axis"]
        inner.kind, inner.config["activation"] = "Activation", "softmax"
    if keras == 3 and inner.kind in ("Dense", "Activation", "Dropout") and not inner.custom:
        layer.kind, layer.config, layer.inner = inner.kind, inner.config, {}


def _merged(layer: Layer, call: Call, masks: list[Mask], keras: int) -> Mask:
    terms = tuple(dict.fromkeys(term for mask in masks for term in mask.terms))
    if terms and layer.config.get("axis") == 1:  # the masks are joined end to end
        return Mask((Term(Tensor(call), None),), all(mask.is_unchanged for mask in masks))
    return Mask(terms, all(x.is_unchanged and (keras == 2 or x.terms == terms) for x in masks))


def _moved(mask: Mask, outside: dict[Tensor, Tensor]) -> Mask:
    """Restate a nested model's mask in terms of what the model was called with."""
    terms = (term._replace(tensor=outside.get(term.tensor, term.tensor)) for term in mask.terms)
    return replace(mask, terms=tuple(terms))


def _build(graph: Graph, mask: Mask) -> Tensor | None:
    whole = None
    for term in mask.terms:
        part = graph.operate("NotEqual", "mask", {"x1": term.tensor, "x2": term.value})
        for _ in range(term.reduced):
            part = graph.operate("Any", "mask", {"x": part}, axis=-1)
        whole = graph.operate("LogicalAnd", "mask", {"x1": whole, "x2": part}) if whole else part
    return whole
