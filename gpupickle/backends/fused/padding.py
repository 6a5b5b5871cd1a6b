"""flash-attn's functions that take the padding out of a batch, and put it back."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from gpupickle.redirecting.probes import callers_instruction


def index_first_axis(values: Any, indices: Any) -> Any:
    return values[indices]


def index_put_first_axis(values: Any, indices: Any, first_axis_dim: int) -> Any:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def pad_input(hidden_states: Any, indices: Any, batch: int, seqlen: int) -> Any:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, -1))


def unpad_input(hidden_states: Any, attention_mask: Any, unused_mask: Any = None) -> Any:
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    used = attention_mask.sum(-1, dtype=torch.int32)
    return _Results((*_unpadded(hidden_states, kept, kept.sum(-1)), used))


def unpad_input_for_concatenated_sequences(
    hidden_states: Any, attention_mask_in_length: Any
) -> Any:
    """Each row of the mask has the lengths of the sequences in that row, and then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpadded(hidden_states, kept, lengths[lengths != 0])


def _unpadded(hidden_states: Any, kept: Any, lengths: Any) -> tuple[Any, Any, Any, int]:
    indices = kept.flatten().nonzero()[:, 0]
    ends = functional.pad(lengths.cumsum(0), (1, 0)).int()
    return hidden_states.flatten(0, 1)[indices], indices, ends, int(lengths.max())


class _Results(tuple[Any, ...]):
    """Five results, or four for code that unpacks four: the fifth came with flash-attn 2.7."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self[: 4 if callers_instruction() == ("UNPACK_SEQUENCE", 4) else 5])
