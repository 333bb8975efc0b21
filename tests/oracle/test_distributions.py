"""Each distribution's formulas and their gradients against PyTorch's."""

import numpy as np
import pytest
import torch
from oracle.layer_comparison import RUNS, Case, Constant, compare, pick
from scipy import stats

import bibun as bb
from bibun import distributions, nn


def formulas(function):
    def make(library):
        class Formulas(library.Module):
            def forward(self, *args):
                return function(distributions if library is nn else torch.distributions, *args)

        return Formulas()

    return make


def shared(library, p, q, value):
    return p.log_prob(value), p.entropy(), library.kl_divergence(p, q)


def normal(rng):
    def function(library, loc, scale, other, value, share):
        p, q = library.Normal(loc, scale), library.Normal(other, 1.5)
        joint = shared(library, library.Independent(p, 1), library.Independent(q, 1), value)
        return *shared(library, p, q, value), *joint, p.cdf(value), p.icdf(share), p.mean, p.stddev, p.variance

    scale = rng.uniform(0.5, 2, pick(rng, (3, 4), (4,), (3, 1)))
    loc, other, value = rng.normal(size=(3, 4)), rng.normal(size=4), rng.normal(size=(2, 3, 4))
    return Case(formulas(function), [loc, scale, other, value, rng.uniform(0.1, 0.9, 4)])


def discrete(rng, name, value):
    kinds = [pick(rng, "probs", "logits") for _ in range(2)]

    def function(library, first, second, value):
        p, q = (getattr(library, name)(**{kind: x}) for kind, x in zip(kinds, (first, second), strict=True))
        return *shared(library, p, q, value), p.probs, p.logits

    given = [rng.uniform(0.05, 0.95, (3, 4)) if kind == "probs" else rng.normal(0, 2, (3, 4)) for kind in kinds]
    return Case(formulas(function), [*given, value])


def categorical(rng):
    return discrete(rng, "Categorical", rng.integers(4, size=pick(rng, (3,), (2, 3), (2, 1))))


def bernoulli(rng):
    return discrete(rng, "Bernoulli", Constant(rng.integers(2, size=pick(rng, (3, 4), (2, 1, 4)))))


@pytest.mark.parametrize(("dtype", "compiled", "seed"), RUNS)
@pytest.mark.parametrize("family", [normal, categorical, bernoulli], ids=lambda family: family.__name__)
def test_formulas_match_pytorch(family, dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    compare(family(rng), dtype, compiled, rng)


@pytest.mark.parametrize(
    ("name", "kind", "p", "q"),
    [
        ("Categorical", "probs", [[0, 0.3, 0.7], [0.5, 0.5, 0]], [[0.2, 0.8, 0], [0.1, 0.9, 0]]),
        ("Categorical", "logits", [[-np.inf, 0, 1], [0, 1, -np.inf]], [[0, 1, -np.inf], [2, 0, -np.inf]]),
        ("Bernoulli", "probs", [0, 1, 0.5, 1], [0, 0, 1, 0.3]),
    ],
)
def test_outcomes_that_never_happen(name, kind, p, q):
    found = []
    for library, array in ((distributions, np.array), (torch.distributions, lambda x: torch.tensor(np.array(x)))):
        first, second = (getattr(library, name)(**{kind: array(x)}) for x in (p, q))
        found.append(shared(library, first, second, array([0.0] * len(p))))
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-12)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Normal", ([1, -2], [0.5, 3])), ("Categorical", ([[1, 0, 3], [2, 2, 1]],)), ("Bernoulli", ([0.2, 0.9],))],
)
def test_draws_have_pytorchs_shape_dtype_and_distribution(name, parameters):
    bb.seed(0), torch.manual_seed(0)
    arrays = [np.array(each, np.float32) for each in parameters]
    ours = getattr(distributions, name)(*arrays).sample((50, 100))
    theirs = getattr(torch.distributions, name)(*map(torch.tensor, arrays)).sample((50, 100)).numpy()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert stats.ks_2samp(ours.reshape(-1, 2), theirs.reshape(-1, 2), method="asymp").pvalue.min() > 1e-3
