"""Matrices that are made of a few vectors or blocks."""

from typing import Any

import numpy as np
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view

from bibun.ops.complex_parts import conj
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value
from bibun.ops.shaping import spread_to
from bibun.scipy.rows import refuse_options, stands_for


def _vector(x: Any, function: str) -> Value:
    """Before its release 1.17, SciPy flattens what later ones take for a stack."""
    x = np.atleast_1d(array_operand(x))
    refuse_options(f"linalg.{function}", shape=x.ndim > 1 or not x.size)
    return x


@stands_for(scipy.linalg.toeplitz)
def toeplitz(c: Any, r: Any = None) -> Value:
    c = _vector(c, "toeplitz")
    r = conj(c) if r is None else _vector(r, "toeplitz")
    return sliding_window_view(np.concatenate([c[::-1], r[1:]]), len(r))[::-1].copy()


@stands_for(scipy.linalg.circulant)
def circulant(c: Any) -> Value:
    c = _vector(c, "circulant")
    return toeplitz(c, np.roll(c[::-1], 1))


@stands_for(scipy.linalg.hankel)
def hankel(c: Any, r: Any = None) -> Value:
    c = _vector(c, "hankel")
    r = np.zeros(c.shape, c.dtype) if r is None else _vector(r, "hankel")
    return sliding_window_view(np.concatenate([c, r[1:]]), len(r)).copy()


@stands_for(scipy.linalg.block_diag)
def block_diag(*arrs: Any) -> Value:
    blocks = [np.atleast_2d(array_operand(each)) for each in arrs]
    stack, width = np.broadcast_shapes(*(x.shape[:-2] for x in blocks)), sum(x.shape[-1] for x in blocks)
    rows, start = [], 0
    for block in blocks:
        margins = [(0, 0)] * (len(stack) + 1) + [(start, width - start - block.shape[-1])]
        rows.append(np.pad(spread_to(block, stack + block.shape[-2:]), margins))
        start += block.shape[-1]
    return np.concatenate(rows, -2)
