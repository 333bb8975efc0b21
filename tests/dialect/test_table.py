"""Each row gives what its callee gives on plain values, under every interpretation."""

import math
import subprocess
import sys

import numpy as np
import pytest

import bibun as bb
from bibun import dialect
from bibun.ops.primitive import type_of
from bibun.tape.tracing import tracing

TABLE = np.array([[1.0, 2.0], [3.0, 5.0]])
UNARY = "sqrt log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh atanh exp exp2 expm1 cbrt fabs"
CASES = {
    **{
        name: lambda call, a, b, name=name: call(getattr(math, name), a)
        for name in f"{UNARY} degrees radians erf erfc gamma lgamma".split()
    },
    **{
        name: lambda call, a, b, name=name: call(getattr(math, name), b, a)
        for name in ("atan2", "pow", "fmod", "copysign", "log", "hypot")
    },
    "acosh": lambda call, a, b: call(math.acosh, b),
    "hypot of three": lambda call, a, b: call(math.hypot, a, 2, b),
    "floor": lambda call, a, b: a * call(math.floor, b) + call(math.ceil, b) + call(math.trunc, -b),
    "modf": lambda call, a, b: call(math.modf, b)[0] * call(math.frexp, a)[0] * call(math.ldexp, a, 3),
    "tests": lambda call, a, b: a * call(math.isfinite, a) + b * call(math.isclose, a, b),
    "fsum": lambda call, a, b: call(math.fsum, (x for x in [a, 1e3, b, -1e3, a * b])),
    "dist": lambda call, a, b: call(math.dist, (a, b), (1, 1)),
    "float": lambda call, a, b: call(float, a * b),
    "min": lambda call, a, b: call(min, b, a, 7) * call(max, [a, b]) + call(max, a, 1.0),
    "array": lambda call, a, b: call(np.array, [[a, 1], [b, a * b]]),
    "asarray": lambda call, a, b: call(np.asarray, a * TABLE, dtype=float) + call(np.asarray, (a, b)),
    "full": lambda call, a, b: call(np.full, 2, a) * call(np.full_like, TABLE, b),
    "float64": lambda call, a, b: call(np.float64, a) * call(np.int64, b),
    "dot": lambda call, a, b: call(np.ndarray.dot, TABLE, [a, b]) + call(np.ndarray.dot, TABLE, a * TABLE),
    "clip": lambda call, a, b: call(np.ndarray.clip, TABLE, a, b),
    "take": lambda call, a, b: a * call(np.take, TABLE, call(np.int64, b)),
    "pad": lambda call, a, b: call(np.pad, TABLE, 1, constant_values=a),
    "lists": lambda call, a, b: call(np.sum, [a, b]) * call(np.exp, [a, b]) + call(np.dot, TABLE, (a, b)),
    "norm": lambda call, a, b: call(np.linalg.norm, [a, b]),
    "joined": lambda call, a, b: call(np.concatenate, [[a], TABLE[0], [b, a]]),
    "stacked": lambda call, a, b: call(np.vstack, [[a, b], TABLE]),
    "fromiter": lambda call, a, b: call(np.fromiter, (a * k for k in range(3)), float),
    "isscalar": lambda call, a, b: a * call(np.isscalar, a * b) + b * call(np.isscalar, a * TABLE),
}
POINT = np.array([0.3, 2.6])


def plainly(callee, *args, **kwargs):
    return callee(*args, **kwargs)


def replaced(callee, *args, **kwargs):
    return dialect.replacement(callee)(*args, **kwargs)


def below_variables(function, *values):
    with tracing(under_variables=True) as trace:
        tape = trace.finish([function(*(trace.argument(type_of(x)) for x in values))])
    return tape.replay(list(map(np.asarray, values)))[0]


@pytest.mark.parametrize("name", CASES)
def test_a_row_agrees_with_its_callee(name):
    def plain(x):
        return CASES[name](plainly, x[0], x[1])

    def ours(x):
        return CASES[name](replaced, x[0], x[1])

    assert type(ours(POINT)) is type(plain(POINT))
    np.testing.assert_array_equal(ours(POINT), plain(POINT))
    np.testing.assert_allclose(below_variables(ours, POINT), plain(POINT), 1e-14)
    points = np.stack([POINT, POINT + 0.1])
    np.testing.assert_allclose(bb.vmap(ours)(points), [plain(x) for x in points], 1e-14)
    slopes = np.stack([(plain(POINT + step) - plain(POINT - step)) / 2e-6 for step in np.eye(2) * 1e-6], -1)
    np.testing.assert_allclose(bb.jacobian(ours)(POINT), slopes, 1e-6, 1e-8)
    np.testing.assert_allclose(bb.jvp(ours, (POINT,), (np.ones(2),))[1], slopes.sum(-1), 1e-6, 1e-8)
    np.testing.assert_allclose(bb.grad(lambda x: np.sum(ours(x)))(POINT), slopes.reshape(-1, 2).sum(0), 1e-6, 1e-8)


@pytest.mark.parametrize("name", [*UNARY.split(), "acosh", "gamma", "lgamma", "floor"])
@pytest.mark.parametrize("x", [0.0, -1.0, 1.0, 1000.0, math.inf, math.nan])
def test_traced_math_raises_where_python_does(name, x):
    callee = getattr(math, name)
    with np.errstate(all="ignore"):
        try:
            expected = callee(x)
        except (ValueError, OverflowError) as error:
            with pytest.raises(type(error)):
                below_variables(dialect.replacement(callee), x)
        else:
            np.testing.assert_allclose(below_variables(dialect.replacement(callee), x), expected, 1e-14)


def test_fsum_keeps_what_a_plain_sum_cancels():
    assert bb.jvp(lambda x: replaced(math.fsum, x), (np.array([1e20, 1, 3, -1e20, 2]),), (np.ones(5),)) == (6, 5)


def test_math_refuses_an_array():
    with pytest.raises(TypeError, match=r"math.sin takes one number.*\(2,\)"):
        bb.grad(lambda x: replaced(math.sin, x))(POINT)


def test_rows_are_found_by_identity():
    class Agreeable:
        __hash__ = None

        def __eq__(self, other):
            return True

    assert dialect.replacement(Agreeable()) is None
    assert dialect.gives_number(math.sin)
    assert not dialect.gives_number(np.array)


def test_the_table_does_not_import_scipy():
    subprocess.run([sys.executable, "-c", "import sys, bibun.dialect; assert 'scipy' not in sys.modules"], check=True)
