"""Turns measurements into tables and a chart."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases import Measurement
from benchmarks.suites import Comparison, Suite

Rounds = dict[str, dict[str, list[Measurement | str]]]
"""For each case and each contender, every round's measurement or the reason that there is none."""

_UNITS = {"µs": 1e6, "ms": 1e3, "MB": 1e-6}
# Rounding differs between frameworks, and Adam magnifies it where a gradient is nearly zero.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Row:
    case: str
    values: dict[str, float | None]
    """Each contender's best round, or None if it failed."""
    ratios: dict[str, float]


@dataclass(frozen=True)
class Table:
    title: str
    unit: str
    rows: list[Row]
    means: dict[str, float]


def _best(rounds: list[Measurement | str], unit: str) -> float | None:
    return None if any(isinstance(each, str) for each in rounds) else min(each.value for each in rounds) * _UNITS[unit]


def tabulate(suite: Suite, comparison: Comparison, rounds: Rounds) -> Table:
    rows = []
    for case, results in rounds.items():
        names = [name for name in comparison.ours + comparison.peers if name in results]
        values = {name: _best(results[name], suite.unit) for name in names}
        peer = min(filter(None, map(values.get, comparison.peers)), default=None)
        ratios = {name: peer / values[name] for name in comparison.ours if peer and values.get(name)}
        rows.append(Row(case, values, ratios))
    # A mean that left out a failed case would flatter.
    complete = [name for name in comparison.ours if len(rows) > 1 and all(name in row.ratios for row in rows)]
    means = {name: statistics.geometric_mean(row.ratios[name] for row in rows) for name in complete}
    return Table(comparison.title, suite.unit, rows, means)


def failures(rounds: Rounds) -> list[tuple[str, str, str]]:
    """The case, the contender and the reason, for each that could not run."""
    found = [(case, name, each) for case, results in rounds.items() for name in results for each in results[name]]
    return list(dict.fromkeys(each for each in found if isinstance(each[2], str)))


def disagreements(rounds: Rounds) -> list[str]:
    """A line for each contender whose losses or results are not those of the last, which is a peer if one ran."""
    lines = []
    for case, results in rounds.items():
        found = [(name, each.checks) for name in results for each in results[name] if not isinstance(each, str)]
        for name, checks in found:
            other, expected = found[-1]
            if len(checks) != len(expected) or not all(
                math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=1e-7) for a, b in zip(checks, expected, strict=True)
            ):
                lines.append(f"{case}: {name} gives {checks}, but {other} gives {expected}.")
    return list(dict.fromkeys(lines))


def markdown(table: Table) -> str:
    names = list(table.rows[0].values)
    compared = [name for name in names if any(name in row.ratios for row in table.rows)]

    def line(case: str, values: list[str], ratios: dict[str, float]) -> list[str]:
        return [case, *values, *(f"{ratios[name]:.2f}×" if name in ratios else "" for name in compared)]

    lines = [["", *names, *(f"Ratio, {name}" for name in compared)]]
    lines.append(["---", *["--:"] * (len(lines[0]) - 1)])
    for row in table.rows:
        values = ["fails" if x is None else f"{x:.0f}" if x >= 100 else f"{x:.3g}" for x in row.values.values()]
        lines.append(line(row.case, values, row.ratios))
    if table.means:
        lines.append(line("Geometric mean", [""] * len(names), table.means))
    return "\n".join([f"### {table.title} ({table.unit})", "", *("| " + " | ".join(cells) + " |" for cells in lines)])


def chart(tables: list[Table], path: Path) -> None:
    """A panel for each table, with a bar for each ratio."""
    from matplotlib.figure import Figure

    heights = [0.9 + 0.3 * len(table.rows) for table in tables]
    figure = Figure(figsize=(8, sum(heights)), layout="constrained")
    for table, axes in zip(
        tables, figure.subplots(len(tables), height_ratios=heights, squeeze=False).flat, strict=True
    ):
        names = list(dict.fromkeys(name for row in table.rows for name in row.ratios))
        for index, name in enumerate(names):
            thickness = 0.8 / len(names)
            places = [place - 0.4 + (index + 0.5) * thickness for place in range(len(table.rows))]
            bars = axes.barh(places, [row.ratios.get(name, math.nan) for row in table.rows], thickness, label=name)
            axes.bar_label(bars, fmt="%.2f×", padding=2, fontsize=7)
        axes.axvline(1, color="grey", linestyle=":", label="best peer")
        axes.set_yticks(range(len(table.rows)), [row.case for row in table.rows])
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_title(table.title, loc="left")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)
