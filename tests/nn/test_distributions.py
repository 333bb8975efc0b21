import numpy as np
import pytest
from scipy import special, stats

import bibun as bb
from bibun.distributions import Bernoulli, Categorical, Independent, Normal, kl_divergence


def test_normal_matches_scipy(run, rng):
    loc, x, scale = *rng.normal(size=(2, 3, 2)), np.array([0.5, 2])

    def formulas(loc, x):
        p = Normal(loc, scale)
        return p.log_prob(x), p.entropy(), p.icdf(p.cdf(x)), Independent(p, 1).log_prob(x)

    reference = stats.norm(loc, scale)
    expected = reference.logpdf(x), reference.entropy(), x, reference.logpdf(x).sum(1)
    for found, wanted in zip(run(formulas, loc, x), expected, strict=True):
        np.testing.assert_allclose(found, wanted)


def test_divergences(run):
    def divergences(p, q):
        normal = kl_divergence(Normal(p[1], q[0]), Normal(0, 1))
        return normal, kl_divergence(Categorical(p), Categorical(q)), kl_divergence(Bernoulli(p), Bernoulli(q))

    p, q = np.array([0, 0.4, 0.6]), np.array([0.2, 0.5, 0.3])
    normal, categorical, bernoulli = run(divergences, p, q)
    assert normal == pytest.approx((0.4**2 + 0.2**2 - 1) / 2 - np.log(0.2))
    assert categorical == pytest.approx(stats.entropy(p, q))
    np.testing.assert_allclose(bernoulli, special.rel_entr(p, q) + special.rel_entr(1 - p, 1 - q))
    assert kl_divergence(Categorical(q), Categorical(p)) == np.inf


def test_draws_follow_the_probabilities_and_keep_float32(run, rng):
    def draws(p):
        return [each.sample((4000,)) for each in (Categorical(p), Bernoulli(p), Normal(p, 0.5))]

    p = np.array([0.25, 0, 0.75, 0], np.float32)
    classes, coins, numbers = run(draws, p)
    assert set(classes) == {0, 2} and coins.dtype == numbers.dtype == np.float32
    for means in (np.bincount(classes, minlength=4) / 4000, coins.mean(0), numbers.mean(0)):
        np.testing.assert_allclose(means, p, atol=0.03)


def test_only_rsample_has_a_gradient(rng):
    scale = bb.Parameter(2.0)
    assert not isinstance(Normal(1, scale).sample(), bb.Variable)
    drawn = Normal(1, scale).rsample((3,))
    drawn.sum().backward()
    assert scale.grad.item() == pytest.approx((drawn.data - 1).sum() / 2)


def test_masked_actions_have_finite_gradients(run):
    def score(logits):
        policy = Categorical(logits=logits + np.array([0, -np.inf, 0]))
        return policy.entropy() + policy.log_prob(0)

    np.testing.assert_allclose(run(bb.grad(score), np.zeros(3)), [0.5, 0, -0.5], atol=1e-15)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: Normal(0, x).entropy(), "positive scale"),
        (lambda x: Categorical(x).sample(), "probs of 0 or more"),
        (lambda x: Categorical(logits=x * np.nan).sample(), "not NaN"),
        (lambda x: Categorical(logits=x).log_prob(x), "from 0 to 1"),
        (lambda x: Bernoulli(x).sample(), "logits="),
        (lambda x: Bernoulli(logits=x).log_prob(x), "0 or 1"),
        (lambda x: Bernoulli(x, x), "not both"),
    ],
)
def test_bad_input_is_named(run, use, message):
    with pytest.raises(ValueError, match=message):
        run(use, np.array([-1.0, 2]))


def test_a_class_that_does_not_exist_is_refused_without_validation_too():
    with pytest.raises(ValueError, match="from 0 to 1"):
        Categorical(np.array([0.5, 0.5]), validate_args=False).log_prob(np.array([2]))
