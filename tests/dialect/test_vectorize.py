import math

import numpy as np
import pytest

import bibun as bb


@np.vectorize
def pieces(t, scale=1.0):
    return math.sin(t) * scale if t > 0 else t * t


pair = np.vectorize(lambda t, both: (t * both[0], t + both[1]), excluded=[1])
FUNCTIONS = {
    "branch": lambda x: pieces(x),
    "keyword": lambda x: pieces(x[:, None], scale=x[:2]),
    "pair": lambda x: np.multiply(*pair(x, x[:2])),
    "first dtype": lambda x: np.vectorize(lambda t: 0 if t < 0 else t)(x) * x,
    "otypes": lambda x: np.vectorize(lambda t: 0 if t < 0 else t, otypes=[float])(x) * x,
    "closure": lambda x: np.vectorize(lambda t: t * x[0] if t > 1 else x[1] ** 2)(np.arange(4.0)),
    "strings": lambda x: x * np.vectorize(len)(np.array(["a", "bc"])).sum(),
}


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_gradient_are_those_of_numpys_own(name, wrap):
    def total(x):
        return FUNCTIONS[name](x).sum()

    x = np.array([-0.7, 1.3, 2.4, -1.1])
    value, slope = wrap(bb.value_and_grad(total))(x)
    assert value == pytest.approx(total(x))
    np.testing.assert_allclose(slope, [(total(x + h) - total(x - h)) / 2e-6 for h in 1e-6 * np.eye(4)], atol=1e-7)


def test_a_signature_is_refused_by_name():
    with pytest.raises(TypeError, match="signature"):
        bb.grad(np.vectorize(np.sum, signature="(n)->()"))(np.ones(3))
