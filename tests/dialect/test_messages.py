"""A library that needs plain data is named, with the user's line and a remedy that works."""

import traceback

import matplotlib.figure
import numpy as np
import pytest
from scipy import integrate, linalg, optimize, signal, sparse

import bibun as bb

CALLS = {
    r"scipy\.optimize\.leastsq.*Newton": lambda v: optimize.leastsq(lambda x: x * x - v[0], 1.0),
    r"scipy\.integrate\.dblquad.*Use quad": lambda v: integrate.dblquad(lambda x, y: x * v[0], 0, 1, 0, 1)[0],
    r"scipy\.linalg\.hessenberg.*bb\.Function": lambda v: linalg.hessenberg(np.diag(v)),
    r"scipy\.signal\.medfilt.*v\.data": lambda v: signal.medfilt(v),
    r"scipy\.sparse\.lil_array.*coo_array": lambda v: sparse.lil_array((3, 3)).setdiag(v),
}


@pytest.mark.parametrize("transform", [bb.grad, bb.jacobian, lambda f: lambda v: bb.vmap(f)(np.stack([v, v]))])
@pytest.mark.parametrize("expected", CALLS)
def test_the_call_is_named_and_ends_the_traceback(expected, transform):
    with pytest.raises(TypeError, match=expected) as caught:
        transform(CALLS[expected])(np.ones(3))
    frames = traceback.extract_tb(caught.tb)
    assert f"{__file__}, line {frames[-1].lineno}" in str(caught.value)
    assert frames[-1].filename == __file__ and len(frames) < 12
    assert caught.value.__cause__ is None


@pytest.mark.parametrize("expected", list(CALLS)[2:])
def test_it_is_named_for_a_bare_variable_too(expected):
    with pytest.raises(TypeError, match=expected):
        CALLS[expected](bb.Variable(np.ones(3)))


@pytest.mark.parametrize("method", ["plot", "scatter"])
def test_plotting_a_result(method):
    draw = getattr(matplotlib.figure.Figure().subplots(), method)
    with pytest.raises(TypeError, match=rf"matplotlib\S*\.{method}\b.*`draw\(.*v\.data"):
        draw(np.ones(3), bb.Variable(np.ones(3)) * 2)


def test_a_solver_that_drops_the_error_is_still_named():
    def residual(x, v):
        # brentq's C code calls this again with the error pending, and a new class's first look-up then clears that.
        return x * x - v * type("Fresh", (), {"scale": 1.0})().scale

    with pytest.raises(TypeError, match=r"scipy\.optimize\.brentq"):
        optimize.brentq(residual, 0, 9, (bb.Variable(4.0),))


def test_the_remedies_work():
    def root(v):
        x = optimize.brentq(lambda x: x * x - v.data, 0, 9)
        return x - (x * x - v) / (2 * x)

    def filled(v):
        y = np.zeros_like(v, shape=3)
        y[1] = v
        return y

    assert bb.grad(root)(4.0) == pytest.approx(0.25)
    assert filled(2.0).tolist() == filled(bb.Variable(2.0)).tolist() == [0, 2, 0]
