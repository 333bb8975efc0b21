"""Choosing between values, element by element."""

from typing import Any

import numpy as np

from bibun.ops import elementwise
from bibun.ops.operands import operand
from bibun.ops.primitive import Value
from bibun.ops.registry import implements


@implements(np.where)
def where(condition: Any, x: Any, y: Any) -> Value:
    return elementwise.where(operand(condition), operand(x), operand(y))
