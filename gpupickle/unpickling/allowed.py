"""The exact names that a safe load may import, and the presets that add to them.

A name belongs here only if, whatever arguments and state a file gives it, it runs no other
code and touches nothing outside the objects of that load. A `NameRule.check_call` narrows
the calls of those that would otherwise not qualify.
"""

import importlib
import itertools
from collections.abc import Callable, Iterator

FullName = tuple[str, str]  # a module and a qualified name


def _names(table: dict[str, str], prefix: str = "") -> frozenset[FullName]:
    return frozenset((prefix + key, name) for key, row in table.items() for name in row.split())


def _each_rank(kinds: str) -> str:
    return " ".join(f"{kind}{rank}d" for kind in kinds.split() for rank in (1, 2, 3))


_PATHS = "PurePosixPath PureWindowsPath PosixPath WindowsPath"
_STANDARD = {
    "builtins": """bool bytearray bytes complex dict float frozenset int list object range set
        slice str tuple Ellipsis NotImplemented""",
    "collections": "Counter OrderedDict defaultdict deque",
    "copyreg": "__newobj__ __newobj_ex__",
    "_operator": "getitem is_",
    "argparse": "Namespace",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "functools": "partial",
    "fractions": "Fraction",
    "pathlib": _PATHS,
    "types": "SimpleNamespace",
    "gpupickle.stored": "Definition use restore_net unpack_values",
    "gpupickle.mixin": "PortableNet",
}
_SPARSE = ("csr", "csc", "coo", "dia")
_NUMPY = {
    "numpy": """ndarray ndarray.view dtype take matrix bool bool_ bytes_ str_ int8 int16 int32
        int64 longlong uint8 uint16 uint32 uint64 ulonglong float16 float32 float64 complex64
        complex128""",
    "numpy.random": "RandomState",
    "numpy.random._pickle": "__randomstate_ctor __generator_ctor __bit_generator_ctor",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "numpy.ma": "MaskedArray",
    "numpy.ma.core": "MaskedArray _mareconstruct",
    "scipy.sparse": " ".join(f"{form}_matrix {form}_array" for form in _SPARSE),
    **{f"scipy.sparse._{form}": f"{form}_matrix {form}_array" for form in _SPARSE},
}
TENSOR_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
}
# The integers that each quantized dtype is made of. Those of less than a byte are packed in uint8.
QUANTIZED = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}
STORAGE_TYPES = {
    **TENSOR_TYPES,
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
}
_TYPES = " ".join([*(f"{k}Tensor" for k in TENSOR_TYPES), *(f"{k}Storage" for k in STORAGE_TYPES)])
_TORCH = {
    "torch": f"""Size Tensor device Generator Generator.set_state Generator.manual_seed from_numpy
        Tensor.as_subclass Tensor.requires_grad_ Tensor.storage Tensor.untyped_storage conj
        _neg_view _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor
        per_tensor_affine per_channel_affine per_channel_affine_float_qparams qint8 quint8 qint32
        {" ".join(TENSOR_TYPES.values())} uint16 uint32 uint64 complex32 complex64 complex128
        float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2
        {_TYPES}""",
    "torch.cuda": _TYPES,
    "torch.storage": "UntypedStorage",
    "torch._C": "Generator",
    "torch._C._nn": "gelu",
    "torch._utils": """_rebuild_parameter _rebuild_meta_tensor_no_storage
        _rebuild_sparse_tensor""",
    "torch.serialization": "_get_layout",
    "torch.torch_version": "TorchVersion",
    "torch.autograd.variable": "Variable",
    "torch.amp.grad_scaler": "GradScaler _refresh_per_optimizer_state",
    "torch.cpu.amp.grad_scaler": "GradScaler",
    "torch.cuda.amp.grad_scaler": "GradScaler _refresh_per_optimizer_state",
    "torch.nn": "Parameter",
    "torch.nn.parameter": "Parameter",
    "torch.nn.functional": """relu gelu silu elu leaky_relu binary_cross_entropy cross_entropy
        binary_cross_entropy_with_logits l1_loss mse_loss nll_loss smooth_l1_loss""",
    "torch.nn.backends.thnn": "_get_thnn_function_backend",
    "torch.nn.parallel.data_parallel": "DataParallel",
    "torch.optim": "Adafactor Muon",
    **{
        f"torch.optim.{name.lower()}": name
        for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "LBFGS", "NAdam")
    },
    **{f"torch.optim.{name.lower()}": name for name in ("RAdam", "RMSprop", "Rprop", "SGD")},
    "torch.optim.sparse_adam": "SparseAdam",
    "torch.optim.lr_scheduler": """ChainedScheduler ConstantLR CosineAnnealingLR
        CosineAnnealingWarmRestarts CyclicLR ExponentialLR LambdaLR LinearLR MultiplicativeLR
        MultiStepLR OneCycleLR PolynomialLR ReduceLROnPlateau SequentialLR StepLR""",
}
_LAYERS = {
    "activation": """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU
        LogSigmoid LogSoftmax Mish MultiheadAttention PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid
        Softmax Softmax2d Softmin Softplus Softshrink Softsign Tanh Tanhshrink Threshold""",
    "adaptive": "AdaptiveLogSoftmaxWithLoss",
    "batchnorm": _each_rank("BatchNorm") + " SyncBatchNorm",
    "channelshuffle": "ChannelShuffle",
    "container": "Container ModuleDict ModuleList ParameterDict ParameterList Sequential",
    "conv": _each_rank("Conv ConvTranspose"),
    "distance": "CosineSimilarity PairwiseDistance",
    "dropout": _each_rank("Dropout") + " AlphaDropout Dropout FeatureAlphaDropout",
    "flatten": "Flatten Unflatten",
    "fold": "Fold Unfold",
    "instancenorm": _each_rank("InstanceNorm"),
    "linear": "Bilinear Identity Linear NonDynamicallyQuantizableLinear",
    "loss": """BCELoss BCEWithLogitsLoss CTCLoss CosineEmbeddingLoss CrossEntropyLoss
        GaussianNLLLoss HingeEmbeddingLoss HuberLoss KLDivLoss L1Loss LinearCrossEntropyLoss
        MSELoss MarginRankingLoss MultiLabelMarginLoss MultiLabelSoftMarginLoss MultiMarginLoss
        NLLLoss NLLLoss2d PoissonNLLLoss SmoothL1Loss SoftMarginLoss TripletMarginLoss
        TripletMarginWithDistanceLoss""",
    "module": "Module",
    "normalization": "CrossMapLRN2d GroupNorm LayerNorm LocalResponseNorm RMSNorm",
    "padding": _each_rank("CircularPad ConstantPad ReflectionPad ReplicationPad ZeroPad"),
    "pixelshuffle": "PixelShuffle PixelUnshuffle",
    "pooling": _each_rank("AdaptiveAvgPool AdaptiveMaxPool AvgPool LPPool MaxPool MaxUnpool")
    + " FractionalMaxPool2d FractionalMaxPool3d",
    "rnn": "GRU GRUCell LSTM LSTMCell RNN RNNCell",
    "sparse": "Embedding EmbeddingBag",
    "transformer": """Transformer TransformerDecoder TransformerDecoderLayer TransformerEncoder
        TransformerEncoderLayer""",
    "upsampling": "Upsample UpsamplingBilinear2d UpsamplingNearest2d",
}

ALLOWED = _names({**_STANDARD, **_NUMPY, **_TORCH}) | _names(_LAYERS, "torch.nn.modules.")

# What fitted estimators hold, apart from other estimators.
_LOSSES = "AbsoluteError HalfBinomialLoss HalfGammaLoss HalfMultinomialLoss HalfPoissonLoss "
_LOSSES += "HalfSquaredError HalfTweedieLoss HalfTweedieLossIdentity HuberLoss PinballLoss "
_LOSSES += "ExponentialLoss"
_COMPILED_LOSSES = " ".join(f"Cy{name} __pyx_unpickle_Cy{name}" for name in _LOSSES.split())
_METRICS = "Euclidean Manhattan Chebyshev Minkowski Haversine"
_SKLEARN_PARTS = {
    "_loss._loss": _COMPILED_LOSSES,
    "_loss.link": "Interval IdentityLink LogLink LogitLink HalfLogitLink MultinomialLogit",
    "_loss.loss": _LOSSES,
    "calibration": "_CalibratedClassifier _SigmoidCalibration",
    "compose._column_transformer": "make_column_selector _RemainderColsList",
    "ensemble._hist_gradient_boosting.binning": "_BinMapper",
    "ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "feature_selection._univariate_selection": "chi2 f_classif f_regression",
    "linear_model._sgd_fast": "Hinge SquaredHinge ModifiedHuber EpsilonInsensitive",
    "metrics._dist_metrics": "newObj " + " ".join(f"{m}Distance64" for m in _METRICS.split()),
    "metrics._scorer": "_PassthroughScorer _passthrough_scorer",
    "model_selection._split": "KFold ShuffleSplit StratifiedKFold TimeSeriesSplit",
    "neighbors._ball_tree": "BallTree newObj",
    "neighbors._kd_tree": "KDTree newObj",
    "neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "tree._tree": "Tree",
    "utils._bunch": "Bunch",
}
_RETIRED = """AdaBoostClassifier CalibratedScores LinearSVC LogisticRegression
    LogisticRegressionCV OneVsRestClassifier"""
_SKORCH = {
    "skorch.net": "NeuralNet",
    "skorch.classifier": "NeuralNetBinaryClassifier NeuralNetClassifier",
    "skorch.regressor": "NeuralNetRegressor",
    "skorch.callbacks.logging": "EpochTimer PrintLog",
    "skorch.callbacks.lr_scheduler": "LRScheduler",
    "skorch.callbacks.regularization": "GradientNormClipping",
    "skorch.callbacks.scoring": "BatchScoring EpochScoring PassthroughScoring",
    "skorch.callbacks.training": "EarlyStopping",
    "skorch.dataset": "Dataset ValidSplit",
    "skorch.history": "History",
    "skorch.setter": "optimizer_setter",
    "skorch.utils": """noop to_numpy train_loss_score valid_loss_score _indexing_dict
        _indexing_list_tuple_of_data _indexing_ndframe _indexing_none _indexing_other""",
    "torch.utils.data.dataloader": "DataLoader",
    "builtins": "print",
}


def _sklearn() -> Iterator[FullName]:
    for _, cls in importlib.import_module("sklearn.utils").all_estimators():
        yield cls.__module__, cls.__qualname__
    yield from _names(_SKLEARN_PARTS, "sklearn.")
    yield from _names({"gpupickle.stored": _RETIRED})


PRESETS: dict[str, Callable[[], Iterator[FullName]]] = {
    "sklearn": _sklearn,
    "skorch": lambda: itertools.chain(_sklearn(), _names(_SKORCH)),
}
