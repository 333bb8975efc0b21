"""How the primitives here run natively on the CPU: as a tape of other primitives, or as a loop written in IR."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.backends.cpu.libraries import LIBRARY_CALLS
from bibun.codegen import jit
from bibun.codegen.ir import INT, POINTER, WORD, Function, Module
from bibun.codegen.machine import host
from bibun.lowering.blocks import Block, Materialized, constant_view
from bibun.lowering.memory import Foreign, View, allocate, dense_strides
from bibun.lowering.program import lower_anew
from bibun.ops.primitive import ArrayType, Primitive
from bibun.ops.registry import Implementation
from bibun.tape.simplify import simplify
from bibun.tape.tape import Node, Tape
from bibun.tape.tracing import record


def _types(operands: Sequence[Materialized]) -> list[ArrayType]:
    return [ArrayType(value.shape, value.view.dtype) for value in operands]


def _has_no_kernel(types: Sequence[ArrayType]) -> bool:
    return any(not kind.size or kind.dtype.char in "egFDG" for kind in types)


def compiles(primitive: Primitive) -> Callable[[Implementation], Implementation]:
    """Declare a function that gives a primitive's results, as a list, in primitives that have kernels."""

    def register(function: Implementation) -> Implementation:
        def lower(node: Node, operands: Sequence[Materialized], block: Block) -> list[View] | None:
            if _has_no_kernel(types := _types(operands)):
                return None
            tape = simplify(record(functools.partial(function, **node.params), types)[0])
            nodes = tuple(each._replace(site=node.site) for each in tape.nodes)
            return lower_anew(Tape(nodes, tape.inputs, tape.outputs), operands, block)

        LIBRARY_CALLS[primitive] = lower
        return function

    return register


def kernel_of(primitive: Primitive, sizes: Callable[..., Sequence[int]]) -> Callable[[Implementation], Implementation]:
    """Declare the code of a primitive with one result. `sizes(*types)` gives the integers that it needs.

    The function gets the builder, the result's dtype, those integers, and a pointer to each operand and to the result.
    All are contiguous, and none is empty.
    """

    def register(define: Implementation) -> Implementation:
        @functools.cache  # It keeps the code alive, too.
        def routine(dtype: np.dtype, arrays: int, count: int) -> jit.Routine:
            code = Function(module := Module(host()), primitive.name, [(POINTER, 1)] * (arrays + 2))
            table, *pointers, status = code.parameters
            define(code, dtype, *(table.offset(at, WORD).load(WORD) for at in range(count)), *pointers)
            status.store(code.literal(0, INT))
            code.finish()
            return jit.Routine(jit.load(module), primitive.name)

        def lower(node: Node, operands: Sequence[Materialized], block: Block) -> list[View] | None:
            if _has_no_kernel([*(types := _types(operands)), node.type]):
                return None
            arrays = [value.laid_out(dense_strides(value.shape), node.site) for value in operands]
            arrays.append(allocate(node.type.shape, dtype := node.type.dtype))
            table: Any = np.array(sizes(*types), WORD)
            views, cycles = [constant_view(table), *arrays, allocate((), INT)], 4 * sum(kind.size for kind in types)
            address = routine(dtype, len(arrays), len(table)).address
            block.steps.append(Foreign(address, views, f"{primitive.name}.{dtype}", node.site, cycles))
            return arrays[-1:]

        LIBRARY_CALLS[primitive] = lower
        return define

    return register
