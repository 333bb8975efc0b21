"""How lines stand to one another: which are neighbours, and which could be no more than part of a neighbour."""

from collections.abc import Sequence

import numpy as np

from bibun.fitting.peaks.mixtures import Line
from bibun.fitting.peaks.shapes import SHAPES

_MOST_NEIGHBOURS = 6


def distance(one: Line, other: Line) -> float:
    return abs(one.center - other.center) / (one.width + other.width)


def unlikeness_of(one: Line, other: Line) -> float:
    return 2 * distance(one, other) + abs(np.log(one.width / other.width))


def are_alike(lines: Sequence[Line], others: Sequence[Line]) -> bool:
    """Whether they are the same peaks, whatever their shapes."""
    ordered = (sorted(each, key=lambda line: line.center) for each in (lines, others))
    return len(lines) == len(others) and all(unlikeness_of(*pair) < 1 for pair in zip(*ordered, strict=True))


def neighbours_of(lines: Sequence[Line], changed: Sequence[Line]) -> list[Line]:
    if not lines:
        return []
    (_, centers, widths), (_, places, sizes) = (
        np.array([line.outline for line in each]).T for each in (lines, changed)
    )
    centers, widths = centers[:, None], widths[:, None]
    unlikeness = (2 * np.abs(centers - places) / (widths + sizes) + np.abs(np.log(widths / sizes))).min(axis=1)
    return [lines[at] for at in np.argsort(unlikeness, kind="stable")[:_MOST_NEIGHBOURS] if unlikeness[at] < 4]


def groups_of(lines: Sequence[Line]) -> list[list[Line]]:
    """Runs of lines that overlap."""
    groups: list[list[Line]] = []
    end = -np.inf
    for line in sorted(lines, key=lambda line: line.center - 0.7 * line.width):
        if line.center - 0.7 * line.width > end:
            groups.append([])
        groups[-1].append(line)
        end = max(end, line.center + 0.7 * line.width)
    return groups


def undershoots(peak: Line, dip: Line) -> bool:
    """Whether the dip lies in a far taller peak's wings, which go negative where its phase is slightly wrong."""
    if peak.height < -15 * dip.height:
        return False
    wings = peak.shape.curve(np.array([dip.center, 2 * peak.center - dip.center]), peak.values)
    return bool(distance(peak, dip) < 2 or wings.max() > -0.02 * dip.height)


def has_twin(line: Line, lines: Sequence[Line], is_exact: bool) -> bool:
    """Whether its nearest neighbour is a line of its own kind, and both are as wide as the lines around them.

    What mends a wrong shape is seldom so like its host, and the halves of one band are narrower than whole ones.
    """
    others = sorted((other for other in lines if other is not line), key=lambda other: abs(other.center - line.center))
    host, around = others[0], [other.width for other in others[1:4] if other.width < 3 * line.width]
    is_alike = line.shape is host.shape is not SHAPES["flat_topped"] and abs(np.log(line.width / host.width)) < 0.35
    is_whole = not around or line.width + host.width > 1.55 * np.median(around)
    is_apart = distance(line, host) > (0.32 if is_exact else 0.38)
    return bool(is_alike and is_whole and is_apart and line.height / host.height > 0.1)


def is_hidden(line: Line, lines: Sequence[Line]) -> bool:
    """Whether the lines' sum shows neither a maximum nor a shoulder for it: no place of its own where it bends most."""
    near = [other for other in lines if distance(line, other) < 2]
    x = line.center + line.width * np.linspace(-0.4, 0.4, 41)
    bends = -np.diff([other.shape.curve(x, other.values) * np.sign(line.height) for other in near], 2)
    whole = bends.sum(axis=0)
    tops = 1 + np.flatnonzero((whole[1:-1] > whole[:-2]) & (whole[1:-1] >= whole[2:]))
    return not np.any(bends[:, tops].argmax(axis=0) == near.index(line))


def could_be_part(line: Line, lines: Sequence[Line], is_exact: bool = True) -> bool:
    """Whether it could be part of a neighbour: it is inside one, or small and on its flank, with no valley between."""
    for other in lines:
        if (apart := abs(line.center - other.center)) > 1.2 * (line.width + other.width):
            continue
        if other is line or abs(line.height) > abs(other.height) or abs(other.center) > 0.5 - 0.1 * other.width:
            continue
        if line.width > max(0.2, 3 * other.width):  # It is baseline, rather than the foot of a band.
            continue
        narrower, wider = sorted([line.width, other.width])
        reach = 0.8 if not is_exact else 0.65 if wider > 1.4 * narrower else 0.55
        if line.shape.name == other.shape.name == "flat_topped":  # The halves of one lie side by side.
            reach = 1.2
        is_inside = apart < reach * wider and wider < 8 * narrower and 5 * line.width > other.width
        is_small = abs(line.height) < 0.25 * abs(other.height) and 0.4 * other.width < line.width < 5 * other.width
        if is_inside or (is_small and apart < line.width + other.width):
            between = np.linspace(line.center, other.center, 9)
            both = np.abs(line.shape.curve(between, line.values) + other.shape.curve(between, other.values))
            if both.min() > 0.95 * both[0]:
                return True
    return False
