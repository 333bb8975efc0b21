"""`np.emath`, whose functions turn complex outside their real domains."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bibun.ops.complex_parts import complex_counterpart
from bibun.ops.functions.queries import is_known_true
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value, is_complex
from bibun.ops.registry import implements
from bibun.ops.shaping import as_dtype


def _widened(x: Any, is_outside: Callable[[Value], Value] = lambda x: x < 0) -> Value:
    x = array_operand(x)
    return x if is_complex(x) or is_known_true(~is_outside(x)) else as_dtype(x, complex_counterpart(x.dtype))


def _declare(name: str, *is_outside: Callable[[Value], Value]) -> None:
    implements(getattr(np.emath, name))(lambda x: getattr(np, name)(_widened(x, *is_outside)))


for _name in ("sqrt", "log", "log2", "log10"):
    _declare(_name)
for _name in ("arcsin", "arccos", "arctanh"):
    _declare(_name, lambda x: abs(x) > 1)
implements(np.emath.logn)(lambda n, x: np.log(_widened(x)) / np.log(_widened(n)))
implements(np.emath.power)(lambda x, p: np.power(_widened(x), array_operand(p) * 1.0))
