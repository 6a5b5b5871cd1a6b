"""Each way to ask torch for a GPU gives, inside `redirect()`, what the code for a CPU gives."""

import contextlib
import enum
import io
import re
import warnings

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.autograd import Variable  # noqa: F401
from torch.cuda import Event, FloatTensor, Stream, current_device, is_available, synchronize
from torch.utils._python_dispatch import TorchDispatchMode

import gpupickle
from gpupickle import DeviceError, redirect
from gpupickle.backends.torch.redirect.transfers import Process

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:This overload of cuda")

X = torch.arange(6.0).reshape(2, 3)

Device = enum.Enum("Device", {"GPU": "cuda"}, type=str)

SPELLINGS = {
    "X.cuda()": "X",
    "X.cuda(3)": "X",
    "X.cuda(device='cuda:1', non_blocking=True)": "X",
    "Variable(X).cuda(**{'async': True})": "X",
    "X.cuda(X.device)": "X",
    "X.cuda(X.get_device())": "X",
    "X.cuda(X.device.index)": "X",
    "X.to('cuda')": "X",
    "X.to('mps')": "X",
    "X.to(Device.GPU)": "X",
    "X.to(0)": "X",
    "X.to(X.get_device())": "X",
    "X.to(f'cuda:{X.get_device()}')": "X",
    "X.to(torch.device('cuda', X.get_device()))": "X",
    "X.to(torch.device(0))": "X",
    "X.to(torch.device('cuda:2'), torch.int32)": "X.int()",
    "X.to(device='cuda', dtype=torch.half)": "X.half()",
    "X.to(torch.double)": "X.double()",
    "X.cuda().half() @ X.T.half()": "X.half() @ X.T.half()",
    "X.pin_memory().cuda()": "X",
    "X.type(torch.cuda.LongTensor)": "X.long()",
    "X.long().type(FloatTensor)": "X",
    "X.type('torch.cuda.DoubleTensor')": "X.double()",
    "X.type(dtype=torch.cuda.ByteTensor)": "X.byte()",
    "X.type(torch.LongTensor)": "X.long()",
    "X.new_ones(2, device='cuda')": "torch.ones(2)",
    "X.cuda().new(2).zero_()": "torch.zeros(2)",
    "X.new(2, device='cuda').zero_()": "torch.zeros(2)",
    "torch.zeros(2, device='cuda', pin_memory=False)": "torch.zeros(2)",
    "torch.zeros(2, pin_memory=True)": "torch.zeros(2)",
    "torch.ones_like(X, device=0)": "torch.ones_like(X)",
    "torch.arange(3, device=current_device())": "torch.arange(3)",
    "torch.as_tensor([1], device='cuda')": "torch.tensor([1])",
    "torch.fft.fftfreq(4, device='cuda')": "torch.fft.fftfreq(4)",
    "torch.randn(3, device='cuda') * 0": "torch.zeros(3)",
    "torch.rand(3, device=0, generator=torch.Generator('cuda').manual_seed(5))": (
        "torch.rand(3, generator=torch.Generator().manual_seed(5))"
    ),
    "torch.cuda.FloatTensor([1, 2])": "torch.tensor([1.0, 2.0])",
    "torch.cuda.FloatTensor(X.double().numpy())": "X",
    "torch.cuda.LongTensor(2, 3, device=1).fill_(4)": "torch.full((2, 3), 4)",
    "FloatTensor(X.size()).fill_(1)": "torch.ones(2, 3)",
    "nn.Linear(3, 2).cuda()(X)": "nn.Linear(3, 2)(X)",
    "nn.Linear(3, 2).to(1)(X)": "nn.Linear(3, 2)(X)",
    "nn.Linear(3, 2).to('cuda', torch.double)(X.double())": "nn.Linear(3, 2).double()(X.double())",
    "nn.Linear(3, 2).type(torch.cuda.FloatTensor)(X)": "nn.Linear(3, 2)(X)",
    "nn.LSTM(3, 2).cuda()(X)[0]": "nn.LSTM(3, 2)(X)[0]",
    "nn.LayerNorm(3, device='cuda')(X)": "nn.LayerNorm(3)(X)",
    "nn.DataParallel(nn.Linear(3, 2), device_ids=[0, 1]).cuda()(X)": "nn.Linear(3, 2)(X)",
    "nn.parallel.data_parallel(nn.Linear(3, 2), X, range(2))": "nn.Linear(3, 2)(X)",
    "nn.utils.rnn.pack_sequence([X]).cuda().data": "X",
}


@pytest.mark.parametrize("pretend_gpu", [False, True])
@pytest.mark.parametrize("for_gpu", SPELLINGS)
def test_each_spelling_gives_what_the_cpu_version_gives(for_gpu, pretend_gpu):
    torch.manual_seed(0)
    expected = eval(SPELLINGS[for_gpu])
    torch.manual_seed(0)
    with redirect(pretend_gpu=pretend_gpu):
        found = eval(for_gpu)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_misspelt_device_is_still_an_error():
    with redirect(), pytest.raises(RuntimeError, match="cuda:x"):
        X.to("cuda:x")


def test_devices_streams_and_events_do_nothing():
    with redirect():
        torch.cuda.set_device(current_device() + 2)
        start, end, stream = Event(enable_timing=True), torch.cuda.Event(), Stream()
        start.record()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.device(1), torch.cuda.device_of(X), torch.cuda.stream(stream):
            doubled = 2 * X.cuda()
            doubled.record_stream(stream)
        with torch.cuda.nvtx.range("step"):
            end.record(stream)
        synchronize()
        torch.cuda.empty_cache()
    assert torch.equal(doubled, 2 * X)
    assert start.elapsed_time(end) > 0


def test_the_queries_describe_the_host():
    with redirect():
        torch.cuda.reset_peak_memory_stats()
        assert torch.cuda.max_memory_allocated("cuda:1") == 0
        assert torch.cuda.memory.memory_reserved(device=0) == 0
        assert torch.cuda.get_device_name(0) == "cpu"
        assert torch.cuda.get_device_capability() == (7, 0)
        assert torch.cuda.memory_summary() == ""
        assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties(0).total_memory > 0


def test_availability_is_truthful_unless_pretended():
    with redirect():
        assert not is_available()
        assert torch.cuda.device_count() == 0
        assert not X.cuda().is_cuda
        assert not isinstance(X, FloatTensor)
    with redirect(pretend_gpu=True):
        assert is_available()
        assert torch.cuda.device_count() == 1
        assert X.cuda().is_cuda
        assert X.cuda().get_device() == 0
        assert (X.cuda().type(), X.cpu().type()) == ("torch.cuda.FloatTensor", "torch.FloatTensor")
        assert X.type(X.cuda().half().type()).dtype == torch.float16
        assert isinstance(X, torch.cuda.FloatTensor)
    assert not is_available()


@pytest.mark.parametrize("pretend_gpu", [False, True])
@pytest.mark.parametrize("old_spelling", [False, True])
def test_training_with_mixed_precision_matches_the_cpu(old_spelling, pretend_gpu):
    def train(to, autocast, scaler):
        torch.manual_seed(0)
        net = to(nn.Linear(3, 1))
        optimizer = torch.optim.Adam(net.parameters())
        for batch in torch.utils.data.DataLoader(X):
            optimizer.zero_grad()
            with autocast():
                loss = net(to(batch)).square().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return net.weight

    expected = train(lambda x: x, torch.enable_grad, torch.amp.GradScaler(enabled=False))
    with redirect(pretend_gpu=pretend_gpu), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if old_spelling:
            found = train(lambda x: x.cuda(), torch.cuda.amp.autocast, torch.cuda.amp.GradScaler())
        else:
            scaler = torch.amp.GradScaler("cuda")
            found = train(lambda x: x.cuda(), lambda: torch.autocast("cuda"), scaler)
    assert torch.equal(found, expected)


def test_the_steps_of_data_parallel_run_on_one_device():
    net = nn.Linear(3, 2)
    with redirect():
        inputs = nn.parallel.scatter(X, [0, 1])
        replicas = nn.parallel.replicate(net, [0, 1])[: len(inputs)]
        found = nn.parallel.gather(nn.parallel.parallel_apply(replicas, inputs), 0)
    assert torch.equal(found, net(X))


def test_a_capturable_optimizer_steps():
    weight = torch.ones(1, requires_grad=True)
    with redirect():
        optimizer = torch.optim.Adam([weight], lr=0.5, capturable=True)
        weight.cuda().sum().backward()
        optimizer.step()
    assert weight.item() == pytest.approx(0.5)


def test_precisions_may_be_mixed_only_within_autocast():
    net = nn.Linear(3, 2)
    with redirect():
        with torch.autocast("cuda"):
            assert torch.equal(net(X.cuda().half()), net(X))
        with pytest.raises(RuntimeError, match="dtype"):
            net(X.half())


def test_code_that_runs_during_backward_is_redirected():
    x = X.clone().requires_grad_()
    with redirect():
        y = torch.utils.checkpoint.checkpoint(lambda x: x.cuda() ** 2, x, use_reentrant=True)
        y.register_hook(lambda grad: 3 * grad.cuda())
        y.sum().backward()
    assert torch.equal(x.grad, 6 * X)


def test_a_default_device_or_type_that_names_the_gpu_is_redirected(no_gpu):
    def run():
        import torch

        try:
            with gpupickle.redirect():
                with torch.device("cuda"):
                    made = [torch.ones(1)]
                torch.set_default_tensor_type(torch.cuda.DoubleTensor)
                torch.set_default_device("cuda")
                made.append(torch.ones(1))
            made.append(torch.ones(1))
            torch.set_default_device("cuda")
            with gpupickle.redirect():
                made.append(torch.ones(1))
        finally:
            torch.set_default_device(None)
            torch.set_default_dtype(torch.float32)
        return [each.type() for each in made]

    assert no_gpu(run) == ["torch.FloatTensor", *3 * ["torch.DoubleTensor"]]


@pytest.mark.parametrize("use", [torch.cuda.CUDAGraph, torch.cuda.current_blas_handle])
def test_what_has_no_cpu_form_says_so(use):
    with redirect(), pytest.raises(DeviceError, match="no CPU form"):
        use()


def test_other_modes_and_tensor_subclasses_still_see_functional_calls():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with redirect():
        nn.functional.relu(X.as_subclass(Watched))
        with Watching():
            nn.functional.dropout(X)
    with Watching(), redirect():
        nn.functional.silu(X)
    assert nn.functional.relu in seen
    assert nn.functional.dropout in seen
    assert nn.functional.silu in seen


def test_the_transformer_fast_path_is_kept():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    net, x = nn.TransformerEncoder(layer, 2).eval(), torch.rand(2, 4, 8)
    padding = torch.tensor([[False] * 4, [False, False, True, True]])
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = net(x, src_key_padding_mask=padding)
        with redirect():
            found = net(x.cuda(), src_key_padding_mask=padding)
            scripted = torch.jit.script(layer.eval())
        assert torch.allclose(scripted(x), layer(x), atol=1e-6)
    assert not found[1, 2:].any()  # only the fast path gives zeros there
    assert torch.equal(found, expected)


@pytest.mark.slow
def test_a_function_that_asks_for_a_gpu_compiles_as_one_graph():
    def shifted(x):
        return x.cuda().add_(torch.ones(3, device="cuda:1")).to(torch.half).type_as(x).cpu()

    compiled, x = torch.compile(shifted, backend="aot_eager", fullgraph=True), X.clone()
    with redirect():  # in which nothing has asked for a GPU before
        assert torch.equal(compiled(x), X + 1)
    with redirect(), torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x), X + 1)
    assert torch.equal(x, X)


def test_a_compiled_function_follows_the_scope_that_it_is_called_in(one_gpu):
    def run():
        def make():
            return torch.empty(1, device="cuda:1"), torch.empty(1, device="cuda:2")

        compiled, found = torch.compile(make, backend="eager", fullgraph=True), []
        for device in "cpu", {"cuda:1": "cuda:0", "cuda:2": "cpu"}, "cpu":
            with redirect(device):
                found.append([str(tensor.device) for tensor in compiled()])
        return found

    assert one_gpu(run) == [["cpu", "cpu"], ["cuda:0", "cpu"], ["cpu", "cpu"]]


def test_a_compiled_model_trains_on_the_cpu_beside_a_gpu(one_gpu):
    def run():
        with redirect("cpu"):
            net = nn.Linear(3, 1).cuda()
            torch.compile(lambda x: net(x.cuda()).sum(), backend="aot_eager")(X).backward()
        return net.weight.grad.tolist(), str(net.weight.grad.device)

    assert one_gpu(run) == ([X.sum(0).tolist()], "cpu")


# The pretended GPU


def test_two_pretended_gpus_share_no_memory(one_gpu):
    def run():
        with redirect():
            second = torch.ones(2).to("cuda:1")
            return second.to("cuda:1") is second, second.cuda(2) is second

    assert run() == one_gpu(run) == (True, False)


def test_code_that_takes_its_own_cpu_path_is_left_as_it_is(monkeypatch):
    def run():
        torch.manual_seed(0)
        y = X * 2
        with torch.autocast("cpu"):
            return y.cpu() is y, (y @ y.T).dtype, nn.functional.dropout(y).tolist()

    monkeypatch.setattr(Process, "has_used_gpu", False)
    assert redirect()(run)() == run()


def test_a_default_tensor_type_puts_new_tensors_on_the_pretended_gpu():
    with redirect():
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
        try:
            first = torch.ones(1)
        finally:
            torch.set_default_tensor_type(torch.FloatTensor)
        second = torch.ones(1)
        assert first.cuda() is first and second.cuda() is not second


def test_a_seed_that_is_set_outside_the_scope_reaches_the_pretended_gpu(one_gpu):
    def run():
        if torch.cuda.is_available():
            torch.cuda.init()  # after which torch keeps no requests for a seed
        noise = redirect("cpu")(lambda: torch.rand(3, device="cuda").tolist())
        first, again, other = [(torch.manual_seed(seed), noise())[1] for seed in (1, 1, 2)]
        return first == again != other != noise()

    assert run() and one_gpu(run)


# Half precision


class Kernels(TorchDispatchMode):
    """Notes the dtype and the size of the largest operand of each product that is computed."""

    def __init__(self):
        super().__init__()
        self.products = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if re.search("mm|mv|conv|attention|rnn", function.__name__):
            largest = max(filter(torch.is_tensor, args), key=torch.numel)
            self.products.append((largest.dtype, largest.numel()))
        return function(*args, **kwargs or {})


PRODUCTS = {
    "linear": lambda x, w: nn.functional.linear(x, w.view(700, 900), w[:700]),
    "linear of a batch": lambda x, w: nn.functional.linear(x.view(2, 2, 900), w.view(700, 900)),
    "addmm": lambda x, w: torch.addmm(w[:700], x, w.view(900, 700)),
    "matmul of a vector": lambda x, w: x[0] @ w.view(900, 700),
    "matmul with gaps": lambda x, w: x[:, :899] @ w.view(900, 700)[1:, 1:],
    "small": lambda x, w: torch.addmm(w[:4], x, x.T, alpha=2),
    "einsum": lambda x, w: torch.einsum("ij,kj->ik", x, x),
    "convolution": lambda x, w: nn.functional.conv1d(x, w[:24].view(2, 4, 3)),
    "attention": lambda x, w: nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_half_precision_is_computed_in_float32_and_keeps_its_dtype(name, dtype, trains):
    x, w = torch.randn(4, 900).to(dtype).requires_grad_(trains), torch.randn(630_000).to(dtype)
    with redirect(), Kernels() as kernels:
        found = PRODUCTS[name](x, w)
    expected = PRODUCTS[name](x.double(), w.double()).to(dtype)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0.01)
    assert {dtype for dtype, _ in kernels.products} == {torch.float32}
    if trains:
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), x) for y in (found, expected)), atol=1e-3, rtol=0.01
        )
    else:  # a large weight is never held in float32 as a whole
        assert max(size for _, size in kernels.products) < 600_000


def test_a_product_of_the_wrong_shape_is_still_an_error():
    with redirect(), pytest.raises(RuntimeError, match="shapes"):
        torch.ones(1, 901).half() @ torch.ones(900, 700).half()


def test_a_write_of_another_precision_is_never_lost():
    with redirect(), torch.autocast("cuda"):
        target = torch.zeros(2).cuda().half()
        target.index_add_(0, torch.tensor([0]), torch.ones(1))
        target[torch.tensor([1])] = torch.full((1,), 2.0)
    assert target.tolist() == [1, 2]


# Files


@pytest.fixture(scope="module")
def checkpoint(two_gpus):
    def save():
        torch.save({"x": torch.arange(6.0).reshape(2, 3).to("cuda:1")}, buffer := io.BytesIO())
        return buffer.getvalue()

    return two_gpus(save)


@pytest.mark.parametrize(
    "map_location",
    [None, "cuda", torch.device("cuda:3"), {"cuda:1": "cuda:0"}, lambda s, _: s.cuda(0)],
)
@pytest.mark.parametrize("blocks", ["r", "rp", "pr"])
def test_torch_load_takes_any_map_location(checkpoint, map_location, blocks):
    with contextlib.ExitStack() as stack:
        for letter in blocks:
            stack.enter_context(redirect() if letter == "r" else gpupickle.portable())
        assert torch.equal(torch.load(io.BytesIO(checkpoint), map_location)["x"], X)


# TorchScript


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((3,), 2.0))
        self.device, self.name = torch.device("cuda:0"), "cuda"

    def forward(self, x, shift: int = 1):
        x = x.cuda() + torch.arange(3, device=torch.device("cuda:1"))
        if shift > 0:
            x = x.to(self.device).to(self.name) + shift
        return x * self.scale


SCRIPTED = (X + torch.arange(3) + 1) * 2


def test_a_script_module_from_the_gpu_runs_and_is_left_unchanged(two_gpus):
    def save():
        torch.jit.save(torch.jit.script(Scriptable().cuda()), buffer := io.BytesIO())
        return buffer.getvalue()

    with redirect():
        module = torch.jit.load(io.BytesIO(two_gpus(save)))
        assert torch.equal(module(X), SCRIPTED)
        assert torch.equal(module.forward(shift=0, x=X), SCRIPTED - 2)
        with pytest.raises(RuntimeError, match="missing value for argument 'x'"):
            module()
    assert "cuda:1" in module.code


def test_a_script_function_runs():
    def add(x):
        return x + torch.ones(1, device="cuda")

    with redirect():
        assert torch.equal(torch.jit.script(add)(X), X + 1)


# Machines that have a GPU, though not the one that is asked for


def test_an_absent_gpu_leads_to_one_that_is_here(one_gpu):
    def run():
        x = torch.ones(2)
        with gpupickle.redirect():
            torch.cuda.set_device(3)
            torch.cuda.synchronize("cuda:3")
            with torch.cuda.device(3):
                made = [x.cuda(3), x.to("cuda:3"), x.to(3), torch.empty(2, device="cuda:3")]
            made += [torch.cuda.FloatTensor([1], device=3), x.type(torch.cuda.FloatTensor)]
            made += [torch.Generator("cuda:3"), torch.cuda.Stream(3)]
            parallel = nn.DataParallel(nn.Linear(1, 1), [2, 3], output_device=3)
            assert parallel.device_ids == [0]
            assert parallel.output_device == 0
            assert x.pin_memory().is_pinned()
            assert torch.cuda.memory_allocated(3) > 0
        return {str(each.device) for each in [*made, parallel.module.weight]}

    assert one_gpu(run) == {"cuda:0"}


def test_gpus_that_are_here_are_left_alone(two_gpus):
    def run():
        x = torch.ones(2)
        with gpupickle.redirect(), torch.cuda.device(1):
            made = [x.cuda(), x.to("cuda"), x.cuda(0), x.to(1), torch.cuda.FloatTensor([1])]
            assert nn.DataParallel(nn.ReLU()).device_ids == [0, 1]
        return [each.device.index for each in made]

    assert two_gpus(run) == [1, 1, 0, 1, 1]


def test_a_device_that_is_named_overrides_the_gpus_that_are_here(two_gpus):
    def run(device):
        x = torch.ones(2)
        with gpupickle.redirect(device):
            made = [x.cuda(), x.to("cuda:0"), x.type(torch.cuda.FloatTensor)]
            made.append(nn.DataParallel(nn.Linear(1, 1)).cuda().module.weight)
        return {str(each.device) for each in made}

    assert two_gpus(run, "cpu") == {"cpu"}
    assert two_gpus(run, "cuda:1") == {"cuda:1"}
