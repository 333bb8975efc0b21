"""A parameter that no step or branch used has no gradient, compiled as eagerly, so momentum and decay pass it by."""

import numpy as np
import pytest

import bibun as bb


def branch(w, x, c):
    return bb.cond(x > 0, lambda c: np.sin(c * w[0]), lambda c: c + x * w[1], c)


def looped(w, xs):
    return bb.scan(lambda c, x: (branch(w, x, c), None), 0.5, xs)[0]


def stacked(w, xs):
    return bb.scan(lambda c, x: (c + 1, branch(w, x, c)), 0.5, xs, reverse=True)[1].sum()


def forgotten(w, xs):
    """A later step drops what an earlier one made of w[0]."""
    return bb.scan(lambda c, x: (bb.cond(x > 0, lambda: c * w[0], lambda: x * w[1]), None), w[2], xs)[0]


def chosen_by_the_carry(w, xs):
    return bb.scan(lambda c, x: (branch(w, x * c, c), None), w[2], xs)[0]


def rotated(w, xs):
    return bb.scan(lambda c, x: ((c[1] * x, c[2], c[0]), None), tuple(w), np.resize(xs, 8))[0][0]


def nested(w, xs):
    return bb.cond(xs[0] > 0, lambda: looped(w, xs[1:]), lambda: w[2] * (w[0] > 0))


def repeated(w, xs):
    """It takes no step, one or two, and each step brings one more parameter in."""
    start = (xs[0], w[0], w[0] * 2)
    return bb.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, np.sin(c[2]) * w[1], w[2]), start)[1]


def repeated_with_a_branch(w, xs):
    return bb.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, branch(w, c[0], c[1])), (xs[0], w[2]))[1]


LOSSES = [repeated, repeated_with_a_branch, looped, stacked, forgotten, chosen_by_the_carry, rotated, nested]
LOSSES += [lambda w, xs: bb.checkpoint(lambda xs: looped(w, xs))(xs)]
INPUTS = np.array([[1.0, -2, 3], [1, 2, 3], [-1, -2, -3], [2, 1, -1], [-1, 1, 1], [1, 2, 3]])


def backward(loss):
    return lambda w, xs, optimizer: loss(w, xs).backward() or optimizer.step()


def accumulated(w, xs, optimizer):
    bb.scan(lambda _, x: (branch(w, x, 0.5).backward(), None), None, xs)
    optimizer.step()


def stepped_in_a_loop(w, xs, optimizer):
    def once(_, x):
        optimizer.zero_grad()
        branch(w, x, 0.5).backward()
        return optimizer.step(), None

    bb.scan(once, None, xs)


def stepped_in_a_branch(w, xs, optimizer):
    looped(w, xs).backward()
    bb.cond(xs[0] < 5, optimizer.step, lambda: None)


def history(train, wrap):
    w = [bb.Parameter(x) for x in (0.3, 0.7, 1.1)]
    optimizer = bb.optim.AdamW(w, 0.1, weight_decay=0.3)
    step = wrap(lambda xs: optimizer.zero_grad() or train(w, xs, optimizer))
    for xs in INPUTS:
        step(xs)
        yield [[x.item(), np.nan if x.grad is None else x.grad.item()] for x in w]


@pytest.mark.parametrize("train", [*map(backward, LOSSES), accumulated, stepped_in_a_loop, stepped_in_a_branch])
def test_training_skips_what_eager_code_skips(train):
    expected = np.array([*history(train, lambda f: f)])
    assert np.isnan(expected).any()
    np.testing.assert_allclose([*history(train, bb.compile)], expected, rtol=1e-9)


def test_a_derivative_of_a_branch_leaves_out_the_other_branchs_parameter():
    def loss(w, xs):
        return bb.grad(lambda c: branch(w, xs[0], c) ** 2)(xs[1])

    expected = [*history(backward(loss), lambda f: f)]
    np.testing.assert_allclose([*history(backward(loss), bb.compile)], expected, rtol=1e-9)


def test_zeros_that_may_stand_for_none_raise():
    w = bb.Parameter(2.0)

    @bb.compile
    def step(x):
        w.grad = None
        (w * bb.jvp(lambda x: bb.cond(x > 0, np.sin, np.zeros_like, x), (x,), (x,))[1]).backward()

    step(np.array(1.0))
    assert w.grad.item() == pytest.approx(np.cos(1))
    with pytest.raises(ValueError, match="whether it should be None"):
        step(np.array(-1.0))


@pytest.mark.parametrize(
    "use", [lambda w, x: (w * x * np.ones(0)).sum(), lambda w, x: np.where(True, x, w), lambda w, x: (w * x) ** 0]
)
def test_a_gradient_of_zeros_in_a_body_is_not_none(use):
    def loss(w, xs):
        return bb.scan(lambda c, x: (c * w[1] + use(w[0], x), None), 0.5, xs)[0]

    expected = [*history(backward(loss), lambda f: f)]
    np.testing.assert_allclose([*history(backward(loss), bb.compile)], expected, rtol=1e-9)


def test_an_inner_branch_may_store_values_beside_a_gradient():
    w, last = bb.Parameter(2.0), np.zeros(())

    def store(x):
        last[...] = x.data
        return x

    bb.compile(lambda p: bb.cond(p > 0, lambda x: bb.cond(p > 1, store, np.sin, x), np.cos, w).backward())(np.array(2))
    assert (last, w.grad.item()) == (2, 1)


def detached(x):
    return x.detach() if isinstance(x, bb.Variable) else x


@pytest.mark.parametrize("start", [lambda w: w[1], lambda w: 0.5])
def test_a_body_can_tell_a_variable(start):
    def loss(w, xs):
        def body(c, x):
            inner = bb.cond(x > 0, lambda: detached(c) * w[0], lambda: detached(w[0] * x) * c)
            return np.sin(c * detached(c + x) + inner * w[1] + detached(x)), None

        return bb.scan(body, start(w), xs)[0]

    expected = [*history(backward(loss), lambda f: f)]
    np.testing.assert_allclose([*history(backward(loss), bb.compile)], expected, rtol=1e-9)


@pytest.mark.parametrize("other", [np.sin, lambda x: np.stack([x, -x])[(x < -1).astype(int)]])
def test_a_branch_that_differs_across_a_batch_gives_zeros_as_it_does_eagerly(other):
    def loss(w, xs):
        def one(x):
            return bb.cond(x > 0, lambda: branch(w, xs[1], x), lambda: other(x) * w[2])

        return bb.vmap(one)(xs).sum()

    expected = [*history(backward(loss), lambda f: f)]
    np.testing.assert_allclose([*history(backward(loss), bb.compile)], expected, rtol=1e-9)


class Scaled(bb.Function):
    def forward(self, x, scale):
        return x * scale

    def backward(self, gradient):
        return gradient * self.inputs[1], None


def overwritten(w, u):
    w = w * 1
    w[...] = u
    return w


@pytest.mark.parametrize("use", [lambda w, u: np.round(w) * u, lambda w, u: Scaled()(u, w), overwritten])
@pytest.mark.parametrize("inside", [False, True])
def test_a_rule_that_gives_none_leaves_no_gradient_and_one_that_gives_zeros_does(use, inside):
    def missing(wrap):
        w, u = bb.Parameter(1.3), bb.Parameter(0.5)

        def step(x):
            if inside:
                bb.cond(x > 0, lambda w: w * w, lambda w: use(w * x, u), w).backward()
            else:
                (bb.cond(x > 0, lambda: w * w, lambda: u * x) + use(w, u)).backward()

        wrap(step)(np.array(-1.0))
        return w.grad is None

    assert missing(bb.compile) == missing(lambda step: step) == (use is not overwritten)
