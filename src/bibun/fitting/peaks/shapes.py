"""Line shapes, as functions of the distance from the centre in widths."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bibun.fitting.derivatives import derivatives
from bibun.ops.primitive import Value
from bibun.ops.special import erfc, voigt_profile

_SIGMAS = math.sqrt(8 * math.log(2))  # In a Gaussian's full width at half maximum.
_GAUSSIAN_AREA = math.sqrt(2 * math.pi) / _SIGMAS
_STRETCH, _NODES = 512, 16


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
    solvers: dict[Any, Any] = field(default_factory=dict)
    function: Callable[..., Any] | None = None
    """The user's own, if the profile is made from one."""

    @property
    def fields(self) -> list[str]:
        main = ["height", "center", "fwhm"] if self.area else ["amplitude", "position", "width"]
        return main + [extra.name for extra in self.extras]

    def curve(self, x: Value, peak: Sequence[Value]) -> Value:
        height, center, width, *extras = peak
        return height * self.profile((x - center) * (1 / width), *extras)

    def curves(self, x: np.ndarray, peaks: np.ndarray) -> np.ndarray:
        """One row for each peak."""
        return self.curve(x, list(peaks.T[:, :, None]))

    def total(self, x: np.ndarray, peaks: np.ndarray) -> np.ndarray:
        if len(peaks) * len(x) < 50_000:
            return self.curves(x, peaks).sum(axis=0)
        if self.name == "custom" or len(peaks) <= _NODES:  # A user's own shape may have tails that ring.
            return sum((self.curve(x, peak) for peak in peaks), np.zeros(len(x)))
        return np.concatenate([self._total_nearby(x[at : at + _STRETCH], peaks) for at in range(0, len(x), _STRETCH)])

    def _total_nearby(self, x: np.ndarray, peaks: np.ndarray) -> np.ndarray:
        """Far peaks' tails are smooth here, so a few samples of them give their sum to about 1e-12 of a height."""
        middle, half = (x.max() + x.min()) / 2, np.ptp(x) / 2
        far = (np.abs(peaks[:, 1] - middle) > half + np.maximum(2 * half, 10 * peaks[:, 2])) & (half > 0)
        series = np.polynomial.chebyshev.chebinterpolate(
            lambda t: self.curves(middle + half * t, peaks[far]).sum(axis=0), _NODES - 1
        )
        return self.curves(x, peaks[~far]).sum(axis=0) + np.polynomial.chebyshev.chebval(
            (x - middle) / (half or 1), series
        )

    def peaks(self, rows: Any) -> np.ndarray:
        """Peaks of this shape, from their heights, centres and widths."""
        rows = np.reshape(rows, (-1, 3))
        return np.hstack([rows, np.tile([extra.start for extra in self.extras], (len(rows), 1))])

    def measure(self, peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each peak's centre, height, full width at half maximum and area; then their derivatives in its parameters."""
        unit = self._unit_measures(peaks[:, 3:])

        def measures(parameters: Sequence[Value]) -> Value:
            height, center, width, *extras = parameters
            top, tall, wide, area = unit(extras)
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


_FRACTION = Extra("fraction", 0.5, 0, 1)
FLEXIBLE = Shape("flexible", _skewed, (_FRACTION, _FRACTION, Extra("skew", 0, -0.7, 0.7)))
"""Follows almost any single band, and so tells one band of an unexpected shape from several."""
_SHAPES = [
    Shape("gaussian", _gaussian, area=lambda: _GAUSSIAN_AREA),
    Shape("lorentzian", _lorentzian, area=lambda: math.pi / 2),
    Shape("pseudo_voigt", _pseudo_voigt, (_FRACTION,), lambda f: f * (math.pi / 2) + (1 - f) * _GAUSSIAN_AREA),
    Shape("voigt", _voigt, (_FRACTION,)),
    Shape("emg", _modified_gaussian, (Extra("tail", 1, 0.05, 40),)),
]
SHAPES = {shape.name: shape for shape in _SHAPES}


def shape_for(choice: str | Callable[..., Any]) -> Shape:
    if callable(choice):
        return _own_shape(choice)
    name = str(choice).lower().replace("-", "_").replace("exponentially_modified_gaussian", "emg")
    if name not in SHAPES:
        raise ValueError(f"shape is {choice!r}; choose one of {', '.join(SHAPES)}, or give a function.")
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
