"""`bb.sample` and a fit's `sample`, against distributions with known answers."""

import functools

import numpy as np
import pytest
from scipy import stats

import bibun as bb
from bibun.sampling import SamplingWarning, chains, diagnostics, programs
from bibun.scipy.solving.closures import close

pytestmark = pytest.mark.filterwarnings("error")


def assert_moments(draws, mean, deviation):
    """Within five Monte Carlo errors."""
    scores = np.moveaxis(((draws - mean) / deviation).reshape(*draws.shape[:2], -1), 2, 0)
    for values, expected in ((scores, 0), (scores**2, 1)):
        error = values.std(axis=(1, 2)) / np.sqrt(diagnostics.effective_size(values))
        assert np.all(np.abs(values.mean(axis=(1, 2)) - expected) < 5 * error)


def gaussian(mean, root):
    whitening = np.linalg.inv(root)
    return lambda x: -0.5 * np.sum((whitening @ (x - mean)) ** 2)


def test_a_correlated_and_badly_scaled_gaussian():
    rng = np.random.default_rng(0)
    scales = np.logspace(-6, 6, 5)
    root, mean = scales[:, None] * (rng.normal(size=(5, 5)) * np.logspace(-2, 0, 5)), 3 * scales
    found = bb.sample(gaussian(mean, root), np.zeros(5), seed=1)
    assert found.draws.shape == (4, 1000, 5) and found.divergences == 0
    assert_moments((found.draws - mean) @ np.linalg.inv(root).T, 0, 1)
    assert found.ess.min() > 2000 and found.sample_stats["n_steps"].mean() < 8
    # The same code serves other values of what the function reads.
    assert_moments(bb.sample(gaussian(np.ones(5), np.eye(5)), np.zeros(5), seed=1).draws, 1, 1)


def test_draws_depend_on_the_seed_alone(monkeypatch):
    def draws(threads):
        monkeypatch.setattr(chains, "thread_count", lambda: threads)
        monkeypatch.setattr(chains, "_SLICE", 1e-4 * threads)
        bb.seed(3)
        return bb.sample(gaussian(np.zeros(5), np.eye(5)), np.zeros(5), 1000, 100).draws

    assert np.array_equal(first := draws(1), draws(3)) and not np.array_equal(first[0], first[1])


def test_a_tree_with_heavy_tails_and_a_skew():
    def density(p):
        return -2 * np.log1p(p["t"] ** 2 / 3) + np.sum(2 * p["logs"] - np.exp(p["logs"]))

    found = bb.sample(density, {"t": 0, "logs": np.zeros((2, 1))}, seed=0)
    assert found.names == ["t", "logs[0, 0]", "logs[1, 0]"] and found.r_hat["logs"].shape == (2, 1)
    assert_moments(stats.t.cdf(found.draws["t"], 3), 0.5, 12**-0.5)
    assert_moments(np.exp(found.draws["logs"]), 2, 2**0.5)
    assert "logs[1, 0]" in str(found)


def test_an_edge_does_not_freeze_the_other_coordinates():
    def density(x, weights):
        if not 0 < x[0] < 1:
            return -np.inf
        return np.log(x[1]) - x[1] - weights[0] * x[0] ** 2

    for weights in np.array([[0.0], [1e-6]]):
        with pytest.warns(SamplingWarning, match="diverged"):
            found = bb.sample(functools.partial(density, weights=weights), [0.5, 1], 2000, 500, seed=0)
        assert found.ess.min() > 200
        assert_moments(found.draws, [0.5, 2], [12**-0.5, 2**0.5])


def test_a_centred_funnel_warns():
    def funnel(x):
        return -(x[0] ** 2) / 18 - 4.5 * x[0] - 0.5 * np.sum(x[1:] ** 2) * np.exp(-x[0])

    with pytest.warns(SamplingWarning, match="effective draws|diverged"):
        bb.sample(funnel, np.ones(10), seed=0)


def test_diagnostics_of_known_chains():
    noise = np.random.default_rng(0).normal(size=(1, 4, 20_000))
    for at in range(1, noise.shape[2]):
        noise[..., at] += 0.5 * noise[..., at - 1]
    r_hat, size = diagnostics.bulk(diagnostics.halved(noise))
    assert r_hat == pytest.approx(1, abs=1e-3) and size == pytest.approx(noise.size / 3, rel=0.06)
    assert diagnostics.bulk(diagnostics.halved(noise * np.array([1, 1, 1, 3])[:, None]))[0] > 1.05


def test_bad_input():
    with pytest.raises(ValueError, match="sum its terms"):
        bb.sample(lambda x: -x * x, np.zeros(2))
    with pytest.raises(ValueError, match="not finite at the start"):
        bb.sample(gaussian(np.full(5, np.nan), np.eye(5)), np.zeros(5))
    with pytest.raises(ValueError, match="chains is 0"):
        bb.sample(lambda x: -x * x, 0.0, chains=0)


def test_a_lines_posterior_is_students(tmp_path):
    x = np.arange(12.0)
    y = 2 + 0.5 * x + np.random.default_rng(0).normal(size=12)
    y[3] = np.nan
    result = bb.fit(lambda x, a, b, c, d: a + b * x + c, x, y, [1, 1, 0, 1], fixed=["c"], tied={"d": lambda b: 2 * b})
    found = result.sample(seed=0)
    assert found.names == ["a", "b", "d"] and np.array_equal(found.draws["d"], 2 * found.draws["b"])
    for name in "ab":
        assert_moments(found.draws[name], result.values[name], result.stderr[name] * (9 / 7) ** 0.5)
    assert len(found.plot(tmp_path / "corner.png", ["a", "b"]).axes) == 3 and (tmp_path / "corner.png").exists()


def test_a_rates_posterior_respects_its_bounds():
    counts = np.array([0, 1, 0, 2, 1])
    result = bb.fit(lambda x, rate: rate + 0 * x, np.arange(5), counts, [1.2], noise="poisson", bounds={"rate": (1, 2)})
    draws = result.sample(seed=0).draws["rate"]
    assert draws.min() >= 1 and draws.max() <= 2
    low, high = stats.gamma.cdf([1, 2], 5, scale=0.2)
    assert_moments((stats.gamma.cdf(draws, 5, scale=0.2) - low) / (high - low), 0.5, 12**-0.5)


def test_a_density_is_traced_once_for_many_runs(monkeypatch):
    def log_density(x):
        return -np.sum(x**4)

    traces = []
    monkeypatch.setattr(programs, "close", lambda *given: traces.append(given) or close(*given))
    for _ in range(20):
        programs.traced(log_density, np.zeros(2))
    assert len(traces) == 1
