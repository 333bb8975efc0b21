"""Users' own operations, and gradcheck."""

import collections
import math

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import scipy.special
from autodiff.differences import assert_close, jacobian_of

import bibun as bb

X = np.array([0.3, 0.8, 1.1])


def opaque(x):
    """SciPy's `struve` has no rule, so no transform can trace it."""
    return scipy.special.struve(0, x)


def slope_of_opaque(x):
    return scipy.special.struve(-1, x)


class Cube(bb.Function):
    def forward(self, x):
        self.square = x * x
        return self.square * x

    def backward(self, gradient):
        return 3 * self.square * gradient


class Struve(bb.Function):
    """Neither rule can be traced."""

    def forward(self, x):
        self.x = x
        return opaque(x)

    def backward(self, gradient):
        return slope_of_opaque(self.x) * gradient


class Solve(bb.Function):
    """It keeps an object and an integer that depend on the values."""

    def forward(self, matrix):
        self.factors, self.largest = scipy.sparse.linalg.splu(scipy.sparse.csc_array(matrix)), int(matrix.argmax())
        return self.factors.solve(np.ones(len(matrix))) + matrix.flat[self.largest]

    def backward(self, gradient):
        solution = self.factors.solve(np.ones(len(gradient)))
        result = -np.outer(self.factors.solve(gradient.data, "T"), solution)
        result.flat[self.largest] += gradient.data.sum()
        return result


class Scaled(bb.Function):
    def __init__(self, scale):
        self.scale = scale

    def forward(self, x):
        return x * self.scale

    def backward(self, gradient):
        return gradient * self.scale


class OpaqueScaled(Scaled):
    def forward(self, x):
        return np.asarray(x).view(float) * self.scale


class StraightThrough(bb.Function):
    def forward(self, x):
        return np.floor(x)

    def backward(self, gradient):
        return gradient


def thrice(f):
    """The third call's result: by then `compile` has traced."""
    return lambda *arguments: [f(*(x + shift for x in arguments)) for shift in (0.2, 0.1, 0)][-1]


def in_scan(f):
    return lambda x: bb.scan(lambda carry, row: (carry, f(row)), 0.0, np.stack([x + 1, x]))[1][1]


CONTEXTS = {
    "eager": lambda f: f,
    "vmap": lambda f: lambda x: bb.vmap(f)(np.stack([x, x + 1]))[0],
    "scan": in_scan,
    "trace": lambda f: lambda x: bb.trace(f, np.zeros(x.shape))(x),
    "checkpoint": bb.checkpoint,
    "compile": bb.compile,
}
CASES = {
    "state": (lambda x, f=Cube(): f(f(x)), lambda x: x**9, X),  # noqa: B008
    "untraceable": (lambda x, f=Struve(): f(f(x)), lambda x: opaque(opaque(x)), X),  # noqa: B008
    "objects": (lambda x: Solve()(x), lambda x: np.linalg.solve(x, [1, 1]) + x.max(), np.array([[1, 3], [2.5, 0.5]])),
    "settings": (lambda x: Scaled(X)(x), lambda x: x * X, X),
    "opaque settings": (lambda x: OpaqueScaled(X)(x), lambda x: x * X, X),
    "elementwise": (bb.elementwise(opaque, lambda x: slope_of_opaque(x)), opaque, X),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("inner", CONTEXTS)
@pytest.mark.parametrize("outer", ["eager", "compile", "vmap"])
def test_value_and_gradient_in_every_context(outer, inner, case):
    f, reference, x = CASES[case]
    f = CONTEXTS[inner](f)
    assert_close(thrice(CONTEXTS[outer](f))(x), reference(x))
    found = thrice(CONTEXTS[outer](bb.grad(lambda x: (f(x) ** 2).sum())))(x)
    assert_close(found, jacobian_of(lambda x: (reference(x) ** 2).sum(), 1e-6)(x))


@pytest.mark.parametrize("context", CONTEXTS)
def test_the_users_rule_is_used_rather_than_the_true_derivative(context):
    f, own_floor = CONTEXTS[context](StraightThrough()), CONTEXTS[context](bb.elementwise(np.floor, 1, "sigmoid"))
    for each in (f, own_floor):
        assert thrice(bb.compile(each))(X).tolist() == [0, 0, 1]
        assert thrice(bb.compile(bb.grad(lambda x, each=each: each(x).sum())))(X).tolist() == [1, 1, 1]
        assert bb.jvp(each, (X,), (X,))[1].tolist() == X.tolist()


@pytest.mark.parametrize("function", [Cube(), Struve()])
def test_a_compiled_training_step_follows_the_eager_one(function):
    def train(wrap):
        w = bb.Parameter(X.copy())

        @wrap
        def step(scale):
            w.grad = None
            function(w * scale).sum().backward()
            w.data -= 0.01 * w.grad.data

        for scale in np.linspace(0.5, 1, 15).reshape(5, 3):
            step(scale)
        return w.data

    assert_close(train(bb.compile), train(lambda f: f), 1e-12)


def test_several_inputs_and_outputs_with_one_unused():
    class Both(bb.Function):
        def forward(self, a, b, count):
            assert type(a) is type(b) is np.ndarray
            return a * b, a + b, a.argmax(), a > 0

        def backward(self, to_product, to_sum, to_index, to_mask):
            assert isinstance(to_sum, bb.Variable) and to_sum.shape == (3,)
            a, b, _ = self.inputs
            return to_product * b + to_sum, to_product * a + to_sum, None

    a, b = bb.Variable(X), bb.Variable(np.float32(2))
    product, _, index, mask = Both()(a, b, 3)
    product.sum().backward()
    assert (int(index), mask.all(), a.grad.tolist(), b.grad.dtype) == (2, True, [2, 2, 2], np.float32)
    assert float(b.grad) == pytest.approx(X.sum())


def test_what_forward_touches_is_safe_from_later_changes():
    class Reckless(bb.Function):
        def __init__(self):
            self.buffer = np.zeros(3)

        def forward(self, x):
            self.x = x
            x *= 2
            self.buffer[:] = x * x
            return self.buffer

        def backward(self, gradient):
            self.x *= 4
            return gradient * self.x

    f, x = Reckless(), bb.Variable(X.copy())
    y = f(x)
    assert x.tolist() == X.tolist()
    x.data[:] = 5
    f(x)
    y.backward()
    y.backward()
    assert_close(y.data, 4 * X * X)
    assert_close(x.grad.data, 16 * X)


def test_attributes_that_hold_differentiated_values():
    for make in (Scaled, lambda w: bb.elementwise(lambda t: t * w, lambda t: w)):
        for x in (X, bb.Variable(X)):
            w = bb.Parameter(X + 1)
            make(w)(x).sum().backward()
            assert_close(w.grad.data, X)
        assert_close(x.grad.data, X + 1)
    assert_close(bb.grad(lambda x: Scaled(w.detach())(x).sum())(X).data, X + 1)
    assert_close(bb.grad(lambda x: bb.vmap(lambda s: Scaled(s)(x * x))(X).sum())(2.0), 4 * X.sum())
    assert bb.hessian(lambda x: Scaled(x)(x))(3.0) == 2


def closing_function(w):
    class Closing(bb.Function):
        def forward(self, x):
            self.inner = x * w
            return np.sin(self.inner)

        def backward(self, gradient):
            return gradient * np.cos(self.inner) * w

    return Closing()


def closing_elementwise(w):
    return bb.elementwise(lambda x: np.sin(x * w), lambda x: np.cos(x * w) * w)


@pytest.mark.parametrize("make", [closing_function, closing_elementwise])
@pytest.mark.parametrize("context", CONTEXTS)
def test_a_rule_that_closes_over_a_differentiated_value(make, context):
    def f(x):
        return make(x[0] ** 2)(x[1:]).sum()

    def reference(x):
        return np.sin(x[1:] * x[0] ** 2).sum()

    for transform in (bb.grad, bb.jacobian, bb.hessian, lambda f: lambda x: bb.jvp(f, (x,), (X,))[1]):
        assert_close(thrice(CONTEXTS[context](transform(f)))(X), transform(reference)(X))
    if context in ("eager", "vmap", "checkpoint"):
        assert_close(bb.grad(CONTEXTS[context](f))(X), bb.grad(reference)(X))
        assert bb.gradcheck(CONTEXTS[context](f), X, order=3)


@pytest.mark.parametrize("make", [closing_function, closing_elementwise])
def test_a_rule_that_closes_over_a_value_outside_a_loop_or_inside_a_batch(make):
    def looped(x, make=make):
        f = make(x[0])
        return bb.scan(lambda carry, each: (f(carry + each), None), x[1], x)[0]

    assert_close(bb.grad(looped)(X), bb.grad(looped)(X, lambda w: lambda x: np.sin(x * w)))
    assert_close(bb.grad(lambda x: bb.vmap(lambda w: make(w)(x))(X).sum())(0.5), np.cos(0.5 * X) @ X)


def test_the_rule_speaks_for_the_inputs_and_forward_for_the_rest():
    def f(x, w):
        class Rounded(StraightThrough):
            def forward(self, x):
                return np.floor(x) * w

        return Rounded()(x)

    assert bb.grad(f, (0, 1))(2.5, 7.0) == (1, 2)


def test_an_untraceable_forward_that_closes_over_a_value_has_first_derivatives():
    def f(x):
        class Weighted(bb.Function):
            def forward(self, t):
                return opaque(t) * x[0]

            def backward(self, gradient):
                return slope_of_opaque(self.inputs[0].data) * gradient * x[0]

        return Weighted()(x[1])

    assert_close(bb.grad(f)(X), [opaque(X[1]), slope_of_opaque(X[1]) * X[0], 0])
    with pytest.raises(TypeError, match="Weighted"):
        bb.grad(lambda x: bb.grad(f)(x)[0])(X)


Moments = collections.namedtuple("Moments", "total both")


class OnTrees(bb.Function):
    def forward(self, pair, options):
        (a, b), scale = pair, options["scale"]
        assert options["mode"] == "product" and options["nothing"] is None
        return Moments(a.sum(), {"product": self.opaque(a) * b * scale, "copies": [a, b]})

    def backward(self, to_total, to_both):
        (a, b), options = self.inputs
        to_a, to_b = to_both["copies"]
        to_product, product = to_both["product"], self.outputs[1]["product"]
        to_pair = [to_total + to_a + to_product * b * options["scale"], to_b + to_product * product / b]
        return to_pair, {"scale": to_product * a * b, "mode": None, "nothing": None}

    def opaque(self, x):
        return x


class OpaqueOnTrees(OnTrees):
    def opaque(self, x):
        return np.asarray(x).view(float)


@pytest.mark.parametrize("kind", [OnTrees, OpaqueOnTrees])
@pytest.mark.parametrize("context", CONTEXTS)
def test_trees_as_inputs_and_outputs(kind, context):
    def f(x):
        y = kind()((x, x * x), {"scale": x[0], "mode": "product", "nothing": None})
        return y.total * y.both["product"].sum() + y.both["copies"][1].sum()

    reference = bb.grad(lambda x: x.sum() * (x**3 * x[0]).sum() + (x * x).sum())
    assert_close(thrice(CONTEXTS[context](bb.grad(f)))(X), reference(X))
    assert_close(bb.grad(CONTEXTS[context](f))(X), reference(X))


@pytest.mark.parametrize("wrapped", [False, True])
def test_one_input_that_is_a_sequence(wrapped):
    class Product(bb.Function):
        def forward(self, pair):
            return pair[0] * pair[1]

        def backward(self, gradient):
            a, b = self.inputs[0]
            return ((gradient * b, gradient * a),) if wrapped else (gradient * b, gradient * a)

    assert bb.grad(Product())((2.0, 3.0)) == (3, 2)
    assert Cube()([1.0, 2.0]).tolist() == [1, 8]


def test_a_rule_is_in_the_dialect_under_a_transform():
    class Swap(bb.Function):
        def forward(self, x):
            self.slope = np.zeros(2)
            self.slope[0], self.slope[1] = math.cos(x[0]), math.cos(x[1])
            return np.array([math.sin(x[1]), math.sin(x[0])])

        def backward(self, gradient):
            result = np.zeros(2)
            result[0], result[1] = gradient[1], gradient[0]
            return result * self.slope

    assert bb.gradcheck(Swap(), X[:2], order=2)
    assert_close(bb.hessian(lambda x: Swap()(x).sum())(X[:2]), np.diag(-np.sin(X[:2])))


@pytest.mark.parametrize("source", ["generator", "global"])
def test_trying_a_rule_out_uses_up_no_random_numbers(source):
    def draws(mapped):
        np.random.seed(0)
        draw = np.random.default_rng(0).random if source == "generator" else np.random.rand

        class Noisy(StraightThrough):
            def forward(self, x):
                return draw() + opaque(x)

        return mapped(Noisy())(X)

    assert_close(draws(bb.vmap), draws(lambda f: lambda xs: [f(x) for x in xs]))


class Running(StraightThrough):
    def __init__(self):
        self.total = np.zeros(3)

    def forward(self, x):
        self.total = self.total + x
        return self.total


def test_lasting_state_lasts_or_raises():
    for wrap in (lambda f: f, bb.compile):
        f = Running()
        step = wrap(lambda x, f=f: f(x))
        assert_close([step(X) for _ in range(4)][-1], 4 * X)
    with pytest.raises(TypeError, match=r"self\.total"):
        bb.vmap(Running())(np.ones((2, 3)))


def test_what_the_rules_do_not_allow_is_named():
    class Hidden(Cube):
        def forward(self, x):
            self.square = np.asarray(x).view(float) ** 2
            return self.square * x

    class Noisy(Cube):
        def forward(self, x, generator=np.random.default_rng(0)):  # noqa: B008
            self.square = np.asarray(x).view(float) * generator.random()
            return self.square

    assert_close(bb.jvp(Struve(), (X,), (X,))[1], slope_of_opaque(X) * X)
    with pytest.raises(TypeError, match=r"Struve\.backward"):
        bb.hessian(Struve())(X)
    with pytest.raises(TypeError, match=r"self\.inputs"):
        bb.hessian(Hidden())(X)
    with pytest.raises(RuntimeError, match="other values"):
        bb.vmap(bb.grad(Noisy()))(X)


@pytest.mark.parametrize(
    ("returned", "message"), [(None, "returned None"), ((1.0, 1.0), "returned 2"), (np.ones(2), r"\(2,\).*\(3,\)")]
)
def test_a_wrong_backward_is_named(returned, message):
    class Wrong(StraightThrough):
        def backward(self, gradient):
            return returned

    with pytest.raises(ValueError, match=message):
        Wrong()(bb.Variable(X)).backward()


def test_elementwise_with_several_operands():
    product = bb.elementwise(lambda a, b: a * np.exp(b), [lambda a, b: np.exp(b), lambda a, b, y: y], "product")
    assert bb.gradcheck(product, X[:, None], X, order=3)
    assert product(X.astype(np.float32), 2.0).dtype == np.float32
    assert product(bb.Variable(1.0), 0).creator.primitive.name == "product"
    with pytest.raises(TypeError, match="2 operands"):
        product(X)
    with pytest.raises(ValueError, match="not elementwise"):
        bb.elementwise(np.sum, 1)(X)


@pytest.mark.parametrize("root", [bb.elementwise(np.sqrt, lambda x, y: 0.5 / y), bb.checkpoint(np.sqrt)])
def test_an_unselected_branch_contributes_nothing(root):
    with np.errstate(invalid="ignore"):
        assert bb.grad(lambda x: np.where(x > 0, root(x), x))(-1.0) == 1


def test_gradcheck():
    class Wrong(Cube):
        def backward(self, gradient):
            return super().backward(gradient) * [1, 1.01, 1]

    class FirstOrderOnly(Cube):
        def backward(self, gradient):
            return 3 * self.inputs[0].detach() ** 2 * gradient

    assert bb.gradcheck(Cube(), bb.Variable(X.astype(np.float32)), order=2) is True
    assert bb.gradcheck(lambda p, n: (p["a"] ** n * 1e9, p["a"] * bb.random.random(3)), ({"a": X}, 3))
    assert bb.gradcheck(Wrong(), X, raise_exception=False) is False
    assert not bb.gradcheck(lambda x: x * np.nan, X, raise_exception=False)
    with pytest.raises(AssertionError, match=r"output 0\[1\] in inputs\[0\]\[1\]"):
        bb.gradcheck(Wrong(), X)
    with pytest.raises(AssertionError, match="order 2"):
        bb.gradcheck(FirstOrderOnly(), X, order=2)


def test_a_called_back_forward_keeps_its_own_random_mask():
    class Dropout(bb.Function):
        def forward(self, x):
            self.mask = generator.random(x.shape) > 0.5
            return x * self.mask

        def backward(self, gradient):
            return gradient * self.mask

    generator, x = np.random.default_rng(0), np.linspace(1, 2, 40)
    step = bb.compile(bb.value_and_grad(lambda x: Dropout()(x).sum()))
    results = [step(x) for _ in range(4)]
    assert all(value == pytest.approx(slope @ x) for value, slope in results)
    assert len({slope.tobytes() for _, slope in results}) == 4


def test_gradcheck_refuses_a_function_that_captures_its_input():
    w = bb.Parameter(X.copy())
    with pytest.raises(ValueError, match="from outside"):
        bb.gradcheck(lambda _: w * w, w)


def test_state_in_a_container_is_never_that_of_the_example_call():
    class Cached(Struve):
        def __init__(self):
            self.cache = {}

        def forward(self, x):
            y = opaque(x)
            self.cache["slope"] = slope_of_opaque(x)
            return y

        def backward(self, gradient):
            return gradient * self.cache["slope"]

    f = Cached()
    f(X)
    assert_close(bb.vmap(bb.grad(f))(X), slope_of_opaque(X))
    assert_close(bb.vmap(bb.jacobian(f))(np.stack([X + 1, X]))[1], np.diag(slope_of_opaque(X)))


@pytest.mark.parametrize("kind", ["function", "elementwise"])
def test_a_rule_that_accepts_only_certain_values_compiles(kind):
    def root(x):
        return np.array([scipy.optimize.brentq(lambda y, x=each: y * y - x, 1, 10, xtol=1e-14) for each in x])

    class Root(bb.Function):
        def forward(self, x):
            return root(x)

        def backward(self, gradient):
            return gradient / (2 * self.outputs[0])

    f = Root() if kind == "function" else bb.elementwise(root, lambda x, y: 0.5 / y)
    compiled = bb.compile(bb.grad(lambda x: f(x).sum()))
    assert_close(thrice(compiled)(X + 3), 0.5 / np.sqrt(X + 3))
    with pytest.raises(ValueError, match="different signs"):
        compiled(X - 5)
