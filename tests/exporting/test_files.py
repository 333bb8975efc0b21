"""Exported files, against onnx's own checker and reference evaluator."""

import inspect
import sys

import numpy as np
import pytest

import bibun as bb
from bibun import models, nn

onnx = pytest.importorskip("onnx")
reference = pytest.importorskip("onnx.reference")
pytestmark = pytest.mark.filterwarnings("error:the f")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def data(*shape, dtype=float):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def run(path, *arrays):
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    feed = dict(zip([each.name for each in model.graph.input], arrays, strict=True))
    with np.errstate(all="ignore"):
        return reference.ReferenceEvaluator(model).run(None, feed)


def declared(path):
    graph = onnx.load(path).graph
    shapes = {each.name: each.type.tensor_type.shape.dim for each in (*graph.input, *graph.output)}
    return {name: [axis.dim_param or axis.dim_value for axis in shape] for name, shape in shapes.items()}


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def recurrence(x):
    state = np.zeros(3)
    for i in range(len(x)):
        state = np.tanh(state + x[i]) if x[i, 0] > 0 else state * 0.5
    return state


def halving(x):
    rest = x[:, 0]
    while np.abs(rest).max() > 0.1:
        rest = np.sin(rest) / 2
    return rest


def counted(x):
    total, step = 0, x[0, 0] ** 2 + 1
    while step < 50:
        total, step = total + step, step * 2
    return total


def special_at_one(x):
    return x + 100 if len(x) == 1 else x / len(x)


def with_unused_roots(x):
    """The roots of negative numbers are NaN, but are never read."""
    roots, y = np.sqrt(x), np.zeros(len(x))
    for i in range(1, len(x)):
        y[i] = np.sin(y[i - 1]) + (roots[i, 0] if x[i, 0] > 0 else x[i, 1])
    return np.sum(y**2) + x.sum()


FUNCTIONS = {
    "mean": lambda x: x - x.mean(0),
    "transpose": lambda x: x.T @ x[::-1],
    "differences": lambda x: np.cumsum(x[1:] - x[:-1], 0),
    "gradient": bb.grad(lambda x: np.sum(np.sin(x) * x.mean(0))),
    "complex": lambda x: np.abs(np.exp(1j * x) + x),
    "recurrence": recurrence,
    "while": halving,
    "sum from an integer": counted,
    "one": special_at_one,
    "multiple": lambda x: x * (2 if len(x) % 17 else 3),
    "reflection": lambda x: nn.ReflectionPad1d(2)(x[:, None]),
    "warping": lambda x: nn.functional.grid_sample(x[:, None, None], x[:, None, None, :2]),
    "search": lambda x: np.searchsorted(np.array([-1, 0, 1.0]), x),
    "padding": lambda x: np.pad(x, 1).T.ravel(),
    "slopes": lambda x: np.gradient(x, axis=1),
    "taking": lambda x: np.take_along_axis(x, np.argsort(x, 1), 1),
    "underscore": lambda _0: _0 * 2,
}


@pytest.mark.parametrize("example", [1, 3])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_lengths_give_numpys_numbers(name, example, path):
    bb.export(FUNCTIONS[name], (data(example, 3),), path)
    for length in (1, 2, 3, 8, 17):
        x = data(length, 3)
        np.testing.assert_allclose(run(path, x)[0], FUNCTIONS[name](x), atol=1e-12, strict=True)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_gradient_of_a_counted_loop_takes_other_lengths(path):
    slope = bb.grad(with_unused_roots)
    bb.export(slope, (data(20, 2),), path)
    for x in (data(2, 2), data(25, 2)):
        np.testing.assert_allclose(run(path, x)[0], slope(x), equal_nan=False)


def test_two_long_inputs_get_their_own_version(path):
    bb.export(lambda a, b: a * (2 if len(a) > 20 and len(b) > 20 else 3), (data(4), data(5)), path)
    np.testing.assert_allclose(run(path, data(30), data(40))[0], data(30) * 2)


@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_normalized_layer_that_was_never_called(wrap, path):
    bb.seed(0)
    layer = wrap(nn.Linear(3, 2, dtype=float)).eval()
    bb.export(layer, (data(2, 3),), path)
    np.testing.assert_allclose(run(path, data(5, 3))[0], layer(data(5, 3)).data)


def test_a_network_is_made_of_onnxs_own_layers(path):
    bb.seed(0)
    model, images = models.LeNet(image_size=16), data(2, 1, 16, 16, dtype="f")
    bb.export(model, (images[:1],), path)
    assert declared(path) == {"images": ["batch", 1, 16, 16], "output": ["batch", 10]}
    assert (operators(path).count("Conv"), operators(path).count("MatMul")) == (2, 3)
    assert "MaxPool" in operators(path)
    np.testing.assert_allclose(run(path, images)[0], model(images).data, atol=1e-6)


def test_only_lengths_that_the_function_ties_are_tied(path):
    bb.export(lambda x, y, w: {"loss": np.mean((x @ w - y) ** 2)}, (data(4, 4), data(4), data(4)), path)
    assert declared(path) == {"x": ["batch", 4], "y": ["batch"], "w": [4], "output_loss": []}
    with pytest.raises(IndexError):
        run(path, data(5, 4), data(1), data(4))
    bb.export(lambda a, b: a @ b.T, (x := data(4, 3), x), path)
    assert declared(path) == {"a": ["batch", 3], "b": ["b_length", 3], "output": ["batch", "b_length"]}
    np.testing.assert_allclose(run(path, data(1, 3), data(6, 3))[0], data(1, 3) @ data(6, 3).T)


def test_an_axis_whose_number_python_needs_is_declared_fixed(path):
    with pytest.warns(RuntimeWarning, match="first axis of x is fixed.*test_files.py, line"):
        bb.export(lambda x: x * int(str(len(x))), (data(4),), path)
    assert declared(path) == {"x": [4], "output": [4]}
    with pytest.warns(RuntimeWarning, match="its example is empty"):
        bb.export(np.sin, (data(0),), path)


def test_the_gradient_of_a_while_loop_keeps_the_examples_length(path):
    slope = bb.grad(lambda x: halving(x).sum())
    with pytest.warns(RuntimeWarning, match="gradient of the loop at .*test_files.py"):
        bb.export(slope, (np.zeros((4, 3)),), path)
    assert declared(path)["x"] == [4, 3]
    np.testing.assert_allclose(run(path, data(4, 3))[0], slope(data(4, 3)))


def test_lengths_and_indices_that_numpy_rejects_are_errors(path):
    bb.export(lambda x, at: x.reshape(-1, 2)[at], (data(6), np.int64(0)), path)
    np.testing.assert_array_equal(run(path, data(8), np.array(-1))[0], data(8)[6:])
    for length, at in ((7, 0), (8, 4), (8, -5)):
        with pytest.raises(IndexError):
            run(path, data(length), np.array(at))


def test_large_weights_go_beside_the_file(path, monkeypatch):
    monkeypatch.setattr("bibun.exporting.model.LARGEST_FILE", 5000)
    weight = data(30, 40).T
    bb.export(lambda x: x @ weight, (data(2, 40),), path)
    assert path.stat().st_size < 5000 and len(list(path.parent.glob("model.onnx.*.data"))) == 1
    np.testing.assert_allclose(run(path, data(3, 40))[0], data(3, 40) @ weight)


STATE, SEEN, WEIGHT, DROPOUT = np.zeros(3), [], bb.Parameter(np.ones(3)), nn.Dropout(0.5)
REFUSED = {
    "call of print": lambda x: print(x) or x,
    "debug_print": lambda x: bb.debug_print(x) or x,
    "random draw": lambda x: DROPOUT(x),
    "draw cannot": lambda x: x + bb.random.normal(),
    "write to training": lambda x: vars(DROPOUT).__setitem__("training", False) or x,
    "call of .*rand": lambda x: x + np.random.rand(),
    "write to STATE": lambda x: np.add(STATE, x[0], out=STATE),
    "write to SEEN": lambda x: SEEN.append(1) or x,
    "write to WEIGHT.grad": lambda x: (WEIGHT * x).sum().backward() or x,
    "write into an argument": lambda x: np.negative(x, out=x),
    "svd": lambda x: np.linalg.svd(x)[1],
    "complex result": lambda x: x * 1j,
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_line_and_changes_nothing(name, path):
    path.write_bytes(b"earlier")
    counter, line = bb.random.counter.copy(), inspect.getsourcelines(REFUSED[name])[1]
    with pytest.raises(bb.CompileError, match=f"line {line}: .*{name}"):
        bb.export(REFUSED[name], (data(4, 3),), path)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"earlier"]
    assert not STATE.any() and not SEEN and WEIGHT.grad is None and bb.random.counter == counter


def test_bad_arguments(path):
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        bb.export(np.sin, data(3), path)
    with pytest.raises(TypeError, match="its two parts"):
        bb.export(np.abs, (data(3) * 1j,), path)
    with pytest.raises(TypeError, match="would have no input"):
        bb.export(np.sin, ([1.0, 2.0],), path)
    with pytest.raises(ValueError, match="returns no array"):
        bb.export(lambda x: None, (data(3),), path)
    with pytest.raises(bb.CompileError, match=r"output\[1\] cannot be exported"):
        bb.export(lambda x: (x, x[x > 0]), (data(3),), path)
    assert not path.exists()


def test_a_missing_package_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"bibun\[onnx\]"):
        bb.export(np.sin, (data(3),), path)
