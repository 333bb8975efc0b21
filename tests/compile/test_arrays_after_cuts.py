"""An array that has come from an unknown call, or been given to one, takes a transform's values as it does eagerly."""

import queue

import numpy as np
import pytest
import scipy.special

import bibun as bb


def added(k, rng):
    v = rng.standard_normal(3)
    v += k
    return (v**2).sum()


def through_a_view(k, rng):
    v = rng.standard_normal((3, 2))
    first = v[:, 0]
    w = rng.random(3)
    first *= k * w
    v[1, 1] = k**2
    return (v**2).sum() + rng.random() * first.sum()


def shuffled(k, rng):
    v = np.arange(5.0)
    rng.shuffle(v[1:])
    rng.random(out=v[:2])
    v *= k
    return (v**2 * np.arange(5)).sum()


def unpacked(k, rng):
    nodes, weights = scipy.special.roots_jacobi(4, 0.5, rng.random())
    nodes *= k
    return nodes**2 @ weights


def in_a_loop(k, rng):
    position, velocity = rng.standard_normal((4, 3)), rng.standard_normal((4, 3))
    velocity -= velocity.mean(0)
    for _ in range(30):
        velocity -= 0.1 * k * position
        position += 0.1 * velocity
    return (position**2).sum()


TRANSFORMS = {
    "grad": lambda f: bb.grad(f),
    "jvp": lambda f: lambda k, seed: bb.jvp(lambda k: f(k, seed), (k,), (np.float64(1),)),
    "vmap": lambda f: lambda k, seed: bb.vmap(lambda k: f(k, seed))(k * np.arange(3)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("function", [added, through_a_view, shuffled, unpacked, in_a_loop])
def test_a_drawn_array_is_written_into(as_eager, function, transform):
    def scenario(decorator):
        step = decorator(TRANSFORMS[transform](lambda k, seed: function(k, np.random.default_rng(seed))))
        for seed, k in enumerate((0.5, 2.0, 3.0)):
            yield step(np.float64(k), seed)

    as_eager(scenario)


def test_an_array_that_is_sometimes_held_elsewhere_is_refused_then():
    kept = np.ones(3)
    arrays = (kept if is_kept else np.ones(3) for is_kept in (False, False, True))

    def loss(k):
        v = next(arrays)
        v += k
        return (v**2).sum()

    slope = bb.compile(bb.grad(loss))
    assert [slope(1.0), slope(2.0)] == [12, 18]
    with pytest.raises(TypeError, match="lose its gradient"):
        slope(1.0)
    assert kept.tolist() == [1, 1, 1]


@pytest.mark.parametrize("handed", [lambda v: v, lambda v: v[1:], lambda v: [v]])
def test_an_array_that_an_unknown_call_has_kept_is_refused(handed):
    waiting = queue.SimpleQueue()

    def loss(k):
        v = np.ones(3)
        waiting.put(handed(v))
        v += k
        return np.sum(waiting.get()) * k

    with pytest.raises(TypeError, match="lose its gradient"):
        bb.compile(bb.grad(loss))(1.0)


def test_a_tuple_is_not_returned_without_the_write_into_its_array():
    def loss(k):
        pair = scipy.special.roots_jacobi(4, 0.5, 0.5)
        pair[0][0] = k
        return pair[0].sum(), [pair]

    def outer(k):
        kept = []
        return bb.grad(lambda k: kept.append(found := loss(k)) or found[0])(k), kept[0][1]

    with pytest.raises(bb.CompileError, match="Unpack it"):
        bb.compile(outer)(1.0)
