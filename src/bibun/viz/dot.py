"""Writes a diagram in the DOT language, and has Graphviz lay it out."""

import html
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from bibun.viz.diagram import FILLS, Box, Diagram

_INK, _GREY, _VALUE, _GRADIENT = "#1b1b1b", "#666666", "#0b57a4", "#b3261e"
_UNLIT, _FORWARD, _BACKWARD = "#ffffff", "#cfe4fb", "#fbd5cf"
# Graphviz gives an arrow a node of its own in each row that it crosses, and its time grows faster than their count.
_MOST_BOXES, _MOST_CROSSED, _MOST_CROSSED_TIDILY = 5000, 50_000, 3000

Arrows = Sequence[tuple[Any, ...]]
"""Each begins with the numbers of its source and its target. They are in the order of computation."""


class Moment(NamedTuple):
    """A moment of an animation. Only colours depend on it, so that every frame has the same layout."""

    forward: int
    """Boxes before this one have their values."""
    backward: int
    """Boxes from this one on have their gradients, if they get any."""


class GraphvizMissing(RuntimeError):
    pass


def to_dot(diagram: Diagram, moment: Moment | None = None) -> str:
    boxes = diagram.boxes
    forward, backward = moment or Moment(len(boxes), 0)
    returned = [place >= backward and bool(box.gradient) for place, box in enumerate(boxes)]
    hurried = ", nslimit=1" * needs_haste(diagram.arrows)
    lines = [
        "digraph {",
        f"  graph [ranksep=0.3, nodesep=0.25, pad=0.1{hurried}]",
        f'  node [shape=box, style="rounded,filled", color="{_GREY}", fontname="Helvetica", fontsize=11, height=0.3]',
        f'  edge [color="{_GREY}", fontcolor="{_GREY}", fontname="Helvetica", fontsize=8, arrowsize=0.7, dir=both, '
        "arrowtail=none]",
    ]
    for place, box in enumerate(boxes):
        lit = _BACKWARD if returned[place] else _FORWARD if place < forward else _UNLIT
        fill = lit if moment else FILLS[box.role]
        label = _label(box, _VALUE if place < forward else fill, _GRADIENT if returned[place] else fill)
        style = ', style="rounded,filled,dashed"' * (box.role == "cut")
        lines.append(f'  n{place} [id="n{place}", label=<{label}>, fillcolor="{fill}", width=0.4{style}]')
    for index, (source, target, label) in enumerate(diagram.arrows):
        colour = _GRADIENT if returned[source] and returned[target] else _VALUE if target < forward else "#bbbbbb"
        extra = f', label=" {label}"' * bool(label) + f', color="{colour}"' * bool(moment)
        lines.append(f'  n{source} -> n{target} [id="e{index}"{extra}]')
    return "\n".join([*lines, "}", ""])


def _label(box: Box, value_colour: str, gradient_colour: str) -> str:
    rows = [(box.title, _INK, 11), *((detail, _GREY, 9) for detail in box.details)]
    rows += [(box.value, value_colour, 10), (box.gradient, gradient_colour, 10)]
    cells = [
        f'<tr><td><font color="{colour}" point-size="{size}">{_escape(text)}</font></td></tr>'
        for text, colour, size in rows
        if text
    ]
    return f'<table border="0" cellspacing="0" cellpadding="0">{"".join(cells)}</table>'


def _escape(text: str) -> str:
    # Even in an HTML label, Graphviz expands a backslash before N, G or E, and loses a "]" that stands alone.
    return "&#93;" if text == "]" else html.escape(text).replace("\\", "\\\\")


def _rows_crossed(arrows: Arrows) -> int:
    """By all the arrows together, if each box stands as near to the result as it can."""
    heights: Counter[int] = Counter()
    for source, target, *_ in reversed(arrows):
        heights[source] = max(heights[source], heights[target] + 1)
    return sum(heights[source] - heights[target] for source, target, *_ in arrows)


def needs_haste(arrows: Arrows) -> bool:
    """Whether Graphviz should stop early in placing the boxes, which its setting nslimit=1 does."""
    return _rows_crossed(arrows) > _MOST_CROSSED_TIDILY


def check_size(boxes: int, arrows: Arrows, remedy: str) -> None:
    if (crossed := _rows_crossed(arrows)) > _MOST_CROSSED or boxes > _MOST_BOXES:
        raise ValueError(
            f"an image can have {_MOST_BOXES:,} boxes, with arrows that cross {_MOST_CROSSED:,} rows in all, but this "
            f"has {boxes:,} and {crossed:,}. {remedy}"
        )


def render(diagram: Diagram, form: str, moment: Moment | None = None) -> bytes:
    check_size(len(diagram.boxes), diagram.arrows, "Lower max_nodes, or write a .dot or .mmd file.")
    return run_graphviz(to_dot(diagram, moment), form)


def run_graphviz(source: str, form: str) -> bytes:
    import graphviz

    try:
        return graphviz.pipe("dot", form, source.encode(), quiet=True)
    except graphviz.ExecutableNotFound:
        raise GraphvizMissing(
            "drawing an image needs Graphviz's program dot, which is not on the PATH. Install it with "
            "`apt install graphviz`, `brew install graphviz`, `conda install graphviz` or `winget install graphviz`; "
            "or write a .dot or .mmd file, which needs no program."
        ) from None
