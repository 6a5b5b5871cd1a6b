"""What a GPU means: idioms, each with the result that it has on one.

Each is source code whose last line gives the result. They run under the redirect, on the
simulator if they need no kernel, and in tests/hardware, where a real GPU judges the table itself.
"""

# ruff: noqa: E501 - a row reads best on one line

import ast
import copy
import io
import textwrap
import warnings

import numpy as np
import scipy.sparse
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional as F

HALF, FLOAT = torch.float16, torch.float32


def shares(first, second):
    """Whether two tensors or arrays begin at the same address."""
    return _address(first) == _address(second)


def _address(array):
    if torch.is_tensor(array):
        return array.data_ptr()
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def host_draws_after(action):
    """Whether the host's generators give after `action` what they would have without it."""

    def draws(between):
        torch.manual_seed(1)
        np.random.seed(1)
        between()
        return torch.rand(3).tolist(), np.random.rand(3).tolist()

    return "the same" if draws(action) == draws(lambda: None) else "others"


def repeats(seed, draw):
    """Whether a draw is the same after each seeding, and another without it."""
    first, second = [(seed(), draw().tolist())[1] for _ in range(2)]
    return first == second != draw().tolist()


def scaled_step(factor, **options):
    """Take one step of SGD through a scaler. Returns the weight, which was 1, and the scale."""
    weight = torch.ones(1, device="cuda", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.5), torch.amp.GradScaler("cuda", 8.0, **options)
    scaler.scale((weight * factor).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    return weight.item(), scaler.get_scale()


class Square(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=FLOAT)
    def forward(context, x):
        return x * x


# `x` is a tensor on the host, `a` a NumPy array, and `g` and `c` are on the GPU, in torch and CuPy.
WITHOUT_KERNELS = {
    # A transfer copies.
    "shares(x.cuda(), x)": False,
    "shares(x.to('cuda'), x)": False,
    "shares(x.to(device=0), x)": False,
    "shares(x.to(g), x)": False,
    "shares(x.to(g.device), x)": False,
    "shares(x.to(torch.device(g.device)), x)": False,
    "shares(x.type_as(g), x)": False,
    "shares(x.type(torch.cuda.FloatTensor), x)": False,
    "shares(x.pin_memory(), x)": False,
    "shares(torch.from_numpy(a).cuda(), a)": False,
    "shares(torch.from_numpy(a).to(g.device), a)": False,
    "shares(torch.as_tensor(a, device='cuda'), a)": False,
    "shares(torch.as_tensor(a, device=g.device), a)": False,
    "shares(torch.as_tensor(x, device='cuda'), x)": False,
    "shares(torch.asarray(a, device='cuda'), a)": False,
    "shares(torch.cuda.FloatTensor(a), a)": False,
    "shares(g.cpu(), g)": False,
    "shares(g[1:].detach().cpu(), g[1:])": False,
    "shares(g.to('cpu'), g)": False,
    "shares(g.to(x), g)": False,
    "shares(g.type(torch.FloatTensor), g)": False,
    "shares(g.clone().cpu().cuda(), g)": False,
    "x.untyped_storage().cuda().data_ptr() == x.data_ptr()": False,
    "shares(nn.DataParallel(nn.Identity(), [0])(x), x)": False,
    "with torch.device('cuda'): y = torch.as_tensor(a)\nshares(y, a), y.cuda() is y": (False, True),
    "net = nn.Linear(1, 1).cuda(); shares(net.state_dict()['bias'].cpu(), net.bias)": False,
    "net = nn.Linear(1, 1); bias = net.bias.data; shares(net.to(g.device).bias, bias)": False,
    "net = nn.Module(); net.w = nn.Parameter(x).cuda(); list(net.state_dict())": [],
    # What is there already stays.
    "g.cuda() is g.cuda(0) is g.to('cuda') is g.to('cuda:0') is g.to(g.device) is g": True,
    "g.type(torch.cuda.FloatTensor) is g.type_as(g) is torch.as_tensor(g, device=0) is g": True,
    "shares(g[1:].cuda(), g[1:])": True,
    "y = g.clone(); y.cuda() is y": True,
    "y = copy.deepcopy(g); y.cuda() is y": True,
    "y = torch.empty(2, device='cuda'); y.cuda() is y": True,
    "y = torch.empty_like(g); y.cuda() is y": True,
    "y = g.new_empty(2); y.cuda() is y": True,
    "x.cpu() is x.to('cpu') is x.to(x.device) is x": True,
    "y = g.cpu(); y.cpu() is y": True,
    "shares(torch.as_tensor(a).cpu(), a)": True,
    "y = x.pin_memory(); y.pin_memory() is y.cpu() is y, y.is_pinned()": (True, True),
    "net = nn.Module(); net.w = nn.Parameter(g).cuda(); list(net.state_dict())": ["w"],
    "net = nn.Linear(1, 1).cuda(); bias = net.bias.data; shares(net.to(0).bias, bias)": True,
    "y = torch.empty(2); nn.Parameter(y).to('cpu').is_leaf": True,
    "torch.save(x, f := io.BytesIO()); f.seek(0); y = torch.load(f, 'cuda'); y.cuda() is y": True,
    "g.is_cuda, g.cpu().is_cuda, x.is_cuda, g.get_device(), x.get_device()": (
        True,
        False,
        False,
        0,
        -1,
    ),
    "g.type(), x.type()": ("torch.cuda.FloatTensor", "torch.FloatTensor"),
    # The same for CuPy.
    "shares(cp.asarray(a), a)": False,
    "shares(cp.array(a), a)": False,
    "shares(cp.asarray(x), x)": False,
    "shares(c.get(), c)": False,
    "shares(cp.asarray(g), g)": True,
    "cp.asarray(c) is cp.array(c, copy=False) is cp.ascontiguousarray(c) is c": True,
    "shares(torch.as_tensor(c, device='cuda'), c)": True,
    "shares(torch.from_dlpack(c).cuda(), c)": True,
    "shares(cp.from_dlpack(g), g)": True,
    "m = scipy.sparse.csr_matrix(a[None]); shares(sparse.csr_matrix(m).data, m.data)": False,
    "m = sparse.csr_matrix(scipy.sparse.eye(2).tocsr()); m.indptr.get().tolist()": [0, 1, 2],
    # Generators.
    "host_draws_after(lambda: torch.cuda.manual_seed(0))": "the same",
    "host_draws_after(lambda: torch.cuda.manual_seed_all(0))": "the same",
    "host_draws_after(lambda: torch.cuda.set_rng_state(torch.cuda.get_rng_state()))": "the same",
    "host_draws_after(lambda: nn.Linear(2, 2).cuda())": "others",
    "host_draws_after(lambda: torch.Tensor(2).normal_())": "others",
    "host_draws_after(lambda: torch.rand_like(x))": "others",
    "torch.manual_seed(3); torch.cuda.manual_seed(4); torch.initial_seed(), torch.cuda.initial_seed()": (
        3,
        4,
    ),
    "torch.manual_seed(3); torch.cuda.initial_seed()": 3,
}

ANY_ACCELERATOR = {
    "torch.accelerator.is_available(), torch.accelerator.device_count() > 0": (True, True),
    "torch.accelerator.current_accelerator(check_available=True).type": "cuda",
    "torch.accelerator.set_device_index(0); torch.accelerator.current_device_index()": 0,
    "with torch.accelerator.device_index(0): torch.accelerator.synchronize()\nTrue": True,
    "torch.accelerator.set_stream(s := torch.accelerator.current_stream()); s.synchronize()": None,
    "torch.accelerator.max_memory_allocated() >= 0": True,
    "with torch.Stream() as s: e = s.record_event()\ne.synchronize(); e.query()": True,
    "s = torch.Stream(g.device); e = torch.Event('cuda'); e.record(s); s.wait_event(e)": None,
    "torch.Stream('cpu').device.type, issubclass(torch.cuda.Stream, torch.Stream)": ("cpu", True),
}
if hasattr(getattr(torch, "accelerator", None), "max_memory_allocated"):  # the last to come
    WITHOUT_KERNELS |= ANY_ACCELERATOR

WITH_KERNELS = {
    # Transfers of what has been computed.
    "y = g * 2; shares(y.cpu(), y)": False,
    "y = x * 2; shares(y.cuda(), y)": False,
    "y = g * 2; shares(x.to(y.device), x), g.to(y.device) is g, y.to(y.device) is y": (
        False,
        True,
        True,
    ),
    "y = g.half(); y.cuda() is y": True,
    "y = g.to(torch.int32); y.cuda() is y": True,
    "w = x.requires_grad_(); (w.cuda() * 2).sum().backward(); w.grad.tolist()": [2, 2, 2],
    "nn.DataParallel(nn.ReLU(inplace=True)).cuda()(x.neg_()); x.tolist()": [-1, -2, -3],
    # Generators.
    "host_draws_after(lambda: torch.randn(2, device='cuda'))": "the same",
    "host_draws_after(lambda: torch.randperm(9, device=(g * 2).device))": "the same",
    "host_draws_after(lambda: torch.rand_like(g * 2))": "the same",
    "host_draws_after(lambda: g.new(2).normal_())": "the same",
    "host_draws_after(lambda: torch.cuda.FloatTensor(2).uniform_())": "the same",
    "host_draws_after(lambda: nn.Linear(2, 2, device='cuda'))": "the same",
    "host_draws_after(lambda: nn.Dropout()(g * 2))": "the same",
    "host_draws_after(lambda: torch.distributions.Categorical(g).sample())": "the same",
    "host_draws_after(lambda: torch.distributions.Normal(g, g).rsample())": "the same",
    "host_draws_after(lambda: F.scaled_dot_product_attention(*[g[None]] * 3, None, 0.5))": "the same",
    "net = nn.GRU(3, 3, 2, dropout=0.5).cuda(); host_draws_after(lambda: net(g[None]))": "the same",
    "net = nn.TransformerEncoderLayer(3, 1).cuda(); host_draws_after(lambda: net(g[None]))": "the same",
    "host_draws_after(lambda: (cp.random.seed(0), cp.random.rand(2)))": "the same",
    "repeats(lambda: torch.cuda.manual_seed(0), lambda: torch.rand(3, device='cuda'))": True,
    "repeats(lambda: torch.manual_seed(0), lambda: F.dropout(g.repeat(50)))": True,
    "s = torch.cuda.get_rng_state(); repeats(lambda: torch.cuda.set_rng_state(s), g.uniform_)": True,
    "repeats(lambda: cp.random.seed(0), lambda: cp.random.rand(3))": True,
    "repeats(lambda: cp.random.set_random_state(cp.random.RandomState(0)), cp.random.rand)": True,
    "torch.manual_seed(0); torch.rand(3).tolist() == torch.rand(3, device='cuda').tolist()": False,
    "np.random.seed(0); cp.random.seed(0); np.random.rand() == cp.random.rand().item()": False,
    """
    def noise():
        with torch.random.fork_rng():
            torch.manual_seed(0)
        return torch.rand(3, device="cuda").tolist()
    noise() == noise()
    """: False,
    **{
        f"""
        w = torch.ones(99, device="cuda", requires_grad=True)
        y = torch.utils.checkpoint.checkpoint(lambda w: F.dropout(w * 1), w, use_reentrant={flag})
        y.sum().backward()
        torch.equal(w.grad, y)
        """: True
        for flag in (False, True)
    },
    # GradScaler.
    "scaled_step(1)": (0.5, 8),
    "scaled_step(1, growth_interval=1)": (0.5, 16),
    "scaled_step(torch.inf)": (1, 4),
    "scaled_step(1, enabled=False)": (0.5, 1),
    """
    state = {**torch.cuda.amp.GradScaler().state_dict(), "scale": 32.0, "_growth_tracker": 7}
    (scaler := torch.amp.GradScaler()).load_state_dict(state)
    scaler.state_dict() == state, len(state)
    """: (True, 5),
    # autocast.
    **{
        f"h = (100 * g).half()\nwith torch.autocast({device}): y = {operation}\n"
        "y.dtype, y.isfinite().all().item()": (FLOAT, True)
        for device in ("'cuda'", "h.device.type")
        for operation in (
            *("h.repeat(999).sum()", "h.pow(2)", "h**2", "(h / 20).exp()", "h.softmax(0)"),
            *("h.norm()", "1 / h", "F.layer_norm(h, [3])", "F.mse_loss(h, -h)", "Square.apply(h)"),
        )
    },
    "with torch.autocast('cuda'): y = g.half() * 2\ny.dtype": HALF,
    "g.half().sum().dtype": HALF,
    "with torch.autocast('cuda'): on = torch.is_autocast_enabled()\non, torch.is_autocast_enabled()": (
        True,
        False,
    ),
    "with torch.autocast('cuda'): y = g.half()[None] @ g\ny.item()": 14,
    "with torch.autocast(g.device.type): y = g[None] @ (g + 1 / 64)\ny.item()": 14 + 6 / 64,
    "with torch.autocast('cuda'), torch.autocast('cuda', enabled=False): y = g.half().sum()\ny.dtype": HALF,
    "with torch.autocast('cuda'), torch.autocast(g.device.type, enabled=False): y = g.half().sum()\ny.dtype": HALF,
    """
    w = g.half().requires_grad_()
    with torch.autocast("cuda"):
        y = torch.utils.checkpoint.checkpoint(torch.exp, w, use_reentrant=False)
    y.sum().backward()
    torch.equal(w.grad, y.half())
    """: True,
    # Half precision, in what the CPU lacks or is slow at.
    "y = F.avg_pool3d(g.half().view(1, 1, 1, 3), (1, 1, 3)); y.dtype, y.item()": (HALF, 2),
    "y = F.interpolate(g.half().view(1, 1, 1, 3), (1, 1), mode='bilinear', antialias=True)\ny.dtype, y.item()": (
        HALF,
        2,
    ),
    "torch.fft.rfft(g.half()[:2]).real.tolist()": [3, -1],
    "y = F.conv1d(h := g.half().view(1, 1, 3), h); y.dtype, y.item()": (HALF, 14),
    "y = g.bfloat16()[None] @ g.bfloat16(); y.dtype, y.item()": (torch.bfloat16, 14),
    "h = g.half()[None]; torch.mm(h, h.T, out=(y := h.new_empty(1, 1))) is y, y.item()": (True, 14),
    "nn.LSTM(3, 2).cuda().half()(g.half()[None])[1][0].dtype": HALF,
    # CuPy.
    "k = cp.arange(99) % 2; cp.argsort(k)[:3].tolist(), k.argsort()[-2:].tolist()": (
        [0, 2, 4],
        [95, 97],
    ),
    "c[[1, 3, -4]].tolist()": [2, 1, 3],
    "c[None, ..., cp.asarray([4])].tolist()": [[2]],
    "cp.arange(6).reshape(2, 3)[[2], [4]].tolist()": [1],
    "c.take([5]).tolist(), cp.take(c, cp.asarray([3])).tolist()": ([3], [1]),
    "c[[4]] = 9; cp.put(c, [5], 8); c.tolist()": [1, 9, 8],
    "cupyx.scatter_add(c, cp.asarray([0, 3]), 1); c.tolist()": [3, 2, 3],
    "try: y = c[3]\nexcept IndexError: y = 'refused'\ny": "refused",
    **{
        f"isinstance({made}, cp.ndarray)": True
        for made in (
            *("cp.r_[c, c]", "cp.c_[c, c]", "cp.mgrid[:2, :2]", "cp.ogrid[:2, :2][0]", "c.std()"),
            *("next(iter(c))", "c.argsort()", "cp.random.rand()", "cp.random.permutation(3)"),
            *("sparse.csr_matrix(c[None]).data", "sparse.coo_matrix(c[None]).row"),
        )
    },
    "cp.savez(f := io.BytesIO(), c=c); f.seek(0); cp.load(f)['c'].get().tolist()": [1, 2, 3],
    "m = scipy.sparse.eye(2).tocsr(); sparse.csr_matrix(m).data *= 5; m.data.tolist()": [1, 1],
}

IDIOMS = {**WITHOUT_KERNELS, **WITH_KERNELS}


def result_of(idiom):
    import cupy as cp
    import cupyx.scipy.sparse

    a = np.array([1, 2, 3], "float32")
    names = {"a": a, "x": torch.tensor(a), "g": torch.tensor(a).cuda(), "c": cp.asarray(a)}
    names |= {"cp": cp, "cupyx": cupyx, "sparse": cupyx.scipy.sparse, "scipy": scipy}
    names = {**globals(), "copy": copy, "io": io, "nn": nn, "F": F, **names, "__name__": "program"}
    *statements, last = ast.parse(textwrap.dedent(idiom)).body
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(compile(ast.Module(statements, []), "idiom", "exec"), names)
        return eval(compile(ast.Expression(last.value), "idiom", "eval"), names)
