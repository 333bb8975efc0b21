"""The gradients of reading and writing a slice, at a cost that depends on the slice alone.

The primitives' own rules make a whole array each time, so a loop over an array's elements would take quadratic time.
These change one array in place instead, where the gradients are plain.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.autodiff.graph import Node
from bibun.autodiff.usage import Usage, either, of_operands
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.windows import window

Private = dict[Node | None, weakref.ref[np.ndarray]]
"""The gradients that a walk has copied for one node alone, and so may change."""


def pull_read(
    node: Node, gradient: Value, usage: Usage | None, gradients: dict[Any, Value], usages: dict, private: Private
) -> tuple[Sequence[Value], Sequence[Usage | None]]:
    """The part for the whole array, and its usage. There is none if it could be added to the walk's sum directly."""
    whole, region, passed = node.parents[0], node.params["region"], of_operands(node, gradient, usage)
    if type(gradients.get(whole)) is not np.ndarray or isinstance(gradient, Wrapper) or region.overlapping():
        return window.vjp(gradient, node.wanted, node.operands, None, region=region), passed
    gradients[whole], usages[whole] = _writable(whole, gradients[whole], private), either(usages[whole], passed[0])
    region.view(gradients[whole])[...] += gradient
    return (), ()


def pull_write(node: Node, gradient: np.ndarray, private: Private) -> list[Value]:
    """The gradients of an array and of a part that was written into it. The walk must not have yielded `gradient`."""
    if not node.wanted[0]:
        return [None, node.params["region"].view(gradient)]
    rest = _writable(node, gradient, private)
    private[node.parents[0]] = private[node]
    written = node.params["region"].view(rest)
    part = written.copy() if node.wanted[1] else None
    if not node.params["add"]:
        written[...] = 0
    return [rest, part]


def _writable(node: Node | None, gradient: np.ndarray, private: Private) -> np.ndarray:
    if node not in private or private[node]() is not gradient:
        gradient = gradient.copy()
        private[node] = weakref.ref(gradient)
    return gradient
