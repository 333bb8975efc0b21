"""Loops and branches: as plain Python when run eagerly, and one primitive each when a tape is being recorded."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.capture.bodies import Job, Unsettled, record_body
from bibun.capture.forms import STEPS, fit, joined, numeric
from bibun.capture.origins import native
from bibun.control import branches, while_loops
from bibun.control.scan import Loop
from bibun.control.tapes import retrace
from bibun.control.unrolled import unstack
from bibun.ops.calling import call_user
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value, Wrapper, snapshot, type_of
from bibun.ops.recording import running_trace
from bibun.ops.shaping import as_dtype, as_shape
from bibun.ops.slopes import common_dtype
from bibun.ops.views import as_scalar
from bibun.tape.tracing import refuse
from bibun.trees import Structure, flatten, flatten_like, paths, tree_map, unflatten

_MOST_STEPS = 2**40
"""Far from where a count of steps or of their cycles overflows."""


class _Shape:
    """The structure that some values must keep, which is that of the first of them."""

    def __init__(self, owner: str, name: str) -> None:
        self.owner, self.name = owner, name
        self.structure: Structure | None = None

    def leaves(self, tree: Any) -> list[Value]:
        described = f"{self.owner}'s {self.name}"
        if self.structure is None:
            found, self.structure = flatten(tree)
        else:
            found = flatten_like(self.structure, tree, described)
        return numeric(found, described)

    def tree(self, leaves: Sequence[Value]) -> Any:
        assert self.structure is not None
        return unflatten(self.structure, leaves)

    def path(self, position: int) -> str:
        assert self.structure is not None
        return paths(self.structure, self.name)[position]

    def advance(self, earlier: Sequence[Value], tree: Any) -> list[Value]:
        """The next carries of a Python loop, checked and copied as a recorded loop's are."""
        later = self.leaves(tree)
        for at, (old, new) in enumerate(zip(map(type_of, earlier), map(type_of, later), strict=True)):
            if old != new:
                later[at] = fit(later[at], joined(old, new, f"{self.owner}'s {self.path(at)}", STEPS))
        return list(map(snapshot, later))


@native
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along axis 0 of `xs`. Return the last carry, and the `y`s stacked.

    The carry, `xs` and `y` may be nested tuples, lists and dicts, or None. Without `xs`, give `length`. `reverse` runs
    from the last `x` to the first, and each `y` stays at its `x`'s position. `unroll` is JAX's hint, and is ignored.
    """
    carry, row, output = _Shape("scan", "carry"), _Shape("scan", "xs"), _Shape("scan", "y")
    carries, arrays = carry.leaves(init), list(map(array_operand, row.leaves(xs)))
    count = _length(arrays, length)

    def step(carries: Sequence[Value], slices: Sequence[Value]) -> tuple[Any, list[Value]]:
        pair = call_user(f, carry.tree(carries), row.tree(slices))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"scan's function must return (carry, y), but returned {flatten(pair)[1]}; y may be None.")
        return pair[0], list(map(snapshot, output.leaves(pair[1])))

    size = len(carries)

    def call(operands: Sequence[Any], arguments: list[Value]) -> list[Value]:
        tree, y = step(arguments[:size], arguments[size:])
        return [*carry.leaves(tree), *y]

    def name(at: int) -> str:
        return carry.path(at) if at < size else output.path(at - size)

    if running_trace() is None and count:
        rows = [unstack(x) for x in arrays]
        carries, ys = list(map(snapshot, carries)), list[list[Value]]()
        for index in reversed(range(count)) if reverse else range(count):
            tree, y = step(carries, [each[index] for each in rows])
            carries = carry.advance(carries, tree)
            for each in () if ys else y:
                np.empty((count, *np.shape(each)), type_of(each).dtype)  # If it cannot fit, say so now.
            ys.append(y)
        stacks = [_stack(column, reverse, output, at) for at, column in enumerate(zip(*ys, strict=True))]
        return carry.tree(carries), output.tree(stacks)

    def loop(carries: Sequence[Value], arrays: Sequence[Value], count: int) -> list[Value]:
        recording = record_body(Job("scan", [call], name, carries, arrays, steps=count))
        operands = (recording.carries, recording.arrays, recording.constants)
        return recording.finish(Loop(recording.tapes[0], *operands, count, bool(reverse)).run(), ran=count > 0)

    try:
        results = loop(carries, arrays, count)
    except Unsettled:
        if not count:
            raise
        # A first step on its own makes the lazy state, such as an optimizer's moments, that the others then carry.
        first, rest = (-1, slice(-1)) if reverse else (0, slice(1, None))
        arrays = list(map(snapshot, arrays))
        tree, y = step(list(map(snapshot, carries)), [x[first] for x in arrays])
        results = loop(carry.advance(carries, tree), [x[rest] for x in arrays], count - 1)
        for at, head in enumerate(y, size):
            parts = [as_dtype(head, results[at].dtype)[None], results[at]]
            results[at] = np.concatenate(parts[::-1] if reverse else parts)
    return carry.tree(results[:size]), output.tree(results[size:])


@native
def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """Replace the value by `body_fun(value)` for as long as `cond_fun(value)` is true, and return it."""
    carry = _Shape("while_loop", "value")
    carries = list(map(snapshot, carry.leaves(init_val)))

    def test(carries: Sequence[Value]) -> Value:
        return _truth(call_user(cond_fun, carry.tree(list(map(snapshot, carries)))), "while_loop's condition")

    going = test(carries)
    while running_trace() is None and not isinstance(going, Wrapper):
        if not going:
            return carry.tree(carries)
        carries = carry.advance(carries, call_user(body_fun, carry.tree(carries)))
        going = test(carries)

    # The condition is carried too, so that only the body can write state.
    def call(operands: Sequence[Any], arguments: list[Value]) -> list[Value]:
        later = carry.advance(arguments[:-1], call_user(body_fun, carry.tree(arguments[:-1])))
        return [*later, test(later)]

    def name(at: int) -> str:
        return carry.path(at) if at < len(carries) else "condition"

    try:
        recording = record_body(Job("while_loop", [call], name, [*carries, going]))
    except Unsettled as error:
        if not error.is_grad:
            raise
        if not isinstance(going, Wrapper) and not going:
            return carry.tree(carries)
        # Whether a gradient is None is settled while tracing, so the step that changes that has to be taken.
        require(going, f"{error} As it is, the compiled loop must take a step, but its condition is false at once.")
        first = call((), [*carries, going])
        recording = record_body(Job("while_loop", [call], name, first))
    (body,) = recording.tapes
    goes_on = retrace(lambda *values: [values[len(carries)]], body.input_types)
    operands = (*recording.carries, *recording.constants)
    results = while_loops.while_loop(*operands, test=goes_on, body=body, carried=len(recording.carries))
    return carry.tree(recording.finish(results)[:-1])


@native
def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if `pred` is true, and otherwise `false_fun(*operands)`.

    Where `pred` is traced or differs across a `vmap`, both must return the same structure, shapes and dtypes.
    """
    chosen = _truth(pred, "cond's predicate")
    if not isinstance(chosen, Wrapper):
        # A recorded branch cannot hand on an array itself, so this one gives copies too.
        result = call_user(true_fun if chosen else false_fun, *operands)
        return tree_map(lambda x: as_scalar(snapshot(x)), result)
    output = _Shape("cond", "result")

    def branch(function: Callable[..., Any]) -> Callable[[Sequence[Any], list[Value]], list[Value]]:
        def call(operands: Sequence[Any], arguments: list[Value]) -> list[Value]:
            trace, (leaves, structure) = running_trace(), flatten(operands)
            # Work on a Variable alone would otherwise be done outside the branch.
            lifted = {id(x): trace.lift(x) for x in leaves if isinstance(x, Variable) and x.level < trace.level}
            given = unflatten(structure, [lifted.get(id(x), x) for x in leaves]) if lifted else operands
            indices = [x.index for x in lifted.values()]
            results = output.leaves(call_user(function, *given))
            if indices != [x.index for x in lifted.values()]:
                refuse(
                    "inside a transform, cond cannot write into a Variable from outside it.", "Return the new value."
                )
            return results

        return call

    recording = record_body(Job("cond", [branch(true_fun), branch(false_fun)], output.path, operands=operands))
    when_true, when_false = recording.tapes
    results = branches.cond(
        chosen, *recording.carries, *recording.constants, when_true=when_true, when_false=when_false
    )
    # Otherwise the branch that is taken could decide whether a later `+=` reaches the result's aliases.
    return output.tree(list(map(as_scalar, recording.finish(results, looped=False))))


def _length(arrays: Sequence[Value], length: int | None) -> int:
    if any(not x.shape for x in arrays):
        raise ValueError("scan runs along axis 0 of each array in xs, but one is a scalar; for a list, use np.array.")
    lengths = {x.shape[0] for x in arrays} | (set() if length is None else {operator.index(length)})
    if len(lengths) != 1 or min(lengths) < 0:
        raise ValueError(
            f"scan needs one number of steps, but xs has lengths {[x.shape[0] for x in arrays]} and length is {length}."
        )
    if max(lengths) > _MOST_STEPS:
        raise ValueError(f"scan takes at most {_MOST_STEPS:,} steps, but length is {length}; use while_loop.")
    return lengths.pop()


def _stack(column: Sequence[Value], reverse: bool, output: _Shape, position: int) -> Value:
    kinds = list(dict.fromkeys(map(type_of, column)))
    if len({kind.shape for kind in kinds}) > 1:
        raise TypeError(f"scan cannot stack {output.path(position)}, which is {' and '.join(map(str, kinds))} in turn.")
    # The first step may have had a Python number for a carry, whose dtype the others do not follow.
    dtype = common_dtype(*{*map(type_of, column[1:] or column)})
    if not np.can_cast(kinds[0].dtype, dtype, "same_kind") and not kinds[0].weak:
        dtype = common_dtype(*kinds)
    return np.stack([as_dtype(y, dtype) for y in (column[::-1] if reverse else column)])


def _truth(x: Any, name: str) -> Value:
    """A bool scalar. It is a wrapper only if it is traced or batched."""
    if type(x) in (bool, np.bool_):
        return np.bool_(x)
    if not isinstance(x, Wrapper | np.ndarray | np.generic | int | float) or type_of(x).size != 1:
        found = f"has shape {x.shape}" if hasattr(x, "shape") else f"is a {type(x).__name__}"
        raise TypeError(f"{name} must be one truth value, but {found}; use np.any or np.all, or np.where for arrays.")
    return stop_gradient(as_shape(as_dtype(array_operand(x) != 0, np.dtype(bool)), ()))
