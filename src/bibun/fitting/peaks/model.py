"""The peaks and the baseline that a result's parameters describe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from bibun.fitting.peaks.baselines import Baseline
from bibun.fitting.peaks.shapes import Shape
from bibun.ops.primitive import Value


@dataclass(eq=False)
class PeakModel:
    """Peaks on a baseline, in the user's units. Its values are each peak's in turn, and then the baseline's."""

    shapes: list[Shape]
    """One for each peak."""
    baseline: Baseline
    middle: float
    span: float
    steps: Callable[[], list[np.ndarray]] | None = None
    limited: list[int] = field(default_factory=list)
    """The positions of the values that ended on a bound."""
    noise: str = ""
    spikes: list[int] = field(default_factory=list)
    """The positions of the points that were left out as spikes."""
    threshold: float = 0
    chose_shapes: bool = False

    @property
    def places(self) -> list[slice]:
        """Where each peak's values are."""
        ends = accumulate((len(shape.fields) for shape in self.shapes), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    @property
    def size(self) -> int:
        return sum(len(shape.fields) for shape in self.shapes)

    @property
    def names(self) -> list[str]:
        peaks = [f"{name}{number}" for number, shape in enumerate(self.shapes, 1) for name in shape.fields]
        return peaks + [f"baseline{at}" for at in range(len(self.baseline.basis(np.zeros(1))))]

    def components(self, x: np.ndarray, values: Sequence[Value]) -> Any:
        return (shape.curve(x, values[place]) for shape, place in zip(self.shapes, self.places, strict=True))

    def background(self, x: np.ndarray, values: Sequence[Value]) -> Value:
        basis = self.baseline.basis((np.ravel(x) - self.middle) / self.span)
        terms = (level * curve.reshape(np.shape(x)) for level, curve in zip(values[self.size :], basis, strict=True))
        return sum(terms, np.zeros(np.shape(x)))

    def curve(self, x: np.ndarray, values: Any) -> Value:
        return sum(self.components(x, values), self.background(x, values))

    def path(self) -> list[np.ndarray]:
        if self.steps is None:
            raise ValueError("a result that was loaded does not have the steps of its fit; fit again to animate it.")
        return self.steps()

    def interval(self, *_: Any) -> Any:
        raise ValueError("peaks have no profile intervals; use each peak's stderr, or fit their sum with bb.fit.")


def measures(shapes: Sequence[Shape], places: Sequence[Any], point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each peak's `MEASURES`, and their derivatives in all the values."""
    values, slopes = np.zeros((len(shapes), 4)), np.zeros((len(shapes), 4, len(point)))
    for shape in set(shapes):
        alike = [at for at, each in enumerate(shapes) if each is shape]
        values[alike], own = shape.measure(np.array([point[places[at]] for at in alike]))
        for at, slope in zip(alike, own, strict=True):
            slopes[at][:, places[at]] = slope
    return values, slopes
