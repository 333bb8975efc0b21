"""Figures and animations of fits. They use no global state of matplotlib's, and need no screen."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.data.replacing import replacing
from bibun.display.figures import Figure, save
from bibun.display.fonts import add_fallback_fonts
from bibun.fitting.calling import is_array
from bibun.fitting.peaks.model import PeakModel

Path = str | os.PathLike[str]

_DATA, _FIT = "#555555", "#d62728"
_COMPONENTS = ("#1f77b4", "#2ca02c", "#ff7f0e", "#9467bd", "#17becf", "#8c564b")
_MOST_LABELS, _MOST_FRAMES = 25, 60
_LABEL_WIDTH = 8.5  # In points.
# By custom these fall from left to right. A Raman shift has the same unit as an infrared wavenumber, but rises.
_FALLING = re.compile(
    r"binding ?energy|\bB\.?E\b|wave ?number|chemical shift|^\W*(?:1/cm|cm\W*1|cm⁻¹)\W*$", re.IGNORECASE
)
_RAMAN = re.compile(r"raman", re.IGNORECASE)
_SCALES = ("linear", "log")
# Labels come from users' files, so a dollar sign in one must not begin a formula.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot(
    result: Any,
    path: Path | None,
    title: str,
    xlabel: str,
    ylabel: str,
    ax: Any,
    xscale: str | None,
    yscale: str,
    reverse_x: bool | None,
) -> Figure:
    if xscale not in (None, *_SCALES) or yscale not in _SCALES:
        raise ValueError(f'the scales of x and y are {xscale!r} and {yscale!r}; give "linear" or "log".')
    if not (path is None or isinstance(path, str | os.PathLike) or hasattr(path, "write")):
        raise TypeError(f"plot takes a file name, not a {type(path).__name__}; to draw on your own axes, give ax=.")
    figure = Figure(figsize=(10, 6), layout="constrained") if ax is None else ax.figure
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[4, 1]) if ax is None else (ax, ax)
    along, order = _axis(result)
    # Evenly spaced points from 1 to 1000 span decades too, but would be crowded at one end of a log axis.
    spans_decades = along[-1] > 100 * along[0] > 0 and np.median(along) < along[-1] / 5
    top.set(xscale=xscale or _SCALES[bool(spans_decades)], yscale=yscale)
    style: dict[str, Any] = {"marker": ".", "linestyle": "", "markersize": 6 if len(along) < 200 else 2.5}
    _draw_parts(top, along, result.y[order], color=_DATA, label="data", **style)
    line = along, result.fitted[order]
    if isinstance(result.origin, PeakModel):
        # Bands only a few points wide would be drawn as polygons.
        fine = np.union1d(along, np.interp(np.linspace(0, len(along) - 1, 4000), np.arange(len(along)), along))
        fine = np.union1d(fine, np.clip([peak.center for peak in result.peaks], along[0], along[-1]))
        line = fine, result.predict(fine)
        _draw_peaks(top, result, fine)
        if result.spikes.any():
            top.plot(result.x[result.spikes], result.y[result.spikes], "x", color="black", ms=4, label="spikes")
    elif result.origin and result.converged and _has_axis(result) and result.degrees_of_freedom > 0:
        for at, edges in enumerate(zip(*(_parts(edge[order]) for edge in result.band()), strict=True)):
            top.fill_between(along, *edges, color=_FIT, alpha=0.2, lw=0, label="95% band" * (at == 0))
    _draw_parts(top, *line, color=_FIT, lw=1.2, label="fit" if result.converged else "not converged")
    if ax is None:
        top.legend(frameon=False, ncols=5, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
        bottom.axhline(0, color=_FIT, lw=0.8)
        _draw_parts(bottom, along, np.where(result.used, result.residuals, np.nan)[order], color=_DATA, **style)
        bottom.set_ylabel("residual")
    title_text = top.set_title(title, loc="left", fontsize=10, **_PLAIN)
    top.set_ylabel(ylabel, **_PLAIN)
    bottom.set_xlabel(xlabel if _has_axis(result) else "point", **_PLAIN)
    add_fallback_fonts(title_text, top.yaxis.label, bottom.xaxis.label)
    if reverse_x is None:
        is_shift = isinstance(result.origin, PeakModel) and "ppm" in xlabel.lower()  # Elsewhere, a concentration.
        reverse_x = bool(is_shift or _FALLING.search(xlabel)) and not _RAMAN.search(f"{title} {xlabel} {ylabel}")
    if reverse_x and not top.xaxis_inverted():
        top.invert_xaxis()
    if isinstance(result.origin, PeakModel):
        _label_peaks(top, result)
    if path is not None:
        save(figure, path)
    return figure


def plot_sets(results: Sequence[Any], path: Path | None, title: str, xlabel: str, ylabel: str) -> Figure:
    figure = Figure(figsize=(10, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    for at, result in enumerate(results):
        (along, order), color = _axis(result), f"C{at % 10}"
        dots: dict[str, Any] = {"marker": ".", "linestyle": "", "markersize": 4, "color": color}
        _draw_parts(top, along, result.y[order], **dots)
        _draw_parts(top, along, result.fitted[order], color=color, lw=1.2)
        _draw_parts(bottom, along, result.residuals[order], **dots)
    bottom.axhline(0, color=_DATA, lw=0.8)
    bottom.set_ylabel("residual")
    add_fallback_fonts(
        top.set_title(title, loc="left", fontsize=10, **_PLAIN),
        top.set_ylabel(ylabel, **_PLAIN),
        bottom.set_xlabel(xlabel, **_PLAIN),
    )
    if path is not None:
        save(figure, path)
    return figure


def plot_map(values: np.ndarray, label: str, positions: Any, path: Path | None) -> Figure:
    """A line for a series of spectra, and colours for a plane of them."""
    figure = Figure(figsize=(7, 5.5), layout="constrained")
    axes, places = figure.subplots(), None if positions is None else np.array(positions, dtype=float)
    if values.ndim > 2 or (places is not None and places.size not in (values.size, 2 * values.size)):
        raise ValueError(
            f"a map of shape {values.shape} cannot be drawn; take a line or a plane of it, and give one or two"
            " coordinates for each spectrum, or none."
        )
    if places is not None and places.size == 2 * values.size:
        (across, column), (down, row) = (np.unique(each, return_inverse=True) for each in places.reshape(-1, 2).T)
        if len(across) * len(down) > 4 * values.size:  # They lie on no grid.
            drawn: Any = axes.scatter(across[column], down[row], c=values.ravel())
        else:
            grid = np.full((len(down), len(across)), np.nan)
            grid[row, column] = values.ravel()
            drawn = axes.pcolormesh(across, down, grid, shading="nearest")
        figure.colorbar(drawn, label=label)
        axes.set(xlabel="first coordinate", ylabel="second coordinate")
    elif places is None and values.ndim == 2:
        figure.colorbar(axes.imshow(values, origin="lower", interpolation="nearest"), label=label)
        axes.set(xlabel="column", ylabel="row")
    else:
        axes.plot(np.arange(values.size) if places is None else places.ravel(), values.ravel(), ".-", color=_FIT)
        axes.set(xlabel="spectrum" if places is None else "position", ylabel=label)
    if path is not None:
        save(figure, path)
    return figure


def _parts(values: np.ndarray) -> list[np.ndarray]:
    return [values.real, values.imag] if np.iscomplexobj(values) else [values]


def _draw_parts(axes: Any, along: np.ndarray, values: np.ndarray, label: str = "", **style: Any) -> None:
    """An imaginary part is paler."""
    axes.plot(along, values.real, label=label, **style)
    if np.iscomplexobj(values):
        axes.plot(along, values.imag, label=label and f"imaginary {label}", alpha=0.4, **style)


def _has_axis(result: Any) -> bool:
    return is_array(result.x) and result.x.shape == result.y.shape


def _axis(result: Any) -> tuple[np.ndarray, np.ndarray]:
    along = result.x if _has_axis(result) else np.arange(len(result.y))
    order = np.argsort(along, kind="stable")
    return along[order], order


def _draw_peaks(axes: Any, result: Any, along: np.ndarray) -> None:
    baseline = result.origin.background(along, result.parameters)
    for at, component in enumerate(result.origin.components(along, result.parameters)):
        shown = np.abs(component) >= 0.003 * np.abs(component).max()
        x, floor, color = along[shown], baseline[shown], _COMPONENTS[at % len(_COMPONENTS)]
        axes.fill_between(x, floor, floor + component[shown], color=color, alpha=0.3, lw=0.8, label="peaks" * (at == 0))
    axes.plot(along, baseline, "--", color="black", lw=0.8, label="baseline")


def _label_peaks(axes: Any, result: Any) -> None:
    """Each label stands clear of all the data that lie under its width, and of the labels of taller peaks."""
    axes.autoscale_view()
    scale = axes.xaxis.get_transform().transform
    along, labelled = scale(result.x[result.used]), [np.inf]
    # Labels are measured in points, and the user's own axes may be of any size.
    across, tall = 72 * axes.bbox.size / axes.figure.dpi
    room, reach = np.ptp(along) * _LABEL_WIDTH / across, np.stack([result.y[result.used], result.fitted[result.used]])
    digits, longest = max(0, 3 - int(np.floor(np.log10(np.ptp(result.x))))), 0
    for peak in sorted(result.peaks, key=lambda peak: -abs(peak.height))[:_MOST_LABELS]:
        place, up = scale(np.array([peak.center]))[0], peak.height >= 0
        if np.min(np.abs(np.subtract(labelled, place))) > room:
            labelled.append(place)
            under = np.append(reach[:, np.abs(along - place) < room / 2], result.predict([peak.center]))
            is_plain = digits < 7 and axes.get_xscale() == "linear"
            text = f"{peak.center:z.{digits}f}" if is_plain else f"{peak.center:z.5g}"
            longest = max(longest, len(text))
            axes.annotate(
                text,
                (peak.center, under.max() if up else under.min()),
                (0, 5 if up else -5),
                textcoords="offset points",
                rotation=90,
                ha="center",
                fontsize=7,
                va="bottom" if up else "top",
            )
    heights, vertical = [peak.height for peak in result.peaks], axes.yaxis.get_transform()
    low, high = vertical.transform(np.array(axes.get_ylim()))
    sides = np.array([-int(min(heights, default=0) < 0), max(heights, default=0) > 0])
    share = min((4.5 * longest + 7) / tall, 0.3)
    margins = share / (1 - share * np.abs(sides).sum()) * (high - low) * sides
    axes.set_ylim(vertical.inverted().transform(np.array([low, high]) + margins))


def animate(result: Any, curves: Sequence[np.ndarray], path: Path | None) -> Any:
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
    _draw_parts(axes, along, result.y[order], marker=".", linestyle="", color=_DATA, markersize=3)
    lines = [axes.plot(along, part, color=_FIT)[0] for part in _parts(result.fitted[order])]

    def show(step: int) -> list[Any]:
        for line, part in zip(lines, _parts(curves[step][order]), strict=True):
            line.set_ydata(part)
        axes.set_title(f"step {step}: rss {np.nansum(np.square(np.abs(result.y - curves[step]))):.5g}")
        return lines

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
