"""Turns a tape whose shapes hold sizes into one with fixed shapes: for one set of lengths, or for all up to bounds.

In the second kind each array is padded at the end of its axes, and the lengths are the last inputs. The padding holds
arbitrary values. So most primitives stay as they are, and only those that combine or move elements have to mask it.
"""

from bibun.control.padding import combining, loops, moving  # noqa: F401 - they register their rules.
from bibun.control.padding.checks import OutOfBounds
from bibun.control.padding.replay import LENGTH, all_nodes, padded, specialized

__all__ = ["LENGTH", "OutOfBounds", "all_nodes", "padded", "specialized"]
