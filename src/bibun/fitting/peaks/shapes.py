"""Line shapes, as functions of the distance from the centre in widths."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bibun.fitting.derivatives import derivatives
from bibun.ops.primitive import Value
from bibun.ops.special import erf, erfc, gammaln, voigt_profile

MEASURED = ["height", "center", "fwhm"]
_SIGMAS = math.sqrt(8 * math.log(2))  # In a Gaussian's full width at half maximum.
_GAUSSIAN_AREA = math.sqrt(2 * math.pi) / _SIGMAS
_OUTLINE_GRID = 0.3 * np.sinh(np.linspace(-7.5, 7.5, 601))


class Extra(NamedTuple):
    name: str
    start: float
    lower: float = -np.inf
    upper: float = np.inf


@dataclass(frozen=True, eq=False)
class Shape:
    """A peak is a row of parameters: its height, centre and width, and then the shape's extras."""

    name: str
    profile: Callable[..., Value]
    extras: tuple[Extra, ...] = ()
    area: Callable[..., Value] | None = None
    """Given where the profile is 1 at 0 and 1/2 at ±1/2. Other profiles are measured numerically."""
    slopes: Callable[..., tuple] | None = None
    """The profile and its derivatives in closed form. A search takes thousands, each of too few points to compile."""
    reach: float = 100
    """In widths. A search neglects the tails beyond."""
    function: Callable[..., Any] | None = None
    """The user's own, if the profile is made from one."""

    @property
    def fields(self) -> list[str]:
        main = MEASURED if self.area else ["amplitude", "position", "width"]
        return main + [extra.name for extra in self.extras]

    def curve(self, x: Value, peak: Sequence[Value] | np.ndarray) -> Value:
        height, center, width, *extras = peak
        return height * self.profile((x - center) * (1 / width), *extras)

    def linearize(self, t: np.ndarray, extras: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The profile, its derivative in `t`, and that in each extra. Each line has a row of `t` and of each extra."""
        if self.slopes is not None:
            return self.slopes(t, *extras)
        points = [[row, *(extra[at, 0] for extra in extras)] for at, row in enumerate(t)]
        found = [derivatives(lambda point: self.profile(*point), point) for point in points]
        return list(np.stack([[value, *slopes] for value, slopes in found], axis=1))

    def outline(self, extras: Sequence[float]) -> tuple[float, float, float]:
        """Roughly, the place of the profile's maximum, its height, and its full width at half maximum."""
        if self.area is not None:
            return 0.0, 1.0, 1.0
        sampled = np.nan_to_num(self.profile(_OUTLINE_GRID, *extras))
        top = sampled.argmax()
        above = _OUTLINE_GRID[sampled >= sampled[top] / 2]
        return float(_OUTLINE_GRID[top]), float(sampled[top]), max(float(above[-1] - above[0]), 0.01)

    def measure(self, peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each peak's centre, height, full width at half maximum and area; then their derivatives in its parameters."""
        # A profile may take thousands of points to measure, so only its extras are varied for that.
        measured, ones = self._unit_measures(peaks[:, 3:]), np.ones(len(peaks))
        unit, by_extras = derivatives(lambda at: np.stack([each * ones for each in measured(at)]), list(peaks.T[3:]))

        def measures(parameters: Sequence[Value]) -> Value:
            height, center, width, *extras = parameters
            changes = (slope * (new - old) for slope, new, old in zip(by_extras, extras, peaks.T[3:], strict=True))
            top, tall, wide, area = sum(changes, unit)
            return np.stack([center + width * top, height * tall, width * wide, height * width * area], axis=1)

        values, slopes = derivatives(measures, list(peaks.T))
        return values, np.stack(slopes, axis=-1)

    def _unit_measures(self, fitted: np.ndarray) -> Callable[[Sequence[Value]], tuple]:
        if (area := self.area) is not None:
            return lambda extras: (0.0, 1.0, 1.0, area(*extras))
        steps = np.linspace(-18, 18, 3601)[:, None]
        grid, spacing = 0.2 * np.sinh(steps), 0.002 * np.cosh(steps)
        with np.errstate(all="ignore"):
            sampled = np.nan_to_num(self.profile(grid * np.ones(len(fitted)), *fitted.T))
        above = sampled >= sampled.max(axis=0) / 2
        top, left, right = (grid[at, 0] for at in (sampled.argmax(0), above.argmax(0), -1 - above[::-1].argmax(0)))
        reach = np.where(sampled.any(axis=1, keepdims=True), grid, 0)  # Far tails may overflow on their way to 0.
        spacing = np.where(reach == grid, spacing, 0)

        def slope(t: Value, extras: Sequence[Value]) -> Value:
            return derivatives(lambda at: self.profile(at[0], *extras), [t])[1][0]

        def refine(extras: Sequence[Value]) -> tuple:
            """One step of Newton's method. At the solution its derivative is the solution's own."""
            bend = (slope(top + 1e-4, list(fitted.T)) - slope(top - 1e-4, list(fitted.T))) / 2e-4
            half = self.profile(top, *extras) / 2
            sides = [t - (self.profile(t, *extras) - half) / slope(t, list(fitted.T)) for t in (left, right)]
            return top - np.clip(slope(top, extras) / np.where(bend < 0, bend, -np.inf), -0.02, 0.02), *sides

        for _ in range(4):
            top, left, right = refine(list(fitted.T))

        def unit(extras: Sequence[Value]) -> tuple:
            peak, low, high = refine(extras)
            return peak, self.profile(top, *extras), high - low, np.sum(self.profile(reach, *extras) * spacing, axis=0)

        return unit


def _gaussian(t: Value) -> Value:
    # The floor keeps the tails, and their products, clear of slow subnormal numbers.
    return np.exp(np.maximum(t * t * (-4 * math.log(2)), -200))


def _lorentzian(t: Value) -> Value:
    return 1 / (1 + 4 * t * t)


def _pseudo_voigt(t: Value, fraction: Value) -> Value:
    return fraction * _lorentzian(t) + (1 - fraction) * _gaussian(t)


def _voigt(t: Value, fraction: Value) -> Value:
    """`fraction` is the Lorentzian's share of the width. The Gaussian's follows Olivero and Longbothum's estimate."""
    sigma = np.sqrt(np.square(1 - 0.5346 * fraction) - 0.21659 * fraction * fraction) / _SIGMAS
    return voigt_profile(t, sigma, fraction / 2) / voigt_profile(0.0, sigma, fraction / 2)


def _modified_gaussian(t: Value, tail: Value) -> Value:
    """`tail` is the exponential's decay length, in the Gaussian's standard deviations."""
    z, rate = np.maximum(t * _SIGMAS, -12), 1 / tail
    decay = np.exp(np.maximum(rate * (rate / 2 - z), -200))
    return math.sqrt(math.pi / 2) * (rate + 0.4) * decay * erfc((rate - z) * math.sqrt(0.5))


def _skewed(t: Value, left: Value, right: Value, skew: Value) -> Value:
    """Each side has its own width and its own Lorentzian fraction, since real bands often trail on one side only."""
    return _pseudo_voigt(t / (1 + np.where(t > 0, skew, -skew)), np.where(t > 0, right, left))


def _pearson(t: Value, power: Value) -> Value:
    return np.exp(-power * np.log1p(4 * np.expm1(math.log(2) / power) * t * t))


def _flat_topped(t: Value, fraction: Value, flatness: Value, tilt: Value) -> Value:
    """A Gaussian and a Lorentzian, each convolved with a slit. The top slopes if the slit is lit unevenly.

    `flatness` is the slit's width over that of the line before it, roughly.
    """
    core = _behind_slit(erf, flatness, 2 * _gaussian_half_width(flatness) * t)
    wings = _behind_slit(np.arctan, flatness, 2 * np.sqrt(1 + flatness * flatness) * t)
    return (fraction * wings + (1 - fraction) * core) * (1 + tilt * np.tanh(2 * t))


def _behind_slit(integral: Callable[[Value], Value], half: Value, z: Value) -> Value:
    """The line with this integral, convolved with a slit that reaches from `-half` to `half`. It is 1 at 0."""
    return (integral(half + z) + integral(half - z)) / (2 * integral(half))


def _gaussian_half_width(half: Value) -> Value:
    """Where `_behind_slit(erf, half, z)` is 1/2, by Newton's method."""
    z = half + 0.83 * np.exp(-1.5 * half)
    for _ in range(3):
        z = z - (erf(half + z) + erf(half - z) - erf(half)) / (_erf_slope(half + z) - _erf_slope(half - z))
    return z


def _erf_slope(z: Value) -> Value:
    return 2 / math.sqrt(math.pi) * np.exp(np.maximum(-z * z, -200))


def _pearson_area(power: Value) -> Value:
    return np.sqrt(math.pi / np.expm1(math.log(2) / power)) / 2 * np.exp(gammaln(power - 0.5) - gammaln(power))


def _flat_topped_area(fraction: Value, flatness: Value, tilt: Value) -> Value:
    wings = math.pi / (2 * np.sqrt(1 + flatness * flatness) * np.arctan(flatness))
    return flatness * (fraction * wings + (1 - fraction) / (_gaussian_half_width(flatness) * erf(flatness)))


def _pseudo_voigt_area(fraction: Value) -> Value:
    return fraction * (math.pi / 2) + (1 - fraction) * _GAUSSIAN_AREA


def _skewed_area(left: Value, right: Value, skew: Value) -> Value:
    return ((1 - skew) * _pseudo_voigt_area(left) + (1 + skew) * _pseudo_voigt_area(right)) / 2


def _gaussian_slopes(t: np.ndarray) -> tuple:
    value = _gaussian(t)
    return value, -(_SIGMAS**2) * t * value


def _lorentzian_slopes(t: np.ndarray) -> tuple:
    value = _lorentzian(t)
    return value, -8 * t * value * value


def _pseudo_voigt_slopes(t: np.ndarray, fraction: Any) -> tuple:
    gaussian, lorentzian = _gaussian(t), _lorentzian(t)
    core, wings = (1 - fraction) * gaussian, fraction * lorentzian
    return core + wings, t * (-(_SIGMAS**2) * core - 8 * wings * lorentzian), lorentzian - gaussian


def _pearson_slopes(t: np.ndarray, power: np.ndarray) -> tuple:
    bend = 4 * np.expm1(math.log(2) / power)
    base = 1 + bend * t * t
    log = np.log(base)
    value = np.exp(-power * log)
    share = value * t / base
    return value, -2 * power * bend * share, (bend + 4) * math.log(2) / power * share * t - value * log


def _flat_topped_slopes(t: np.ndarray, fraction: np.ndarray, flatness: np.ndarray, tilt: np.ndarray) -> tuple:
    def slopes(integral: Callable[..., Any], line: Callable[..., Any], reach: Any) -> np.ndarray:
        z, top = 2 * reach * t, 2 * integral(flatness)
        value, left, right = _behind_slit(integral, flatness, z), line(flatness + z), line(flatness - z)
        # The half width `reach` grows with the slit, so as to keep the value there at 1/2.
        outer, inner, middle = line(flatness + reach), line(flatness - reach), line(flatness)
        widening = (outer + inner - middle) / (inner - outer)
        by_flatness = left + right + (left - right) * 2 * t * widening - 2 * middle * value
        return np.stack([value, (left - right) * (2 * reach / top), by_flatness / top])

    core = slopes(erf, _erf_slope, _gaussian_half_width(flatness))
    wings = slopes(np.arctan, lambda z: 1 / (1 + z * z), np.sqrt(1 + flatness * flatness))
    (value, by_t, by_flatness), lean = core + fraction * (wings - core), np.tanh(2 * t)
    ramp = 1 + tilt * lean
    by_t = by_t * ramp + 2 * value * tilt * (1 - lean * lean)
    return value * ramp, by_t, (wings[0] - core[0]) * ramp, by_flatness * ramp, value * lean


def _voigt_slopes(t: np.ndarray, fraction: np.ndarray) -> tuple:
    from scipy.special import wofz

    spread = np.sqrt((1 - 0.5346 * fraction) ** 2 - 0.21659 * fraction**2)
    widening = (-0.5346 * (1 - 0.5346 * fraction) - 0.21659 * fraction) / spread**2
    scale = _SIGMAS / (math.sqrt(2) * spread)
    z = (np.append(t, 0 * fraction, axis=1) + 0.5j * fraction) * scale
    value = wofz(z)
    slope = 2j / math.sqrt(math.pi) - 2 * z * value
    by_fraction, top = (slope * (0.5j * scale - z * widening)).real, value[:, -1:].real
    profile = value[:, :-1].real / top
    return profile, slope[:, :-1].real * (scale / top), (by_fraction[:, :-1] - profile * by_fraction[:, -1:]) / top


def _skewed_slopes(t: np.ndarray, left: np.ndarray, right: np.ndarray, skew: np.ndarray) -> tuple:
    is_right = t > 0
    squeeze = np.where(is_right, 1 / (1 + skew), 1 / (1 - skew))
    value, slope, mixing = _pseudo_voigt_slopes(t * squeeze, np.where(is_right, right, left))
    slope *= squeeze
    return value, slope, mixing * ~is_right, mixing * is_right, -slope * np.abs(t) * squeeze


def _modified_gaussian_slopes(t: np.ndarray, tail: np.ndarray) -> tuple:
    value, z, rate = _modified_gaussian(t, tail), t * _SIGMAS, 1 / tail
    source = (rate + 0.4) * _gaussian(t)
    by_rate = value * (1 / (rate + 0.4) + rate - z) - source
    return value, _SIGMAS * (source - rate * value), -rate * rate * by_rate


def _fronting_slopes(t: np.ndarray, tail: np.ndarray) -> tuple:
    value, slope, by_tail = _modified_gaussian_slopes(-t, tail)
    return value, -slope, by_tail


_FRACTION, _TAIL = Extra("fraction", 0.5, 0, 1), Extra("tail", 1, 0.05, 500)
_SIDES = (Extra("left_fraction", 0.5, 0, 1), Extra("right_fraction", 0.5, 0, 1), Extra("skew", 0, -0.7, 0.7))
_TOP = (Extra("fraction", 0.2, 0, 1), Extra("flatness", 2.5, 0.3, 12), Extra("tilt", 0, -0.5, 0.5))
_SHAPES = [
    Shape("gaussian", _gaussian, (), lambda: _GAUSSIAN_AREA, _gaussian_slopes, reach=4),
    Shape("lorentzian", _lorentzian, (), lambda: math.pi / 2, _lorentzian_slopes),
    Shape("pseudo_voigt", _pseudo_voigt, (_FRACTION,), _pseudo_voigt_area, _pseudo_voigt_slopes),
    Shape("voigt", _voigt, (_FRACTION,), None, _voigt_slopes),
    Shape("emg", _modified_gaussian, (_TAIL,), None, _modified_gaussian_slopes, reach=16),
    Shape("fronting_emg", lambda t, tail: _modified_gaussian(-t, tail), (_TAIL,), None, _fronting_slopes, reach=16),
    Shape("skewed", _skewed, _SIDES, _skewed_area, _skewed_slopes),
    Shape("pearson7", _pearson, (Extra("power", 2, 1, 50),), _pearson_area, _pearson_slopes),
    Shape("flat_topped", _flat_topped, _TOP, _flat_topped_area, _flat_topped_slopes),
]
SHAPES = {shape.name: shape for shape in _SHAPES}
TAILS = {"emg": 1, "fronting_emg": -1}
"""The side on which each trails."""


def shape_for(choice: str | Callable[..., Any]) -> Shape:
    if callable(choice):
        return _own_shape(choice)
    name = str(choice).lower().replace("-", "_").replace("exponentially_modified_gaussian", "emg")
    if name not in SHAPES:
        raise ValueError(f"shape is {choice!r}; choose one of auto, {', '.join(SHAPES)}, or give a function.")
    return SHAPES[name]


@functools.lru_cache(maxsize=16)
def _own_shape(function: Callable[..., Any]) -> Shape:
    form = "write shape(x, center, width), with any further parameters free of units and given defaults"
    arguments = list(inspect.signature(function).parameters.values())[1:]
    scaled = bool(arguments) and arguments[0].name in ("height", "amplitude", "area")
    lead, arguments = (1.0,) * scaled, arguments[scaled:]
    if len(arguments) < 2 or any(each.default is each.empty for each in arguments[2:]):
        raise ValueError(f"the shape's arguments cannot be understood; {form}.")
    extras = tuple(Extra(each.name, float(each.default)) for each in arguments[2:])
    t, starts = np.linspace(-3.05, 3, 23), [extra.start for extra in extras]
    unit, moved = function(t, *lead, 0.0, 1.0, *starts), function(7 + 3 * t, *lead, 7.0, 3.0, *starts)
    if not (np.max(unit) > 0 and np.allclose(unit / np.max(unit), moved / np.max(moved))):
        raise ValueError(f"the shape must be a peak that moves with its centre and stretches with its width; {form}.")
    return Shape("custom", lambda t, *more: function(t, *lead, 0.0, 1.0, *more), extras, function=function)
