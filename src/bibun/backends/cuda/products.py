"""Brings a large contraction to the form that cuBLAS takes: a stack of matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bibun.lowering.blocks import Block, Materialized
from bibun.lowering.memory import Launch, View, allocate, dense_strides
from bibun.ops.contraction import contract
from bibun.ops.primitive import Shape
from bibun.tape.tape import Node, Site

_LEAST_WORK = 2**30
"""Smaller products stay fused with the work around them, and are spared a trial."""
_LEAST_SIDE = 16
_MOST_ELEMENTS = 2**28
"""The library needs its three arrays whole in memory, which a convolution's windows otherwise never are."""


class Factor(NamedTuple):
    """How a stack of matrices lies in memory. The distances count elements."""

    by_columns: bool
    between_lines: int
    between_matrices: int


class Product(NamedTuple):
    """Stands in a launch for a kernel. Its views are the two factors and the result, which is dense and in C order."""

    dtype: np.dtype
    stack: int
    rows: int
    columns: int
    depth: int
    left: Factor
    right: Factor


def large_sides(node: Node, shapes: Sequence[Shape]) -> Shape | None:
    """The stack, rows, columns and depth of a node that is worth offering to the library."""
    if node.primitive is not contract or node.type.dtype not in (np.float32, np.float64):
        return None
    left, right, _ = node.params["labels"]
    lengths = dict(zip(left + right, (*shapes[0], *shapes[1]), strict=True))
    sides = tuple(math.prod(map(lengths.__getitem__, letters)) for letters in _roles(node))
    fits = max(map(math.prod, (*shapes, node.type.shape))) <= _MOST_ELEMENTS
    return sides if fits and math.prod(sides) >= _LEAST_WORK and min(sides[1:]) >= _LEAST_SIDE else None


def add_product(node: Node, operands: Sequence[Materialized], block: Block) -> list[View] | None:
    if (sides := large_sides(node, [value.shape for value in operands])) is None:
        return None
    (stack, rows, columns, depth), labels = _roles(node), node.params["labels"]
    left, first = _matrices(operands[0].view, labels[0], (stack, rows, depth), block, node.site)
    right, second = _matrices(operands[1].view, labels[1], (stack, depth, columns), block, node.site)
    order = [*map(labels[2].index, stack + rows + columns)]
    result = allocate(node.type.shape, node.type.dtype, dense_strides(node.type.shape, order))
    product = Product(result.dtype, sides[0], sides[1], sides[2], sides[3], first, second)
    block.steps.append(Launch(product, [left, right, result], node.site))
    return [result]


def _roles(node: Node) -> tuple[str, str, str, str]:
    """The letters of the stack, the rows, the columns and the depth."""
    left, right, out = node.params["labels"]
    return (
        "".join(letter for letter in out if letter in left and letter in right),
        "".join(letter for letter in out if letter not in right),
        "".join(letter for letter in out if letter not in left),
        "".join(letter for letter in left if letter not in out),
    )


def _matrices(view: View, letters: str, roles: Sequence[str], block: Block, site: Site | None) -> tuple[View, Factor]:
    """An operand as a stack of matrices whose three axes merge the letters in `roles`. It is copied if need be."""
    stack, down, across = ([*map(letters.index, role)] for role in roles)
    count, height, width = (math.prod(view.shape[axis] for axis in axes) for axes in (stack, down, across))
    order = stack + down + across
    turned = view._replace(shape=tuple(view.shape[n] for n in order), strides=tuple(view.strides[n] for n in order))
    merged = turned.reshaped((count, height, width))
    # A graph holds the library's addresses, and only those in the arena stay the same from call to call.
    if merged is not None and view.buffer.in_arena and merged.strides[0] >= 0:
        apart, row, column = merged.strides
        if column == 1 and row >= width:
            return view, Factor(False, row, apart)
        if row == 1 and column >= height:
            return view, Factor(True, column, apart)
    by_columns = any(view.strides[axis] == 1 and view.shape[axis] > 1 for axis in down)
    copy = block.copied(view, dense_strides(view.shape, stack + across + down if by_columns else order), site)
    return copy, Factor(by_columns, height if by_columns else width, height * width)
