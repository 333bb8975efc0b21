"""Dataclasses are trees."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import pytest

import bibun as bb
from bibun.trees import flatten, paths, unflatten


@pytest.fixture(params=[{}, {"frozen": True}, {"slots": True}, {"frozen": True, "slots": True, "kw_only": True}])
def wave(request):
    @dataclasses.dataclass(**request.param)
    class Wave:
        height: np.ndarray
        rate: float
        terms: int = 2
        shape: Callable = np.sin
        labels: tuple[str, ...] = ("a", "b")
        offset: float | None = None
        unit: float = dataclasses.field(default=3.0, metadata={"static": True})

        def __post_init__(self):
            assert type(self.rate) in (float, int)

    return Wave(height=np.array([1.0, 2.0]), rate=0.5)


def energy(wave):
    return sum(wave.height[k] * wave.shape(wave.rate) for k in range(wave.terms)) * wave.unit


@pytest.mark.parametrize("wrap", [lambda f: f, bb.checkpoint])
def test_the_gradient_is_of_the_same_class_with_the_same_settings(wave, wrap):
    slope = bb.grad(wrap(energy))(wave)
    assert type(slope) is type(wave)
    np.testing.assert_allclose([*slope.height, slope.rate], [3 * np.sin(0.5), 3 * np.sin(0.5), 9 * np.cos(0.5)])
    assert (slope.terms, slope.shape, slope.labels, slope.offset, slope.unit) == (2, np.sin, ("a", "b"), None, 3)
    assert bb.jvp(energy, (wave,), (slope,))[1] == pytest.approx(slope.height @ slope.height + slope.rate**2)
    assert bb.hessian(energy)(wave).rate.height == pytest.approx([3 * np.cos(0.5)] * 2)
    assert bb.gradcheck(energy, wave)


def test_mapping_and_tracing(wave):
    leaves, structure = flatten(wave, hold_integers=True)
    assert paths(structure, "w") == ["w.height", "w.rate"]
    rates = np.array([0.5, 1.0])
    slopes = bb.vmap(bb.grad(energy), (unflatten(structure, [None, 0]),))(unflatten(structure, [leaves[0], rates]))
    np.testing.assert_allclose(slopes.rate, 9 * np.cos(rates))
    tape = bb.trace(energy, wave)
    assert tape(dataclasses.replace(wave, rate=1.0)) == pytest.approx(9 * np.sin(1))
    with pytest.raises(ValueError, match="terms=1"):
        tape(dataclasses.replace(wave, terms=1))


def test_an_integer_in_a_float_field_is_refused(wave):
    with pytest.raises(TypeError, match=r"argument\.rate is of dtype int"):
        bb.grad(energy)(dataclasses.replace(wave, rate=1))


def test_a_carry_counts():
    @dataclasses.dataclass
    class State:
        step: int
        total: float
        name: str = "run"

    last, _ = bb.scan(lambda s, x: (State(s.step + 1, s.total + x), None), State(0, 0.0), np.arange(4.0))
    assert (last.step, last.total, last.name) == (4, 6, "run")


def test_added_attributes_cached_properties_and_cycles():
    @dataclasses.dataclass
    class Spring:
        k: float
        owner: object = None

        def __post_init__(self):
            self.mass = 2.0

        @functools.cached_property
        def square(self):
            return self.k**2

    spring = Spring(3.0)
    spring.owner = spring
    assert spring.square == 9
    slope = bb.grad(lambda s: s.square * s.mass)(spring)
    assert (slope.k, slope.mass) == (12, 9) and slope.owner is spring
