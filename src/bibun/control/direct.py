"""Loops and branches for bibun's own algorithms, whose bodies are pure functions of trees of arrays.

A body is traced once, with none of the passes that look for users' state. A trace must be running.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from bibun.control import branches, tapes, while_loops
from bibun.control.scan import Loop
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice
from bibun.ops.primitive import ArrayType, Value, Wrapper, type_of
from bibun.ops.recording import running_trace
from bibun.ops.shaping import as_dtype, spread_to
from bibun.ops.windows import Region, Walk
from bibun.tape.tape import Tape
from bibun.tape.tracing import tracing
from bibun.trees import flatten, unflatten

State = TypeVar("State")


def repeat_while(test: Callable[[State], Value], step: Callable[[State], State], start: State) -> State:
    """`state = step(state)` for as long as `test(state)`."""
    carries, structure = _leaves(start)
    types = list(map(type_of, carries))
    (goes_on, body), constants = _record(
        [
            lambda *xs: [test(unflatten(structure, xs))],
            lambda *xs: _fitted(flatten(step(unflatten(structure, xs)))[0], types),
        ],
        types,
    )
    return unflatten(
        structure, while_loops.while_loop(*carries, *constants, test=goes_on, body=body, carried=len(types))
    )


def repeat(count: Value, step: Callable[[Value, State], State], start: State) -> State:
    """`state = step(i, state)` for each `i` below `count`."""
    return repeat_while(lambda x: x[0] < count, lambda x: (x[0] + 1, step(*x)), (0, start))[1]


def sweep(step: Callable[[State, Any], tuple[State, Any]], start: State, rows: Any, *, reverse: bool = False) -> Any:
    """What `state, result = step(state, row)` gives for each row of a tree of arrays, stacked."""
    (carries, structure), (arrays, outline), shown = _leaves(start), _leaves(rows), list[Any]()
    types, count = list(map(type_of, carries)), len(carries)

    def flat(*xs: Value) -> list[Value]:
        state, result = step(unflatten(structure, xs[:count]), unflatten(outline, xs[count:]))
        shown.extend(flatten(result))
        return [*_fitted(flatten(state)[0], types), *shown[0]]

    (body,), constants = _record([flat], [*types, *(ArrayType(x.shape[1:], x.dtype) for x in arrays)])
    return unflatten(shown[1], Loop(body, carries, arrays, constants, len(arrays[0]), reverse).run()[count:])


def when(condition: Value, change: Callable[[State], State], state: State) -> State:
    """`change(state)` if the condition holds, and otherwise the state as it is."""
    if not isinstance(condition, Wrapper):
        return change(state) if condition else state
    values, structure = _leaves(state)
    types = list(map(type_of, values))
    (changed, kept), constants = _record(
        [lambda *xs: _fitted(flatten(change(unflatten(structure, xs)))[0], types), lambda *xs: xs], types
    )
    return unflatten(structure, branches.cond(condition, *values, *constants, when_true=changed, when_false=kept))


def select(condition: Value, a: State, b: State) -> State:
    """`np.where`, for trees."""
    (first, structure), second = flatten(a), flatten(b)[0]
    return unflatten(structure, [np.where(condition, x, y) for x, y in zip(first, second, strict=True)])


def row(array: Value, index: Value) -> Value:
    """`array[index]`, for an index that is known to be in range."""
    if type(index) is int:
        return array[index]
    return dynamic_slice(array, index, region=_first_row(array), axes=(0,))


def with_row(array: Value, index: Value, value: Value) -> Value:
    """The array after `array[index] = value`, for an index that is known to be in range."""
    (part,) = _fitted([value], [ArrayType(array.shape[1:], array.dtype)])
    return dynamic_update_slice(array, part, index, region=_first_row(array), axes=(0,), add=False)


def _first_row(array: Value) -> Region:
    return Region((0,) * array.ndim, tuple(Walk(axis, 1, n) for axis, n in enumerate(array.shape) if axis))


def _leaves(tree: Any) -> tuple[list[Value], Any]:
    leaves, structure = flatten(tree)
    return [as_dtype(x, x.dtype) if isinstance(x, Wrapper) else np.asarray(x) for x in leaves], structure


def _fitted(values: Sequence[Value], types: Sequence[ArrayType]) -> list[Value]:
    pairs = zip(_leaves(list(values))[0], types, strict=True)
    return [spread_to(as_dtype(x, kind.dtype), kind.shape) for x, kind in pairs]


def _record(
    functions: Sequence[Callable[..., Sequence[Value]]], types: Sequence[ArrayType]
) -> tuple[list[Tape], list[Value]]:
    """A tape for each function. All take the arguments, and then all that any of them captured."""
    assert running_trace() is not None
    with tracing() as trace:
        arguments, ends, starts = list(map(trace.argument, types)), [], []
        for function in functions:
            starts.append(len(trace.nodes))
            ends.append([trace.index_of(y) for y in function(*(x.snapshot() for x in arguments))])
        whole = trace.finish([])
    spans = map(range, starts, [*starts[1:], len(whole.nodes)])
    effects = [[index for index in tapes.effects(whole) if index in span] for span in spans]
    found = [tapes.tidied(tapes.section(whole, whole.inputs, *each)) for each in zip(ends, effects, strict=True)]
    return found, trace.captured
