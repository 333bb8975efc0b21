"""Lengths that are known only at run time, and loops over them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.assumptions import Unequal
from bibun.capture.flow.iterators import smaller
from bibun.control import tapes
from bibun.control.scan import Loop
from bibun.control.while_loops import while_loop
from bibun.ops.gathering import INDEX, require
from bibun.ops.primitive import ArrayType, Value, type_of
from bibun.ops.shaping import as_dtype
from bibun.tape.intervals import difference, interval_of, narrow
from bibun.tape.tracing import record

Index = tuple[Any, ...]


class Extent(NamedTuple):
    value: Value
    bound: int


Length = int | Extent


def length_of(value: Value, bound: int) -> Length:
    low, high = interval_of(value)
    return low if low == high else Extent(value, max(min(bound, high), 0))


def value_of(length: Length) -> Value:
    return length.value if isinstance(length, Extent) else length


def bound_of(length: Length) -> int:
    return length.bound if isinstance(length, Extent) else length


def common(a: Length, b: Length, error: type[Exception] = Unequal) -> Length:
    """The length of two axes that must agree. It is the smaller, so no loop strays even if the check comes later."""
    problem = "two arrays have different lengths along an axis on which they must agree"
    if not isinstance(a, Extent) and not isinstance(b, Extent):
        if a != b:
            raise (ValueError if error is Unequal else error)(f"{problem}: {a} and {b}.")
        return a
    bound = min(bound_of(a), bound_of(b))
    if difference(value_of(a), value_of(b)) == 0:
        return Extent(value_of(a if isinstance(a, Extent) else b), bound)
    require(
        value_of(a) == value_of(b), f"{problem}. A length that is computed is not broadcast, even if it is 1.", error
    )
    return Extent(smaller(value_of(a), value_of(b)), bound)


def broadcast(shapes: Sequence[Sequence[Length]]) -> tuple[Length, ...]:
    found: list[Length] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(found) - len(shape)):
            if not is_one(length):
                found[axis] = length if is_one(found[axis]) else common(found[axis], length)
    return tuple(found)


def is_one(length: Length) -> bool:
    return type(length) is int and length == 1


def fold(
    shape: Sequence[Length], step: Callable[..., Sequence[Value]], carries: Sequence[Value], at: Index = ()
) -> list:
    """Apply `step(index, *carries)` for each index of the shape, row by row."""
    if not shape or not bound_of(shape[0]):
        return list(carries if shape else step(at, *carries))
    if is_one(shape[0]):
        return fold(shape[1:], step, carries, (*at, 0))

    def body(counter: Any, *values: Value) -> list[Value]:
        counter.weak = counter.scalar = True
        narrow(counter, 0, bound_of(shape[0]) - 1)
        results = fold(shape[1:], step, values[: len(carries)], (*at, counter))
        return [counter + 1, *(as_dtype(x, kind.dtype) for x, kind in zip(results, types, strict=True))]

    types, count = [type_of(x)._replace(weak=False) for x in carries], ArrayType((), INDEX)
    tape, captured = record(body, [count, *types, count])
    starts, constants = [np.int64(0), *carries], [as_dtype(value_of(shape[0]), INDEX), *captured]
    if not isinstance(shape[0], Extent):
        return Loop(tapes.tidied(tape), starts, [], constants, shape[0], False).run()[1:]
    test = tapes.retrace(lambda *values: [values[0] < values[len(starts)]], tape.input_types)
    return list(while_loop(*starts, *constants, test=test, body=tapes.tidied(tape), carried=len(starts))[1:])
