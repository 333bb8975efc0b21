"""The corner plot: each number's histogram, and each pair's draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

from bibun.display.figures import Figure, save
from bibun.display.fonts import add_fallback_fonts

_MOST_NAMES, _MOST_DOTS = 12, 4000
_DRAWS, _DIVERGENT = "#1f77b4", "#d62728"


def corner(columns: np.ndarray, names: Sequence[str], has_diverged: np.ndarray, path: Any) -> Figure:
    if not 0 < (count := len(names)) <= _MOST_NAMES:
        raise ValueError(f"a corner plot shows 1 to {_MOST_NAMES} numbers, but there are {count}; choose with names=.")
    figure = Figure(figsize=(1.9 * count + 1.5, 1.9 * count + 1), layout="constrained")
    grid, dots = figure.add_gridspec(count, count), columns[:: -(-len(columns) // _MOST_DOTS)]
    low, high = np.quantile(columns, [0.001, 0.999], axis=0)
    margin = np.where(high > low, 0.05 * (high - low), 0.05 * np.abs(low) + (low == 0))
    ranges = np.stack([low - margin, high + margin], axis=1)
    plain: dict[str, Any] = {"parse_math": False, "usetex": False}
    for row, column in np.transpose(np.tril_indices(count)).tolist():
        axes = figure.add_subplot(grid[row, column], xlim=ranges[column])
        if row == column:
            axes.hist(columns[:, row], 40, range=tuple(ranges[row]), color=_DRAWS, histtype="stepfilled", alpha=0.6)
            for x, style in zip(np.quantile(columns[:, row], [0.025, 0.5, 0.975]), ":-:", strict=True):
                axes.axvline(x, color="black", lw=0.8, ls=style)
            axes.set_yticks([])
        else:
            axes.plot(*dots[:, [column, row]].T, ".", color=_DRAWS, ms=2, alpha=0.25, mew=0, rasterized=True)
            axes.plot(*columns[has_diverged][:, [column, row]].T, ".", color=_DIVERGENT, ms=4, mew=0)
            _draw_contours(axes, columns[:, [column, row]], ranges[[column, row]])
            axes.set_ylim(*ranges[row])
            axes.set_ylabel(names[row] if column == 0 else "", **plain)
            axes.locator_params("y", nbins=4)
        axes.set_xlabel(names[column] if row == count - 1 else "", **plain)
        axes.locator_params("x", nbins=3)
        axes.tick_params(labelsize=8, labelbottom=row == count - 1, labelleft=column == 0)
        axes.xaxis.offsetText.set_visible(row == count - 1)
        axes.yaxis.offsetText.set_visible(column == 0)
        add_fallback_fonts(axes.xaxis.label, axes.yaxis.label)
    if path is not None:
        save(figure, path)
    return figure


def _draw_contours(axes: Any, pairs: np.ndarray, ranges: np.ndarray) -> None:
    """Around 68% and 95% of the draws."""
    counts, *edges = np.histogram2d(pairs[:, 0], pairs[:, 1], 48, ranges)
    # Smoothing would widen a thin ridge, so such a pair gets less.
    covariance = np.cov(pairs.T)
    width = np.sqrt(max(1 - covariance[0, 1] ** 2 / (covariance[0, 0] * covariance[1, 1] + 1e-300), 0))
    density = gaussian_filter(counts, 1.8 * width)
    heights = np.sort(density, axis=None)[::-1]
    levels = heights[np.searchsorted(np.cumsum(heights), np.array([0.95, 0.68]) * heights.sum())]
    if levels[0] < levels[1] and width > 0.2:
        axes.contour(*((x[1:] + x[:-1]) / 2 for x in edges), density.T, levels, colors="black", linewidths=0.7)
