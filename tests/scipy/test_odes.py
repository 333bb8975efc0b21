"""`solve_ivp` and `odeint`, against closed forms and SciPy."""

import math

import numpy as np
import pytest
from scipy.integrate import odeint, solve_ivp
from scipy.linalg import expm, expm_frechet

import bibun as bb

TIMES = np.linspace(0, 3, 7)
TIGHT = {"rtol": 1e-8, "atol": 1e-11}


def decay(t, y, rate):
    return -rate * y


def decayed(rate, start=1.0, times=TIMES):
    return solve_ivp(decay, (0, 3), [start], t_eval=times, args=(rate,), **TIGHT).y[0]


def test_the_explicit_method_takes_scipys_steps():
    def swing(length):
        return solve_ivp(lambda t, y: [y[1], -math.sin(y[0]) / length], [3, 0], (1, 0), t_eval=TIMES[::-1]).y

    compiled = bb.compile(swing)
    assert compiled(0.3) == pytest.approx(swing(0.3), abs=1e-11)
    assert [each.callbacks for each in compiled.executables] == [set()]


def test_every_mode_and_order():
    rate = bb.Variable(0.7)
    bb.scipy.integrate.solve_ivp(decay, (0, 3), [1.0], t_eval=TIMES, args=(rate,), **TIGHT).y.sum().backward()
    slopes = -TIMES * np.exp(-0.7 * TIMES)
    assert rate.grad.item() == pytest.approx(slopes.sum(), rel=1e-7)
    assert bb.jvp(decayed, (0.7,), (1.0,))[1] == pytest.approx(slopes, rel=1e-7)
    assert bb.grad(bb.grad(lambda k: decayed(k).sum()))(0.7) == pytest.approx(-(slopes @ TIMES), rel=1e-6)


def test_a_stiff_methods_second_derivative_in_time():
    def final(t):
        return solve_ivp(lambda t, y: -y, (0, t), [1.0], "BDF", [t], **TIGHT).y[0, 0]

    assert bb.grad(bb.grad(final))(-0.5) == pytest.approx(np.exp(0.5), rel=1e-6)


def test_a_state_at_rest_has_a_gradient():
    """Its own steps could be of any length."""
    assert bb.grad(lambda start: decayed(2.0, start)[-1])(0.0) == pytest.approx(np.exp(-6), rel=1e-6)


def test_the_solvers_own_times_and_the_ends_of_the_span():
    def final(span):
        solution = solve_ivp(lambda t, y: -t * y, span, [1.0], dense_output=True, **TIGHT)
        return solution.y[0, -1], (solution.t, solution.y[0], solution.sol([1.5, 0.7])[0])

    slopes, (t, y, between) = bb.compile(bb.grad(final, has_aux=True))(np.array([0.5, 2.0]))
    assert (t[0], t[-1]) == (0.5, 2) and np.all(np.diff(t) > 0)
    assert np.append(y, between) == pytest.approx(np.exp((0.25 - np.append(t, [1.5, 0.7]) ** 2) / 2), rel=1e-7)
    assert slopes == pytest.approx(np.array([0.5, -2]) * y[-1], rel=1e-7)


def test_van_der_pols_gradient_is_as_good_as_its_solution():
    def final(mu, rtol):
        def slope(t, y):
            return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]

        return solve_ivp(slope, (0, 3000), [2, 0], "Radau", [3000], rtol=rtol, atol=1e-2 * rtol).y[0, 0]

    def accurately(mu):
        def slope(y, t):
            return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]

        return odeint(slope, [2, 0], [0, 3000], rtol=1e-11, atol=1e-12, mxstep=10**6)[-1, 0]

    expected, gradient = (accurately(1000.1) - accurately(999.9)) / 0.2, bb.compile(bb.grad(final))
    for rtol in np.array([1e-3, 1e-4, 1e-6]):
        assert gradient(1000.0, rtol) == pytest.approx(expected, rel=100 * rtol)


def test_a_chaotic_gradient_raises():
    def final(rho):
        def lorenz(t, y):
            return [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]

        return solve_ivp(lorenz, (0, 80), [1, 1, 1], t_eval=[80]).y[0, 0]

    with pytest.raises(RuntimeError, match="does not settle"):
        bb.grad(final)(28.0)


def test_a_very_stiff_solution_is_accurate_between_steps():
    t = np.linspace(0, 10, 200)
    follow = bb.compile(lambda k: odeint(lambda y, t: -k * (y - np.sin(t)) + np.cos(t), 0.0, t, rtol=1e-6, atol=1e-6))
    for stiffness in np.array([1.0, 1e4, 1e9]):
        assert follow(stiffness)[:, 0] == pytest.approx(np.sin(t), abs=1e-5)


def test_many_parameters_go_in_reverse():
    rng = np.random.default_rng(0)
    matrix, start = rng.normal(size=(5, 5)) - np.diag([1, 2, 3, 300, 1e4]), rng.normal(size=5)
    seeds = rng.normal(size=(len(TIMES), 5))
    gradient = bb.compile(bb.grad(lambda a, y: np.sum(seeds * odeint(lambda y, t: a @ y, y, TIMES)), (0, 1)))
    to_matrix, to_start = gradient(matrix, start)
    pairs = list(zip(TIMES, seeds, strict=True))
    assert to_start == pytest.approx(sum(seed @ expm(t * matrix) for t, seed in pairs), abs=1e-6)
    expected = sum(t * expm_frechet(t * matrix.T, np.outer(seed, start))[1] for t, seed in pairs)
    assert to_matrix == pytest.approx(expected, abs=1e-6)


def test_a_ring_is_solved_as_a_band():
    start = np.random.default_rng(0).normal(size=40)

    def slope(t, u):
        return 300 * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) + 50 * (np.roll(u, 1) - u)

    found = bb.compile(lambda u: solve_ivp(slope, (0, 3), u, "BDF", TIMES, **TIGHT))(start)
    matrix = np.stack([slope(0, unit) for unit in np.eye(40)], axis=1)
    assert pytest.approx(np.stack([expm(t * matrix) @ start for t in TIMES]), abs=1e-7) == found.y.T
    assert found.nfev < 3000


def test_complex_steps_within_the_function():
    start = np.sin(np.arange(16) * np.pi / 8)

    def peak(rate):
        def slope(t, u):
            return np.fft.irfft(-rate * np.arange(9) ** 2 * np.fft.rfft(u))

        return solve_ivp(slope, (0, 1), start, t_eval=[1], **TIGHT).y[4, 0]

    assert bb.grad(peak)(1.1) == pytest.approx(-np.exp(-1.1))


def test_a_jump_that_moves_has_its_derivative():
    def dosed(rate, end):
        def slope(t, y):
            if t < end:
                return rate - y
            return -y

        return solve_ivp(slope, (0, 3), [0.0], t_eval=[3], **TIGHT).y[0, 0]

    assert bb.grad(dosed, (0, 1))(2.0, 1.3) == pytest.approx([np.exp(-1.7) - np.exp(-3), 2 * np.exp(-1.7)], rel=1e-5)
    with pytest.raises(RuntimeError, match="only first derivatives"):
        bb.grad(bb.grad(lambda end: dosed(2.0, end)))(1.3)


def test_events():
    def throw(speed):
        def lands(t, y):
            return y[0]

        lands.terminal, lands.direction = True, -1
        events = [lands, lambda t, y: y[0] - 1]
        found = solve_ivp(lambda t, y: [y[1], -10], (0, 3), [0, speed], t_eval=TIMES, events=events, max_step=0.3)
        return found.t_events[0][0], (found.t, found.t_events[1], found.status)

    slope, (t, passes, status) = bb.compile(bb.grad(throw, has_aux=True))(6.0)
    assert (slope, *passes) == pytest.approx([0.2, 0.2, 1.0])
    assert t.tolist() == [0, 0.5, 1] and status == 1


def test_an_event_ends_an_infinite_span():
    def empties(t, y):
        return y[0] - 1

    empties.terminal = True
    time = bb.compile(lambda y: solve_ivp(lambda t, y: [-1], (0, np.inf), y, events=empties).t[-1])
    assert time(np.array([4.0])) == pytest.approx(3)
    with pytest.raises(RuntimeError, match="no terminal event"):
        time(np.array([0.0]))


def test_the_solvers_own_times_are_never_fewer_than_its_steps():
    def times(step, method):
        return solve_ivp(lambda t, y: -y, (0, 1), [1], method, max_step=step).t

    assert np.diff(bb.compile(times)(np.float64(3e-4), "RK23").to_numpy()).max() <= 3e-4
    assert bb.compile(times)(np.float64(3e-4), "RK45") == pytest.approx(times(3e-4, "RK45"))


def test_a_pulse_is_not_stepped_over_and_mxstep_is_a_limit():
    @bb.compile
    def dose(begin, mxstep):
        return odeint(lambda y, t: np.where(abs(t - begin) < 0.25, 2.0, 0), 0, [0, 50], mxstep=mxstep)[-1, 0]

    for begin in np.linspace(1, 49, 11):
        assert dose(begin, np.array(5000)) == pytest.approx(1, rel=1e-5)
    with pytest.raises(RuntimeError, match="mxstep"):
        dose(begin, np.array(20))


def test_a_failure_raises_or_flags_its_row():
    def grown(start):
        solution = solve_ivp(lambda t, y: y * y, (0, 1), [start], t_eval=[1], **TIGHT)
        return solution.y[0, 0], solution.success

    with pytest.raises(RuntimeError, match="too short"):
        bb.compile(grown)(2.0)
    values, success = bb.vmap(grown)(np.array([0.5, 2.0]))
    assert values == pytest.approx([1, np.nan], nan_ok=True) and success.tolist() == [True, False]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"t_eval": [2, 1]}, ValueError, "not sorted"),
        ({"t_eval": [4]}, ValueError, "within t_span"),
        ({"atol": [1, 2]}, ValueError, "atol has shape"),
        ({"method": "Euler"}, ValueError, "choose one of"),
        ({"min_step": 0.1}, TypeError, "min_step"),
    ],
)
def test_bad_input(options, error, words):
    with pytest.raises(error, match=words):
        bb.grad(lambda y: solve_ivp(lambda t, y: -y, (0, 3), y, **options).y.sum())(np.ones(1))


def test_an_unsupported_option_is_named_when_only_the_closure_needs_a_derivative():
    gradient = bb.grad(lambda rate: odeint(lambda y, t: -rate * y, 1, TIMES, full_output=True)[0].sum())
    for function in (gradient, bb.compile(gradient)):
        with pytest.raises(TypeError, match="full_output"):
            function(1.0)


def test_a_function_with_state_is_refused():
    calls = 0

    def final(rate):
        def slope(t, y):
            nonlocal calls
            calls += 1
            return -rate * y

        return solve_ivp(slope, (0, 1), [1.0]).y[0, -1]

    with pytest.raises(TypeError, match="changes"):
        bb.grad(final)(1.0)


def test_without_t_eval_the_default_method_gives_scipys_steps_from_one_trace():
    def swing(stiffness):
        return solve_ivp(lambda t, y: [y[1], -stiffness * y[0]], (0, 5), [1.0, 0])

    def summary(stiffness):
        solution = swing(stiffness)
        position, speed = solution.y
        return solution.t, solution.y, position[3], speed[-1], position.mean(), len(solution.t)

    compiled, traces = bb.compile(summary), set()
    for stiffness in np.array([1.0, 5, 60]):
        for found, expected in zip(compiled(stiffness), summary(stiffness), strict=True):
            assert found == pytest.approx(expected, abs=1e-9)
        traces.add(len(compiled.executables))
    assert len(traces) == 1

    def scanned(stiffness):
        total = 0.0
        for i in range(30):
            total += swing(stiffness + i).y.mean()
        return total

    assert bb.compile(scanned)(np.float64(2)) == pytest.approx(scanned(2.0))
    assert bb.jvp(lambda k: swing(k).t, (5.0,), (1.0,))[0] == pytest.approx(swing(5.0).t, abs=1e-9)
    assert bb.vmap(lambda k: swing(k).y[0, -1])(np.array([1.0, 5])) == pytest.approx(
        [summary(k)[1][0, -1] for k in (1, 5)]
    )
