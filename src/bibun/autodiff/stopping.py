"""`stop_gradient`, as users call it."""

from typing import Any

from bibun.autodiff.variable import Variable
from bibun.ops import elementwise
from bibun.ops.operands import resolved
from bibun.ops.primitive import Wrapper, snapshot
from bibun.ops.views import as_array, as_scalar
from bibun.trees import tree_map


def stop_gradient(x: Any) -> Any:
    """A copy through which no derivative of any order passes, in either mode.

    `x` is an array, a number, a `Variable` or a tree of them. A `Variable` gives a constant one, as `detach` does.
    """
    return tree_map(_stopped, x)


def _stopped(leaf: Any) -> Any:
    leaf = resolved(leaf)
    if not isinstance(leaf, Wrapper) or leaf.weak:  # A weak value stands for a Python number, which has no derivative.
        return snapshot(leaf)
    if isinstance(leaf, Variable) and not leaf._in_transform:
        return leaf.detach()
    stopped = elementwise.stop_gradient(leaf)
    return as_scalar(stopped) if leaf.is_scalar else as_array(stopped)
