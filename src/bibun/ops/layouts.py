"""Gives a function's result the order in memory that NumPy's has, which decides whether a reshape of it is a view."""

from collections.abc import Callable

import numpy as np

from bibun.ops.primitive import Value
from bibun.ops.sizes import with_numbers
from bibun.ops.views import Mutable, copy_like, memory_of

Rule = Callable[..., np.ndarray]
"""From stand-ins for the operands' memory, an array whose axes lie as those of NumPy's result do."""


def laid_out_by(result: Value, rule: Rule, *operands: Value) -> Value:
    """The result, copied only if it does not lie as the rule says. Compiled code makes no copy either way."""
    if not isinstance(result, Mutable) or sum(n > 1 for n in result.shape) < 2 or not all(np.size(x) for x in operands):
        return result
    model = np.zeros_like(rule(*map(memory_of, operands)), bool, shape=with_numbers(result.shape))
    ours = np.empty_like(memory_of(result), bool)
    return result if model.squeeze().strides == ours.squeeze().strides else copy_like(result, model)


def corner(memory: np.ndarray) -> np.ndarray:
    """Two elements along each axis show the order as well as all do."""
    return memory[(slice(2),) * memory.ndim] if memory.ndim else memory


def on_corners(function: Rule) -> Rule:
    """The rule that asks NumPy's own function."""

    def rule(*memories: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return function(*map(corner, memories))

    return rule


def by_rows() -> np.ndarray:
    return np.empty(())


def alike(memory: np.ndarray) -> np.ndarray:
    return memory


def by_columns_or_rows(memory: np.ndarray) -> np.ndarray:
    """Column-major if the operand is that and has no gaps."""
    return memory if memory.flags.fnc else by_rows()
