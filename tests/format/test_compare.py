"""How `check` tells rounding from another answer."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from gpupickle.format.compare import Comparison, Tolerance, only_nan, precision_of_model
from gpupickle.replay.outputs import flatten

VALUES = np.linspace(-3, 3, 12).reshape(3, 4)


def compared(expected, found, weights=(), rtol=None, atol=None):
    tolerance = Tolerance(rtol, atol, precision_of_model(weights))
    return Comparison(flatten(expected), flatten(found), tolerance)


@pytest.mark.parametrize(
    ("dtype", "rounding", "change"),
    [
        ("float64", 1e-9, 1e-4),
        ("float32", 2e-3, 2e-2),
        ("float16", 5e-3, 5e-2),
        ("bfloat16", 2e-2, 0.2),
    ],
)
def test_the_tolerance_suits_the_dtype(dtype, rounding, change):
    def output(error):
        return torch.tensor(VALUES * (1 + error)).to(getattr(torch, dtype))

    assert not compared(output(0), output(rounding)).mismatches
    assert compared(output(0), output(change)).mismatches


def test_tf32_arithmetic_passes():
    def rounded(tensor):
        return (tensor.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)

    torch.manual_seed(0)
    exact = rough = torch.randn(16, 256)
    for _ in range(12):
        weight = nn.init.kaiming_normal_(torch.empty(256, 256))
        exact, rough = exact.relu() @ weight, rounded(rough.relu()) @ rounded(weight)
    assert compared(rough, exact).largest["size"] > 1e-3
    assert not compared(rough, exact).mismatches
    assert not compared(rough.softmax(1), exact.softmax(1)).mismatches


def test_an_output_is_no_finer_than_the_weights():
    assert compared(VALUES, VALUES * 1.001, [np.ones(9)]).mismatches
    assert not compared(VALUES, VALUES * 1.001, [np.ones(9, "f4")]).mismatches
    assert not compared(VALUES.tolist(), (VALUES * 1.001).tolist()).mismatches


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        ([2**60], [2**60 + 1]),
        ([1.0, np.nan], [1.0, 0.0]),
        ([1.0, np.inf], [1.0, 1e30]),
        ([1.0, 0.0], [1.0, np.nan]),
        ([-1e9, -1e9, 1.0, 2.0], [-1e9, -1e9, 1.1, 2.0]),
        ([1e-7, 2e-7], [2e-7, 2e-7]),
        ([0.0], [1e-3]),
        (np.ones((2, 1)), np.ones(2)),
        (np.array([True]), np.array([False])),
        (np.array([1], "M8[D]"), np.array([2], "M8[D]")),
        ({"a": 1}, {"a": 1, "b": 2}),
        ("cat", "dog"),
    ],
)
def test_another_answer_is_a_mismatch(expected, found):
    assert not compared(expected, expected).mismatches
    assert compared(expected, found).mismatches


def test_the_largest_difference_is_located_among_those_that_fail():
    changed = VALUES.copy()
    changed[2, 1] += 0.5
    comparison = compared({"a": VALUES, "b": 1e9}, {"a": changed, "b": 1e9 + 1})
    assert comparison.largest["at"] == "output['a'][2, 1]"
    assert comparison.largest["size"] == pytest.approx(0.5)
    assert comparison.mismatches == ["output['a'] differs in 1 of 12 values"]


def test_the_callers_tolerances_take_the_place_of_ours():
    assert not compared(VALUES, VALUES + 0.1, atol=0.2).mismatches
    assert not compared(VALUES, VALUES * 1.1, rtol=0.2).mismatches
    assert compared(VALUES, VALUES + 1e-12, rtol=0, atol=0).mismatches


SCORES = {
    "a row": np.float32,
    "a batch": lambda row: np.float32([[1, 2], row]),
    "tokens": lambda row: torch.tensor([[row]]),
    "a list": list,
    "with NaN and a mask": lambda row: np.float32([np.nan, -np.inf, *row]),
    "a dict": lambda row: dict(zip(["cat", "dog"], row, strict=True)),
    "a frame": lambda row: pd.DataFrame(np.float32([row])),
}


@pytest.mark.parametrize("form", SCORES)
def test_another_top_class_is_a_mismatch_however_close(form):
    recorded, close, other = map(SCORES[form], ([100.4, 100.0], [100.3, 100.1], [100.0, 100.4]))
    assert not compared(recorded, close).mismatches
    assert "another top class in 1 of" in compared(recorded, other).mismatches[0]
    assert not compared(recorded, other, atol=0.5).mismatches


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_only_a_tie_within_the_rounding_may_tip(dtype):
    def tips(steps):
        scores = torch.tensor([1, 1 + steps * torch.finfo(dtype).eps], dtype=dtype)
        return not compared(scores, scores.flip(0)).mismatches

    assert [tips(0), tips(1), tips(4)] == [True, True, False]


def test_nan_is_no_answer():
    nan = np.full((2, 2), np.nan)
    assert only_nan(flatten({"score": float("nan"), "label": 0})) == ["output['score'] is all NaN"]
    assert only_nan(flatten({"logits": nan, "cache": VALUES})) == ["output['logits'] is all NaN"]
    assert only_nan(flatten(pd.DataFrame(nan)))
    assert not only_nan(flatten(pd.DataFrame({"a": [1.0], "b": [np.nan]})))
    assert not only_nan(flatten([np.array([np.nan, 1]), np.empty((0, 2)), "text"]))
