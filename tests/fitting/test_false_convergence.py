"""Fits that must reach the optimum or say that they have not, and reports that must explain themselves."""

import numpy as np
import pytest
from scipy import integrate, optimize

import bibun as bb
from bibun.fitting.reports import with_error

T = np.linspace(0, 10, 200)
NOISE = np.random.default_rng(0).normal(0, 0.01, len(T))


def ringing(x, a, s, p, d):
    return a * np.sin(s + x / p) * np.exp(-((x * d) ** 2))


def onset(x, t0, tau, c):
    return np.where(x > t0, np.exp(-(x - t0) / tau), 0) + c


def test_a_saddle_on_a_bound_is_left():
    x, truth = np.linspace(0, 250, 1500), (14, 0.123, 5.43, 0.01)
    ys = ringing(x, *truth) + np.random.default_rng(0).normal(0, 2.8, (12, len(x)))
    options = {"start": [13, 0, 2, 0.02], "bounds": ([0, -np.pi / 2, -np.inf, 0], [20, np.pi / 2, 10, 0.1])}
    best = [np.sum((y - ringing(x, *optimize.curve_fit(ringing, x, y, truth)[0])) ** 2) for y in ys]
    assert [bb.fit(ringing, x, y, **options).rss for y in ys] == pytest.approx(best)
    assert bb.fit(ringing, x, ys, **options).rss == pytest.approx(best)


@pytest.mark.parametrize("start", [2.5, 2, 3.5])
def test_the_place_of_a_jump_is_found(start):
    result = bb.fit(onset, T, onset(T, 3, 2, 0.1) + NOISE, [start, 1, 0])
    assert result.parameters == pytest.approx([3, 2, 0.1], abs=0.03)


def adaptive(times, rate, level, first=0.05, tolerance=0.02):
    """Logistic growth by Heun's method, with steps that halve and double as the error demands."""
    values, t, y, step = [], 0.0, first, 0.5
    for end in times:
        while t < end - 1e-12:
            h = min(step, end - t)
            first = rate * y * (1 - y / level)
            second = rate * (y + h * first) * (1 - (y + h * first) / level)
            if abs(h * (second - first) / 2) > tolerance and h > 0.01:
                step = h / 2
            else:
                t, y, step = t + h, y + h * (first + second) / 2, 2 * h
        values.append(y + 0 * rate)
    return np.stack(values)


def test_a_model_with_an_adaptive_solver():
    times = np.linspace(1, 10, 10)
    y = adaptive(times, 2, 2) + NOISE[:10] / 100
    best = optimize.least_squares(lambda point: adaptive(times, *point) - y, [2, 2])
    assert bb.fit(adaptive, times, y, [0.6, 1.5]).rss <= 2.1 * best.cost


def test_the_jumps_of_a_coarse_solver_do_not_fence_a_fit_in():
    def coarse(times, rate, level, first):
        return adaptive(times, rate, level, first, 0.08)

    times, rng = np.linspace(1.5, 12, 8), np.random.default_rng(1)
    for _ in range(20):
        truth, errors = rng.uniform([0.7, 1.5, 0.02], [2.5, 2.5, 0.2]), rng.normal(0, 1e-4, 8)
        result = bb.fit(coarse, times, coarse(times, *truth) + errors, truth * rng.uniform(0.4, 1.6, 3))
        assert result.rss < 2 * errors @ errors


def test_a_default_that_was_held_is_reported():
    def decay(t, a, tau, c=0.0):
        return a * np.exp(-t / tau) + c

    y = decay(T, 3, 2, 0.5) + NOISE
    assert "default, since start has no value for it: c = 0" in repr(bb.fit(decay, T, y, [1, 1]))
    assert "default" not in repr(bb.fit(decay, T, y, {"a": 1, "tau": 1}))


def test_a_parameter_after_an_argument_that_defaults_to_none():
    def decay(t, a, delay=None, tau=1.0):
        return a * np.exp(-(t if delay is None else t + delay) / tau)

    y = decay(T, 3, None, 2) + NOISE
    result = bb.fit(decay, T, y, {"a": 1})
    assert result.values == pytest.approx({"a": 3, "tau": 2}, abs=0.01)
    assert result.from_json(result.to_json(), decay).predict(T) == pytest.approx(result.fitted)
    assert bb.fit(decay, T, y, {"a": 3, "delay": 1}, fixed=["a"]).values["delay"] == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(
    ("value", "error", "text"), [(322.01127, np.inf, "322 ± inf"), (-0.01, 1.7, "0.0 ± 1.7"), (-0.0, 0, "0")]
)
def test_sensible_digits(value, error, text):
    assert with_error(value, error) == text


@pytest.mark.parametrize("noise", [0, 0.03])
def test_a_solvers_own_error_neither_stalls_a_fit_nor_fails_it(noise):
    def growth(times, rate, level):
        return integrate.solve_ivp(lambda _, y: rate * y * (1 - y / level), (0, 10), [0.05], t_eval=times).y[0]

    result = bb.fit(growth, T, 2 / (1 + 39 * np.exp(-T)) + 100 * noise * NOISE, [0.7, 1.5])
    assert result.parameters == pytest.approx([1, 2], abs=0.001 + noise / 3)
    assert result.obstacle is None and result.iterations < 20
