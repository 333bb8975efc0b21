"""Exported files in ONNX Runtime, against NumPy and bibun's own eager code."""

import ast
import copy
import itertools
import re
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.special

import bibun as bb
from benchmarks.loops import arrays, scalars  # noqa: F401 - they register their programs.
from benchmarks.loops.programs import PROGRAMS
from bibun import models, nn
from bibun.exporting.elementwise import FORMULAS
from bibun.nn import functional as F
from bibun.trees import flatten
from tests.ops.samples import NAMES, SAMPLES, Sample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TOLERANCES = {2: 2e-3, 4: 3e-5, 8: 1e-11}
NOT_IN_ONNX = (
    r"(argpartition|beta|betaln|binary_exponent|bitwise_count|eigh|erfinv|gamma|gammaln|gcd|lcm|ldexp|ndtri|nextafter"
    r"|pinv|psi|qr|spacing|svd|a complex result|of complex numbers) cannot be exported|needs Python"
)


@pytest.fixture
def exported(tmp_path):
    def export(function, *examples):
        bb.export(function, examples, path := tmp_path / "model.onnx")
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(path, options)

        def run(*arguments):
            given = [np.array(x) for x in flatten(arguments)[0] if isinstance(x, np.ndarray | np.generic)]
            return session.run(None, dict(zip([each.name for each in session.get_inputs()], given, strict=True)))

        run.shapes, run.path = [each.shape for each in session.get_inputs()], path
        return run

    return export


def assert_matches(run, function, *arguments, tolerance=None):
    with np.errstate(all="ignore"):
        expected = flatten(function(*copy.deepcopy(arguments)))[0]
    for found, wanted in zip(run(*arguments), expected, strict=True):
        wanted = np.asarray(wanted.data if isinstance(wanted, bb.Variable) else wanted)
        if wanted.dtype.kind == "f":
            limit = tolerance or TOLERANCES[wanted.itemsize]
            np.testing.assert_allclose(found, wanted, limit, limit / 10, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)


def data(*shape, dtype="f"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def expressions():
    for line in SAMPLES:
        tree = ast.parse(line, mode="eval").body
        yield from map(ast.unparse, tree.elts if isinstance(tree, ast.Tuple) else [tree])


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize("expression", list(expressions()))
def test_a_sample_matches_or_is_refused_by_name(expression, dtype, exported):
    sample, scope = Sample(expression), dict(NAMES)
    exec(f"def function({', '.join(sample.floats + sample.integers)}): return {expression}", scope)
    function, examples = scope["function"], sample.arguments(dtype)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run = exported(function, *examples)
    except bb.CompileError as error:
        assert re.search(NOT_IN_ONNX, str(error))
        return
    assert_matches(run, function, *examples)
    rng, has_gaps = np.random.default_rng(0), any("the file raises" in str(each.message) for each in caught)
    for length in (1, 2, 6):
        others = [
            stretched(x, length, rng) if shape and isinstance(shape[0], str) else x
            for x, shape in zip(examples, run.shapes, strict=True)
        ]
        try:
            with np.errstate(all="ignore"):
                function(*copy.deepcopy(others))
        except (ValueError, IndexError, TypeError, ZeroDivisionError):
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                run(*others)
            continue
        try:
            run(*others)
        except Exception as error:
            assert has_gaps and "was not exported for first axes" in str(error)
        else:
            assert_matches(run, function, *others)


def stretched(x, length, rng):
    """Floats do not repeat, since NumPy's usual sort may order ties in any way."""
    rows = np.resize(x, (length, *x.shape[1:]))
    return rows * rng.uniform(0.9, 1, rows.shape).astype(x.dtype) if x.dtype.kind == "f" else rows


UFUNCS = {name: getattr(np, name, None) or getattr(scipy.special, name, None) for name in FORMULAS}
UFUNCS = {name: each for name, each in UFUNCS.items() if isinstance(each, np.ufunc)} | {"expit": scipy.special.expit}
SIZES = [0.0, 1e-30, 1e-9, 1e-4, 0.3, 0.5, 0.9999, 1, 1.0001, 1.5, 2, 2.5, 3, 8, 9, 20, 80, 1000, 1e12, 1e30, np.inf]


def special_values(dtype):
    if dtype.kind == "f":
        return np.array([*SIZES, *(-x for x in SIZES), np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 3, 7, 8, 31, 62, 63, 64, -1, -2, -7, limits.min, limits.max, limits.max // 3]).astype(
        dtype
    )


LOOPS = [
    (name, char)
    for name, each in UFUNCS.items()
    for char in "fd?bBiIq"
    if any(x.startswith(f"{char * each.nin}-") for x in each.types)
]


@pytest.mark.parametrize(("name", "dtype"), LOOPS)
def test_a_ufunc_is_right_at_special_values(name, dtype, exported):
    ufunc, values = UFUNCS[name], special_values(dtype := np.dtype(dtype))
    operands = [np.array(each) for each in zip(*itertools.product(values, repeat=ufunc.nin), strict=True)]
    if name == "power" and dtype.kind == "i":
        operands[1] = np.maximum(operands[1], 0)
    if name == "reciprocal" and dtype.kind != "f":
        with pytest.raises(bb.CompileError, match="reciprocal of integers"):
            exported(ufunc, *operands)
        return
    with np.errstate(all="ignore"):
        (found,), wanted = exported(ufunc, *operands)(*operands), ufunc(*operands)
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(found, wanted, strict=True)
        return
    limits = np.finfo(wanted.dtype)
    floor = limits.eps if name.startswith("logaddexp") else limits.tiny  # Near zero these cancel, in NumPy too.
    np.testing.assert_allclose(found, wanted, 64 * limits.eps, floor, strict=True)
    if "max" not in name and "min" not in name:  # NumPy leaves the choice between the zeros open.
        np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


EDGES = {
    "extrema": lambda x: (x.max(1), x.min(1), x.max(), x.argmax(1), x.argmin(0)),
    "pools": lambda x: (F.max_pool1d(x[None], 2, padding=1), F.avg_pool1d(x[None], 2), F.relu(x)),
    "sorts": lambda x: (np.sort(x), np.argsort(x, 0, stable=True), np.argsort(x, 1, stable=True)),
    "zeros": lambda x: (
        np.signbit([np.where(x < 1, x * 0, 1), np.where(x < 1, -0.0, 0.0), x * 0 + 0.0]) & np.isfinite(x)
    ),
    "empty": lambda x: (x[:, :0].sum(1), x[:, :0] @ x[:, :0].T, x[4:].sum(0), np.concatenate([x[4:], x]), x[:, :0] * 2),
    "unused": bb.grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum()),
}


@pytest.mark.parametrize("dtype", ["e", "f", "d"])
@pytest.mark.parametrize("name", EDGES)
def test_nan_infinity_and_empty_arrays(name, dtype, exported):
    x = np.array(list(itertools.product([np.nan, -np.inf, np.inf, -1, 2], repeat=4)), dtype)
    run = exported(EDGES[name], x)
    for rows in (x, x[156:157], x[-4:]):
        assert_matches(run, EDGES[name], rows)


@pytest.mark.parametrize("dtype", list("?bBhiIq"))
def test_integers_stay_exact(dtype, exported):
    def function(x):
        return x.sum(0), x.max(0), x.min(1), np.cumsum(x, 1), x @ x.T, np.sort(x, 0), np.pad(x, 1), x[::-1, -1]

    x = np.random.default_rng(0).choice(special_values(np.dtype(dtype)), (40, 17))
    assert_matches(exported(function, x), function, x)


MODELS = {
    "MLP": (lambda: models.MLP([20, 30, 5], dropout=0.5), (20,)),
    "LeNet": (models.LeNet, (1, 28, 28)),
    "resnet18": (models.resnet18, (3, 64, 64)),
    "resnet50": (models.resnet50, (3, 64, 64)),
    "vgg16": (models.vgg16, (3, 32, 32)),
    "GPT2": (lambda: models.GPT2(n_layer=2, n_embd=32, n_head=4, vocab_size=50), (9,)),
    "LSTM": (lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), (9, 4)),
    "GRU": (lambda: nn.GRU(4, 6), (9, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation="gelu"), (9, 8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_same_numbers_at_other_batch_sizes(name, exported):
    bb.seed(0)
    make, shape = MODELS[name]
    model = make().eval()
    batches = [data(n, *shape) for n in (2, 1, 3, 4)]
    batches = [(np.abs(x) * 10).astype(int) % 50 for x in batches] if name == "GPT2" else batches
    run = exported(model, batches[0])
    weights = sum(np.asarray(x).nbytes for x in model.state_dict().values())
    assert run.shapes == [["batch", *shape]] and run.path.stat().st_size < weights + 200_000
    for x in batches:
        found, wanted = run(x)[0], flatten(model(x))[0][0].data
        np.testing.assert_allclose(found, wanted, 0, 2e-5 * np.abs(wanted).max(), strict=True)


LAYERS = {
    "Conv": (lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), 2), (4, 7, 8), (6, 2, 3, 2)),
    "Conv, 1": (lambda x, w: F.conv1d(x, w, None, 3), (4, 11), (6, 4, 1)),
    "Conv, 3": (lambda x, w: F.conv3d(x, w, padding=1), (2, 4, 4, 4), (3, 2, 2, 3, 2)),
    "ConvTranspose": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2, (1, 2)), (4, 5, 6), (4, 3, 3, 2)),
    "MaxPool": (lambda x, w: F.max_pool2d(x * w, 3, 2, 1, ceil_mode=True), (2, 8, 7), (7,)),
    "AveragePool": (lambda x, w: F.avg_pool2d(x * w, 3, 2, 1, count_include_pad=False), (2, 8, 7), (7,)),
}


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_sliding_layer_and_its_gradients(name, dtype, exported):
    layer, shape, of_weight = LAYERS[name]
    weight = data(*of_weight, dtype=dtype)

    def function(x):
        return layer(x, weight), bb.grad(lambda x, w: np.sin(layer(x, w)).sum(), (0, 1))(x, weight)

    run = exported(function, data(2, *shape, dtype=dtype))
    assert dtype == "d" or name.split(",")[0] in str(onnx.load(run.path).graph.node)
    for length in (1, 2, 5):
        assert_matches(run, function, data(length, *shape, dtype=dtype), tolerance=1e-3 if dtype == "f" else None)


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize("length", [1, 2, 8, 15, 100, 256])
def test_fourier_transforms(length, dtype, exported):
    def function(x):
        z = x + 1j * x[:, ::-1]
        spectra = np.fft.rfft(x, norm="ortho"), np.fft.fft(z, norm="ortho"), np.fft.ifft(z.T, axis=0)
        return [(each.real, each.imag) for each in spectra], np.fft.irfft(z, length), np.fft.irfft(z, length + 1)

    x = data(3, length, dtype=dtype)
    assert_matches(exported(function, x), function, x)


@pytest.mark.parametrize("is_gradient", [False, True], ids=["value", "gradient"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_plain_loop(name, is_gradient, exported):
    program = PROGRAMS[name]

    def value(*arguments):
        return program.function(*[x.copy() if isinstance(x, np.ndarray) else x for x in arguments])

    function = bb.grad(lambda *arguments: np.sum(np.sin(value(*arguments)))) if is_gradient else value
    arguments = program.arguments(program.small)
    assert_matches(exported(function, *arguments), function, *arguments, tolerance=1e-7)


def test_a_raise_is_an_error_only_where_it_is_reached(exported):
    def function(x):
        total = 0.0
        for i in range(len(x)):
            if x[i] < 0:
                raise ValueError("negative")
            total += np.sqrt(x[i])
        return total

    run = exported(function, np.ones(30))
    assert_matches(run, function, np.arange(7.0))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(np.array([1.0, -1.0]))
