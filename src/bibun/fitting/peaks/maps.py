"""Searches many spectra, on every core where that pays, and holds their results in the shape of the map."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bibun.backends.cpu.cores import thread_count
from bibun.display.progress import progress
from bibun.fitting.results import Path

MAPPED = ("center", "height", "fwhm", "area", "area_percent")
_WORTH_PROCESSES = 4.0  # In seconds of work. Each process takes about one to start.


def each_on_cores(function: Callable[..., Any], rows: Sequence[tuple], may_share: bool = True) -> list[Any]:
    """A search is mostly Python, so threads would take turns. The first rows show whether processes are worth it."""
    results: list[Any] = []
    with progress("Fitting", len(rows)) as bar:
        begun = time.monotonic()
        for done, row in enumerate(rows):
            left = len(rows) - done
            if (
                may_share
                and done
                and min(left, thread_count()) > 1
                and (time.monotonic() - begun) / done * left > _WORTH_PROCESSES
            ):
                break
            results.append(function(*row))
            bar.advance()
        if waiting := rows[len(results) :]:
            from joblib import Parallel, delayed

            pool = Parallel(min(thread_count(), len(waiting)), return_as="generator")
            for result in pool(delayed(function)(*row) for row in waiting):
                results.append(result)
                bar.advance()
    return results


class PeakMap(list):
    """A list of results, one a spectrum, nested as the leading axes of `y` were."""

    @classmethod
    def of(cls, results: Sequence[Any], shape: tuple[int, ...]) -> "PeakMap":
        if len(shape) == 1:
            return cls(results)
        size = len(results) // shape[0]
        return cls(cls.of(results[at : at + size], shape[1:]) for at in range(0, len(results), size))

    def _each(self) -> Iterator[tuple[tuple[int, ...], Any]]:
        for at, entry in enumerate(self):
            inner = entry._each() if isinstance(entry, PeakMap) else [((), entry)]
            yield from (((at, *index), result) for index, result in inner)

    def __repr__(self) -> str:
        """Not every table, since a notebook shows this for a map of thousands."""
        results = [result for _, result in self._each()]
        counts = [len(result.peaks) for result in results if result is not None and result.converged]
        found = f" with {min(counts)} to {max(counts)} peaks each" if counts else ""
        return f"<PeakMap of {len(results)} spectra{found}; {len(results) - len(counts)} failed>"

    def to_rows(self) -> list[dict[str, Any]]:
        """One row a peak, for `pandas.DataFrame`. Its `spectrum` is the index in `y`: a tuple, if `y` has several."""
        return [
            {"spectrum": index if index[1:] else index[0], **row}
            for index, result in self._each()
            if result is not None and result.converged
            for row in result.to_rows()
        ]

    def values(self, name: str, near: float) -> np.ndarray:
        """A measure, such as "area", of the peak nearest to x = `near` in each spectrum.

        It is NaN where no peak is within its own width of there.
        """
        if name not in MAPPED:
            raise ValueError(f"name is {name!r}; choose one of {', '.join(MAPPED)}.")

        def value(entry: Any) -> Any:
            if isinstance(entry, PeakMap):
                return entry.values(name, near)
            peaks = entry.peaks if entry is not None and entry.converged else ()
            peak = min(peaks, key=lambda peak: abs(peak.center - near), default=None)
            return getattr(peak, name) if peak and abs(peak.center - near) <= peak.fwhm else np.nan

        return np.array([value(entry) for entry in self])

    def plot(self, name: str, near: float, path: Path | None = None, *, positions: Any = None) -> Any:
        """A figure of `values(name, near)`. `positions` has a row of one or two coordinates for each spectrum."""
        from bibun.fitting import figures

        return figures.plot_map(self.values(name, near), f"{name} near {near:g}", positions, path)
