"""How the primitives here run natively on the CPU: as a tape of other primitives, or as a loop written in IR."""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from bibun.backends.cpu.libraries import LIBRARY_CALLS
from bibun.codegen import jit
from bibun.codegen.ir import INT, POINTER, WORD, Function, Module
from bibun.codegen.machine import host
from bibun.lowering.blocks import Block, Materialized, constant_view
from bibun.lowering.memory import Branch, Callback, Foreign, View, allocate, dense_strides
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


def kernel_of(
    primitive: Primitive, sizes: Callable[..., Sequence[int]], problem: str | None = None
) -> Callable[[Implementation], Implementation]:
    """Declare the code of a primitive with one result. `sizes(*types, **params)` gives the integers that it needs.

    The function gets the builder, the arrays' dtypes, those integers, and a pointer to each array: the operands and
    then the result. All are contiguous, and none is empty. If it can have a `problem`, it returns whether it has.
    """

    def register(define: Implementation) -> Implementation:
        @functools.cache  # It keeps the code alive, too.
        def routine(dtypes: tuple[np.dtype, ...], count: int) -> jit.Routine:
            code = Function(module := Module(host()), primitive.name, [(POINTER, 1)] * (len(dtypes) + 2))
            table, *pointers, status = code.parameters
            has_failed = define(code, dtypes, *(table.offset(at, WORD).load(WORD) for at in range(count)), *pointers)
            status.store(has_failed.astype(INT) if problem else code.literal(0, INT))
            code.finish()
            return jit.Routine(jit.load(module), primitive.name)

        def lower(node: Node, operands: Sequence[Materialized], block: Block) -> list[View] | None:
            def fail() -> NoReturn:
                raise ValueError(f"{problem} ({node.site})")

            if _has_no_kernel([*(types := _types(operands)), node.type]):
                return None
            arrays = [value.laid_out(dense_strides(value.shape), node.site) for value in operands]
            arrays.append(allocate(node.type.shape, node.type.dtype))
            table, status = np.array(sizes(*types, **node.params), WORD), allocate((), INT)
            dtypes, cycles = tuple(view.dtype for view in arrays), 4 * sum(kind.size for kind in types)
            name, views = ".".join([primitive.name, *map(str, dtypes)]), [constant_view(table), *arrays, status]
            block.steps.append(Foreign(routine(dtypes, len(table)).address, views, name, node.site, cycles))
            if problem:
                block.steps.append(Branch(status, [Callback(fail, [], 0, name, node.site, only_raises=True)]))
            return arrays[-1:]

        LIBRARY_CALLS[primitive] = lower
        return define

    return register
