"""Without `t_eval`, a use of the solution either agrees with SciPy's or raises, whichever points the solver gives."""

import numpy as np
import pytest
from scipy.integrate import simpson, solve_ivp
from scipy.interpolate import interp1d

import bibun as bb


def solved(k, method="Radau", dense_output=False):
    options = {"rtol": 1e-8, "atol": 1e-10, "max_step": 0.02, "dense_output": dense_output}
    return solve_ivp(lambda t, y: [y[1], -k * y[0]], (0, 2), [0.0, 1.0], method, **options)


def of_the_solution(sol, k):
    x, v = sol.y
    ends = sol.y[0, -1], sol.y[:, -1][1], sol.y[0][-1], sol.y.T[-1, 0], sol.y[..., 0][1], sol.t[-1], len(sol.y) * k
    extremes = x.max(), np.min(sol.y, axis=1)[1], np.max(k * x**2 + abs(-v)), x[np.argmax(x)]
    across = np.linalg.norm(sol.y, axis=0)[-1], (np.ones(2) @ sol.y).max(), sol.y.T.sum(1)[-1]
    curves = np.trapezoid(x, sol.t), simpson(v, x=sol.t), np.interp(0.7, sol.t, x), interp1d(sol.t, np.sin(v))(0.7)
    joined = np.stack([x, v], 1)[-1, 0], np.column_stack([sol.t, x])[-1, 1], np.array([x, v])[1, -1]
    joined += np.vstack([sol.t, sol.y])[1, -1], np.concatenate([x, v])[-1], np.sum([x, v], axis=0)[-1]
    forms = sol.y.transpose()[-1, 0], sol.y[:1].flatten()[-1], x.astype(float)[-1], sol.y.shape[0] * k
    forms += x[-1:].sum(), x[[0, -1]].sum()
    return np.stack([*ends, *extremes, *across, *curves, *joined, *forms, np.where(sol.t > 1, x, k).min()])


OF_THE_POINTS = {
    "len": lambda sol: len(sol.t) * sol.y[0, -1],
    "shape": lambda sol: sol.y.shape[1] * sol.y[0, -1],
    "mean": lambda sol: sol.y.mean(),
    "sum of squares": lambda sol: np.sum((sol.y[0] - 1) ** 2),
    "converted": lambda sol: np.array(sol.y).mean(),
    "stacked": lambda sol: np.stack([sol.y[0], sol.t]).mean(),
    "listed": lambda sol: np.array([sol.y[0], sol.t]).mean(),
    "mean of a list": lambda sol: np.mean([sol.y[0], sol.t]),
    "dense": lambda sol: sol.sol(sol.t).mean(),
    "product": lambda sol: sol.y[0] @ sol.y[1],
    "diff": lambda sol: np.diff(sol.t).max(),
    "index": lambda sol: sol.y[0, 5],
    "reversed": lambda sol: np.max(sol.y[0] - sol.y[0, ::-1]),
    "tail": lambda sol: sol.y[0, -5:].max(),
    "no times": lambda sol: np.trapezoid(sol.y[0]),
    "loop": lambda sol: sum(y for y in sol.y[0]),
}
WAYS = {
    "grad": lambda f: lambda k: bb.jvp(f, (k,), (1.0,))[0],
    "compile": bb.compile,
    "scan": lambda f: lambda k: bb.compile(lambda ks: bb.scan(lambda c, k: (c, f(k)), None, ks)[1])(np.full(9, k))[0],
    "vmap": lambda f: lambda k: bb.vmap(f)(np.array([k, 1.0]))[0],
}


@pytest.mark.parametrize("way", WAYS)
def test_what_belongs_to_the_solution_is_scipys(way):
    def uses(k):
        return of_the_solution(solved(k), k)

    np.testing.assert_allclose(WAYS[way](uses)(2.0), uses(2.0), atol=1e-3)


@pytest.mark.parametrize("way", ["compile", "vmap"])
@pytest.mark.parametrize("name", OF_THE_POINTS)
def test_what_belongs_to_the_points_is_refused(name, way):
    use = OF_THE_POINTS[name]
    with pytest.raises(TypeError, match="Give it t_eval"):
        WAYS[way](lambda k: use(solved(k, dense_output=True)))(2.0)


def test_two_solutions_are_not_paired_and_a_compiled_result_stays_guarded(tmp_path):
    with pytest.raises(TypeError, match="pairing two solutions"):
        bb.compile(lambda k: np.max(solved(k).y - solved(2 * k).y))(2.0)
    sol = bb.compile(solved)(2.0)
    np.testing.assert_allclose(sol.y[:, -1], solved(2.0).y[:, -1], atol=1e-6)
    np.testing.assert_allclose(sol.y[0].to_numpy(), np.sin(2**0.5 * sol.t.to_numpy()) / 2**0.5, atol=1e-6)
    np.savetxt(tmp_path / "path.txt", np.column_stack([sol.t, sol.y.T]))
    np.testing.assert_allclose(np.loadtxt(tmp_path / "path.txt")[-1], [2, *sol.y[:, -1]])
    with pytest.raises(TypeError, match="Give it t_eval"):
        sol.y.mean()


def test_a_fit_that_needs_the_steps_gets_scipys():
    def model(x, k):
        return x * solved(k, "RK45").y[0].mean()

    x = np.arange(1.0, 5)
    assert bb.fit(model, x, model(x, 2.0), [1.8]).values["k"] == pytest.approx(2)
