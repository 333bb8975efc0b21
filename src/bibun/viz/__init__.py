"""Pictures and formulas of graphs and tapes."""

from bibun.viz.drawing import Drawing, draw
from bibun.viz.formulas import Formula, formula

__all__ = ["Drawing", "Formula", "draw", "formula"]
