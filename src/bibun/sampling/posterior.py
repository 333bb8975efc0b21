"""The draws of a sampler, with their diagnostics."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.primitive import Shape
from bibun.sampling import diagnostics
from bibun.sampling.programs import unpacked
from bibun.trees import Structure, paths

_BLOCK = 2**18
"""Numbers that the diagnostics work on at once."""
_MOST_LISTED = 40


class SamplingWarning(RuntimeWarning):
    """The draws may not represent the distribution."""


class Posterior:
    """What `bb.sample` and a fit's `sample` return. Print it for a table."""

    sample_stats: dict[str, np.ndarray]
    """By ArviZ's names, an array over (chain, draw) for each of the sampler's statistics, such as "diverging"."""

    def __init__(
        self, vectors: np.ndarray, statistics: dict[str, np.ndarray], structure: Structure, shapes: Sequence[Shape]
    ) -> None:
        self._vectors, self.sample_stats, self._structure, self._shapes = vectors, statistics, structure, shapes

    @property
    def draws(self) -> Any:
        """Shaped like the start, with (chain, draw) in front of each array."""
        return self._tree(self._vectors)

    @property
    def r_hat(self) -> Any:
        """For each number in the start, how much the chains and their halves disagree. 1 is not at all."""
        return self._tree(self._bulk[0])

    @property
    def ess(self) -> Any:
        """For each number in the start, how many independent draws would locate its bulk as well."""
        return self._tree(self._bulk[1])

    @property
    def ess_tail(self) -> Any:
        """The same for its 5% and 95% quantiles."""
        return self._tree(self._by_blocks(lambda x: [diagnostics.tail_size(x)], 1)[0])

    @property
    def divergences(self) -> int:
        """How many draws came from a trajectory that the steps could not follow, or that left the density's support."""
        return int(self.sample_stats["diverging"].sum())

    @functools.cached_property
    def names(self) -> list[str]:
        """One for each number in the start."""
        roots = [_plain(path) for path in paths(self._structure, "")]
        pairs = zip(roots, self._shapes, strict=True)
        return [root + (str(list(at)) if at else "") for root, shape in pairs for at in np.ndindex(shape)]

    @property
    def problems(self) -> list[str]:
        """A sentence for each reason to doubt the draws."""
        (chains, length, _), (r_hat, sizes), found = self._vectors.shape, self._bulk, []
        if self.divergences > 0.002 * chains * length:
            found.append(
                f"{self.divergences} of {chains * length} draws diverged. Raise target_accept, or change variables so "
                "that the density has no funnel and no edge."
            )
        # With few chains or very many coordinates, some would pass the usual 1.01 by chance.
        if not np.max(r_hat) <= (1.05 if chains < 4 else 1.01 if len(r_hat) <= 30 else 1.02):
            worst = np.argmax(r_hat)
            found.append(f"The chains disagree: R-hat is {r_hat[worst]:.3f} for {self.names[worst]}. Run them longer.")
        if not np.min(sizes) >= 100 * min(chains, 4):
            worst = np.argmin(sizes)
            found.append(f"{self.names[worst]} has only {sizes[worst]:.0f} effective draws. Take more.")
        energy = self.sample_stats["energy"]
        if length > 20 and np.any(np.mean(np.square(np.diff(energy)), axis=1) < 0.2 * energy.var(axis=1)):
            found.append("The energy changes too slowly to explore the tails. Change variables to make them lighter.")
        return found

    def checked(self) -> "Posterior":
        """Itself, after a warning of any `problems`."""
        if problems := self.problems:
            warnings.warn(" ".join(["The draws may not be reliable.", *problems]), SamplingWarning, stacklevel=3)
        return self

    def plot(self, path: str | os.PathLike[str] | None = None, names: Sequence[str] | None = None) -> Any:
        """A corner plot of all the numbers or of those named, with divergent draws marked. Returns the figure."""
        from bibun.sampling.corner import corner  # matplotlib is slow to import.

        chosen = self.names if names is None else list(names)
        if unknown := [name for name in chosen if name not in self.names]:
            raise ValueError(f"there is no {unknown[0]!r}; the names begin {', '.join(self.names[:8])}.")
        columns = self._vectors[..., [self.names.index(name) for name in chosen]].reshape(-1, len(chosen))
        return corner(columns, chosen, self.sample_stats["diverging"].ravel(), path)

    def __str__(self) -> str:
        (chains, length, size), (r_hat, sizes) = self._vectors.shape, self._bulk
        rows = [["", "mean", "sd", "2.5%", "97.5%", "ESS", "R-hat"]]
        for at, name in enumerate(self.names[:_MOST_LISTED]):
            values = self._vectors[..., at]
            mean, spread = values.mean(), values.std()
            digits = int(np.clip(3 + np.log10(max(abs(mean) / spread, 1)), 3, 15)) if spread else 6
            low, high = (f"{x:.{digits}g}" for x in np.quantile(values, [0.025, 0.975]))
            rows.append(
                [name, f"{mean:.{digits}g}", f"{spread:.3g}", low, high, f"{sizes[at]:.0f}", f"{r_hat[at]:.3f}"]
            )
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
        rest = [f"and {size - _MOST_LISTED} more"] * (size > _MOST_LISTED)
        heading = f"{chains} × {length} draws, {self.divergences} divergent"
        return "\n".join([heading, *table, *rest, *self.problems])

    __repr__ = __str__

    @functools.cached_property
    def _bulk(self) -> np.ndarray:
        return self._by_blocks(diagnostics.bulk, 2)

    def _by_blocks(self, measure: Callable[[np.ndarray], Sequence[np.ndarray]], count: int) -> np.ndarray:
        chains, length, size = self._vectors.shape
        found, width = np.full((count, size), np.nan), max(_BLOCK // (chains * length), 1)
        with np.errstate(all="ignore"):
            for first in range(0, size if length >= 4 else 0, width):
                block = np.ascontiguousarray(np.moveaxis(self._vectors[..., first : first + width], 2, 0))
                found[:, first : first + width] = measure(diagnostics.halved(block))
        return found

    def _tree(self, vectors: np.ndarray) -> Any:
        return unpacked(vectors, self._structure, self._shapes)


def _plain(path: str) -> str:
    """`['tau']` and `.tau` as `tau`."""
    if path.startswith("['"):
        return path[2:].replace("']", "", 1)
    return path[1:] if path.startswith(".") else f"x{path}"
