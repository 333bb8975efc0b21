import numpy as np
import pytest
import scipy.stats

import bibun as bb
from bibun.ops.random import Generator

FLOATS = [np.float32, np.float64]
CONTINUOUS = {
    "random": ((), scipy.stats.uniform()),
    "uniform": ((-2, 3), scipy.stats.uniform(-2, 5)),
    "standard_normal": ((), scipy.stats.norm()),
    "normal": ((1, 2), scipy.stats.norm(1, 2)),
    "lognormal": ((0, 0.5), scipy.stats.lognorm(0.5)),
    "exponential": ((3,), scipy.stats.expon(0, 3)),
    "laplace": ((1, 2), scipy.stats.laplace(1, 2)),
    "logistic": ((1, 2), scipy.stats.logistic(1, 2)),
    "gumbel": ((1, 2), scipy.stats.gumbel_r(1, 2)),
    "standard_cauchy": ((), scipy.stats.cauchy()),
    "gamma": ((2, 3), scipy.stats.gamma(2, 0, 3)),
    "beta": ((2, 5), scipy.stats.beta(2, 5)),
    "standard_t": ((4,), scipy.stats.t(4)),
}


@pytest.fixture
def random():
    return Generator(0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_draws_follow_their_distribution(random, name, dtype):
    parameters, expected = CONTINUOUS[name]
    drawn = getattr(random, name)(*parameters, size=(100, 200), dtype=dtype)
    assert (drawn.shape, drawn.dtype) == ((100, 200), dtype)
    assert scipy.stats.kstest(drawn.ravel(), expected.cdf).pvalue > 1e-4
    assert type(getattr(random, name)(*parameters, dtype=dtype)) is dtype


@pytest.mark.parametrize("neighbour", ["column", "row", "draw", "seed"])
def test_neighbouring_values_are_independent_in_high_and_low_bits(neighbour):
    def draw(generator):
        return generator.random((512, 512), np.float32)

    generator = Generator(1)
    a = draw(generator)
    b = {"column": np.roll(a, 1, 1), "row": np.roll(a, 1, 0), "draw": draw(generator), "seed": draw(Generator(2))}
    for scale in (2**5, 2**24):
        first, second = ((x * scale).astype(int) % 32 for x in (a, b[neighbour]))
        assert 1e-4 < scipy.stats.chisquare(np.bincount((first * 32 + second).ravel())).pvalue < 1 - 1e-4


def test_single_draws_are_uniform(random):
    assert scipy.stats.kstest([random.random(dtype=np.float32) for _ in range(2000)], "uniform").pvalue > 1e-4


@pytest.mark.parametrize(("low", "high"), [(0, 7), (-7, 7), (0, 7 << 40), (-(7 << 60), 7 << 60)])
def test_integers_are_uniform(random, low, high):
    drawn = random.integers(low, high, 20000)
    assert low <= drawn.min() and drawn.max() < high
    sevenths = [(int(x) - low) * 7 // (high - low) for x in drawn]
    assert scipy.stats.chisquare(np.bincount(sevenths)).pvalue > 1e-4
    assert scipy.stats.chisquare(np.bincount(drawn % 7)).pvalue > 1e-4


def test_integers_take_endpoints_dtypes_and_arrays(random):
    assert set(random.integers(254, 255, 100, np.uint8, endpoint=True)) == {254, 255}
    assert random.integers([1, 10], [3, 12], (200, 2)).max(axis=0).tolist() == [2, 11]
    assert random.integers(0, 2**64, 100, np.uint64).max() > 2**63


def test_counts_have_the_right_means(random):
    assert random.poisson(4.0, 5000).mean() == pytest.approx(4, abs=0.15)
    assert random.binomial(10, 0.3, 5000).mean() == pytest.approx(3, abs=0.1)
    assert random.binomial(1, 0.3, 5000).mean() == pytest.approx(0.3, abs=0.03)


def test_multivariate_normal_has_its_covariance(random):
    cov = np.array([[2.0, 1.0], [1.0, 1.0]])
    np.testing.assert_allclose(np.cov(random.multivariate_normal([1, 2], cov, 50000).T), cov, atol=0.06)


def test_every_permutation_is_as_likely(random):
    _, counts = np.unique([random.permutation(3) for _ in range(900)], axis=0, return_counts=True)
    assert len(counts) == 6 and scipy.stats.chisquare(counts).pvalue > 1e-4


def test_shuffling_keeps_the_elements(random):
    table, items = np.arange(40).reshape(2, 20), list(range(20))
    random.shuffle(table, axis=1)
    random.shuffle(items)
    assert sorted(table[0]) == sorted(items) == list(range(20)) != items
    assert (table[1] == table[0] + 20).all() and table[0].tolist() != list(range(20))


def test_choice_follows_probabilities(random):
    p = np.array([0.5, 0.0, 0.2, 0.3])
    np.testing.assert_allclose(np.bincount(random.choice(4, 20000, p=p)) / 20000, p, atol=0.015)
    assert sorted(random.choice(list("abcd"), 3, replace=False, p=p)) == ["a", "c", "d"]
    assert sorted(random.choice(5, 5, replace=False)) == list(range(5))
    assert random.choice(np.ones((2, 3, 4)), (5, 6), axis=1).shape == (2, 5, 6, 4)


def test_seed_and_state_repeat_the_stream():
    bb.seed(3)
    first, state, second = bb.random.random(4), bb.random.state_dict(), bb.random.random(4)
    bb.seed(3)
    assert (bb.random.random(4) == first).all() and (first != second).all()
    other = Generator()
    other.load_state_dict(state)
    assert (other.random(4) == second).all()
    assert Generator().random() != Generator().random()


def test_gradients_reach_location_and_scale():
    loc, scale = bb.Variable(1.0), bb.Variable(2.0)
    Generator(0).normal(loc, scale, 5).sum().backward()
    assert (loc.grad.item(), scale.grad.item()) == pytest.approx((5, Generator(0).standard_normal(5).sum()))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda r: r.integers(3, 3), "low < high"),
        (lambda r: r.integers(0, 300, dtype=np.uint8), "range of uint8"),
        (lambda r: r.integers(0.5, 3), "integer bounds"),
        (lambda r: r.normal(0, -1), "scale must not be negative"),
        (lambda r: r.normal(np.zeros(3), size=(3, 1)), "do not fit size"),
        (lambda r: r.random(-1), "size must not be negative"),
        (lambda r: r.random(dtype=int), "float32 or float64"),
        (lambda r: r.choice(3, 4, replace=False), "cannot choose 4 from 3"),
        (lambda r: r.choice(2, p=[0.5, 0.6]), "sum to 1"),
        (lambda r: r.choice(2, 2, replace=False, p=[1, 0]), "non-zero"),
        (lambda r: r.poisson(-1), "not defined"),
        (lambda r: r.load_state_dict({"key": 1}), "'key' and 'counter'"),
    ],
)
def test_bad_arguments_are_named(random, draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw(random)


def test_compiled_code_draws_the_same_stream():
    data = np.arange(12.0).reshape(6, 2)

    def draw():
        r = bb.random
        exact = (
            r.random((3, 5), np.float32),
            r.random(),
            r.integers(-3, 9, 4),
            r.integers(0, 2**50),
            r.permutation(data),
        )
        return (*exact, r.choice(data, 2, p=np.arange(6) / 15), r.poisson(3.0, 2)), r.normal(1, 2, 7)

    def run(function):
        bb.seed(5)
        return [function() for _ in range(4)]

    for (exact, rounded), (exact_found, rounded_found) in zip(run(draw), run(bb.compile(draw)), strict=True):
        np.testing.assert_equal(exact_found, exact)
        np.testing.assert_allclose(rounded_found, rounded, rtol=1e-12)


def test_the_examples_of_a_batch_draw_independently():
    bb.seed(0)
    drawn = bb.vmap(bb.vmap(lambda _: bb.random.random(1000)))(np.zeros((4, 5))).reshape(20, -1)
    assert len(np.unique(drawn)) == drawn.size and scipy.stats.kstest(drawn.ravel(), "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(drawn) - np.eye(20)).max() < 4.5 / np.sqrt(1000)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: bb.random.permutation(20),
        lambda x: bb.nn.functional.dropout(np.ones(40), x),
        lambda x: bb.scan(lambda total, _: (total + bb.random.normal(), None), x, np.arange(20))[0],
        lambda x: bb.grad(bb.checkpoint(lambda x: x * bb.random.random()))(x),
    ],
    ids=["permutation", "dropout", "scan", "gradient"],
)
def test_draws_under_vmap_are_fresh_for_each_example_and_call_and_alike_when_compiled(draw):
    runs = []
    for function in (bb.vmap(draw), bb.compile(bb.vmap(draw))):
        bb.seed(0)
        runs.append(np.reshape([function(np.full(3, 0.5)) for _ in range(4)], (12, -1)))
    assert len(np.unique(runs[0], axis=0)) == 12
    np.testing.assert_allclose(*runs)


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile], ids=["eager", "compiled"])
def test_a_generator_that_each_example_seeds_draws_as_in_a_loop(wrap):
    def draw(x):
        return x + Generator(3).normal(size=2), Generator().random(), bb.random.random()

    seeded, *others = wrap(bb.vmap(draw))(np.arange(3.0))
    np.testing.assert_allclose(seeded, [draw(x)[0] for x in range(3)])
    assert len(np.unique(others)) == 6


def test_an_example_draws_the_same_in_a_batch_of_any_size():
    found = []
    for size in (2, 5):
        bb.seed(0)
        found.append(bb.vmap(lambda _: bb.random.random())(np.zeros(size))[:2].tolist())
    assert found[0] == found[1]


def test_examples_cannot_make_different_numbers_of_draws():
    with pytest.raises(TypeError, match="under vmap"):
        bb.vmap(lambda x: bb.while_loop(lambda x: x < 3, lambda x: x + bb.random.random(), x))(np.zeros(3))


def test_bounds_that_a_native_loop_computes_give_the_eager_draws():
    def draw():
        drawn = np.zeros((20, 2), int)
        for i in range(20):
            drawn[i, 0], drawn[i, 1] = bb.random.integers(-i, i * 2**29 + 1), bb.random.binomial(1, i / 20)
        return drawn

    bb.seed(0)
    eager = draw()
    bb.seed(0)
    np.testing.assert_array_equal(bb.compile(draw)(), eager)
