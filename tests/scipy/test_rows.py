"""SciPy's own calls reach bibun's, however they were imported."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy
from scipy.integrate import simpson
from scipy.special import multigammaln

import bibun as bb

X = np.linspace(0, 1, 5)


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile])
def test_every_spelling_reaches_the_row(wrap):
    def area(y):
        from scipy.integrate import simpson as inner

        return simpson(y, x=X) + scipy.integrate.simpson(y=y, x=X) + inner(list(y), x=X)

    assert wrap(bb.grad(area))(X) == pytest.approx(np.array([1, 4, 2, 4, 1]) / 4)


def test_a_compiled_call_makes_no_cut():
    area = bb.compile(lambda y: simpson(y, x=X) + simpson([1, 2, 3]))
    assert area(X) == area(X) == pytest.approx(4.5)
    assert len(area.executables) == 1


def test_a_series_is_read_anew():
    frame = pd.DataFrame({"x": X})
    slope = bb.compile(bb.grad(lambda y: simpson(y, x=frame["x"])))
    before = slope(X)
    frame["x"] *= 2
    assert slope(X) == pytest.approx(2 * before)


def test_bare_variables_and_plain_data():
    y = bb.Variable(X)
    bb.scipy.integrate.trapezoid(y).backward()
    assert y.grad.tolist() == [0.5, 1, 1, 1, 0.5]
    assert bb.scipy.integrate.simpson(X) == simpson(X)
    assert bb.scipy.integrate.romb is scipy.integrate.romb


def test_rows_load_when_first_met():
    program = """
import sys, numpy as np, bibun as bb
assert bb.grad(lambda x: x * x)(1.0) == 2 and "scipy" not in sys.modules
from scipy.integrate import trapezoid
assert "bibun.scipy" not in sys.modules
assert bb.grad(trapezoid)(np.ones(2)).tolist() == [0.5, 0.5]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "function", [simpson, lambda y: simpson(y[1:]), lambda y: simpson(y, x=y), lambda y: multigammaln(y, 2)]
)
def test_single_precision_gives_scipys_dtype(function):
    y = np.linspace(1, 2, 7, dtype=np.float32)
    np.testing.assert_allclose(bb.compile(function)(y), function(y), rtol=1e-6, strict=True)
