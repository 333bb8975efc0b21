"""A result as a table, for a terminal or a notebook."""

import html
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bibun.system import printable

_MOST_SETS = 12


class Report(NamedTuple):
    title: str
    heads: list[str]
    rows: list[list[str]]
    notes: list[str]


def with_error(value: float, error: float) -> str:
    """The value to the place of its error's second digit, and never as -0."""
    if error == 0:
        return f"{value:z.8g}"
    if not (error < math.inf and math.isfinite(value)):
        return f"{value:z.3g} ± {error}" if error == math.inf else f"{value:z.6g} ± {error}"
    place, size = math.floor(math.log10(error)) - 1, math.floor(math.log10(max(abs(value), error)))
    if -5 < size < 9 and -10 < place < 6:
        return f"{round(value, -place):z.{max(-place, 0)}f} ± {round(error, -place):.{max(-place, 0)}f}"
    return f"{value:z.{min(size - place, 11)}e} ± {error:.1e}"


def with_intervals(report: Report, intervals: Mapping[str, Any]) -> Report:
    """With a column of 95% profile intervals, each to the third digit of its length."""

    def text(low: float, high: float) -> str:
        size = max(abs(low), abs(high)) / (high - low) if 0 < high - low < math.inf else 1
        return " to ".join(f"{end:z.{3 + max(int(math.log10(size)), 0)}g}" for end in (low, high))

    rows = [[*row[:-1], text(*intervals[row[0]]) if row[0] in intervals else "", row[-1]] for row in report.rows]
    return report._replace(heads=[*report.heads[:-1], "95% interval", ""], rows=rows) if intervals else report


def of_fit(result: Any) -> Report:
    bounded = result.at_bounds
    remarks = {"fixed": result.fixed, "tied": result.tied, "undetermined": result.undetermined, "at a bound": bounded}
    columns = zip(result.names, result.parameters, np.sqrt(result.covariance.diagonal()), strict=True)
    rows = [
        [name, with_error(value, error), ", ".join(key for key in remarks if name in remarks[key])]
        for name, value, error in columns
    ]
    correlation = result.correlation
    free = [at for at, name in enumerate(result.names) if name not in result.tied]
    pairs = [(correlation[a, b], a, b) for a in free for b in free if a < b and abs(correlation[a, b]) > 0.95]
    strong = [
        f"{result.names[a]} and {result.names[b]} ({r:+.3f})" for r, a, b in sorted(pairs, key=lambda p: -abs(p[0]))
    ]
    notes = _notes(result) + [f"Strongly correlated: {', '.join(strong[:5])}."] * bool(strong) + _method(result)
    if result.held:
        held = ", ".join(f"{name} = {value:g}" for name, value in result.held.items())
        notes.append(f"Held at the model's default, since start has no value for it: {held}.")
    return Report(_outcome(result, f"Converged in {result.iterations} steps"), ["parameter", "value", ""], rows, notes)


def of_peaks(result: Any) -> Report:
    model, peaks, chosen = result.origin, result.peaks, result.chosen
    is_mixed, heads = len(set(model.shapes)) > 1, ["center", "height", "fwhm", "area"]
    extras = list(dict.fromkeys(name for peak in peaks for name in peak.extras))
    rows = []
    for number, peak in enumerate(peaks, 1):
        own = {name: with_error(value, peak.stderr[name]) for name, value in peak.extras.items()}
        cells = [with_error(getattr(peak, name), peak.stderr[name]) for name in heads]
        last = [", ".join([peak.shape, *(f"{name} {text}" for name, text in own.items())])]
        rows.append([str(number), *cells, f"{peak.area_percent:.3g}", *(last if is_mixed else own.values())])
    kind = f" {chosen['shape']}" * (bool(peaks) and not is_mixed)
    title = f"{len(peaks) or 'No'}{kind} peak{'s' * (len(peaks) != 1)}, baseline {chosen['baseline']}"
    notes = _notes(result) + [f"Noise: {chosen['noise']}."] * bool(chosen["noise"])
    if unlisted := len(model.shapes) - len(peaks):
        notes.append(f"Fitted but not listed: {unlisted} with less than {model.threshold:g}% of the area.")
    own_names = {name for shape in model.shapes for name in shape.fields[3:]}
    if bounded := [name for name in result.at_bounds if name.rstrip("0123456789") not in own_names]:
        more = f" and {len(bounded) - 8} more" * (len(bounded) > 8)
        notes.append(f"Held at a limit: {', '.join(bounded[:8])}{more}. Another baseline or shape may suit better.")
    widths = [peak.fwhm for peak in peaks]
    if peaks and not model.baseline.pieces and max(widths) > max(10 * np.median(widths), model.span / 10):
        notes.append('The broadest peaks may be background; a "smooth" baseline or a narrower range would show it.')
    return Report(
        _outcome(result, title), ["peak", *heads, "area %", *(["shape"] if is_mixed else extras)], rows, notes
    )


def of_batch(result: Any) -> Report:
    good = result.converged
    rows = [
        [name, *_range(values[good])]
        for name, values in zip(result.names, result.parameters.T, strict=True)
        if good.any()
    ]
    notes = _failures(result, np.flatnonzero(~good), "Row", "converged") + _method(result)
    return Report(f"{good.sum()} of {len(good)} fits converged", ["parameter", "median", "least", "most"], rows, notes)


def of_global(result: Any) -> Report:
    """The shared parameters with their errors; and the others so too if the sets are few, or else their range."""
    good, first = np.flatnonzero(~result.failed), result.parts[0]
    errors, rows = np.sqrt(result.covariance.diagonal(0, -2, -1)), []
    for name, values, error in zip(result.names, result.parameters.T, errors.T, strict=True) if len(good) else ():
        remark = ", ".join(["fixed"] * (name in first.fixed) + ["at a bound"] * (name in result.at_bounds))
        if name in result.shared:
            rows.append([name, "all", with_error(values[good[0]], error[good[0]]), remark])
        elif len(result) <= _MOST_SETS:
            rows += [[name, str(at), with_error(values[at], error[at]), remark * (name in first.fixed)] for at in good]
        else:
            rows.append([name, "each", "median {}, from {} to {}".format(*_range(values[good])), remark])
    notes = _notes(result) + _failures(result, np.flatnonzero(result.failed), "Set", "failed") + _method(first)
    title = _outcome(result, f"Converged in {result.iterations} steps, over {len(result)} data sets")
    return Report(title, ["parameter", "set", "value", ""], rows, notes)


def _range(values: np.ndarray) -> list[str]:
    return [f"{each:.6g}" for each in (np.median(values), values.min(), values.max())]


def _failures(result: Any, failed: np.ndarray, noun: str, flags: str) -> list[str]:
    notes = [f"{noun} {at} failed: {result[at].message}." for at in failed[:5]]
    return notes + [f"So did {len(failed) - 5} more; see result.{flags}."] * (len(failed) > 5)


def _method(result: Any) -> list[str]:
    note = "The model could not be differentiated, so the fit took difference quotients; result.obstacle says why."
    return [note] * bool(result.obstacle)


def _outcome(result: Any, success: str) -> str:
    return success if result.converged else f"Not converged: {result.message}"


def _notes(result: Any) -> list[str]:
    counts = f"{result.points} points" + f" ({result.omitted} left out)" * bool(result.omitted)
    misfit = f"reduced chi-square {result.reduced_chi_squared:.6g}"
    if result.likelihood == "poisson":
        misfit = f"Poisson deviance {result.deviance:.6g} on {result.degrees_of_freedom} degrees of freedom"
    notes = [
        f"{counts}, {result.free} free parameters",
        f"rss {result.rss:.6g}, {misfit}, R-squared {result.r_squared:.6g}, AIC {result.aic:.6g}, BIC {result.bic:.6g}",
    ]
    return notes + [f"The data cannot determine {', '.join(result.undetermined)}."] * bool(result.undetermined)


def as_text(report: Report) -> str:
    table = [report.heads, *report.rows] if report.rows else []
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return printable("\n".join([report.title, *lines, *report.notes]))


def as_html(report: Report) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = row("th", report.heads) + "".join(row("td", cells) for cells in report.rows)
    notes = "<br>".join(map(html.escape, report.notes))
    return f"<table><caption>{html.escape(report.title)}</caption>{body}</table><p>{notes}</p>"
