"""Figures and animations of fits. They use no global state of matplotlib's, and need no screen."""

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bibun.data.replacing import replacing
from bibun.fitting.peaks.results import PeakResult
from bibun.fitting.results import FitResult, Path

_DATA, _FIT = "#555555", "#d62728"
_COMPONENTS = ("#1f77b4", "#2ca02c", "#ff7f0e", "#9467bd", "#17becf", "#8c564b")
_MOST_LABELS, _MOST_FRAMES = 25, 60


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows it even where pyplot was never imported."""
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def plot(result: FitResult, path: Path | None, title: str, xlabel: str, ylabel: str, ax: Any) -> Figure:
    if not (path is None or isinstance(path, str | os.PathLike) or hasattr(path, "write")):
        raise TypeError(f"plot takes a file name, not a {type(path).__name__}; to draw on your own axes, give ax=.")
    figure = _Figure(figsize=(10, 6), layout="constrained") if ax is None else ax.figure
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[4, 1]) if ax is None else (ax, ax)
    along, order = _axis(result)
    style: dict[str, Any] = {"marker": ".", "linestyle": "", "markersize": 6 if len(along) < 200 else 2.5}
    top.plot(along, result.y[order], color=_DATA, label="data", **style)
    line = along, result.fitted[order]
    if isinstance(result, PeakResult):
        # Bands only a few points wide would be drawn as polygons.
        fine = np.union1d(along, np.linspace(along[0], along[-1], 4000))
        line = fine, result.predict(fine)
        _draw_peaks(top, result, fine)
    elif result.origin and result.converged and result.x.ndim == 1 and result.degrees_of_freedom > 0:
        top.fill_between(along, *(edge[order] for edge in result.band()), color=_FIT, alpha=0.2, lw=0, label="95% band")
    top.plot(*line, color=_FIT, lw=1.2, label="fit" if result.converged else "not converged")
    if ax is None:
        top.legend(frameon=False, ncols=4, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
        bottom.axhline(0, color=_FIT, lw=0.8)
        bottom.plot(along, result.residuals[order], color=_DATA, **style)
        bottom.set_ylabel("residual")
    # Labels come from users' files, so a dollar sign in one must not begin a formula.
    plain: dict[str, Any] = {"parse_math": False, "usetex": False}
    top.set_title(title, loc="left", fontsize=10, **plain)
    top.set_ylabel(ylabel, **plain)
    bottom.set_xlabel(xlabel if result.x.ndim == 1 else "point", **plain)
    if path is not None:
        _save(figure, path)
    return figure


def _save(figure: Figure, path: Any) -> None:
    if not isinstance(path, str | os.PathLike):  # An open file.
        figure.savefig(path, dpi=130)
        return
    suffix = "" if os.path.splitext(path)[1] else f".{figure.canvas.get_default_filetype()}"  # As matplotlib adds.
    with replacing(os.fspath(path) + suffix) as draft:
        figure.savefig(draft, dpi=130)


def _axis(result: FitResult) -> tuple[np.ndarray, np.ndarray]:
    along = result.x if result.x.ndim == 1 else np.arange(len(result.y))
    order = np.argsort(along, kind="stable")
    return along[order], order


def _draw_peaks(axes: Any, result: PeakResult, along: np.ndarray) -> None:
    baseline, fitted = result.origin.background(along, result.parameters), result.predict(along)
    for at, component in enumerate(result.origin.components(along, result.parameters)):
        shown = np.abs(component) >= 0.003 * np.abs(component).max()
        x, floor, color = along[shown], baseline[shown], _COMPONENTS[at % len(_COMPONENTS)]
        axes.fill_between(x, floor, floor + component[shown], color=color, alpha=0.3, lw=0.8, label="peaks" * (at == 0))
    axes.plot(along, baseline, "--", color="black", lw=0.8, label="baseline")
    span, labelled = np.ptp(along), [np.inf]
    digits = max(0, 3 - int(np.floor(np.log10(span))))
    for peak in sorted(result.peaks, key=lambda peak: -abs(peak.height))[:_MOST_LABELS]:
        if np.min(np.abs(np.subtract(labelled, peak.center))) > span / 80:
            labelled.append(peak.center)
            place, up = (peak.center, np.interp(peak.center, along, fitted)), peak.height >= 0
            axes.annotate(
                *(f"{peak.center:.{digits}f}" if digits < 7 else f"{peak.center:.5g}", place, (0, 5 if up else -5)),
                textcoords="offset points",
                rotation=90,
                ha="center",
                fontsize=7,
                va="bottom" if up else "top",
            )
    low, high = axes.get_ylim()
    down = any(peak.height < 0 for peak in result.peaks)
    axes.set_ylim(low - 0.08 * (high - low) * down, high + 0.08 * (high - low) * (not down))  # Room for the labels.


def animate(result: FitResult, curves: Sequence[np.ndarray], path: Path | None) -> Any:
    from matplotlib.animation import FuncAnimation

    class Animation(FuncAnimation):
        def _repr_html_(self) -> str:
            return self.to_jshtml()

    suffix = os.path.splitext(path or "")[1].lower()
    if path is not None and suffix not in (".gif", ".html"):
        raise ValueError(f"cannot save an animation as {os.fspath(path)!r}; end the name in .gif or .html.")
    curves = [*curves, result.fitted]
    figure = Figure(figsize=(7, 4))
    axes, (along, order) = figure.subplots(), _axis(result)
    axes.plot(along, result.y[order], ".", color=_DATA, markersize=3)
    (line,) = axes.plot(along, result.fitted[order], color=_FIT)

    def show(step: int) -> list[Any]:
        line.set_ydata(curves[step][order])
        axes.set_title(f"step {step}: rss {np.nansum(np.square(result.y - curves[step])):.5g}")
        return [line]

    # Early steps change the most, so a long path is thinned towards its end.
    frames = np.unique(np.rint(np.geomspace(1, len(curves), _MOST_FRAMES)).astype(int) - 1)
    animation = Animation(figure, show, frames.tolist(), interval=300)
    if path is not None:
        with replacing(path) as draft:
            if suffix == ".gif":
                animation.save(draft, writer="pillow")
            else:  # With its frames inside it, and not in a folder beside it.
                draft.write_text(animation.to_jshtml(), encoding="utf-8")
    return animation
