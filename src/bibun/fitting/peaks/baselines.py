"""Baselines, each a sum of fixed curves whose coefficients are fitted with the peaks."""

from typing import Any, NamedTuple

import numpy as np

_DEGREES = {"none": -1, "constant": 0, "linear": 1, "quadratic": 2, "cubic": 3, "polynomial": 3}
_MOST_DEGREE = 15
_PIECES = 8


class Baseline(NamedTuple):
    """Its x runs from -1/2 to 1/2 over the data."""

    name: str
    degree: int = 0
    step: Any = None
    """Shirley's curve, as x and the share of the peaks' area below that x."""

    @property
    def widest_peak(self) -> float:
        """A wider one could not be told from the baseline."""
        return 1 / _PIECES if self.name == "smooth" else 1.0

    def basis(self, x: np.ndarray) -> np.ndarray:
        """One curve a row."""
        if self.name == "smooth":
            distance = np.abs((x + 0.5) * _PIECES - np.arange(-1, _PIECES + 2)[:, None])
            return (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6  # Cubic B-splines.
        if self.name == "shirley":
            return np.stack([np.ones(len(x)), np.interp(x, *self.step)])
        return np.polynomial.legendre.legvander(2 * x, max(self.degree, 0)).T[: self.degree + 1]

    def under(self, x: np.ndarray, signal: np.ndarray) -> "Baseline":
        """The Shirley baseline that belongs to a signal."""
        areas = np.cumsum(np.append(0, np.diff(x) * (signal[1:] + signal[:-1]) / 2))
        return self._replace(step=np.stack([x, areas / areas[-1] if areas[-1] > 0 else x + 0.5]))

    def first_guess(self, x: np.ndarray, y: np.ndarray) -> "Baseline":
        """Shirley's own iteration, between the levels at the two ends."""
        if self.name != "shirley":
            return self
        ends = max(1, len(x) // 40)
        low, high, guess = y[:ends].mean(), y[-ends:].mean(), self.under(x, np.ones(len(x)))
        for _ in range(8):
            guess = self.under(x, np.maximum(y - low - (high - low) * guess.step[1], 0))
        return guess


def baseline_for(choice: str | int | None) -> Baseline:
    name = str(choice).lower()
    if name in ("shirley", "smooth"):
        return Baseline(name)
    if name in _DEGREES:
        return Baseline(name, _DEGREES[name])
    if name.isdecimal() and int(name) <= _MOST_DEGREE:
        return Baseline(f"degree {name}", int(name))
    raise ValueError(
        f"baseline is {choice!r}; choose one of {', '.join(_DEGREES)}, shirley, smooth, or a polynomial's degree up to "
        f"{_MOST_DEGREE}."
    )
