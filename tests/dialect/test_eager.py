"""Plain NumPy code, as people write it, under each eager transform. The oracle is that code on plain numbers."""

import copy
import dataclasses
import functools
import math
import pickle
import traceback
from math import hypot
from math import sin as sine

import numpy as np
import pytest
import scipy.linalg
from numpy import zeros

import bibun as bb
from bibun import nn
from bibun.dialect import bytecode

TIMES = np.linspace(0.1, 1, 4)
MATRIX = np.array([[2.0, 1.0], [0.5, 3.0]])
POINT = np.array([0.7, 1.9])
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def filled(x):
    y = zeros(4)
    y[0] = 1.0
    for i in range(1, 4):
        y[i] = y[i - 1] * x[0] + sine(x[1])
    return y


@program
def filled_by_a_callee(x):
    def forces(x):
        total = np.zeros(2)
        total[0] = x[0] * x[1]
        return total

    y = forces(x)
    y[1] = x[0]
    return y


@program
def added_up(x):
    total = alias = np.ones((2, 2), order="F")
    total += x
    total *= x[0]
    return alias


@program
def computed_then_written(x):
    y = np.exp(-TIMES)
    same = y
    y *= x[0]
    total = 0
    total += TIMES
    total += same * x[1]
    grid = np.arange(4.0).reshape(2, 2)
    grid[0] = x
    return total + grid.ravel()


@program
def earlier_views(x):
    y = np.zeros((3, 4))
    row, column, flipped, flat, corner = y[1], y[:, 2], y.T[::-1], y.reshape(-1), y[2, 3, ...]
    y[0] = TIMES
    row[1:3] = x
    column *= x[0]
    flat[-1] = x[1] ** 2
    flipped[0] += 1
    return np.concatenate([row, column, flipped[1], flat, y[2]]) * corner


@program
def columns_first(x):
    y = np.ones((2, 3), order="F")
    row = y[0]
    y[:, 1] = x
    y.T.reshape(-1)[0] = x[0] * x[1]
    return row


@program
def by_keyword(x):
    a, b, c, d, e = np.empty(2), np.zeros(2), np.eye(2), np.zeros_like(MATRIX), np.full(2, 3.0)
    np.multiply(x, x, out=a)
    np.add.at(b, [0, 0], x)
    np.fill_diagonal(c, x)
    d.fill(x[0])
    np.copyto(e, x, where=[True, False])
    return (c @ a + b) * d + e


def _step(state, k):
    state["u"][1:] -= k * state["u"][:-1]


@program
def copies(x):
    state = {"u": TIMES.copy(), "v": np.array([1, 2.0, 3, 4])}
    before = state["u"].copy()
    _step(state, x[0])
    np.asarray(state["v"])[0] = x[1]
    return state["u"] * state["v"] + before + copy.deepcopy(state["v"])


@program
def used_in_every_way(x):
    y = np.zeros(2)
    y[:] = x
    assert y.shape == (2,) and len(y) == 2 and y.dtype == float
    a, b = y
    return (
        np.stack([MATRIX @ y, MATRIX.dot(y), x * y, -y, 2**y, np.sin(y), np.asarray(y), np.array([y, x]).sum(0)]).sum(0)
        + np.where(y > 1, y, 0) * np.linalg.solve(MATRIX, y) * max(y) * math.fsum(y) * y.mean()
        + nn.functional.softmax(y, 0) * np.concatenate([x, y])[1:3] * a / b
    )


@program
def lists_and_math(x):
    a, b = x
    waves = [math.cos(a * t) for t in TIMES]
    total = sum(math.exp(t * b) for t in TIMES) + functools.reduce(hypot, map(sine, x))
    return np.array(waves) * total * min(a, b) * np.float64(a) * float(b) * np.linalg.norm([a, b])


@dataclasses.dataclass
class Rod:
    rate: float

    def __post_init__(self):
        self.heat = np.zeros(3)

    def __call__(self, *, gain):
        self.warm(*[gain], at=1)
        return self.heat

    @property
    def loss(self):
        return np.array([math.exp(-self.rate), 1])

    def warm(self, gain, at=0):
        self.heat[at] += math.tanh(gain * self.rate) * self.loss[0]


class Pipe(Rod):
    def warm(self, gain, at=0):
        super().warm(math.sqrt(gain), at)


@program
def objects(x):
    return functools.partial(Rod(x[0]), gain=x[1])() + Pipe(x[1])(gain=x[0])


@program
def subscripts(x):
    at = (x[0] > 1).astype(int)
    return np.r_[x[0], 1, x, 0:1:3j] * MATRIX[at, 1] * TIMES[at] + np.c_[x, MATRIX].sum() + MATRIX[at] @ x


class Layer(nn.Module):
    def forward(self, x):
        y = np.zeros(2)
        y[0] = math.sin(x[1])
        return y


@program
def modules(x):
    return nn.Sequential(Layer(), lambda y: np.array([y[0], y[0] ** 2]))(x)


@program
def every_kind_of_statement(x):
    def twice(function):
        return lambda value: function(function(value))

    @twice
    @twice
    def bend(value):
        return math.sin(value)

    @dataclasses.dataclass
    class Box:
        value: float

    def each():
        yield from (math.cos(value) for value in x)

    y = np.zeros(2)
    try:
        with np.errstate(all="ignore"):
            for i, value in enumerate(each()):
                y[i] = [i for i in (value, bend(x[0]))][i]  # noqa: C416
                math.sqrt(-i)
    except ValueError as error:
        y[0] *= len(error.args)
    finally:
        match Box(x[1]):
            case Box(value):
                y += math.log(value, 3)
    return y


@program
def an_inner_transform(x):
    def inner(t):
        y = np.zeros_like(x)
        np.asarray(y[:1])[0] = math.sin(t * x[0])
        z = np.zeros(2)
        z[1] = x[1]
        z[0] = t * t
        return y.dot(z)

    return np.array([bb.grad(inner)(x[1]), bb.jvp(inner, (0.5,), (1.0,))[1]])


def differences(function, x):
    return np.stack([(function(x + step) - function(x - step)) / 2e-6 for step in np.eye(2) * 1e-6], -1)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_under_every_transform(name):
    function = PROGRAMS[name]
    value, slopes = function(POINT), differences(function, POINT)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-7)

    def total(x):
        return np.sum(function(x))

    close(bb.value_and_grad(total)(POINT)[0], value.sum())
    close(bb.grad(total)(POINT), slopes.reshape(-1, 2).sum(0))
    close(bb.jvp(function, (POINT,), (np.ones(2),)), (value, slopes.sum(-1)))
    close(bb.vjp(function, POINT)[0], value)
    close(bb.jacobian(function)(POINT), slopes)
    close(bb.hessian(total)(POINT), differences(bb.grad(total), POINT))
    close(bb.grad(bb.checkpoint(total))(POINT), bb.grad(total)(POINT))
    close(bb.trace(function, POINT + 1)(POINT), value)
    points = np.stack([POINT, POINT[::-1]])
    close(bb.vmap(function)(points), [function(x) for x in points])
    close(bb.vmap(bb.grad(total))(points), [bb.grad(total)(x) for x in points])
    close(bb.grad(lambda xs: bb.vmap(total)(xs).sum())(points), [bb.grad(total)(x) for x in points])
    assert bb.gradcheck(function, POINT)


def test_an_array_is_plain_until_it_is_written():
    seen = []

    def f(x):
        y = np.zeros((2, 2))
        y += MATRIX
        y[0, 0] = x.detach()
        assert isinstance(y, np.ndarray) and repr(y) == repr(np.array(y.tolist()))
        assert type(y.sum()) is np.float64 and type(y + 1) is type(pickle.loads(pickle.dumps(y))) is np.ndarray
        np.random.default_rng(0).random(out=y[1])
        seen.extend([y, float(x.detach()), np.array(x.detach()), np.asarray(x.detach())])
        return x * scipy.linalg.expm(y).sum()

    slope = bb.grad(f)(0.5)
    assert seen[0].tolist() == [[0.5, 1], np.random.default_rng(0).random(2).tolist()]
    assert slope == scipy.linalg.expm(seen[0]).sum()
    assert type(seen[1]) is float and isinstance(seen[2], np.ndarray) and type(seen[3]) is np.ndarray


def test_a_constant_that_is_used_and_then_written_keeps_both_values():
    def f(x):
        y = np.ones(2)
        first = np.sum(np.where(y > 0, y * x, 0)) + y[::-1] @ x
        y[0] = x[1]
        return first + np.sum(y * x)

    np.testing.assert_allclose(bb.grad(f)(POINT), differences(f, POINT), 1e-6)
    np.testing.assert_allclose(bb.jacobian(f)(POINT), differences(f, POINT), 1e-6)


@pytest.mark.parametrize(
    "use", [scipy.linalg.logm, lambda y: scipy.linalg.schur(y, check_finite=False), lambda y: MATRIX.__iadd__(y)]
)
def test_c_code_never_sees_stale_values(use):
    def f(x):
        y = np.eye(2)
        y[0, 1] = x
        use(y)
        return x

    with pytest.raises((TypeError, ValueError)):
        bb.grad(f)(1.0)


def test_a_write_that_a_foreign_view_would_miss_is_refused():
    def f(x):
        y = np.zeros(3)
        windows = np.lib.stride_tricks.sliding_window_view(y, 2)
        y[0] = x
        return windows.sum()

    with pytest.raises(TypeError, match="other code holds a view"):
        bb.grad(f)(1.0)


def test_a_value_cannot_leave_its_transform_in_an_array():
    kept = [np.zeros(2)]

    def write(x):
        y = kept[0]
        y[0] = x
        return x

    def outer(x):
        kept[0] = np.zeros(2)
        return bb.grad(write)(x)

    for function in (write, outer, write):
        with pytest.raises(TypeError, match="lose its gradient"):
            bb.grad(function)(1.0)
        assert not kept[0].any()


def test_names_for_one_array_stay_identical():
    def f(x):
        first = np.exp(TIMES)
        second = first
        second[0] = first[1]
        assert second is first and np.asarray(first) is first
        return x * first[0]

    assert bb.grad(f)(1.0) == np.exp(TIMES[1])


def test_like_may_be_a_python_number():
    assert bb.grad(lambda x, k: x * np.ones(3, like=k).sum())(1.0, 2.0) == 3


def test_a_batched_index_promotes():
    def one_hot(i):
        y = np.zeros(3)
        y[i] = 1.0
        return y

    assert bb.vmap(one_hot)(np.array([2, 0])).tolist() == [[0, 0, 1], [1, 0, 0]]


def test_a_row_at_a_batched_index_is_a_view():
    def write(i, table=None):
        table = MATRIX.copy() if table is None else table
        row = table[i]
        row[0] = 7
        table[i] += 1
        return table

    assert bb.vmap(write)(np.array([1, 0])).tolist() == [write(1).tolist(), write(0).tolist()]
    with pytest.raises(ValueError, match="cannot write"):
        bb.vmap(write, (0, None))(np.array([1, 0]), MATRIX.copy())


def test_a_traceback_keeps_its_lines_and_columns():
    def inner(x):
        return math.sin(x) + [][0]

    def outer(x):
        return 1 + inner(
            x,
        )

    def places(function):
        with pytest.raises(IndexError) as caught:
            function(1.0)
        frames = traceback.extract_tb(caught.tb)[-2:]
        return [(each.filename, each.name, each.lineno, each.end_lineno, each.colno, each.end_colno) for each in frames]

    assert places(bb.grad(outer)) == places(outer)


def test_a_warning_names_the_users_line():
    with pytest.warns(RuntimeWarning) as caught:
        bb.grad(lambda x: x + np.isnan(np.log(-TIMES)).sum())(1.0)
    assert caught[0].filename == __file__


def test_long_code_without_source():
    lines = [f"                y[{i % 2}] += math.sin(x * {i}.5)" for i in range(400)]
    source = "def f(x):\n    y = np.zeros(2)\n    for _ in range(2):\n        try:\n            if x > 0:\n"
    names = {"np": np, "math": math}
    exec(
        source + "\n".join(lines) + "\n            1 / 0\n        except ArithmeticError: pass\n    return y.sum()",
        names,
    )
    assert bb.grad(names["f"])(0.3) == pytest.approx(sum(2 * k * math.cos(0.3 * k) for k in np.arange(400) + 0.5))


def test_an_unknown_python_runs_code_as_it_is(monkeypatch):
    monkeypatch.setattr(bytecode, "IS_KNOWN", False)
    assert bb.grad(lambda x: np.sin(x))(0.0) == 1
    with pytest.raises(TypeError, match="lose its gradient"):
        bb.grad(lambda x: math.sin(x))(0.0)


def test_bare_variables_keep_their_errors():
    made = []
    bb.grad(lambda x: made.append(lambda v: math.sin(v)) or x)(1.0)
    with pytest.raises(TypeError, match="lose its gradient"):
        made[0](bb.Variable(1.0))
