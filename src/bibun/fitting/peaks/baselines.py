"""Baselines, each a sum of fixed curves whose coefficients are fitted with the peaks."""

from typing import Any, NamedTuple

import numpy as np

_DEGREES = {"none": -1, "constant": 0, "linear": 1, "quadratic": 2, "cubic": 3, "polynomial": 3}
_MOST_DEGREE = 15
_SMOOTH_PIECES, _MOST_PIECES = 8, 40


class Baseline(NamedTuple):
    """Its x runs from -1/2 to 1/2 over the data."""

    name: str
    degree: int = 0
    """Of a polynomial. For "spline", the number of pieces."""
    step: Any = None
    """Sampled curves, one a row under their x: Shirley's, or the bands of background that a spline has taken in."""

    @property
    def sampled(self) -> int:
        return 0 if self.step is None else len(self.step) - 1

    @property
    def pieces(self) -> int:
        """Of a cubic spline; 0 for the other kinds."""
        return {"smooth": _SMOOTH_PIECES, "spline": self.degree}.get(self.name, 0)

    def for_points(self, count: int) -> "Baseline":
        """What "auto" stands for: a spline with more pieces than it will need, which a penalty then stiffens."""
        return Baseline("spline", int(np.clip(count // 10, 1, _MOST_PIECES))) if self.name == "auto" else self

    def differences(self) -> np.ndarray:
        """Of a spline's coefficients, one a row. Their squares add up to its penalty, which spares lines and bands."""
        second, third = (np.diff(np.eye(self.pieces + 3), order, axis=0) for order in (2, 3))
        return np.pad(np.vstack([third, 2 / self.pieces * second]), ((0, 0), (0, self.sampled)))

    def basis(self, x: np.ndarray) -> np.ndarray:
        """One curve a row."""
        if self.pieces:
            distance = np.abs((x + 0.5) * self.pieces - np.arange(-1, self.pieces + 2)[:, None])
            outer, inner = np.maximum(2 - distance, 0), np.maximum(1 - distance, 0)
            splines = (outer * outer * outer - 4 * inner * inner * inner) / 6  # Cubic B-splines.
            return np.vstack([splines, *(np.interp(x, self.step[0], self.step[at + 1]) for at in range(self.sampled))])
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
    if name in ("auto", "shirley", "smooth"):
        return Baseline(name)
    if name in _DEGREES:
        return Baseline(name, _DEGREES[name])
    if name.isdecimal() and int(name) <= _MOST_DEGREE:
        return Baseline(f"degree {name}", int(name))
    raise ValueError(
        f"baseline is {choice!r}; choose one of auto, {', '.join(_DEGREES)}, shirley, smooth, or a polynomial's "
        f"degree up to {_MOST_DEGREE}."
    )
