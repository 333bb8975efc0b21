"""`scipy.fft` and `scipy.fftpack`, against SciPy's values. All are linear, so those give the derivatives too."""

import functools

import numpy as np
import pytest
import scipy.fft
import scipy.fftpack
from ops.runners import assert_same

import bibun as bb

X, V = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
ONE_AXIS = [{}, {"n": 6, "axis": 1, "norm": "ortho"}, {"n": 3, "norm": "forward"}]
AXES = [{}, {"s": (2, 6), "axes": (2, 0), "norm": "ortho"}]
FOURIER = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
REAL = ["dct", "idct", "dst", "idst"]


def calls(module, names, options):
    return [functools.partial(getattr(module, name), **each) for name in names for each in options]


GROUPS = {
    "fourier": calls(scipy.fft, FOURIER, ONE_AXIS) + calls(scipy.fft, ["fftshift", "ifftshift"], [{}]),
    "axes": calls(scipy.fft, [x + n for x in FOURIER for n in "2n"] + [x + "n" for x in REAL], AXES),
    **{
        f"type {n}": calls(scipy.fft, REAL, [{"type": n, **each} for each in [*ONE_AXIS, {"orthogonalize": True}]])
        for n in (1, 2, 3, 4)
    },
    "fftpack": calls(scipy.fftpack, ["fft", "ifft2", "ifftn", "idct", "dstn"], [{}])
    + calls(scipy.fftpack, ["dct", "idstn"], [{"norm": "ortho", "type": 3}]),
}


@pytest.mark.parametrize("group", GROUPS)
def test_values_and_derivatives(group):
    def results(x):
        return [call(x) for call in GROUPS[group]]

    found, slopes = bb.jvp(results, (X,), (V,))
    assert_same(found + slopes, results(X) + results(V))
    weights = results(X)
    (gradient,) = bb.vjp(results, X)[1](weights)
    assert np.vdot(gradient, V) == pytest.approx(sum(np.vdot(w, y).real for w, y in zip(weights, slopes, strict=True)))
    single = X.astype(np.float32)
    assert_same([y[0] for y in bb.vmap(results)(single[None])], results(single), np.float32)


def test_compiled_with_no_cut():
    def blurred(x):
        return scipy.fft.idctn(scipy.fft.dctn(x * (1 + 2j), norm="ortho") * V) + scipy.fft.fft2(x, workers=-1)

    compiled = bb.compile(blurred)
    assert_same([compiled(X)], [blurred(X)])
    assert [each.callbacks for each in compiled.executables] == [set()]
