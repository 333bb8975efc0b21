"""Code that asks for a value's class, or draws from a generator, means under a transform what it means in a loop."""

import copy
import numbers
import random

import numpy as np
import pytest
from scipy import interpolate, sparse, stats

import bibun as bb

WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, bb.compile], ids=["eager", "compiled"])
KINDS = (np.ndarray, float, int, numbers.Real, np.float32, (list, np.ndarray), float | np.ndarray)
TRANSFORMS = {
    "grad": lambda f: lambda x: bb.value_and_grad(f)(x)[0],
    "jvp": lambda f: lambda x: bb.jvp(f, (x,), (x,))[0],
    "vmap": lambda f: lambda x: bb.vmap(f)(np.stack([x, x]))[0],
    "nested": lambda f: lambda x: bb.vmap(bb.value_and_grad(f))(np.stack([x, x]))[0][0],
}


def answers(x):
    values = (x, x.sum(), x.sum()[...], x.astype(np.float32).sum())
    found = [isinstance(value, kind) for value in values for kind in KINDS] + [np.isscalar(v) for v in values]
    return 0 * x.sum() + sum(2.0**at * flag for at, flag in enumerate(found))


@WRAPS
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("x", [np.ones(2), np.float64(2)], ids=["array", "scalar"])
def test_isinstance_answers_as_for_the_plain_value(x, name, wrap):
    assert wrap(TRANSFORMS[name](answers))(x) == answers(x)


@WRAPS
def test_a_users_variable_stays_no_ndarray(wrap):
    doubled = wrap(bb.grad(lambda x: np.sum(x * (1 if isinstance(x, np.ndarray) else 2))))
    assert doubled(bb.Variable(np.ones(1))).item() == 2


@WRAPS
def test_a_second_backward_pass_as_in_pytorch(wrap):
    def twice(x):
        y = x**2
        y.backward(retain_graph=True)
        y.backward(retain_graph=False)

    wrap(twice)(x := bb.Variable(3.0))
    assert x.grad.item() == 12


OUTER = np.random.default_rng(0)
FROZEN = stats.multivariate_normal(seed=0)
SHARED = {
    "outer": lambda: OUTER.normal(),
    "global": lambda: np.random.rand(),
    "python": lambda: random.random() + random.gauss(0, 1),
    "unseeded": lambda: np.random.default_rng().normal(),
    "alias": lambda: np.random.default_rng(OUTER).normal(),
    "beside a seeded one": lambda: np.random.default_rng(0).normal() + OUTER.normal(),
    "scipy": lambda: stats.norm.rvs(),
    "scipy, discrete": lambda: stats.poisson.rvs(3, random_state=OUTER),
    "scipy, frozen inside": lambda: stats.norm(1, 2).rvs(),
    "scipy, with its own": lambda: FROZEN.rvs(),
    "scipy, from entropy": lambda: stats.qmc.Sobol(1).random(1)[0, 0],
    "scipy, from entropy later": lambda: stats.qmc.LatinHypercube(1).random(1)[0, 0],
    "scipy, resampling": lambda: stats.bootstrap([np.arange(9.0) ** 0.5], np.mean, n_resamples=50).standard_error,
    "scipy, spawning": lambda: stats.qmc.Sobol(1, seed=OUTER).random(1)[0, 0],
    "scipy, sparse": lambda: sparse.random(3, 3, 0.5).sum(),
    "inner vmap": lambda: (lambda rng: bb.vmap(lambda x: x + rng.normal())(np.zeros(2))[0])(np.random.default_rng(0)),
}
LEGACY = np.random.RandomState(0)
SEEDED = {
    "default": lambda: np.random.default_rng(1).normal(),
    "bits": lambda: np.random.Generator(np.random.PCG64(seed=1)).normal(),
    "spawned": lambda: np.random.default_rng(1).spawn(2)[1].normal(),
    "again": lambda: LEGACY.seed(1) or LEGACY.rand(),
    "global": lambda: np.random.seed(1) or np.random.rand(),
    "python": lambda: random.Random(1).gauss(0, 1),
    "scipy": lambda: stats.norm.rvs(random_state=1) + stats.norm.median(),
    "scipy, global": lambda: np.random.seed(1) or stats.norm.rvs(),
    "scipy, given": lambda: stats.norm.rvs(random_state=np.random.default_rng(1)),
    "scipy, with its own": lambda: stats.qmc.LatinHypercube(1, seed=1).random(1)[0, 0],
    "copy": lambda: copy.deepcopy(OUTER).normal(),
}


@WRAPS
@pytest.mark.parametrize("name", SHARED)
def test_a_draw_that_examples_would_share_is_refused(name, wrap):
    draw = SHARED[name]
    with pytest.raises(RuntimeError, match=r"every example the same numbers. Use bb\.random"):
        wrap(bb.vmap(lambda x: x + draw()))(np.zeros(3))


@WRAPS
@pytest.mark.parametrize("name", SEEDED)
def test_a_generator_that_the_example_seeds_draws_as_in_a_loop(name, wrap):
    draw = SEEDED[name]
    assert wrap(bb.vmap(lambda x: x + draw()))(np.zeros(3)).tolist() == [draw()] * 3


TAKE_A_SEED = {
    "eigsh": lambda: sparse.linalg.eigsh(np.diag(np.arange(9.0)), 2)[0][0],
    "svds": lambda: sparse.linalg.svds(np.diag(np.arange(9.0)), 2)[1].max(),
    "barycentric": lambda: interpolate.BarycentricInterpolator([0, 1, 2], [1, 2, 0])([0.5])[0],
    "cdf": lambda: stats.multivariate_normal([0, 0]).cdf([0, 1]),
    "unscrambled": lambda: stats.qmc.Sobol(1, scramble=False).random(2)[1, 0],
}


@WRAPS
@pytest.mark.parametrize("name", TAKE_A_SEED)
def test_a_result_that_does_not_depend_on_the_seed_needs_none(name, wrap):
    constant = TAKE_A_SEED[name]
    assert wrap(bb.vmap(lambda x: x + constant()))(np.zeros(3)) == pytest.approx([constant()] * 3)


@WRAPS
def test_a_function_that_draws_runs_for_each_example(wrap):
    rng = np.random.default_rng(2)

    class Noisy(bb.Function):
        def forward(self, x):
            return x + rng.normal()

    assert wrap(bb.vmap(Noisy()))(np.zeros(3)).tolist() == np.random.default_rng(2).normal(size=3).tolist()
