"""The transforms' signatures, results and errors."""

from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
from autodiff.differences import assert_close, jacobian_of
from scipy.optimize import rosen_der, rosen_hess

import bibun as bb
from bibun.ops.primitive import ArrayType, Primitive
from bibun.trees import flatten, paths, tree_map, unflatten

Point = namedtuple("Point", "x y")
X = np.array([0.3, -0.8, 1.1])


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_trees_round_trip():
    tree = {"b": [1, (2, None)], "a": Point(3, OrderedDict(z=4)), 0: defaultdict(list, k=5)}
    leaves, structure = flatten(tree)
    assert leaves == [1, 2, 3, 4, 5] and hash(structure) == hash(flatten(tree)[1])
    assert repr(unflatten(structure, leaves)) == repr(tree)
    assert paths(structure, "t")[3] == "t['a'].y['z']"
    assert tree_map(lambda a, b: a - b, {"p": 5, "q": 7}, {"q": 1, "p": 2}) == {"p": 3, "q": 6}
    with pytest.raises(ValueError, match="structure"):
        tree_map(max, [1, 2], [1])


def test_rosenbrock_against_scipy():
    assert_close(bb.grad(rosenbrock)(X), rosen_der(X), 1e-12)
    assert_close(bb.hessian(rosenbrock)(X), rosen_hess(X), 1e-12)
    assert_close(bb.jvp(bb.grad(rosenbrock), (X,), (X,))[1], rosen_hess(X) @ X, 1e-12)


def test_trees_argnums_and_aux():
    def f(label, p, scale, *, power):
        value = (p["w"] ** power).sum() * p["b"].x * scale
        return value, {"label": label, "half": value / 2, "count": 3}

    p = {"w": X, "b": Point(2.0, np.ones(2, np.float32)), "none": None}
    (value, aux), (to_p, to_scale) = bb.value_and_grad(f, (1, -1), has_aux=True)("a", p, 3.0, power=2)
    assert (aux["label"], aux["count"], type(aux["half"]), aux["half"]) == ("a", 3, np.ndarray, value / 2)
    assert_close(to_p["w"], 12 * X)
    assert_close([to_p["b"].x, to_scale], [3 * X @ X, 2 * X @ X])
    assert (to_p["b"].y.dtype, to_p["b"].y.tolist(), to_p["none"]) == (np.float32, [0, 0], None)


def test_results_are_fresh():
    x = np.ones(3)
    a, b = bb.grad(lambda a, b: (a + b).sum(), (0, 1))(x, x)
    value, pull = bb.vjp(lambda x: (x, x), x)
    results = [a, b, *value, *pull((x, None)), *bb.jvp(lambda x: x, (x,), (x,)), bb.vmap(lambda y: y)(x)]
    results += [bb.vmap(lambda _: x)(x), bb.checkpoint(lambda y: y)(x), bb.trace(lambda y: y, x)(x)]
    for each in results:
        each += 1
    assert all((each == 2).all() for each in results) and (x == 1).all()


def test_a_pull_back_is_safe_from_later_changes():
    x, c = X.copy(), X.copy()
    value, pull = bb.vjp(lambda x: np.exp(x) * x * c, x)
    x[:] = c[:] = value[:] = 0
    for _ in range(2):
        assert_close(pull(np.ones(3))[0], np.exp(X) * (1 + X) * X)


@pytest.mark.parametrize("outer", [bb.grad, bb.jacobian, lambda f: lambda x: bb.jvp(f, (x,), (1.0,))[1]])
@pytest.mark.parametrize("inner", [bb.grad, bb.jacobian, lambda f: lambda x: bb.jvp(f, (x,), (1.0,))[1]])
class TestLevels:
    def test_nested_derivatives_stay_apart(self, outer, inner):
        assert outer(lambda x: x * inner(lambda y: x + y)(1.0))(1.0) == 1

    @pytest.mark.parametrize("stop", [lambda x: x.detach(), lambda x: x.data, bb.no_grad()(lambda x: x * 1)])
    def test_a_stopped_value_is_constant_to_every_order(self, outer, inner, stop):
        first = inner(lambda x: x * x * stop(x))
        assert (first(3.0), outer(first)(3.0)) == (18, 6)

    def test_a_transform_inside_no_grad_still_differentiates(self, outer, inner):
        with bb.no_grad():
            assert outer(inner(lambda x: x**3))(2.0) == 12

    def test_a_write_under_no_grad_raises(self, outer, inner):
        def f(x):
            y = x * np.ones(2)
            with bb.no_grad():
                y[0] = 0
            return y.sum()

        with pytest.raises(RuntimeError, match="no_grad"):
            outer(inner(f))(1.0)

    def test_arrays_made_like_a_value_can_be_written_into(self, outer, inner):
        def f(x):
            z = np.zeros(2, like=x)
            z[0], z[1] = x**3, 5
            return z.sum()

        assert outer(inner(f))(2.0) == 12
        assert bb.vmap(inner(f))(np.array([1.0, 2.0])).tolist() == [3, 12]

    def test_a_conversion_that_loses_the_derivative_raises(self, outer, inner):
        with pytest.raises(TypeError, match="lose its gradient"):
            outer(inner(lambda x: x.__complex__()))(1.0)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda f: bb.grad(lambda x: f(x).sum())(X), 2 * X),
        (lambda f: bb.jvp(f, (X,), (X,))[1], 2 * X * X),
        (lambda f: bb.jacobian(f)(X), 2 * X),
        (lambda f: bb.hessian(f)(X), [2, 2, 2]),
        (lambda f: bb.vmap(f)(np.stack([X, X])), 2 * X * X),
        (lambda f: bb.checkpoint(f)(X), X * X),
        (lambda f: bb.trace(f, X)(X), X * X),
    ],
)
def test_backward_passes_through_to_captured_parameters(transform, expected):
    w = bb.Parameter(np.ones(3))
    result = transform(lambda x: w * x * x)
    assert w.grad is None
    result.sum().backward()
    assert_close(w.grad.data, np.array(expected))


def test_backward_inside_a_transform_never_skips_an_outer_variable():
    w = bb.Parameter(2.0)

    def through_new(x):
        (bb.Variable(x) * w).backward()

    for f in (through_new, lambda x: (x * w).backward()):
        for run in (bb.grad(f), bb.vmap(lambda x, f=f: bb.jvp(f, (x,), (x,))), bb.checkpoint(f)):
            with pytest.raises(RuntimeError, match=r"bb\.grad"):
                run(np.ones(()) if "vmap" not in run.__name__ else X)
    assert w.grad is None


def test_an_inner_training_loop_can_be_differentiated():
    def trained(rate):
        w = bb.Variable(1.0)
        for _ in range(3):
            w.grad = None
            (w * w).backward()
            w.data = w.data - rate * w.grad.data
        return w

    assert_close(bb.grad(trained)(0.1), -6 * 0.8**2)
    assert_close(bb.vmap(trained)(X), (1 - 2 * X) ** 3)


def test_a_logged_value_can_be_read_afterwards():
    log = []
    bb.grad(lambda x: log.append(x * 2) or x)(3.0)
    bb.vmap(lambda x: log.append(x) or x)(X)
    assert float(log[0]) == 6
    with pytest.raises(RuntimeError, match="has ended"):
        log[1] + 1


@pytest.mark.parametrize("shapes", [((), ()), ((2, 3), (4,)), ((2,), (3, 4)), ((0,), (2,)), ((2,), (0,)), ((), (3,))])
def test_jacobians_of_any_shapes(shapes):
    rng = np.random.default_rng(0)
    x, weights = rng.random(shapes[0], np.float32), rng.random(shapes[1] + shapes[0], np.float32)
    x, weights = np.asarray(x, np.float32), np.asarray(weights, np.float32)
    found = bb.jacobian(lambda x: np.tensordot(weights, np.sin(x), x.ndim))(x)
    assert found.dtype == np.float32
    assert_close(found, weights * np.cos(x))


@pytest.mark.parametrize("size", [1, 9])
def test_jacobians_of_trees_run_the_function_once(size):
    calls = []

    def f(a, b):
        calls.append(a)
        return {"y": np.ones(size) * (a @ a) * b, "z": b, "constant": 1.0}, a + 1

    found, aux = bb.jacobian(f, (0, 1), has_aux=True)(X, 2.0)
    assert len(calls) == 1
    assert_close(found["y"][0], np.tile(4 * X, (size, 1)))
    assert_close(found["y"][1], np.full(size, X @ X))
    assert [[x.tolist() for x in found[key]] for key in ("z", "constant")] == [[[0] * 3, 1], [[0] * 3, 0]]
    assert_close(aux, X + 1)


def test_jacobian_picks_the_cheaper_mode():
    # The other mode would need a million by a million unit vectors.
    wide = np.linspace(0, 1, 1_000_000)
    assert_close(bb.jacobian(lambda x: np.outer(wide, x).sum(1))(np.ones(2))[-1], np.ones(2))
    assert_close(bb.jacobian(lambda x: np.stack([x.sum(), x @ x]))(wide)[1], 2 * wide)


def test_a_jacobian_through_a_while_loop():
    def f(x):
        return bb.while_loop(lambda y: y.sum() < 10, lambda y: y * y + 1, x).sum()

    assert_close(bb.jacobian(f)(X), jacobian_of(f)(X), 1e-4)


def test_python_branches_work_under_derivatives():
    def f(x):
        return x**3 if x > 0 and int(x) == 2 else -x

    assert [bb.grad(f)(2.0), bb.jvp(f, (2.0,), (1.0,))[1], bb.hessian(f)(2.0), bb.grad(f)(-1.0)] == [12, 12, 12, -1]


def test_vmap_axes():
    rng = np.random.default_rng(1)
    a, b, shared, k = rng.random((2, 5, 3)), rng.random((3, 5)), rng.random(2), np.arange(5)

    def f(pair, shared, label, *, k):
        return (pair["a"] @ pair["b"] * shared + k, shared * len(label))

    found, same = bb.vmap(f, [{"b": -1, "a": 1}, None, None], (1, None))({"a": a, "b": b}, shared, "xy", k=k)
    assert_close(found, np.stack([a[:, i] @ b[:, i] * shared + i for i in k], 1))
    assert_close(same, 2 * shared)
    assert bb.vmap(lambda: 1.0, axis_size=2)().tolist() == [1, 1]
    assert bb.vmap(rosenbrock)(np.ones((0, 3))).shape == (0,)
    assert bb.vmap(lambda x: x > 0)(X).tolist() == [True, False, True]
    assert_close(bb.vmap(bb.vmap(np.subtract, (None, 0)), (0, None))(X, shared), X[:, None] - shared)


def _write_state(x, state=np.zeros(())):  # noqa: B008
    state += x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bb.grad(np.sin)(X), TypeError, r"shape \(3,\).*jacobian"),
        (lambda: bb.grad(np.sin)(3), TypeError, "3.0 for 3"),
        (lambda: bb.grad(lambda p: 1.0)({"name": "x"}), TypeError, r"\['name'\] is of type str"),
        (lambda: bb.grad(np.sin)(1j), TypeError, "complex"),
        (lambda: bb.grad(lambda x: (x, x))(1.0), TypeError, "has_aux"),
        (lambda: bb.grad(lambda x: None)(1.0), TypeError, "None"),
        (lambda: bb.grad(np.sin, has_aux=True)(1.0), TypeError, "pair"),
        (lambda: bb.grad(np.sin, 1)(1.0), TypeError, "argnums=1"),
        (lambda: bb.grad(np.sin, (0, -1))(1.0), ValueError, "twice"),
        (lambda: bb.grad(X), TypeError, "takes a function"),
        (lambda: bb.jvp(np.sin, X, X), TypeError, "tuple"),
        (lambda: bb.jvp(np.sin, (X,), (X[:1],)), ValueError, r"\(1,\).*\(3,\)"),
        (lambda: bb.vjp(np.sin, X)[1](1.0), ValueError, r"\(\).*\(3,\)"),
        (lambda: bb.vmap(np.add)(X, X[:2]), ValueError, r"args\[0\] has 3, args\[1\] has 2"),
        (lambda: bb.vmap(np.add)(X, 1.0), ValueError, "None"),
        (lambda: bb.vmap(np.add, (0,))(X, X), ValueError, "in_axes"),
        (lambda: bb.vmap(np.sin, None)(X), ValueError, "nothing to map"),
        (lambda: bb.vmap(np.sin, 0, None)(X), ValueError, "out_axes"),
        (lambda: bb.vmap(np.add)(np.ones((5, 2)), np.ones((5, 3))), ValueError, r"\(2,\) and \(3,\)"),
        (lambda: bb.vmap(lambda x: x if x > 0 else -x)(X), TypeError, "np.where"),
        (lambda: bb.vmap(_write_state)(X), TypeError, "outer state"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("size", [0, 3])
def test_a_primitive_without_a_batching_rule_is_mapped_one_by_one(size):
    class Median(Primitive):
        name = "median"

        def evaluate(self, x):
            return np.median(x)

        def abstract_eval(self, x):
            return ArrayType((), x.dtype)

    x = np.random.default_rng(2).random((size, 5))
    assert_close(bb.vmap(Median())(x), np.median(x, 1))
