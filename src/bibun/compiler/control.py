"""Loops and branches that can be compiled."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bibun.tape.trees import flatten, tree_map


def scan(f: Callable[..., Any], init: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> Any:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`; return the carry and the stacked `y`."""
    count = len(flatten(xs)[0][0]) if length is None else length
    carry, ys = init, [None] * count
    for index in reversed(range(count)) if reverse else range(count):
        carry, ys[index] = f(carry, tree_map(lambda x, index=index: x[index], xs))
    return carry, tree_map(lambda *rows: np.stack(rows), *ys)


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """Replace the value by `body_fun(value)` for as long as `cond_fun(value)` is true."""
    while cond_fun(init_val):
        init_val = body_fun(init_val)
    return init_val


def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if `pred` is true, and otherwise `false_fun(*operands)`."""
    return (true_fun if pred else false_fun)(*operands)
