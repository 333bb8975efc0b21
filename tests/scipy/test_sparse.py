"""Sparse matrices beyond the samples: patterns that vary, solvers, loops, and the types that come back."""

import numpy as np
import pytest
from scipy import interpolate, linalg, signal, sparse, special, stats
from scipy.sparse.linalg import MatrixRankWarning, cg, eigsh, spsolve

import bibun as bb
from hunts.native import assert_native

BOTH_WAYS = pytest.mark.parametrize("wrap", [lambda f: f, bb.compile], ids=["eager", "compiled"])


def laplacian(n):
    return sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n)).tocsr()


def arrow(n):
    """No order makes it a narrow band."""
    edge = sparse.coo_array((np.full(n, 0.01), (np.zeros(n, int), np.arange(n))))
    return sparse.vstack([edge, sparse.coo_array((n - 1, n))]) + 3 * sparse.eye_array(n)


@pytest.mark.parametrize(
    "matrix",
    [laplacian(30), laplacian(30) - sparse.eye_array(30) / 2, arrow(30) + laplacian(30), arrow(400), 1j * arrow(9)],
    ids=["definite", "indefinite", "unsymmetric", "wide", "complex"],
)
def test_each_way_to_factor_agrees_with_a_dense_solve(matrix):
    matrix, b = matrix.tocoo(), np.cos(np.arange(matrix.shape[0]))

    def loss(scales, solve):
        return np.sum(abs(solve(sparse.coo_array((matrix.data * scales, matrix.coords)).tocsr())) ** 2)

    found = bb.value_and_grad(loss)(np.ones(matrix.nnz), lambda a: spsolve(a, b))
    expected = bb.value_and_grad(loss)(np.ones(matrix.nnz), lambda a: np.linalg.solve(a.toarray(), b))
    assert np.append(*found) == pytest.approx(np.append(*expected), rel=1e-8)


def test_nothing_is_made_dense():
    n = 100_000  # A dense one would take 80 GB.
    stiffness = laplacian(n)

    def mean_response(shift):
        matrix = stiffness + shift * sparse.eye_array(n)
        return spsolve(matrix[1:, 1:], np.ones(n - 1))[n // 2]

    assert bb.grad(mean_response)(2.0) == pytest.approx(-1 / 4)


def test_a_pattern_may_change_between_calls():
    def loss(values, rows, columns):
        matrix = sparse.csr_array((values, (rows, columns)), (4, 4))
        return np.sum((matrix @ matrix).data ** 2) + spsolve(matrix + 9 * sparse.eye_array(4), np.ones(4))[0]

    rng, compiled = np.random.default_rng(0), bb.compile(bb.grad(loss))
    for _ in range(3):
        arguments = rng.normal(size=6), *rng.integers(4, size=(2, 6))
        assert compiled(*arguments) == pytest.approx(bb.grad(loss)(*arguments))
    with pytest.raises(ValueError, match="out of bounds"):
        compiled(arguments[0], arguments[1] + 4, arguments[2])


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("transform", [bb.grad, lambda f: bb.compile(bb.grad(f))], ids=["eager", "compiled"])
def test_a_malformed_matrix_raises(kind, transform):
    slope = transform(lambda x, *pattern: (kind((np.ones(3), *pattern), (2, 2)) @ x).sum())
    assert slope(np.ones(2), np.array([0, 1, 1]), np.array([0, 1, 3])).tolist() == [1, 2]
    for indices, pointers in ([0, 1, 2], [0, 1, 3]), ([0, -1, 1], [0, 1, 3]), ([0, 1, 1], [0, 9, 3]):
        with pytest.raises(ValueError, match="out of bounds"):
            slope(np.ones(2), np.array(indices), np.array(pointers))


def test_a_captured_matrix_is_read_anew():
    matrix = laplacian(3)
    product = bb.compile(lambda x: matrix @ x)
    assert product(np.ones(3)).tolist() == [1, 0, 1]
    matrix.data *= 2
    assert product(np.ones(3)).tolist() == [2, 0, 2]
    matrix = sparse.eye_array(3, k=1, format="csc")
    assert product(np.ones(3)).tolist() == [1, 1, 0]


def test_what_leaves_a_compiled_function_is_scipys_own():
    def make(x):
        matrix = (sparse.diags_array(x) @ laplacian(3)).tocsc()
        return (
            matrix,
            stats.norm(x[0]),
            interpolate.CubicSpline(np.arange(3), x),
            interpolate.interp1d(np.arange(3), x),
            interpolate.make_interp_spline([0, 1, 2], x, 1),
        )

    compiled = bb.compile(make)
    made = compiled(np.ones(3))
    assert list(map(type, made)) == list(map(type, make(np.ones(3)))) and (made[0] != laplacian(3)).nnz == 0
    assert len(compiled.executables) == 1


def test_an_unknown_call_gets_scipys_own_matrix_and_may_change_it():
    def doubled(x):
        matrix = sparse.csr_array((x, ([0, 1], [1, 0])))
        sparse.csr_array.__imul__(matrix, 2)
        return matrix @ x, matrix.max(), (matrix > 3).nnz, sparse.csr_matrix(np.diag(x)).sum(1).A1

    np.testing.assert_equal(bb.compile(doubled)(np.array([1.0, 2])), doubled(np.array([1.0, 2])))


@BOTH_WAYS
def test_other_functions_take_constants_and_name_themselves_otherwise(wrap):
    largest = wrap(bb.grad(lambda x: x * eigsh(laplacian(5) * 2, 1)[0][0]))(1.0)
    assert largest == pytest.approx(4 + 2 * np.sqrt(3))
    with pytest.raises(TypeError, match=r"scipy\.sparse\.linalg\.eigsh"):
        wrap(bb.grad(lambda x: eigsh(laplacian(5) * x, 1)[0][0]))(1.0)


@BOTH_WAYS
def test_failures_of_the_solvers(wrap):
    with pytest.warns(MatrixRankWarning):
        assert np.isnan(
            wrap(bb.grad(lambda x: spsolve(sparse.diags_array(x).tocsr(), np.ones(2))[0]))(np.zeros(2))
        ).all()
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        wrap(bb.grad(lambda b: cg(laplacian(9), b, maxiter=2)[0][0]))(np.ones(9))


def test_bare_variables():
    scale, x = bb.Variable(2.0), bb.Variable(np.ones(3))
    matrix = bb.scipy.sparse.csr_array(laplacian(3))
    (x @ (scale * matrix) @ x).backward()
    assert (scale.grad, x.grad.tolist()) == (2, [4, 0, 4])


def test_a_python_loop_over_scipy_is_one_native_loop():
    stiffness, bands = laplacian(5), np.array([[-0.1], [1.2], [-0.1]]) * np.ones(5)

    def simulate(rate, steps):
        u, total = np.arange(5.0), 0.0
        for _ in range(steps):
            u = linalg.solve_banded((1, 1), bands, u - (rate * stiffness).T @ u)
            u = signal.lfilter([1], [1, -rate], u)
            total += stats.norm(rate, 2).logpdf(u).sum()
        return total

    slope = bb.compile(bb.grad(simulate))
    assert slope(0.01, 100) == pytest.approx((simulate(0.01 + 1e-7, 100) - simulate(0.01 - 1e-7, 100)) / 2e-7, rel=1e-6)
    assert_native(*slope.executables)
    assert len(slope.executables) == 1 and len(slope.executables[0].tape.nodes) < 500


def test_compiled_matrices_hold_the_zeros_that_scipys_would():
    def make(x):
        explicit = sparse.csr_array((x, ([0, 1, 2], [1, 2, 0])))
        cleaned = explicit.copy()
        cleaned.eliminate_zeros()
        diagonal = sparse.diags_array(x)
        return explicit, cleaned, diagonal.tocsr(), (diagonal - explicit).T * 2, explicit - explicit

    def contents(matrices):
        return [(each.nnz, each.data, each.indices, each.indptr) for each in matrices]

    returned, read = bb.compile(make), bb.compile(lambda x: contents(make(x)))
    for x in np.array([[1.0, 0, 2], [0, 0, 3]]):
        np.testing.assert_equal(contents(returned(x)), contents(make(x)))
        np.testing.assert_equal(read(x), contents(make(x)))


@BOTH_WAYS
def test_stand_ins_count_as_scipys_classes(wrap):
    def tests(x):
        matrix, spline = sparse.diags(x).tocsr().astype(np.float32), interpolate.CubicSpline([0, 1], x)
        kinds = sparse.csr_matrix, sparse.spmatrix, sparse.sparray, interpolate.CubicSpline, interpolate.PPoly
        found = [isinstance(each, kind) for each in (matrix, spline) for kind in kinds]
        return x[0] * np.array([*found, sparse.isspmatrix_csr(matrix), sparse.isspmatrix_csc(matrix)])

    assert wrap(bb.jacobian(tests))(np.ones(2))[:, 0].tolist() == tests(np.ones(2)).tolist()


@BOTH_WAYS
def test_scaling_in_place_reaches_the_transpose(wrap):
    def total(x, y):
        matrix = sparse.csr_array((x, ([0, 1], [1, 1])))
        transpose = matrix.T
        matrix *= y[0]
        matrix /= 2
        return np.sum(transpose @ np.arange(2.0))

    x, y = np.array([1.0, 2]), np.array([3.0])
    assert wrap(total)(x, y) == 3
    assert wrap(bb.grad(total))(x, y).tolist() == [0, 1.5]
    assert bb.compile(bb.grad(lambda y, x: total(x, y)))(y, x).tolist() == [1]


@BOTH_WAYS
def test_a_write_to_data_reaches_the_matrices_that_share_it(wrap):
    def written(x):
        matrix = sparse.csr_array((x, ([1, 0, 1], [0, 2, 0])))
        turned, alias, copied = matrix.T, sparse.csr_matrix(matrix), matrix.copy()
        matrix.data[0] = 9
        turned.data[1] *= 2
        matrix.data = matrix.data * 5
        return np.stack([turned.toarray().T, alias.toarray(), copied.toarray(), matrix.toarray()])

    x = np.array([1.0, 2, 3])
    value, slope = wrap(lambda x: bb.jvp(written, (x,), (np.ones(3),)))(x)
    np.testing.assert_array_equal(
        [value, wrap(written)(x), slope], [written(x), written(x), written(x + 1) - written(x)]
    )


@BOTH_WAYS
def test_nnz_leaves_out_the_zeros_that_stay_for_their_derivatives(wrap):
    def average(x):
        matrix = sparse.csr_array((x, ([0, 1], [1, 0])))
        explicit, summed = matrix.nnz, (matrix + matrix.T).nnz
        matrix.eliminate_zeros()
        return matrix.sum() / matrix.nnz, (explicit, summed, (2 * matrix.T).nnz, (matrix - matrix).nnz)

    slope, counts = wrap(bb.grad(average, has_aux=True))(x := np.array([0.0, 2]))
    assert (slope.tolist(), counts) == ([1, 1], average(x)[1])

    def smallest(x):
        matrix = sparse.csr_array((x, ([0, 1], [1, 0])))
        matrix.eliminate_zeros()
        return matrix.data.min()

    assert wrap(bb.grad(smallest))(x + 1).tolist() == [1, 0]
    with pytest.raises(TypeError, match="eliminate_zeros"):
        wrap(bb.grad(smallest))(x)

    def listed(x):
        matrix = sparse.diags_array(x).tocsr()
        return matrix.data[: matrix.nnz].sum()

    assert wrap(bb.grad(listed))(x + 1).tolist() == [1, 1]
    with pytest.raises(TypeError, match=r"len\(a.data\)"):
        wrap(bb.grad(listed))(x)


ON_SUMS = """
s.T * s; s * s.T; s * 2; 2 * s; x[0] * s; x * s; np.ones(3) * s; s * np.ones(2); s.T * x[:, None]; s @ s.T
(s * s.T) ** 2; np.asarray(s) * x; np.array(s)[:, 0]; s.A1; s.A * x; s.ravel() * s; s.flatten()[0]; np.ravel(s)
np.squeeze(np.asarray(s)); np.squeeze(s); np.sqrt(s).T * s; (1 / s).T * (s + 1); np.power(s, -0.5).flatten()
np.multiply(np.ones(3), s); (x + s) * s; s[0]; s[:, 0]; s[1, 0]; s.sum(); s.sum(0); np.sum(s, axis=1); s.T.mean(1)
s.max(); s.reshape(-1); (-s).T * abs(s); np.where(s > 2, s, 1.0) * x; np.linalg.norm(s); np.dot(x, s)
np.vstack([s, s]); a.mean(0) * s; sum(row for row in s); len(s) * x; a.multiply(1 / s).toarray(); (a / s).toarray()
(sparse.diags(1 / s.A1) * a).toarray(); a * s; s.T * a; np.add(x, s); x * isinstance(s, np.matrix); special.expit(s)
np.ones(3) - s; s.astype(float).T * s; np.linalg.solve(np.diag(x), s).T * s; np.reshape(s, -1)
s.cumprod(); s.repeat(2); s.take([0, 2]); s.T.diagonal(); s.swapaxes(0, 1) * s; s.real.T * s
s.T.dot(x); s.argsort(0) * s.T
"""


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@BOTH_WAYS
@pytest.mark.parametrize("expression", ON_SUMS.strip().replace("\n", "; ").split("; "))
def test_the_sums_of_a_matrix_act_as_numpys_matrix(expression, wrap):
    use = eval(f"lambda x, a, s: {expression}", {"np": np, "sparse": sparse, "special": special})

    def f(x):
        a = sparse.csr_matrix((x, ([0, 1, 2], [1, 2, 0])))
        return use(x, a, a.sum(1))

    x, step = np.array([1.5, 2.5, 3.5]), np.array([1.0, -2, 0.5])
    value, slope = wrap(lambda x: bb.jvp(f, (x,), (step,)))(x)
    np.testing.assert_allclose(value, np.asarray(f(x)), strict=True)
    np.testing.assert_allclose(slope, (f(x + 1e-6 * step) - f(x - 1e-6 * step)) / 2e-6, atol=1e-6)
    assert wrap(bb.grad(lambda x: np.sum(f(x))))(x) @ step == pytest.approx(slope.sum())
