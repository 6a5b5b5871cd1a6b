"""`set_weights` with checkpoints as training leaves them, and models as large ones are built."""

import gzip
import io
import pickle
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import gpupickle
from tests.support.checkpoints import X, damage, listed, net, peak_of, training_checkpoint
from tests.support.savers import torch_saved


def saved(obj):
    return io.BytesIO(torch_saved(obj))


def prefixed(prefix, model):
    return {f"{prefix}.{name}": tensor for name, tensor in model.state_dict().items()}


LAYOUTS = {
    "training": lambda: training_checkpoint(net()),
    "Lightning": lambda: {"state_dict": prefixed("net", net()) | {"loss.weight": torch.ones(2)}},
    "parallel": lambda: {"model": prefixed("module", net()), "step": torch.ones(1)},
    "DeepSpeed": lambda: {"module": net().state_dict(), "step": torch.ones(1)},
    "whole": lambda: {"generator": net(), "critic": nn.Sequential(nn.Linear(4, 1))},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_one_part_that_fits_is_found(layout):
    assert gpupickle.set_weights(model := net(1), saved(layout())) == []
    assert model(X).equal(net()(X))


def test_a_checkpoint_from_a_gpu_fills_a_model_here(one_gpu):
    data = one_gpu(lambda: torch_saved({"epoch": 3, "state_dict": net().cuda().state_dict()}))
    gpupickle.set_weights(model := net(1), io.BytesIO(data))
    assert model(X).equal(net()(X))


def test_several_parts_that_fit_are_listed_and_a_key_chooses():
    both = {**training_checkpoint(net(2)), "ema": net().state_dict()}
    with pytest.raises(ValueError, match=r"key=: 'state_dict', 'ema'$"):
        gpupickle.set_weights(model := net(1), saved(both))
    with pytest.warns(gpupickle.GPUPickleWarning, match="set nothing"):
        gpupickle.set_weights(model, saved(both), strict=False)
    assert model(X).equal(net(1)(X))
    with gpupickle.open_weights(saved(both)) as opened:
        gpupickle.set_weights(model, opened, key="ema")
    assert model(X).equal(net()(X))


def test_a_checkpoint_of_another_model_gets_a_short_error():
    other = training_checkpoint(nn.Sequential(*(nn.Linear(4, 4) for _ in range(100))))
    with pytest.raises(ValueError, match=r"'optimizer' \(600 arrays\), 'state_dict' \(200") as info:
        gpupickle.set_weights(nn.LSTM(2, 2), saved(other))
    assert len(str(info.value).splitlines()) == 2


def test_a_new_head_is_skipped_within_the_part_that_fits_best():
    model = net(1)
    model[2] = nn.Linear(4, 9)
    with pytest.raises(ValueError, match=r"key 'state_dict',\n  2.weight: has shape"):
        gpupickle.set_weights(model, saved(training_checkpoint(net())))
    skipped = gpupickle.set_weights(model, saved(training_checkpoint(net())), strict=False)
    assert skipped == ["2.weight", "2.bias"]
    assert model[0].weight.equal(net()[0].weight)


def tied(seed=0):
    model = net(seed)
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("absent", ["0.weight", "2.weight"])
def test_a_tied_weight_needs_only_one_of_its_names(absent):
    state = tied().state_dict()
    del state[absent]
    assert gpupickle.set_weights(model := tied(1), io.BytesIO(safetensors.torch.save(state))) == []
    assert model(X).equal(tied()(X))


def test_two_values_for_a_tied_weight_are_refused():
    with pytest.raises(ValueError, match=r"2.weight: differs from 0.weight"):
        gpupickle.set_weights(tied(), saved(net().state_dict()))


def test_a_model_on_the_meta_device_is_filled_with_its_ties_and_dtype():
    with torch.device("meta"):
        model = tied().double()
    model[0].bias.requires_grad = False
    gpupickle.set_weights(model, saved(tied().state_dict()))
    assert model[2].weight is model[0].weight
    assert [p.requires_grad for p in model[0].parameters()] == [True, False]
    assert model(X.double()).equal(tied().double()(X.double()))


def test_a_recurrent_layer_on_the_meta_device_uses_its_new_weights():
    source = nn.LSTM(4, 3)
    gpupickle.set_weights(model := nn.LSTM(4, 3, device="meta"), saved(source.state_dict()))
    assert model(X)[0].equal(source(X)[0])


class Rotary(nn.Linear):
    """Has a buffer and an attribute that no state dict holds."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("angles", torch.arange(4.0), persistent=False)
        self.shift = torch.full((4,), 2.0)

    def forward(self, x):
        return super().forward(x) * self.angles + self.shift


class Resetting(Rotary):
    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "shift"):
            self.angles.copy_(torch.arange(4))
            self.shift = torch.full((4,), 2.0)


class HalfResetting(Resetting):
    def reset_parameters(self):
        if hasattr(self, "shift"):
            self.angles[:2] = 0
            self.shift.normal_()


def on_meta(make):
    with torch.device("meta"):
        return nn.Sequential(make())


@pytest.mark.parametrize("make", [Rotary, HalfResetting])
def test_what_would_stay_on_the_meta_device_is_refused(make):
    model, source = on_meta(make), nn.Sequential(Rotary())
    with pytest.raises(ValueError, match=r"0.angles: is on the meta.*\n  0.shift: is on the meta"):
        gpupickle.set_weights(model, saved(source.state_dict()))
    assert model[0].weight.is_meta
    with pytest.warns(gpupickle.GPUPickleWarning, match="still has '0.angles', '0.shift'"):
        skipped = gpupickle.set_weights(model, source.state_dict(), strict=False)
    assert skipped == ["0.angles", "0.shift"]


@pytest.mark.parametrize("offer", [saved, nn.DataParallel, lambda model: saved({"model": model})])
def test_a_whole_model_gives_what_is_no_weight_too(offer):
    source = nn.Sequential(Rotary())
    assert gpupickle.set_weights(model := on_meta(Rotary), offer(source)) == []
    assert model(X).equal(source(X))


def test_a_modules_own_initializer_makes_what_is_no_weight():
    source = nn.Sequential(Resetting())
    assert gpupickle.set_weights(model := on_meta(Resetting), saved(source.state_dict())) == []
    assert model(X).equal(source(X))


def test_an_initializer_does_not_touch_the_weights_that_are_real():
    model = on_meta(Resetting)
    model[0].bias = nn.Parameter(torch.ones(4))
    with pytest.raises(ValueError, match=r"0.bias: missing"):
        gpupickle.set_weights(model, {"0.weight": np.eye(4)})
    assert model[0].bias.tolist() == [1] * 4


def test_a_weight_that_a_hook_makes_needs_no_values():
    def make():
        return nn.utils.spectral_norm(nn.Linear(4, 4)).eval()

    source = nn.Sequential(make())
    gpupickle.set_weights(model := on_meta(make), source.state_dict())
    assert model(X).equal(source(X))


def test_lazy_modules_take_their_shapes_from_the_checkpoint():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(4)).eval()
    gpupickle.set_weights(model, saved(training_checkpoint(net())))
    assert model(X).equal(net()(X))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
@pytest.mark.parametrize("save", [torch.save, gpupickle.dump])
def test_a_damaged_file_is_refused_before_anything_is_set(tmp_path, save, dtype):
    state = {"a": torch.arange(6e5).sin(), "b": torch.arange(6e5).cos()}
    save(state, path := tmp_path / "file")
    damage(path, state["b"][-100:])
    model = {name: torch.zeros_like(x, dtype=dtype) for name, x in state.items()}
    with pytest.raises(gpupickle.DamagedFileError, match="array 'b' fails"):
        gpupickle.set_weights(model, path)
    assert not any(x.any() for x in model.values())


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "a.safetensors.gz"])
def test_damage_to_other_formats_is_refused_before_anything_is_set(tmp_path, name):
    state = {key: np.random.default_rng(0).random(50_000) for key in "ab"}
    path, options = (
        tmp_path / name.removesuffix(".gz"),
        {} if "gz" in name else {"compress": "gzip"},
    )
    gpupickle.convert(saved(state), path, **options)
    data = bytearray(path.read_bytes() if options else gzip.compress(path.read_bytes()))
    data[-20_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(gpupickle.DamagedFileError):
        gpupickle.set_weights(model := {key: np.zeros(50_000) for key in "ab"}, path)
    assert not model["a"].any()


def test_looking_for_damage_keeps_no_array(tmp_path):
    model = {name: np.zeros(1 << 20) for name in "abcd"}
    gpupickle.dump({name: x + 1 for name, x in model.items()}, path := tmp_path / "file")
    assert peak_of(lambda: gpupickle.set_weights(model, path)) < 2 * model["a"].nbytes
    assert all(x.all() for x in model.values())


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("old", "new"), [(1, np.nan), (1, 0.5), (1, 1e30), (1.0, 1j), (True, 2), (np.int8(1), 300)]
)
def test_a_cast_that_would_change_the_values_is_refused(make, old, new):
    model = {"first": make([1.0]), "w": make([old])}
    with pytest.raises(ValueError, match=r"w: holds .* cannot hold"):
        gpupickle.set_weights(model, {"first": np.zeros(1), "w": np.array([new])})
    assert model["first"].tolist() == [1]


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_a_cast_that_keeps_the_values_is_made(make):
    model = {"count": make([1]), "w": make([1.0]), "half": make(np.ones(1, "f2"))}
    gpupickle.set_weights(
        model, {"count": np.array([7.0]), "w": np.array([2 + 0j]), "half": X[0, :1]}
    )
    assert listed(model) == {"count": [7], "w": [2], "half": [-1]}


Pair = namedtuple("Pair", "size w")


@dataclass(frozen=True, slots=True)
class Slotted:
    size: int
    w: object


MODELS = {
    "compiled": lambda: torch.compile(net(), backend="eager"),
    "with a compiled part": lambda: nn.Sequential(torch.compile(net(), backend="eager")),
    "traced": lambda: torch.fx.symbolic_trace(net()),
    "named tuple": lambda: {"layer": Pair(2, np.ones(2))},
    "masked": lambda: {"layer": np.ma.array([1.0, 2], mask=[0, 1])},
}


@pytest.mark.parametrize("dumps", [gpupickle.dumps, torch_saved, pickle.dumps])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_an_object_and_its_file_have_the_same_names(make, dumps):
    live = listed(gpupickle.weights(model := make()))
    assert listed(gpupickle.weights(io.BytesIO(dumps(model)))) == live
    if isinstance(model, nn.Module):
        assert list(live) == list(model.state_dict())
    assert gpupickle.set_weights(model, io.BytesIO(dumps(model))) == []


def test_the_file_of_a_compiled_model_fills_a_plain_one():
    gpupickle.set_weights(model := net(1), io.BytesIO(gpupickle.dumps(MODELS["compiled"]())))
    assert model(X).equal(net()(X))


@pytest.mark.parametrize("source", [saved, gpupickle.weights])
def test_a_slotted_dataclass_takes_its_fields_by_name_or_by_their_place_in_a_file(source):
    model = {"layer": Slotted(2, np.zeros(2))}
    assert gpupickle.set_weights(model, source({"layer": Slotted(2, np.ones(2))})) == []
    assert listed(gpupickle.weights(model)) == {"layer.w": [1, 1]}


def test_a_masked_array_keeps_its_mask_if_the_weights_have_none():
    gpupickle.set_weights(model := MODELS["masked"](), {"layer": np.array([3.0, 4])})
    assert model["layer"].tolist() == [3, None]


def test_progress_is_shown(capsys):
    gpupickle.set_weights({"w": np.zeros(2)}, saved({"w": np.ones(2)}), progress=True)
    assert "16/16 bytes" in capsys.readouterr().err


def test_a_masked_array_gets_its_mask():
    gpupickle.set_weights(model := {"layer": np.ma.zeros(2)}, saved(MODELS["masked"]()))
    assert model["layer"].tolist() == [1, None]


def test_every_array_of_a_deep_chain_has_a_name_and_is_set():
    def chain(values):
        node = None
        for value in values:
            node = {"w": np.full(1, value), "next": node}
        return node

    gpupickle.set_weights(
        model := chain([0] * 3000), io.BytesIO(gpupickle.dumps(chain(range(3000))))
    )
    assert [w.item() for w in gpupickle.weights(model).values()] == list(range(3000))[::-1]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1e5, torch.float16),
        (-100_000, torch.float16),
        (1e5 + 0j, torch.float16),
        (torch.finfo(torch.float32).min, torch.bfloat16),
        (1e300j, torch.complex64),
        (500.0, torch.float8_e4m3fn),
        (np.inf, torch.float8_e4m3fn),
    ],
)
def test_a_value_that_is_too_large_for_the_model_is_refused(value, dtype):
    model = {"first": torch.ones(1), "w": torch.ones(2).to(dtype)}
    with pytest.raises(ValueError, match="w: holds values that are too large"):
        gpupickle.set_weights(model, {"first": np.zeros(1), "w": np.array([0, value])})
    assert model["first"].tolist() == [1]


def test_values_that_only_round_are_set():
    values = np.array([65519, -np.inf, np.nan], "f4")
    gpupickle.set_weights(model := {"w": torch.ones(3).half()}, {"w": values})
    np.testing.assert_array_equal(model["w"], [65504, -np.inf, np.nan])
