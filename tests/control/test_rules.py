"""Recorded loops and branches in every mode. The oracle is the same code over plain Python loops."""

from types import SimpleNamespace

import numpy as np
import pytest

import bibun as bb
from bibun.control.tapes import section
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from bibun.trees import flatten, tree_map

# Some of these functions compute infinities and NaNs on purpose, where no result uses them.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def python_scan(f, carry, xs=None, length=None, reverse=False):
    ys = [None] * (length or len(flatten(xs)[0][0]))
    for step in range(len(ys))[:: -1 if reverse else 1]:
        carry, ys[step] = f(carry, tree_map(lambda x, step=step: x[step], xs))
    return carry, tree_map(lambda *rows: np.stack(rows), *ys)


def python_while(test, body, value):
    while test(value):
        value = body(value)
    return value


PYTHON = SimpleNamespace(scan=python_scan, while_loop=python_while, cond=lambda p, a, b, *xs: (a if p else b)(*xs))


def recurrent(on, w, xs):
    def cell(state, x):
        z = x @ w[:8] + state["h"] @ w[8:] + w[0]
        c = state["c"] * np.tanh(z[:2]) + np.sin(z[2:])
        return {"c": c, "h": np.tanh(c)}, (c, z.sum())

    state, (cs, sums) = on.scan(cell, {"h": np.zeros(2), "c": xs[0, :2]}, xs)
    return (cs**2).sum() + state["h"].sum() + sums[1]


def backwards_with_unused_results(on, w, xs):
    def step(carry, x):
        a, b, total = carry
        return (b, np.cos(a) * x[:4] + w[0] * w[1], total + np.sqrt(0 * a)), np.sqrt(0 * b)

    return on.scan(step, (np.ones(4), np.ones(4), np.zeros(4)), xs, reverse=True)[0][0].sum()


def nested(on, w, xs):
    def outer(carry, x):
        inner, ys = on.scan(lambda c, row: (np.sin(c * row + x[:4]), c.sum()), carry, w[:3])
        return inner, ys

    return np.tanh(on.scan(outer, w[3], xs)[1]).sum()


def lookup(on, w, xs):
    def step(carry, pair):
        return np.tanh(carry + w[pair[0]] * pair[1][0]), None

    return on.scan(step, np.zeros(4), (np.array([1, 3, 1, -1, 0]), xs))[0].sum()


def counted(on, w, xs):
    def step(carry, _):
        count, y = carry
        return (count + 1, y + 0.1 * np.sin(y) * w[0, 0] + xs[count, 0]), y

    return on.scan(step, (0, 0.0), length=4)[1].sum()


def masked_tail(on, w, xs):
    """The steps that are left out have an infinite slope."""

    def step(carry, x):
        return (carry[0] * x[0], carry[1]), np.sqrt(x[1] * carry[1][0, 0] ** 2) * carry[0]

    return on.scan(step, (1.0, w), (xs[:, 0], np.array([1.0, 2, 3, 0, 0])))[1][:3].sum()


def branch(on, w, xs):
    return on.cond(xs[0, 0] > 0, lambda x: (np.sqrt(x[0, 0]) * w**2).sum(), lambda x: np.sin(x * w[0, 0]).sum(), xs)


def branch_in_loop(on, w, xs):
    def step(carry, x):
        return on.cond(x[1] > 0, lambda: np.sin(carry * w[0]) * np.log(x[1]), lambda: carry), None

    return on.scan(step, np.ones(4), xs)[0].sum()


def loop_in_branch(on, w, xs):
    def loop():
        return on.scan(lambda c, x: (np.sin(c + x[0] * w[0, 0]), None), 0.0, xs)[0]

    return on.cond(xs[0, 0] > 0, loop, lambda: w[1, 1] ** 3)


def growing(on, w, xs):
    def step(value):
        return value[0] * 1.5 + w[0, 0] ** 2, value[1] + 1

    value, count = on.while_loop(lambda value: value[0] < 9, step, (xs[0, 0] ** 2 + 0.1, 0))
    return value * count


def walking(on, w, xs):
    """Examples end at different steps, and one that went on would index out of range."""

    def step(value):
        return value[0] + 1, np.sin(value[1] + xs[value[0], 0] * w[0, 0])

    return on.while_loop(lambda value: value[0] < 5, step, (np.where(xs[0, 0] > 0, 0, 3), 0.0))[1]


def solving(on, w, xs):
    def step(carry, x):
        square = carry**2 + x[0] ** 2 + w[0, 0] ** 2
        root = on.while_loop(lambda y: abs(y * y - square) > 1e-3, lambda y: (y + square / y) / 2, square)
        return root / 2, root

    return np.sin(on.scan(step, w[1, 1], xs, reverse=True)[1])[1:].sum()


REVERSIBLE = [recurrent, backwards_with_unused_results, nested, lookup, counted, masked_tail]
REVERSIBLE += [branch, branch_in_loop, loop_in_branch, growing, walking, solving]
FORWARD = {
    "value": lambda f: f,
    "jvp": lambda f: lambda w, xs: bb.jvp(f, (w, xs), (np.cos(w), np.cos(xs))),
    "jvp of jvp": lambda f: FORWARD["jvp"](FORWARD["jvp"](f)),
}
REVERSE = {
    "grad": lambda f: bb.grad(f, (0, 1)),
    "grad in one": lambda f: bb.grad(f, 1),
    "jvp of grad": lambda f: FORWARD["jvp"](bb.grad(f, (0, 1))),
    "grad of jvp": lambda f: bb.grad(lambda w, xs: FORWARD["jvp"](f)(w, xs)[1], (0, 1)),
    "grad of grad": lambda f: bb.grad(lambda w, xs: np.sin(bb.grad(f)(w, xs)).sum(), (0, 1)),
}
CASES = [(f, mode) for f in REVERSIBLE for mode in FORWARD | REVERSE]
CASES.remove((masked_tail, "jvp of grad"))  # Its tangents are not finite in a Python loop either.


@pytest.fixture
def arguments():
    rng = np.random.default_rng(0)
    w, xs = rng.normal(size=(3, 10, 4)) / 2, rng.normal(size=(3, 5, 8))
    xs[:, 0, 0] = [0.7, -1.9, 0.2]
    return w, xs


def assert_same(found, expected):
    for a, b in zip(flatten(found)[0], flatten(expected)[0], strict=True):
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11, strict=True)


def recorded(f):
    """The function by way of its tape, so that its loops are primitives."""

    def run(*xs):
        tape, _ = record(lambda *ys: [f(bb, *ys)], list(map(type_of, xs)))
        return tape.replay(xs)[0]

    return run


@pytest.mark.parametrize(("f", "mode"), CASES)
def test_derivatives_match_python_loops(f, mode, arguments):
    transform, (w, xs) = (FORWARD | REVERSE)[mode], arguments
    expected = transform(lambda *ys: f(PYTHON, *ys))(w[0], xs[0])
    assert_same(transform(lambda *ys: f(bb, *ys))(w[0], xs[0]), expected)
    assert_same(transform(recorded(f))(w[0], xs[0]), expected)


@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
@pytest.mark.parametrize(("f", "mode"), [case for case in CASES if case[1] in ("value", "jvp", "grad")])
def test_vmap_matches_a_loop_over_examples(f, mode, axes, arguments):
    transform = (FORWARD | REVERSE)[mode]
    examples = [[x[0 if axis is None else at] for x, axis in zip(arguments, axes, strict=True)] for at in range(3)]
    expected = tree_map(lambda *rows: np.stack(rows), *(transform(lambda *ys: f(PYTHON, *ys))(*x) for x in examples))
    batch = [x[0] if axis is None else x for x, axis in zip(arguments, axes, strict=True)]
    assert_same(bb.vmap(transform(lambda *ys: f(bb, *ys)), axes)(*batch), expected)
    assert_same(bb.vmap(transform(recorded(f)), axes)(*batch), expected)


@pytest.mark.parametrize("f", REVERSIBLE)
def test_gradient_of_vmap(f, arguments):
    w, xs = arguments
    expected = bb.grad(lambda w: sum(f(PYTHON, w, x) for x in xs))(w[0])
    assert_same(bb.grad(lambda w: bb.vmap(lambda x: recorded(f)(w, x))(xs).sum())(w[0]), expected)


@pytest.mark.parametrize(("f", "mode"), [*((f, "grad") for f in REVERSIBLE), (growing, "jvp"), (walking, "jvp")])
def test_compiled_matches_python_loops(f, mode, arguments):
    transform = (FORWARD | REVERSE)[mode]
    compiled = bb.compile(transform(lambda *ys: f(bb, *ys)))
    for w, xs in zip(*arguments, strict=True):
        assert_same(compiled(w, xs), transform(lambda *ys: f(PYTHON, *ys))(w, xs))


@pytest.mark.parametrize("f", REVERSIBLE)
def test_compiled_backward_reaches_captured_parameters(f, arguments):
    w = bb.Parameter(arguments[0][0])

    def gradient(on, xs):
        w.grad = None
        f(on, w, xs).backward(create_graph=True)
        first, w.grad = w.grad, None
        (first**2).sum().backward()
        return first.data, w.grad.data

    compiled = bb.compile(lambda xs: gradient(bb, xs))
    for xs in arguments[1]:
        assert_same(compiled(xs), gradient(PYTHON, xs))


def loops(tape):
    return [node for node in tape.nodes if node.primitive.name == "scan"]


def products(tape):
    return sum(node.primitive.name == "contract" for node in tape.nodes)


def test_only_the_recurrent_product_stays_in_each_loop():
    def loss(wx, wh, xs):
        return bb.scan(lambda h, x: (h := np.tanh(x @ wx + h @ wh.T), h), np.zeros((3, 16)), xs)[1].sum()

    types = [type_of(np.zeros(shape)) for shape in [(8, 16), (16, 16), (100, 3, 8)]]
    forward, backward = loops(record(bb.grad(loss, (0, 1)), types)[0])
    assert products(forward.params["body"]) == products(backward.params["body"]) == 1
    assert not any(node.primitive.name == "tanh" for node in backward.params["body"].nodes)
    assert backward.params["carried"] == 1


@pytest.mark.parametrize("f", REVERSIBLE)
def test_trimming_keeps_the_used_result(f, arguments):
    values = [x[0] for x in arguments]
    tape, _ = record(lambda *xs: FORWARD["jvp"](lambda *ys: f(bb, *ys))(*xs), list(map(type_of, values)))
    # A second loop may follow, to find whether the branches that were taken left a tangent.
    node = next(node for node in tape.nodes if node.primitive.has_body)
    operands = section(tape, tape.inputs, node.operands).replay(values)
    for used, expected in enumerate(node.primitive(*operands, **node.params)):
        needed, kept, params = node.primitive.trim([at == used for at in range(len(node.type))], **node.params)
        found = node.primitive(*(operands[at] for at in needed), **params)
        np.testing.assert_array_equal(found[kept.index(used)], expected)
        # The value needs no tangent. A branch within a body counts as needing all its operands.
        assert used or len(found) < len(node.type) or f is branch_in_loop


def test_a_last_carry_that_nothing_uses_spreads_no_nan():
    w = bb.Parameter(1.0)

    def slope(xs):
        w.grad = None
        bb.scan(lambda c, x: (c * x * w, c), 1.0, xs)[1].sum().backward()
        return w.grad

    xs = np.array([1.0, 2.0, np.inf])
    assert float(bb.compile(slope)(xs)) == float(slope(xs)) == 5
