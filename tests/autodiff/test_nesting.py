"""Every pair of transforms, over every way of defining an operation, against differences of plain NumPy."""

import numpy as np
import pytest
import scipy.special
from autodiff.differences import assert_close, jacobian_of

import bibun as bb

X, DIRECTION = np.array([0.3, -0.8, 1.1]), np.array([0.5, 1.0, -0.7])
MATRIX = np.arange(9.0).reshape(3, 3) / 9


def plain(x):
    y = np.tanh(MATRIX @ x) * x[::-1]
    y[0] += x[[1, 1]].sum() * x.max()
    return np.where(y > 0, y * y, np.exp(y))


class FromInputs(bb.Function):
    def forward(self, x):
        return np.sin(x)

    def backward(self, gradient):
        return gradient * np.cos(self.inputs[0])


class FromData(FromInputs):
    def backward(self, gradient):
        return bb.Variable(gradient.data * np.cos(self.inputs[0].data))


class FromState(bb.Function):
    def forward(self, x):
        self.cosine, self.kept = np.cos(x), {"shape": x.shape, "one": 1.0}
        return np.sin(x)

    def backward(self, gradient):
        return (gradient * self.cosine * self.kept["one"]).reshape(self.kept["shape"])


class SineAndCosine(bb.Function):
    def forward(self, x, scale):
        return scale * np.sin(x), scale * np.cos(x)

    def backward(self, to_sine, to_cosine):
        (sine, cosine), scale = self.outputs, self.inputs[1]
        return to_sine * cosine - to_cosine * sine, (to_sine * sine + to_cosine * cosine) / scale


class Opaque(FromInputs):
    def forward(self, x):
        return scipy.special.sindg(np.degrees(np.asarray(x)))


def around(sine):
    return lambda x: sine(x * x[0]) * x


own_sine = bb.elementwise(np.sin, np.cos)
opaque_sine = bb.elementwise(lambda x: scipy.special.sindg(np.degrees(x)), lambda x, y: np.cos(x))
DEFINITIONS = {
    "plain": (plain, plain),
    "checkpoint": (bb.checkpoint(plain), plain),
    "tape": (bb.trace(plain, X), plain),
    "inputs": (around(FromInputs()), around(np.sin)),
    "data": (around(FromData()), around(np.sin)),
    "state": (around(FromState()), around(np.sin)),
    "outputs": (lambda x: SineAndCosine()(x, x[2])[0], lambda x: x[2] * np.sin(x)),
    "opaque": (around(Opaque()), around(np.sin)),
    "elementwise": (around(own_sine), around(np.sin)),
    "opaque elementwise": (around(opaque_sine), around(np.sin)),
}


def by_backward(f):
    def pulled(x):
        v = x if isinstance(x, bb.Variable) and x.level == 0 else bb.Variable(x)
        (f(v) * DIRECTION).sum().backward(create_graph=True)
        slope, v.grad = v.grad, None
        return slope.data if isinstance(x, np.ndarray) else slope

    return pulled


def pulled_back(f):
    return lambda x: DIRECTION @ jacobian_of(f)(x)


def shifted(x):
    return np.stack([x, x * 0.5 + 0.1])


TRANSFORMS = {
    "grad": (lambda f: bb.grad(lambda x: f(x) @ DIRECTION), pulled_back),
    "jvp": (lambda f: lambda x: bb.jvp(f, (x,), (DIRECTION,))[1], lambda f: lambda x: jacobian_of(f)(x) @ DIRECTION),
    "jacobian": (lambda f: lambda x: DIRECTION @ bb.jacobian(f)(x), pulled_back),
    "vmap": (lambda f: lambda x: bb.vmap(f)(shifted(x)).prod(0), lambda f: lambda x: np.prod([*map(f, shifted(x))], 0)),
    "checkpoint": (bb.checkpoint, lambda f: f),
    "trace": (lambda f: bb.trace(f, X), lambda f: f),
    "scan": (lambda f: lambda x: bb.scan(lambda c, _: (f(c), None), x, length=2)[0], lambda f: lambda x: f(f(x))),
}


@pytest.mark.parametrize("definition", DEFINITIONS)
@pytest.mark.parametrize("inner", TRANSFORMS)
@pytest.mark.parametrize("outer", [*TRANSFORMS, "backward"])
def test_transforms_nest(outer, inner, definition):
    transform, oracle = TRANSFORMS.get(outer, (by_backward, pulled_back))
    (f, reference), (inner_transform, inner_oracle) = DEFINITIONS[definition], TRANSFORMS[inner]
    x = X.copy()
    found = transform(inner_transform(f))(x)
    assert type(found) is np.ndarray and found.flags.writeable and not np.shares_memory(found, x)
    assert_close(found, oracle(inner_oracle(reference))(X))
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("definition", DEFINITIONS)
@pytest.mark.parametrize("outer", ["grad", "jvp", "vmap", "jacobian", "checkpoint", "trace"])
def test_backward_inside_a_transform(outer, definition):
    (f, reference), (transform, oracle) = DEFINITIONS[definition], TRANSFORMS[outer]
    assert_close(transform(by_backward(f))(X), oracle(pulled_back(reference))(X))


@pytest.mark.parametrize("definition", DEFINITIONS)
def test_backward_twice_over(definition):
    f, reference = DEFINITIONS[definition]
    assert_close(by_backward(by_backward(f))(X), pulled_back(pulled_back(reference))(X))


@pytest.mark.parametrize("definition", DEFINITIONS)
def test_third_derivatives(definition):
    f, reference = DEFINITIONS[definition]
    expected = jacobian_of(jacobian_of(jacobian_of(reference, 1e-3), 1e-3), 1e-3)(X)
    assert_close(bb.jacobian(bb.hessian(f))(X), expected, 1e-4)


@pytest.mark.parametrize("definition", DEFINITIONS)
@pytest.mark.parametrize("transform", [*TRANSFORMS, "hessian"])
def test_transforms_nest_with_compile(transform, definition):
    f, reference = DEFINITIONS[definition]
    transform, oracle = TRANSFORMS.get(transform, (bb.hessian, lambda f: jacobian_of(jacobian_of(f))))
    compiled = bb.compile(transform(bb.compile(f)))
    for x in (X + 0.2, X - 0.1, X):
        assert_close(compiled(x), oracle(reference)(x))
