"""Hands a large `a.T @ a` to BLAS, which computes only one triangle of it, as NumPy does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.backends.cpu.lapack import by_reference, takes_c_ints
from bibun.codegen.cython import exported
from bibun.lowering.blocks import Block, Materialized, constant_view
from bibun.lowering.memory import Foreign, View, allocate
from bibun.lowering.program import lower_anew
from bibun.ops.contraction import contract
from bibun.ops.primitive import ArrayType, Value
from bibun.ops.shaping import transpose
from bibun.tape.tape import Node, Tape
from bibun.tape.tracing import record

_SMALLEST = 320
"""The rows of the result, and the terms of each sum, below which BLAS's threads would only be in the way."""


def is_gram(node: Node, tape: Tape) -> bool:
    if (
        node.primitive is not contract
        or node.type.dtype.char not in "fd"
        or set(map(len, node.params["labels"])) != {2}
    ):
        return False
    sources = set()
    for operand, term in zip(node.operands, node.params["labels"], strict=False):
        kept = [letter in node.params["labels"][2] for letter in term]
        if tape.nodes[operand].primitive is transpose:
            operand, kept = tape.nodes[operand].operands[0], [kept[axis] for axis in tape.nodes[operand].params["axes"]]
        sources.add((operand, *kept))
    return len(sources) == 1 and sum(kept) == 1 and min(tape.nodes[operand].type.shape) >= _SMALLEST


def call_syrk(node: Node, operands: Sequence[Materialized], block: Block) -> list[View] | None:
    """It declines the other products that have no kernel."""
    dtype, (term, _, result) = node.type.dtype, node.params["labels"]
    source, other = (value.view for value in operands)
    is_pair = other in (source, source._replace(shape=source.shape[::-1], strides=source.strides[::-1]))
    if dtype.char not in "fd" or not is_pair or min(source.shape) < _SMALLEST or not takes_c_ints():
        return None
    if not any(source.strides[axis] == 1 and source.strides[1 - axis] >= source.shape[axis] for axis in (0, 1)):
        source = block.copied(source, site=node.site)
    kept, size = int(term[1] in result), node.type.shape[0]
    mode, depth = "N" if source.strides[kept] == 1 else "T", source.shape[1 - kept]
    one, zero = (constant_view(np.array(number, dtype)) for number in (1, 0))
    half, name = allocate(node.type.shape, dtype), {"f": "ssyrk", "d": "dsyrk"}[dtype.char]
    arguments: list[Any] = [
        "U",
        mode,
        size,
        depth,
        one,
        source,
        max(source.strides),
        zero,
        half,
        size,
        allocate((), np.dtype(np.intc)),
    ]
    (address,) = exported("scipy.linalg.cython_blas", name).values()
    block.steps.append(Foreign(address, list(map(by_reference, arguments)), name, node.site, size**2 * depth // 16))
    return lower_anew(record(_mirrored, [ArrayType(half.shape, dtype)])[0], [Materialized(half, block)], block)


def _mirrored(lower: Value) -> list[Value]:
    places = lower.adopt(np.arange(lower.shape[0], dtype=np.int32))
    return [np.where(places[:, None] >= places, lower, lower.T)]
