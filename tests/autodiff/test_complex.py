"""Complex numbers at the edges of the engine: the gradients that users see, and what holds and saves them."""

import numpy as np
import pytest
from ops.runners import EAGER_AND_COMPILED, assert_same

import bibun as bb

Z = np.array([3 + 4j, -1 + 0.5j])


def test_a_gradient_points_uphill():
    z = bb.Variable(Z)
    np.sum(np.abs(z) ** 2).backward()
    assert_same([z.grad.data, bb.grad(lambda z: z.imag.sum())(Z)], [2 * Z, np.full(2, 1j)])
    assert bb.grad(abs)(3 + 4j) == pytest.approx(0.6 + 0.8j)
    assert_same(bb.vjp(np.square, Z)[1](np.ones(2, complex)), [2 * Z.conj()])
    assert_same(bb.jvp(np.square, (Z,), (np.full(2, 1j),))[1:], [2j * Z])


def test_a_real_argument_has_a_real_gradient_and_a_complex_jacobian():
    x = np.array([0.3, 0.4], np.float32)
    assert bb.grad(lambda x: np.exp(1j * x).imag.sum())(x).dtype == np.float32
    by_columns, by_rows = bb.jacobian(lambda x: np.exp(1j * x))(x), bb.jacobian(lambda x: np.exp(1j * x).sum())(x)
    assert_same([by_columns, by_rows], [np.diag(1j * np.exp(1j * x)), 1j * np.exp(1j * x)])


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile])
def test_jacobians_in_complex_arguments(wrap):
    def derivatives(z, x):
        mixed = bb.jacobian(lambda z, x: (np.exp(z * x), np.abs(z) * x), (0, 1))(z, x)
        return [*mixed[0], *mixed[1], bb.hessian(lambda z: z[0] * z[1] ** 3)(z)]

    (a, b), wave = Z, np.exp(Z / 2)
    second = np.array([[0, 3 * b**2], [3 * b**2, 6 * a * b]])
    expected = [np.diag(wave / 2), Z * wave, np.diag(Z / abs(Z) / 2), abs(Z), second]
    assert_same(wrap(derivatives)(Z, np.float64(0.5)), expected)
    for refused in (bb.jacobian(lambda z: z + 1e-6 * z.conj()), bb.hessian(lambda z: np.sum(abs(z) ** 4))):
        with pytest.raises(ValueError, match="holomorphic"):
            wrap(refused)(Z)


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile])
def test_an_inverse_stays_on_numpys_side_of_a_cut(wrap):
    def roots(z):
        return [np.sqrt(z**-1), np.sqrt(np.power(z, -1)), np.sqrt(z[1] ** -1)]

    z = np.array([complex(-4, 0.0), complex(-4, -0.0)])
    assert_same(wrap(lambda z: bb.jvp(roots, (z,), (z,))[0])(z), roots(z))


def test_the_origin():
    zero = np.zeros(1, complex)
    for function in (np.abs, np.angle, np.linalg.norm, lambda z: np.where(z == 0, 0, np.log(z + (z == 0)).real)):
        assert bb.grad(lambda z, function=function: np.sum(function(z)))(zero) == 0
    assert bb.hessian(lambda x: np.abs(x[0] + 1j * x[1]) ** 2)(np.zeros(2)).tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: bb.Variable(Z).sum().backward(), "real loss"),
        (lambda: bb.jvp(np.sin, (1.0,), (1j,)), "belongs to a value that is real"),
        (lambda: bb.nn.functional.relu(bb.Variable(Z)), "complex"),
        (lambda: bb.nn.functional.sigmoid(bb.Variable(Z)), "complex"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()


def test_a_lost_imaginary_part_warns_as_in_numpy():
    with pytest.warns(np.exceptions.ComplexWarning):
        assert bb.grad(lambda z: z.astype(float).sum())(Z).tolist() == [1, 1]


def test_the_parts_are_views_but_a_scalars_are_not():
    def changed(z):
        w, first = z * 1, z[0].real
        part = w.imag
        part *= w.real
        w.real = 2
        first += 1
        return w * z + first

    assert_same([bb.jvp(changed, (Z,), (Z,))[0], bb.compile(changed)(Z)], [changed(Z)] * 2)
    assert bb.gradcheck(changed, Z)


@EAGER_AND_COMPILED
def test_loops_branches_and_rules_to_second_order(run):
    class Cube(bb.Function):
        def forward(self, z):
            return z**3

        def backward(self, gradient):
            return gradient * np.conj(3 * self.inputs[0] ** 2)

    def plain(z):
        total = 1j
        for each in z:
            total = np.sin(total) * each if each.real > 0 else total + each**3
        return abs(total)

    def structured(z):
        def step(total, each):
            return bb.cond(
                each.real > 0, lambda: bb.checkpoint(np.sin)(total) * each, lambda: total + Cube()(each)
            ), None

        return abs(bb.scan(step, 1j, z)[0])

    def derivatives(function):
        return lambda z: bb.jvp(bb.grad(function), (z,), (z * z,))

    assert_same(run(derivatives(structured), [Z]), derivatives(plain)(Z))


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile])
def test_an_optimizer_treats_the_parts_as_two_parameters(wrap, tmp_path):
    z, x, y = (bb.Parameter(start.copy()) for start in (Z, Z.real, Z.imag))
    optimizer = bb.optim.Adam([z, x, y], lr=0.1)

    @wrap
    def step():
        optimizer.zero_grad()
        sum(np.sum(np.abs(each**2 - 1j)) for each in (z, x + 1j * y)).backward()
        optimizer.step()

    for _ in range(3):
        step()
    bb.save({"optimizer": optimizer}, tmp_path / "state")
    optimizer.load_state_dict(bb.load(tmp_path / "state")["optimizer"])
    step()
    assert_same([z.data], [x.data + 1j * y.data])
    assert np.all(z.data != Z)


def test_clipping():
    z = bb.Parameter(Z[:1])
    z.grad = Z[:1].copy()
    assert bb.nn.utils.clip_grad_norm_([z], 2.5) == 5
    bb.nn.utils.clip_grad_value_([z], 1.75)
    assert z.grad.item() == pytest.approx(1.5 + 1.75j)


def test_a_long_sum_in_single_precision_does_not_drift():
    z = bb.Variable(np.full((10**5, 2), 0.1 + 0.1j, np.complex64))
    np.testing.assert_allclose(z.sum(0).data, 1e4 + 1e4j, 1e-6)


def test_a_checkpoint_keeps_each_form(tmp_path):
    state = [Z.astype(np.complex64), np.array(1j), np.complex64(2j), complex(np.inf, -0.0), np.zeros((0, 2), complex)]
    bb.save(state, tmp_path / "state")
    assert repr(bb.load(tmp_path / "state")) == repr(state)


@EAGER_AND_COMPILED
def test_results_are_real_where_numpy_finds_that_they_can_be(run):
    def results(a):
        return np.linalg.eigvals(a), np.emath.sqrt(a)

    for a in (np.array([[2.0, 1], [0, 3]]), np.array([[0.0, -1], [1, 0]])):
        assert_same(run(results, [a]), results(a))
        assert [y.dtype.kind for y in bb.vmap(results)(a[None])] == ["c", "c"]


def test_a_loop_keeps_results_real_that_can_be():
    def roots(x):
        for _ in range(20):
            x = np.emath.sqrt(x) + 1
        return x

    compiled = bb.compile(roots)
    for x in (np.array([4.0]), np.array([-4.0])):
        assert_same([compiled(x)], [roots(x)])
