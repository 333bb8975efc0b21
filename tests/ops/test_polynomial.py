"""`np.polynomial`'s own calls, against NumPy's values and differences."""

import numpy as np
import pytest
from numpy import polynomial as P
from ops.runners import assert_same
from ops.samples import leaves

import bibun as bb
from bibun.polynomial.bases import BASES

C, X = np.array([0.3, -0.8, 0.5, 0.9]), np.array([-0.7, -0.2, 0.1, 0.4, 0.6, 0.95])


def with_functions(name):
    f = BASES[name].numpys

    def results(c, x):
        table = np.outer(c, c[:3])
        values = [f("val")(x, c), f("val")(0.5, table), f("val")(x[:3], table, False), f("val2d")(x, -x, table)]
        shapes = [f("grid2d")(x, c, table), f("vander")(x, 3), f("vander2d")(x, x * x, [1, 2]), f("roots")(c + 0.1j)]
        calculus = [f("der")(table, 2, x[0], axis=1), f("int")(c, 2, [x[1]], x[2], 0.5), f("int")(c[:1])]
        algebra = [f(each)(x, c) for each in ("add", "sub", "mul", "div")] + [f("mulx")(c), f("pow")(c, 2)]
        fits = [f("fromroots")(c), f("fit")(x, np.sin(x), 2), f("fit")(X, x * x, [0, 2], w=1 + X)]
        return values + shapes + calculus + algebra + fits

    return results


def with_classes(c, x):
    p, q = P.Chebyshev(c, [0, x[-1]]), P.Polynomial.fit(x, np.exp(x), 2)
    combined = (2 * p - p.deriv() ** 2) * p / 3 + 1
    converted = [p.convert(kind=P.Legendre).coef, q.convert().coef, P.legendre.leg2poly(c), P.hermite.poly2herm(c)]
    return [p(x), q(X), combined(0.3), p.integ(lbnd=0.1)(x), P.Laguerre([1, 2, 3])(x), (q - 1.5).roots()[1], *converted]


def check(function, wrap):
    def flat(c, x):
        return np.concatenate([np.ravel(np.real(y)) for y in leaves(function(c, x))])

    found, slope = wrap(lambda c, x: bb.jvp(flat, (c, x), (c * c, 1 - x)))(C, X)
    np.testing.assert_allclose(found, flat(C, X), 1e-10, 1e-12)
    ahead, behind = (flat(C + h * C * C, X + h * (1 - X)) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, 1e-6, 1e-7)


@pytest.mark.parametrize("name", BASES)
def test_functions(name):
    check(with_functions(name), bb.compile if name == "Laguerre" else lambda f: f)


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile])
def test_classes(wrap):
    check(with_classes, wrap)


def test_a_compiled_function_sees_a_series_change_and_returns_one():
    series = P.Polynomial([1.0, 2.0])
    both = bb.compile(lambda x: (series(x), P.Legendre(x).deriv()))
    both(X)
    series.coef[1] = 5
    values, made = both(X)
    assert_same([values, made.coef], [1 + 5 * X, P.legendre.legder(X)])
    assert isinstance(made, P.Legendre)
    assert made.trim().degree() == 4


def test_bare_variables():
    c = bb.Variable(C)
    bb.polynomial.chebval(0.5, c).backward()
    assert c.grad.tolist() == [1, 0.5, -0.5, -1]
