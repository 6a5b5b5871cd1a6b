import gc
import pickle

import pytest
import torch
from torch import nn

import gpupickle
from tests import models
from tests.support.workers import fresh

LOADERS = pytest.mark.parametrize("loads", [gpupickle.loads, pickle.loads], ids=["ours", "bare"])
DTYPES = sorted(
    {str(d)[6:] for d in vars(torch).values() if isinstance(d, torch.dtype) and "q" not in str(d)}
)


class Tagged(torch.Tensor):
    pass


class TaggedParameter(nn.Parameter):
    pass


def grid():
    return torch.arange(24.0).reshape(4, 6)


def annotated(tensor):
    tensor.note = {"role": "weight"}
    return tensor


TENSORS = {
    "transposed": lambda: grid().T,
    "gaps": lambda: grid()[1::2, ::3],
    "expanded": lambda: grid()[0].expand(3, 6),
    "channels last": lambda: grid().reshape(1, 2, 3, 4).to(memory_format=torch.channels_last),
    "empty": lambda: torch.empty(0, 3),
    "0-d": lambda: torch.tensor(2.5),
    "conj": lambda: (grid() * 1j).conj(),
    "neg": lambda: (grid() * 1j).conj().imag,
    "needs grad": lambda: grid().requires_grad_(),
    "attributes": lambda: annotated(grid()),
    "parameter": lambda: annotated(nn.Parameter(grid())),
    "frozen": lambda: nn.Parameter(grid(), requires_grad=False),
    "subclass": lambda: annotated(grid().as_subclass(Tagged)),
    "parameter subclass": lambda: annotated(TaggedParameter(grid())),
    "coo": lambda: grid().to_sparse(),
    "csr": lambda: grid().to_sparse_csr(),
    "per tensor": lambda: torch.quantize_per_tensor(grid(), 0.5, 3, torch.quint8),
    "per channel": lambda: torch.quantize_per_channel(
        grid(), torch.arange(1.0, 5), torch.arange(4), 0, torch.qint8
    ),
    "meta": lambda: torch.empty(2, 3, device="meta"),
}


def describe(tensor):
    plain = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    values = None if tensor.is_meta else plain.resolve_conj().resolve_neg().tolist()
    kind = type(tensor), tensor.dtype, tensor.layout, tensor.shape, tensor.requires_grad
    return kind, vars(tensor), values


@LOADERS
@pytest.mark.parametrize("name", TENSORS)
def test_each_kind_of_tensor(name, loads):
    assert describe(loads(gpupickle.dumps(TENSORS[name]()))) == describe(TENSORS[name]())


@LOADERS
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_from_a_gpu(one_gpu, dtype, loads):
    dtype = getattr(torch, dtype)
    raw = torch.arange(32, dtype=torch.uint8) % 2
    loaded = loads(one_gpu(lambda: gpupickle.dumps(raw.cuda().view(dtype))))
    assert loaded.dtype == dtype and loaded.view(torch.uint8).equal(raw)


@LOADERS
def test_views_on_a_gpu_keep_their_values_and_strides(one_gpu, loads):
    def views(base):
        last = base.reshape(1, 3, 4, 2).permute(0, 3, 1, 2)
        return [base.T, base[1::2, ::3], base[0].expand(3, 6), last, base[:0], base[1, 1]]

    alone = one_gpu(lambda: [gpupickle.dumps(view) for view in views(grid().cuda())])
    for data, view in zip(alone, views(grid()), strict=True):
        assert loads(data).equal(view)
    assert loads(alone[3]).is_contiguous(memory_format=torch.channels_last)
    together = loads(one_gpu(lambda: gpupickle.dumps(views(grid().cuda()))))
    assert [view.stride() for view in together] == [view.stride() for view in views(grid())]


@LOADERS
def test_shared_storage_is_stored_once_and_stays_shared(loads):
    x = torch.zeros(100_000)
    data = gpupickle.dumps([x, x[:], x[10:].view(torch.int32)])
    assert len(data) < x.nbytes + 4096
    whole, same, bits = loads(data)
    whole[10] = 1
    assert (same[10].item(), bits[0].item()) == (1, 0x3F800000)


@pytest.mark.parametrize("index", [5, (slice(None), 5)], ids=["row", "column"])
def test_a_slice_does_not_bring_its_base(index):
    part = torch.rand(1024, 1024)[index]
    data = gpupickle.dumps(part)
    assert len(data) < 5500
    assert gpupickle.loads(data).equal(part)


@LOADERS
def test_small_tensors_can_be_resized_as_observers_need(loads):
    observer = torch.ao.quantization.PerChannelMinMaxObserver()
    loaded = loads(gpupickle.dumps(observer))
    for each in loaded, observer:
        each(grid())
        assert each.max_val.tolist() == [5, 11, 17, 23]


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_an_rnn_keeps_its_flat_weights(dumps):
    rnn = nn.LSTM(6, 3)
    flat = torch.cat([weight.detach().flatten() for weight in rnn.parameters()])
    pieces = flat.split([weight.numel() for weight in rnn.parameters()])
    for weight, piece in zip(rnn.parameters(), pieces, strict=True):
        weight.data = piece.view_as(weight)  # as cuDNN lays them out
    loaded = gpupickle.loads(dumps(rnn))
    assert len({weight.untyped_storage().data_ptr() for weight in loaded.parameters()}) == 1
    assert all(a is b for a, b in zip(loaded._flat_weights, loaded.parameters(), strict=True))
    assert loaded(grid())[0].equal(rnn(grid())[0])


@pytest.mark.parametrize(
    ("dumps", "loads"),
    [
        (gpupickle.dumps, gpupickle.loads),
        (gpupickle.dumps, pickle.loads),
        (pickle.dumps, gpupickle.loads),
    ],
)
class TestWhatNeedsAGPU:
    def test_a_capturable_optimizer_steps_on_the_cpu(self, one_gpu, dumps, loads):
        def save():
            model = models.Tied().cuda()
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1, capturable=True)
            return dumps((model, optimizer))

        model, optimizer = loads(one_gpu(save))
        assert models.outputs(model, optimizer) == models.outputs(models.trained()[0])

    def test_a_generator_keeps_its_seed(self, one_gpu, dumps, loads):
        generator = loads(one_gpu(lambda: dumps(torch.Generator("cuda").manual_seed(7))))
        expected = torch.rand(3, generator=torch.Generator().manual_seed(7))
        assert torch.rand(3, generator=generator).equal(expected)

    def test_data_parallel_runs_forward(self, two_gpus, dumps, loads):
        model = loads(two_gpus(lambda: dumps(nn.DataParallel(models.MLP().cuda()))))
        assert model(models.FEATURES).equal(models.MLP()(models.FEATURES))


def test_a_cpu_generator_goes_on_where_it_was():
    generator = torch.Generator().manual_seed(1)
    torch.rand(5, generator=generator)
    loaded = gpupickle.loads(gpupickle.dumps(generator))
    assert torch.rand(3, generator=loaded).equal(torch.rand(3, generator=generator))


def test_work_pending_on_another_stream_is_saved(one_gpu):
    def save():
        target, source = torch.zeros(1000).cuda(), torch.ones(1000).pin_memory()
        with torch.cuda.stream(torch.cuda.Stream()):
            target.copy_(source, non_blocking=True)
        return gpupickle.dumps(target)

    assert gpupickle.loads(one_gpu(save)).equal(torch.ones(1000))


@pytest.mark.parametrize("protocol", range(6))
def test_a_plain_pickle_of_cuda_tensors_loads_with_its_sharing(two_gpus, no_gpu, protocol):
    def save():
        base = grid().to("cuda:1")
        return pickle.dumps([base, base[1], grid().to("cuda:1"), torch.ones(1)], protocol)

    def load(data):
        base, row, twin, host = gpupickle.loads(data)
        row.copy_(torch.zeros(6))
        return str(base.device), str(host.device), base.cpu()[1].sum().item(), twin.cpu().tolist()

    data = two_gpus(save)
    with pytest.raises(RuntimeError, match="Attempting to deserialize object on a CUDA device"):
        pickle.loads(data)
    assert no_gpu(load, data) == ("cpu", "cpu", 0, grid().tolist())
    assert two_gpus(load, data) == ("cuda:1", "cpu", 0, grid().tolist())


@pytest.mark.parametrize("name", TENSORS)
def test_each_kind_of_tensor_from_a_plain_pickle(name):
    data = pickle.dumps(TENSORS[name]())
    assert describe(gpupickle.loads(data)) == describe(pickle.loads(data))


class Spelled(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


def test_a_subclass_with_its_own_reduction_is_left_to_torch(one_gpu):
    loaded = gpupickle.loads(
        one_gpu(lambda: gpupickle.dumps(annotated(grid().cuda().as_subclass(Spelled))))
    )
    assert describe(loaded) == describe(annotated(grid().as_subclass(Spelled)))


def without(module, *names):
    for name in names:
        del vars(module)[name]
    return module


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (nn.GELU, ["approximate"]),
        (lambda: nn.AvgPool2d(2, padding=1), ["divisor_override", "count_include_pad"]),
        (lambda: nn.BatchNorm2d(2), ["track_running_stats"]),
        (lambda: nn.LeakyReLU(0.3), ["inplace"]),
        (lambda: nn.MaxPool2d(2), ["return_indices", "ceil_mode", "dilation"]),
        (lambda: nn.Upsample(8, mode="bilinear", align_corners=True), ["align_corners"]),
    ],
)
def test_a_layer_gets_the_options_that_it_has_gained_since(make, names):
    x = grid().reshape(1, 2, 3, 4)
    assert gpupickle.loads(pickle.dumps(without(make(), *names)))(x).equal(make()(x))


def test_an_old_transformer_and_loss_work():
    layer = nn.TransformerEncoderLayer(6, 2, 4, 0)
    expected = layer(grid())
    without(without(layer, "norm_first").self_attn, "batch_first")
    data = pickle.dumps(layer, 2).replace(b"NonDynamicallyQuantizableLinear", b"_LinearWithBias")
    assert gpupickle.loads(data)(grid()).equal(expected)

    loss = without(nn.MSELoss(), "reduction")
    loss.size_average = False
    assert gpupickle.loads(pickle.dumps(loss))(torch.ones(3), torch.zeros(3)) == 3


@pytest.mark.parametrize(
    "cls", [b"torch.autograd.variable\nVariable", b"torch.nn.parameter\nParameter"]
)
def test_variables_of_torch_0_1(cls, no_frameworks):
    data = b"\x80\x02c%s\n)\x81(%sNN\x88\x89tb." % (cls, pickle.dumps(grid(), 2)[2:-1])
    assert gpupickle.loads(data).requires_grad and gpupickle.loads(data).equal(grid())
    assert no_frameworks(gpupickle.loads, data, missing="stub").tolist() == grid().tolist()


@pytest.mark.parametrize("dumps", [gpupickle.dumps, pickle.dumps])
def test_torchs_own_classes_are_still_themselves(dumps):
    classes = [torch.device, torch.FloatStorage, torch.FloatTensor, nn.Parameter]
    assert gpupickle.loads(dumps(classes)) == classes
    assert gpupickle.loads(dumps(torch.cuda.FloatTensor)) is torch.FloatTensor


def test_a_storage_that_torch_0_3_pickled_as_a_list(no_frameworks):
    storage = b"ctorch.cuda\nFloatStorage\n((F1.5\nF2.5\nltR"
    data = b"ctorch._utils\n_rebuild_tensor\n(%sI0\n(I2\nt(I1\nttR." % storage
    assert gpupickle.loads(data, safe=True).tolist() == [1.5, 2.5]
    assert no_frameworks(gpupickle.loads, data, missing="stub").tolist() == [1.5, 2.5]


def test_a_large_tensor_keeps_its_memory_when_its_neighbours_are_gone():
    tensors = [torch.rand(300_000) for _ in range(5)]
    storage = gpupickle.loads(gpupickle.dumps(tensors))[2].untyped_storage()
    gc.collect()
    assert torch.empty(0).set_(storage).equal(tensors[2])


def test_a_save_in_inference_mode_does_not_spoil_the_next():
    def run():
        with torch.inference_mode():
            first = gpupickle.dumps(grid().cuda())
        return first, gpupickle.dumps(grid().cuda())

    assert all(gpupickle.loads(data).equal(grid()) for data in fresh(run, gpus=1))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_current_module_gains_no_attribute():
    data = pickle.dumps(nn.Transformer(4, 2, 1, 1, 4))
    for ours, theirs in zip(
        gpupickle.loads(data).modules(), pickle.loads(data).modules(), strict=True
    ):
        assert vars(ours).keys() == vars(theirs).keys()
