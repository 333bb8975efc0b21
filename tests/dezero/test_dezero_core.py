import copy
import gc
import pickle
import shutil
import weakref

import numpy as np
import pytest

import bibun as bb
import bibun.dezero.functions as F
from bibun import dezero
from bibun.dezero import Function, Parameter, Variable
from bibun.dezero.utils import get_dot_graph, gradient_check, plot_dot_graph

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")


def scalar(value):
    return Variable(np.array(value))


class Cube(Function):
    def forward(self, x):
        return x**3

    def backward(self, gy):
        (x,) = self.inputs
        assert type(x) is type(gy) is Variable
        return 3 * x**2 * gy


class Growth(Function):
    def __init__(self, rate):
        self.rate = rate

    def forward(self, x):
        return dezero.cuda.get_array_module(x).exp(self.rate * x)

    def backward(self, gy):
        return gy * self.outputs[0]() * self.rate


class SumAndProduct(Function):
    def forward(self, a, b):
        self.shapes = a.shape, b.shape
        return a + b, a * b

    def backward(self, gs, gp):
        a, b = self.inputs
        return F.sum_to(gs + gp * b, self.shapes[0]), F.sum_to(gs + gp * a, self.shapes[1])


def test_backward_by_hand_and_automatically():
    first, second, x = Cube(), Growth(2), scalar(0.5)
    a = first(x)
    y = second(a)
    assert y.creator is second and second.inputs[0] is a and a.creator is first and first.outputs[0]() is a
    assert (x.generation, a.generation, second.generation, y.generation) == (0, 1, 1, 2)
    by_hand = first.backward(second.backward(np.array(1.0)))
    y.backward()
    assert float(by_hand) == float(x.grad) == pytest.approx(1.5 * np.exp(0.25))
    assert a.grad is None and y.grad is None


def test_users_functions_have_higher_derivatives_and_several_results():
    x = scalar(0.5)
    Growth(2)(Cube()(x)).backward(create_graph=True)
    slope = x.grad
    x.cleargrad()
    slope.backward()
    assert float(x.grad) == pytest.approx((6 + 1.5**2) * np.exp(0.25))
    other = np.random.randn(2, 3)
    assert gradient_check(lambda a: F.mul(*SumAndProduct()(a, other)), np.random.randn(3))


def test_a_graph_is_freed_without_the_collector():
    gc.disable()
    try:
        inner = Cube()(scalar(2.0))
        y, alive = Cube()(inner), weakref.ref(inner)
        del inner, y
        assert alive() is None
    finally:
        gc.enable()


def test_goldstein_price():
    x, y = scalar(1.0), scalar(1.0)
    left = 1 + (x + y + 1) ** 2 * (19 - 14 * x + 3 * x**2 - 14 * y + 6 * x * y + 3 * y**2)
    right = 30 + (2 * x - 3 * y) ** 2 * (18 - 32 * x + 12 * x**2 + 48 * y - 36 * x * y + 27 * y**2)
    (left * right).backward()
    assert f"{x.grad} {y.grad}" == "variable(-5376.0) variable(8064.0)"


def test_taylor_series():
    x, total, term, n = scalar(0.7), 0, 1, 0
    while abs(float(term)) > 1e-12:
        total += term
        n += 1
        term = term * x / n
    total.backward()
    assert float(x.grad) == pytest.approx(np.exp(0.7))


def test_rosenbrock_descent_and_newtons_method():
    a, b, (p, q) = scalar(0.0), scalar(2.0), (0.0, 2.0)
    for _ in range(50):
        a.cleargrad(), b.cleargrad()
        (100 * (b - a**2) ** 2 + (a - 1) ** 2).backward()
        a.data -= 0.001 * a.grad.data
        b.data -= 0.001 * b.grad.data
        p, q = p + 0.001 * (400 * p * (q - p * p) - 2 * (p - 1)), q - 0.2 * (q - p * p)
    assert (a.data, b.data) == pytest.approx((p, q))
    x = scalar(2.0)
    for _ in range(10):
        x.cleargrad()
        (x**4 - 2 * x**2).backward(create_graph=True)
        slope = x.grad
        x.cleargrad()
        slope.backward()
        x.data -= slope.data / x.grad.data
    assert repr(x) == "variable(1.0)"


def test_the_eighth_derivative_of_tanh_is_right_and_can_be_drawn():
    x, polynomial = Variable(np.array(1.0), "x"), np.polynomial.Polynomial([0, 1])
    y = F.tanh(x)
    for _ in range(8):
        x.cleargrad()
        y.backward(create_graph=True)
        y, polynomial = x.grad, polynomial.deriv() * [1, 0, -1]
    assert float(y) == pytest.approx(polynomial(np.tanh(1)))
    y.name = "gx8"
    assert plot_dot_graph(y, verbose=False, to_file="tanh.dot").content.count(b"label=gx8") == 1


@pytest.mark.parametrize("f", [lambda slope: slope, lambda slope: slope**3])
def test_a_constant_derivative_can_be_differentiated(f):
    x = scalar(1.0)
    (2 * x).backward(create_graph=True)
    slope = x.grad
    x.cleargrad()
    f(slope).backward()
    assert x.grad is None


def test_integers_keep_their_dtype_and_get_gradients():
    x, c = Variable(np.array([[1, 2, 3], [4, 5, 6]])), Variable(np.array([10]))
    y = F.sum((x.T.reshape(6) + c)[[0, 0, 1]] ** 2)
    y.backward(retain_grad=True)
    assert (str(y), str(c.grad), str(y.grad)) == ("variable(438)", "variable([72])", "variable(1)")
    assert str(x.grad) == "variable([[44  0  0]\n          [28  0  0]])"
    x.cleargrad()
    F.sum(F.sin(Cube()(x)[0] / 4)).backward()
    np.testing.assert_allclose(x.grad.data[0], np.cos(x.data[0] ** 3 / 4) * 0.75 * x.data[0] ** 2)


@pytest.mark.parametrize("f", [F.max, F.relu, F.mean, F.sigmoid, F.log, lambda x: x.dot(x.T), lambda x: 1 / x])
def test_integer_gradients_are_those_of_floats(f):
    whole, real = Variable(np.array([[1, 2], [4, 4]])), Variable(np.array([[1.0, 2], [4, 4]]))
    f(whole).backward(), f(real).backward()
    np.testing.assert_allclose(whole.grad.data, real.grad.data)


def test_data_may_be_none_and_may_be_replaced():
    x = Variable(None)
    assert (x.data, x.grad, x.creator, repr(x)) == (None, None, None, "variable(None)")
    assert copy.deepcopy(x).data is None
    for data in (np.array([1, 2]), np.array([3, 4]), np.array([[1.5]], np.float32)):
        x.data = data
        x.cleargrad()
        (x * x).backward()
        assert x.data is data and np.array_equal(x.grad.data, 2 * data)
    with pytest.raises(TypeError, match="float"):
        Variable(1.0)


def test_augmented_assignment_rebinds_and_float32_stays():
    x = y = Variable(np.ones(2, np.float32))
    y += 1.5
    y *= 2
    y = 1 - y / 3.0
    y.backward()
    assert x.data.tolist() == [1, 1] and y.dtype == x.grad.dtype == np.float32


def test_adding_into_an_array_rebinds_and_keeps_the_gradient():
    total = zeros = np.zeros(2)
    x = Variable(np.ones(2))
    total += 3 * x
    total.backward()
    assert x.grad.data.tolist() == [3, 3] and not zeros.any()


def test_a_layer_lists_the_parameters_of_bibuns_modules():
    inner = bb.nn.Linear(2, 2)
    assert list(map(id, dezero.models.Sequential(inner).params())) == [id(inner.weight), id(inner.bias)]


def test_modes():
    x = scalar(2.0)
    for block in (dezero.no_grad(), dezero.using_config("enable_backprop", False), bb.no_grad()):
        with block:
            assert (x * x).creator is None and Cube()(x).creator is None and not dezero.Config.enable_backprop
    dezero.Config.enable_backprop = False
    unrecorded = x * x
    dezero.Config.enable_backprop = True
    assert unrecorded.creator is None and (x * x).creator.inputs[0] is x
    with pytest.raises(KeyError), dezero.test_mode():
        assert not dezero.Config.train
        raise KeyError
    assert dezero.Config.train


def test_unchaining():
    x = scalar(2.0)
    a = x * x
    b = Cube()(a)
    y = b * 5
    a.unchain()
    y.backward()
    assert x.grad is None and float(a.grad) == 240
    y.unchain_backward()
    assert b.creator is None and y.creator is not None
    (b * y).backward()
    assert float(a.grad) == 240 and float(b.grad) == 640


def test_variables_mix_with_bibuns_and_go_into_numpy_and_matplotlib():
    from matplotlib.figure import Figure

    ours, theirs = Parameter(np.array([1.0, 3.0])), bb.Variable(np.array([2.0, 5.0]))
    y = F.sum(theirs * ours) + np.array([1.0, 1.0]) @ ours
    y.backward()
    assert type(y) is type(ours.grad) is Variable and type(theirs.grad) is type(theirs * 2) is bb.Variable
    assert ours.grad.data.tolist() == [3, 6] and theirs.grad.data.tolist() == [1, 3]
    assert bb.grad(lambda v: F.sum(F.sin(Cube()(v))))(1.0) == pytest.approx(3 * np.cos(1))
    assert np.argmax((ours * 2).data) == 1 and f"{y:.1f}" == "21.0"
    axes = Figure().subplots()
    assert axes.plot(ours, F.exp(ours))[0].get_xydata()[1] == pytest.approx([3, np.exp(3)])
    assert axes.plot([y, y * 2])[0].get_xydata()[:, 1].tolist() == [21, 42]
    assert pickle.loads(pickle.dumps(y)).data == 21


@needs_dot
def test_drawings_name_things_and_keep_text_as_text(tmp_path, monkeypatch):
    x = Variable(np.ones(2), '<b>"x" \\N</b>')
    y = F.mul(*SumAndProduct()(Cube()(x), x))
    source = get_dot_graph(y)
    assert all(text in source for text in ("digraph g", "label=Cube", "label=SumAndProduct", "label=Mul", "(2,) f"))
    assert "float64" not in get_dot_graph(y, verbose=False)
    plot_dot_graph(y, verbose=False, to_file="a b; c.svg")
    assert "&lt;b&gt;&quot;x&quot; \\N&lt;/b&gt;" in (tmp_path / "a b; c.svg").read_text()
    assert dezero.models.MLP((3, 1)).plot(np.ones((1, 2)))._repr_png_().startswith(b"\x89PNG")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match="Graphviz"):
        plot_dot_graph(y)
    assert not (tmp_path / "graph.png").exists()


def test_a_graph_too_large_for_an_image_is_refused(tmp_path):
    y = x = scalar(1.0)
    for _ in range(400):
        y = y * x
    with pytest.raises(ValueError, match=r"an image can have .* Write a \.dot file"):
        plot_dot_graph(y, to_file=tmp_path / "long.png")
    assert plot_dot_graph(y, to_file=tmp_path / "long.dot").content.count(b"label=Mul") == 400


def test_parameters_are_found_in_lists_and_numpy_still_compares_their_elements():
    first, twin, other = Parameter(np.ones(2)), Parameter(np.ones(2)), Parameter(np.ones((3, 3)))
    assert first not in [twin, other] and [other, twin, first].index(first) == 2 and first != twin
    assert np.array_equal(first, twin) and np.allclose(first, b=twin) and (first == 1).tolist() == [True, True]
    np.maximum(first, twin).backward(create_graph=True)
    assert first.grad.data.tolist() == twin.grad.data.tolist() == [0.5, 0.5]


def test_variables_take_attributes_and_copies_keep_them():
    weight = Parameter(np.ones(2))
    weight.rate, (weight * 2).note = 0.5, "doubled"
    assert copy.deepcopy(weight).rate == 0.5


@pytest.mark.parametrize("before", [lambda x: x**3, lambda x: Cube()(x)])
@pytest.mark.parametrize("after", [lambda y: y**3, lambda y: Cube()(y)])
def test_a_result_of_no_grad_is_a_leaf_of_later_graphs(before, after):
    x = scalar(2.0)
    with dezero.no_grad():
        y = before(x)
    with pytest.raises(RuntimeError, match="no_grad"):
        y.backward()
    after(y).backward()
    assert y.creator is None and x.grad is None and float(y.grad) == 3 * 8**2


@pytest.mark.parametrize("decorator", [lambda f: f, bb.compile])
def test_backward_may_leave_out_the_gradients_of_trailing_inputs(decorator):
    class Distance(Function):
        def forward(self, x, target):
            return ((x - target) ** 2).sum()

        def backward(self, gy):
            x, target = self.inputs
            return 2 * gy * (x - target)

    x, target = Variable(np.array([3.0, 5.0])), Variable(np.ones(2))
    decorator(lambda a, b: Distance()(a, b))(x, target).backward()
    assert x.grad.data.tolist() == [4, 8] and (target.grad is None or not target.grad.data.any())
    assert Distance()(x, target).creator.backward(np.array(1.0)).data.tolist() == [4, 8]


def test_sum_to_keeps_an_axis_whatever_length_other_than_one_is_asked():
    x = np.random.rand(2, 3, 4)
    np.testing.assert_allclose(F.sum_to(x, (1, 7)).data, x.sum((0, 1))[None])
    assert gradient_check(lambda v: F.sum_to(v, (7,)), x)
    with pytest.raises(ValueError, match="more axes"):
        F.sum_to(x, (1, 2, 3, 4))
