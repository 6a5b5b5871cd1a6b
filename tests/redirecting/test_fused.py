"""Code and files that use flash-attn, xformers or apex work where those are absent."""

import copy
import functools
import importlib
import importlib.metadata
import importlib.util
import pickle
import subprocess
import sys
import textwrap

import cloudpickle
import dill
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import gpupickle
from gpupickle import DeviceError, MissingCodeError, UnsafeError, redirect
from tests.redirecting import fused
from tests.support.docs import examples
from tests.support.savers import joblib_saved, torch_saved
from tests.support.workers import Worker, launcher

SAVERS = {
    "dump": gpupickle.dumps,
    "protocol 4": functools.partial(gpupickle.dumps, protocol=4),
    "pickle": pickle.dumps,
    "cloudpickle": cloudpickle.dumps,
    "dill": dill.dumps,
    "joblib": joblib_saved,
    "torch.save": torch_saved,
}


@pytest.mark.parametrize("name", fused.CASES)
def test_a_plain_form_agrees_with_the_naive_formula(no_gpu, name):
    no_gpu(lambda: redirect()(fused.agree)(name))


def test_the_names_of_version_1_begin_the_causal_mask_at_the_first_key(no_gpu):
    @redirect()
    def run():
        from flash_attn.bert_padding import unpad_input
        from flash_attn.flash_attention import FlashMHA
        from flash_attn.flash_attn_interface import flash_attn_unpadded_kvpacked_func as attend

        q, kv = torch.randn(2, 2, 8), torch.randn(4, 2, 2, 8)
        found = attend(q, kv, fused.ends([2]), fused.ends([4]), 2, 4, 0.0, causal=True)
        torch.testing.assert_close(found, fused.as_xformers(q, *kv.unbind(1), fused.top()).float())

        layer, x, mask = FlashMHA(16, 2), torch.randn(1, 3, 16), torch.tensor([[True, True, False]])
        context = fused.naive(*layer.Wqkv(x[0, :2]).view(2, 3, 2, 8).unbind(1)).float()
        torch.testing.assert_close(layer(x, mask)[0][0, :2], layer.out_proj(context.flatten(1)))
        _, _, _, longest = unpad_input(x, mask)
        assert longest == 2

    no_gpu(lambda: run())


def test_a_norm_can_be_scripted_and_amp_trains_in_full_precision(no_gpu):
    def run():
        with redirect():
            from apex import amp, normalization, optimizers

        for cls in normalization.FusedLayerNorm, normalization.FusedRMSNorm:
            layer, x = cls(8), torch.randn(8)
            torch.testing.assert_close(torch.jit.script(layer)(x), layer(x))
        optimizer = optimizers.FusedSGD(layer.parameters(), lr=1)
        layer, optimizer = amp.initialize(layer, optimizer, opt_level="O2", loss_scale=128)
        with amp.scale_loss((out := layer(x)).sum(), optimizer) as loss:
            loss.backward()
        optimizer.step()
        torch.testing.assert_close(next(amp.master_params(optimizer)), 1 - out)

    no_gpu(run)


@pytest.mark.parametrize(
    ("options", "skips"),
    [({}, True), ({"loss_scale": 8}, False), ({"opt_level": "O0"}, False)],
)
def test_amp_skips_a_step_that_is_not_finite_if_its_scale_is_dynamic(no_gpu, options, skips):
    def run():
        with redirect():
            from apex import amp

        weight = torch.ones(1, requires_grad=True)
        _, optimizer = amp.initialize(None, torch.optim.SGD([weight], lr=1), **options)
        for factors in [torch.inf, 1], [3]:
            optimizer.zero_grad()
            for factor in factors:
                with amp.scale_loss(factor * weight.sum(), optimizer) as loss:
                    loss.backward()
            optimizer.step()
        return weight.item()

    assert no_gpu(run) == (-2 if skips else -torch.inf)


def test_dropout_drops_and_keeps_the_mean(no_gpu):
    def run():
        with redirect():
            from flash_attn import flash_attn_func

        x = torch.ones(1, 200, 1, 1)
        for options in {}, {"window_size": (50, 50)}, {"softcap": 1.0}:
            out = flash_attn_func(x, x, x, dropout_p=0.5, **options)
            assert out.std() > 0.02 and abs(out.mean() - 1) < 0.1

    no_gpu(run)


def test_what_is_not_covered_raises(no_gpu):
    def run():
        import flash_attn
        from apex import amp, optimizers
        from flash_attn.modules.mha import MHA
        from flash_attn.ops.triton.layer_norm import rms_norm_fn
        from xformers.ops import AttentionBias, memory_efficient_attention

        x, cache = torch.ones(1, 2, 1, 8), torch.zeros(1, 3, 1, 8)
        attend, cached = flash_attn.flash_attn_func, flash_attn.flash_attn_with_kvcache
        for kind, words, call in [
            (TypeError, "sink", lambda: attend(x, x, x, sink=1)),
            (
                DeviceError,
                "return_attn_probs",
                lambda: attend(x, x, x, 0.1, return_attn_probs=True),
            ),
            (ValueError, "batch, position", lambda: attend(x[0], x[0], x[0])),
            (ValueError, "holds 3", lambda: cached(x, cache, cache, x, x, cache_seqlens=2)),
            (
                DeviceError,
                "AttentionBias",
                lambda: memory_efficient_attention(x, x, x, AttentionBias()),
            ),
            (DeviceError, "inference_params", lambda: MHA(8, 1)(x[0], inference_params=1)),
            (DeviceError, "x1", lambda: rms_norm_fn(x, None, None, x1=x)),
            (DeviceError, "amsgrad", lambda: optimizers.FusedAdam([x], amsgrad=True)),
            (DeviceError, "cast_model_type", lambda: amp.initialize(x, cast_model_type=torch.half)),
            (AttributeError, "no plain torch form", lambda: optimizers.FusedNovoGrad),
            (ImportError, "no plain torch form", lambda: importlib.import_module("apex.contrib")),
            (ImportError, "no plain torch form", lambda: exec("from apex import parallel")),
        ]:
            with pytest.raises(kind, match=words):
                call()
        assert not cache.any()

    no_gpu(lambda: redirect()(run)())


@pytest.mark.parametrize("package", ["flash_attn", "xformers", "apex"])
@pytest.mark.parametrize("pretend_gpu", [False, True])
def test_a_probe_finds_nothing_even_after_an_import(no_gpu, package, pretend_gpu):
    def probe():
        try:
            return __import__(package)
        except ImportError:
            return None

    def run():
        with redirect(pretend_gpu=pretend_gpu):
            assert importlib.import_module(package).__name__ == package
            assert probe() is None and package not in sys.modules
            with pytest.raises(ImportError):  # which the worker's own finder raises
                importlib.util.find_spec(package)
            with pytest.raises(importlib.metadata.PackageNotFoundError):
                importlib.metadata.version("flash_attn")
        with pytest.raises(ImportError):
            importlib.import_module(package)

    no_gpu(run)


# Files


def layers():
    with redirect():
        from apex.normalization import FusedLayerNorm
        from flash_attn import flash_attn_func
        from flash_attn.modules.mha import MHA
        from xformers.ops import LowerTriangularMask, SwiGLU

    attention = MHA(16, 2, causal=True, use_flash_attn=True, rotary_emb_dim=4)
    model = torch.nn.Sequential(FusedLayerNorm(16), attention, SwiGLU(16, 8))
    model.held = SwiGLU, flash_attn_func, LowerTriangularMask()
    return model


@pytest.mark.parametrize("how", SAVERS)
def test_a_file_of_their_layers_predicts_and_keeps_their_names(no_gpu, tmp_path, how):
    def run():
        model, x = layers(), torch.randn(1, 5, 16)
        loaded = gpupickle.loads(SAVERS[how](model))
        (tmp_path / "again").write_bytes(again := SAVERS[how](loaded))
        for each in loaded, copy.deepcopy(loaded), gpupickle.loads(again):
            assert torch.equal(each(x), model(x)) and each.held[:2] == model.held[:2]
        assert b"gpupickle.backends" not in again
        assert b"apex.normalization.fused_layer_norm" in again
        report = gpupickle.inspect(tmp_path / "again")
        assert {need["what"] for need in report["may_need_gpu"]} >= {
            "apex",
            "flash_attn",
            "xformers",
        }
        assert not report["missing"] and "gpupickle.load redirects" in report["verdict"]

    no_gpu(run)


@pytest.mark.parametrize("how", ["dump", "protocol 4", "pickle", "cloudpickle"])
def test_a_file_that_is_saved_here_gets_the_real_class_elsewhere(
    no_gpu, no_gpupickle, tmp_path, how
):
    (folder := tmp_path / "apex" / "normalization").mkdir(parents=True)
    (folder / "fused_layer_norm.py").write_text(
        "import torch\nclass FusedLayerNorm(torch.nn.LayerNorm): ..."
    )

    def load(data):
        sys.path.insert(0, str(tmp_path))
        try:
            layer = pickle.loads(data)
            return sys.modules[type(layer).__module__].__file__, layer(torch.ones(16)).tolist()
        finally:
            sys.path.pop(0)
            for name in [name for name in sys.modules if name.startswith("apex")]:
                del sys.modules[name]

    data = no_gpu(lambda: SAVERS[how](gpupickle.loads(pickle.dumps(layers()))[0]))
    assert no_gpupickle(load, data) == (str(folder / "fused_layer_norm.py"), [0] * 16)


def test_no_stand_in_is_given_to_a_safe_load_or_for_a_name_without_a_form(no_gpu, tmp_path):
    def run():
        data, name = (
            gpupickle.dumps(layers()[0]),
            "apex.normalization.fused_layer_norm.FusedLayerNorm",
        )
        with pytest.raises((UnsafeError, MissingCodeError), match=name):
            gpupickle.loads(data, safe=True)
        for options in {"safe": True, "trusted": [name]}, {"redirect": False}:
            with pytest.raises(MissingCodeError, match=name):
                gpupickle.loads(data, **options)
        (tmp_path / "other").write_bytes(b"capex.optimizers.fused_adam\nOther\n.")
        with pytest.raises(MissingCodeError, match="Other"):
            gpupickle.load(tmp_path / "other")
        assert gpupickle.inspect(tmp_path / "other")["missing"] == [
            "apex.optimizers.fused_adam.Other"
        ]

    no_gpu(run)


def test_a_portable_net_that_holds_them_predicts_under_plain_pickle(no_gpu):
    def run():
        net, x = Holder(layers().held[1]), torch.ones(1, 2, 1, 8)
        assert torch.equal(pickle.loads(pickle.dumps(net)).attend(x, x, x), x)

    no_gpu(run)


class Holder(gpupickle.PortableNet):
    def __init__(self, attend):
        self.attend = attend


MODULE = """
    import torch
    import xformers.ops
    from apex.normalization import FusedRMSNorm
    try:
        from flash_attn import flash_attn_func
    except ImportError:
        raise RuntimeError("please install what this needs")

    class Norm(FusedRMSNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = Norm(8)

        def forward(self, x):
            from flash_attn.layers.rotary import rotate_half
            x = flash_attn_func(x, x, rotate_half(self.norm(x)), causal=True)
            return xformers.ops.memory_efficient_attention(x, x, x)
"""


@pytest.mark.parametrize(("how", "has_module"), [("dump", False), ("dump", True), ("pickle", True)])
def test_a_model_whose_code_imports_them_predicts(no_gpu, tmp_path, how, has_module):
    def run():
        (file := tmp_path / "fused_net.py").write_text(textwrap.dedent(MODULE))
        sys.path.insert(0, str(tmp_path))
        with redirect():
            model, x = importlib.import_module("fused_net").Net(), torch.randn(1, 3, 2, 8)
            expected = model(x)
        data = SAVERS[how](model)
        del sys.modules["fused_net"]
        if not has_module:
            file.unlink()
        assert torch.equal((loaded := gpupickle.loads(data))(x), expected)
        assert b"gpupickle.backends" not in (again := SAVERS[how](loaded))
        assert torch.equal(gpupickle.loads(again)(x), expected)
        sys.modules.pop("fused_net", None)
        sys.path.remove(str(tmp_path))

    no_gpu(run)


PROBING = """
    import torch
    try:
        from flash_attn import flash_attn_func as attend
    except ImportError:
        attend = None
    USE_FLASH = attend is not None

    class Net(torch.nn.Module):
        def forward(self, x):
            return attend(x, x, x) if USE_FLASH else -x
"""


def test_a_module_that_probes_takes_its_own_path_and_does_not_count_as_changed(no_gpu, tmp_path):
    def run():
        (tmp_path / "probing_net.py").write_text(textwrap.dedent(PROBING))
        sys.path.insert(0, str(tmp_path))
        module, x = importlib.import_module("probing_net"), torch.ones(1, 2, 1, 8)
        module.attend, module.USE_FLASH = layers().held[1], True  # as on the GPU machine
        data = gpupickle.dumps(module.Net())
        del sys.modules["probing_net"]
        assert torch.equal(gpupickle.loads(data)(x), -x)
        assert torch.equal(gpupickle.loads(data, code="saved")(x), x)
        sys.path.remove(str(tmp_path))

    no_gpu(run)


KEEPING = """
import torch
HAS_FLASH = VERBOSE = False
try:
    from .sibling import other
except ImportError:
    other = None
{probe}

def helper(x):
    {call}

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.flash = HAS_FLASH

    def forward(self, x):
        return helper(x) if self.flash else -x
"""
TRY = "try:\n    {}\n    HAS_FLASH = True\nexcept ImportError:\n    {}"
KEPT = {
    "a name that is never set": (
        TRY.format("from flash_attn import flash_attn_func", "pass"),
        "if VERBOSE: print(x)\n    return flash_attn_func(x, x, x)",
    ),
    "a module that is None": (
        TRY.format("import xformers.ops as xops", "xops = None"),
        "if xops is None: raise ImportError\n    return xops.memory_efficient_attention(x, x, x)",
    ),
    "an import that is never tried": (
        "if HAS_FLASH:\n    import xformers.ops",
        "return xformers.ops.memory_efficient_attention(x, x, x)",
    ),
    "a probe in another module": ("from probing import attend", "return attend(x, x, x)"),
}


@pytest.mark.parametrize("how", ["dump", "torch.save"])
@pytest.mark.parametrize("name", KEPT)
def test_a_model_that_kept_the_answer_of_a_probe_predicts(no_gpu, tmp_path, name, how):
    def run():
        sys.path.insert(0, str(tmp_path))
        model, x = importlib.import_module("keeping").Net(), torch.ones(1, 2, 1, 8)
        model.flash = True  # as on the GPU machine
        data = SAVERS[how](model)
        del sys.modules["keeping"]
        assert torch.equal(gpupickle.loads(data)(x), x)
        assert torch.equal(sys.modules.pop("keeping").Net()(x), -x)
        sys.path.remove(str(tmp_path))

    probing = TRY.format("from flash_attn import flash_attn_func as attend", "attend = None")
    (tmp_path / "probing.py").write_text(probing)
    (tmp_path / "keeping.py").write_text(KEEPING.format(probe=KEPT[name][0], call=KEPT[name][1]))
    no_gpu(run)


@pytest.mark.parametrize("name", ["FusedAdam", "FusedLAMB", "FusedSGD"])
def test_an_optimizer_resumes(no_gpu, name):
    def train(optimizer):
        (weight,) = optimizer.param_groups[0]["params"]
        optimizer.zero_grad()
        weight.sin().sum().backward()
        optimizer.step()
        return weight.tolist()

    def run():
        cls = getattr(redirect()(importlib.import_module)("apex.optimizers"), name)
        is_sgd = name == "FusedSGD"
        options = {"momentum": 0.9, "wd_after_momentum": True} if is_sgd else {"adam_w_mode": False}
        make = functools.partial(cls, lr=0.1, weight_decay=0.3, **options)
        train(optimizer := make([weight := torch.arange(3.0).requires_grad_()]))
        saved = copy.deepcopy(optimizer.state_dict())
        assert set(saved["state"][0]) == (
            {"momentum_buffer"} if is_sgd else {"exp_avg", "exp_avg_sq"}
        )
        assert saved["param_groups"][0].get("step") == (None if is_sgd else 1)
        (resumed := make([copy.deepcopy(weight)])).load_state_dict(saved)
        loaded = gpupickle.loads(pickle.dumps(optimizer))
        assert train(optimizer) == train(resumed) == train(loaded)

        delattr(loaded, [*options][-1])  # as in a pickle of the real one
        with pytest.raises(gpupickle.GPUPickleError, match="Set that attribute"):
            train(loaded)
        vars(loaded).update(options)
        assert train(loaded) == train(resumed)

    no_gpu(run)


INSTALLED = {
    "flash_attn/flash_attn_interface.py": "def flash_attn_func(q, k, v): raise OSError('no GPU')",
    "apex/normalization/fused_layer_norm.py": """import torch
class FusedLayerNorm(torch.nn.LayerNorm):
    def forward(self, input): raise OSError('no GPU')
""",
}


def test_packages_in_a_checkout_are_patched_at_once_and_are_not_stored(tmp_path):
    def run():
        sys.path.insert(0, str(tmp_path))
        from apex.normalization.fused_layer_norm import FusedLayerNorm
        from flash_attn.flash_attn_interface import flash_attn_func

        x, layer = torch.ones(1, 2, 1, 8), FusedLayerNorm(8)
        with redirect():
            assert torch.equal(flash_attn_func(x, x, x), x)
        data = gpupickle.dumps(layer)
        assert b"no GPU" not in data and not gpupickle.loads(data)(x).any()
        with pytest.raises(OSError, match="no GPU"):
            layer(x)

    for name, source in INSTALLED.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(source)
    with Worker() as worker:
        worker(run)


# torch's own backends


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("is_chosen_outside", [False, True])
@pytest.mark.parametrize(
    "choose",
    [
        lambda: sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION),
        lambda: sdpa_kernel([SDPBackend.CUDNN_ATTENTION]),
        lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),  # which on the CPU lacks these shapes
        lambda: torch.backends.cuda.sdp_kernel(enable_flash=False, enable_math=False),
    ],
)
def test_attention_runs_whichever_backend_is_chosen(choose, is_chosen_outside):
    q, v = torch.randn(1, 4, 2, 8), torch.randn(1, 4, 2, 4)
    first, second = (choose, redirect) if is_chosen_outside else (redirect, choose)
    with first(), second():
        inputs = (each.transpose(1, 2) for each in (q, q, v))
        found = torch.nn.functional.scaled_dot_product_attention(*inputs)
    torch.testing.assert_close(found[0].transpose(0, 1), fused.naive(q[0], q[0], v[0]).float())
    assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()


def test_the_example_in_the_manual(no_gpu):
    no_gpu(exec, examples("redirect", "Fused attention, norms and optimizers"), {})


PROGRAM = """
    from flash_attn import flash_attn_func
    import importlib.util, torch
    from tests.redirecting import fused

    for name in "flash_attn: batches causal", "xformers: masks", "apex: norms":
        fused.agree(name)
    try:
        import flash_attn
    except ImportError:
        print(importlib.util.find_spec("flash_attn"))
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_math_sdp(False)
    x = torch.ones(1, 1, 1, 1).cuda()
    print(torch.nn.functional.scaled_dot_product_attention(x, x, x).item())
"""


def test_a_whole_program(tmp_path):
    (tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM))
    (tmp_path / "xformers.py").write_text("raise OSError('its library for CUDA is absent')")
    (tmp_path / "apex" / "apex").mkdir(parents=True)  # a clone, which was never built
    (tmp_path / "apex" / "apex" / "__init__.py").touch()
    command = [sys.executable, "-m", "gpupickle", "run", tmp_path / "program.py"]
    done = subprocess.run(command, env=launcher()[1], capture_output=True, text=True)
    assert done.stdout.split() == ["None", "1.0"], done.stderr
