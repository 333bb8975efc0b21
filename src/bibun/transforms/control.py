"""Loops and branches: as plain Python when run eagerly, and one primitive each when a tape is being recorded."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.capture.forms import STEPS, Unsettled, fit, joined, numeric
from bibun.capture.origins import native
from bibun.control import branches, while_loops
from bibun.control.scan import Loop
from bibun.control.tapes import retrace
from bibun.control.unrolled import unstack
from bibun.ops.calling import call_user
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import require
from bibun.ops.modes import Setting, mode
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value, Wrapper, snapshot, type_of
from bibun.ops.recording import running_trace
from bibun.ops.shaping import as_dtype, as_shape
from bibun.ops.sizes import as_length
from bibun.ops.slopes import common_dtype
from bibun.ops.views import as_scalar
from bibun.tape.tracing import CompileError, NeedsRealCall, cutting_observer, refusals, refuse, warn
from bibun.trees import Structure, flatten, flatten_like, paths, tree_map, unflatten

if TYPE_CHECKING:
    from bibun.capture.bodies.tracer import Recording

_MOST_STEPS = 2**40
"""Far from where a count of steps or of their cycles overflows."""
_MOST_UNROLLED = 1000
"""Of the steps of a scan whose body cannot be traced."""


_may_fall_back: ContextVar[bool] = mode("may_fall_back", True)


@native
def only_natively() -> Setting[Any]:
    """Have a loop or branch whose body is refused raise, for a caller that has a better way than cuts to run it."""
    return Setting(_may_fall_back, False)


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
    run = _Scan(f, init, xs, length, bool(reverse))
    if running_trace() is not None or not run.left:
        run.on_tape()
    run.in_python(run.left)
    return run.result()


class _Scan:
    """A scan under way. Its steps run in Python or on a tape, in runs of either kind."""

    def __init__(self, f: Callable[..., Any], init: Any, xs: Any, length: int | None, reverse: bool) -> None:
        self.f, self.reverse = f, reverse
        self.carry, self.row, self.output = _Shape("scan", "carry"), _Shape("scan", "xs"), _Shape("scan", "y")
        self.carries, self.arrays = self.carry.leaves(init), list(map(array_operand, self.row.leaves(xs)))
        self.left = _length(self.arrays, length)
        """How many steps are still to run. `arrays` has the rows of these alone."""
        self.stacks: list[list[Value]] = []
        """For each run, the leaves of its `y`s."""

    def result(self) -> tuple[Any, Any]:
        def joined(runs: Sequence[Value]) -> Value:
            parts = [as_dtype(each, runs[-1].dtype) for each in runs]
            return np.concatenate(parts[::-1] if self.reverse else parts) if runs[1:] else runs[0]

        return self.carry.tree(self.carries), self.output.tree(list(map(joined, zip(*self.stacks, strict=True))))

    def in_python(self, count: int) -> None:
        if not count:
            return
        arrays, ys = self._advance(self.arrays, count), list[list[Value]]()
        rows = [unstack(x) if running_trace() is None else [snapshot(x[at]) for at in range(count)] for x in arrays]
        self.carries = list(map(snapshot, self.carries))
        for index in reversed(range(count)) if self.reverse else range(count):
            tree, y = self._step(self.carries, [each[index] for each in rows])
            self.carries = self.carry.advance(self.carries, tree)
            for each in () if ys else y:
                np.empty((count, *np.shape(each)), type_of(each).dtype)  # If it cannot fit, say so now.
            ys.append(y)
        columns = enumerate(zip(*ys, strict=True))
        self.stacks.append([_stack(column, self.reverse, self.output, at) for at, column in columns])

    def on_tape(self) -> None:
        """Run all the steps, or all but the last few where the body leaves aliases, which only Python can make."""
        if (recording := self._record(may_set_up=self.left > 0)) is None:
            return
        aliasing, count = recording.aliasing, self.left
        if aliasing.depth >= count > _MOST_UNROLLED:
            aliasing.require_none("scan")
        if count and aliasing.depth + (aliasing.path is not None) >= count:
            return
        count -= 0 if aliasing.path is None or not count else int(aliasing.depth) + 1
        operands = (recording.carries, self._advance(recording.arrays, count), recording.constants)
        results = recording.finish(Loop(recording.tapes[0], *operands, count, self.reverse).run(), ran=count > 0)
        self.carries, stacks = results[: len(self.carries)], results[len(self.carries) :]
        self.stacks.append(stacks)

    def _advance(self, arrays: list[Value], count: int) -> list[Value]:
        """Take some steps off those that are left, and give their rows of `arrays`."""
        self.left -= count
        if not (rest := self.left):
            return arrays
        now, later = (slice(rest, None), slice(rest)) if self.reverse else (slice(count), slice(count, None))
        self.arrays = [snapshot(x[later]) for x in self.arrays]
        return [x[now] for x in arrays]

    def _step(self, carries: Sequence[Value], slices: Sequence[Value]) -> tuple[Any, list[Value]]:
        pair = call_user(self.f, self.carry.tree(carries), self.row.tree(slices))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"scan's function must return (carry, y), but returned {flatten(pair)[1]}; y may be None.")
        return pair[0], list(map(snapshot, self.output.leaves(pair[1])))

    def _record(self, *, may_set_up: bool) -> "Recording | None":
        """None if the steps have to run in Python."""
        size = len(self.carries)

        def call(operands: Sequence[Any], arguments: list[Value]) -> list[Value]:
            tree, y = self._step(arguments[:size], arguments[size:])
            return [*self.carry.leaves(tree), *y]

        def name(at: int) -> str:
            return self.carry.path(at) if at < size else self.output.path(at - size)

        try:
            return _record("scan", [call], name, self.carries, self.arrays, self.left, not may_set_up)
        except CompileError as error:
            if not (may_set_up and isinstance(error, Unsettled)):
                _fall_back(error, is_possible=self.left <= _MOST_UNROLLED and bool(self.left or self.stacks))
                return None
        self.in_python(1)  # This makes the lazy state, such as an optimizer's moments, that the others then carry.
        return self._record(may_set_up=False)


@native
def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """Replace the value by `body_fun(value)` for as long as `cond_fun(value)` is true, and return it."""
    carry = _Shape("while_loop", "value")
    carries = list(map(snapshot, carry.leaves(init_val)))

    def test(carries: Sequence[Value]) -> Value:
        return _truth(call_user(cond_fun, carry.tree(list(map(snapshot, carries)))), "while_loop's condition")

    def advance(carries: Sequence[Value]) -> tuple[list[Value], Value]:
        later = carry.advance(carries, call_user(body_fun, carry.tree(carries)))
        return later, test(later)

    going = test(carries)
    while running_trace() is None and not isinstance(going, Wrapper):
        if not going:
            return carry.tree(carries)
        carries, going = advance(carries)

    # The condition is carried too, so that only the body can write state.
    def call(operands: Sequence[Any], arguments: list[Value]) -> list[Value]:
        later, going = advance(arguments[:-1])
        return [*later, going]

    def name(at: int) -> str:
        return carry.path(at) if at < len(carries) else "condition"

    try:
        recording = _record("while_loop", [call], name, [*carries, going])
    except CompileError as error:
        if not (isinstance(error, Unsettled) and error.is_grad):
            _fall_back(error, is_possible=cutting_observer([going]) is not None)
            while going:
                carries, going = advance(carries)
            return carry.tree(carries)
        if not isinstance(going, Wrapper) and not going:
            return carry.tree(carries)
        # Whether a gradient is None is settled while tracing, so the step that changes that has to be taken.
        require(going, f"{error} As it is, the compiled loop must take a step, but its condition is false at once.")
        first = call((), [*carries, going])
        recording = _record("while_loop", [call], name, first)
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
        return _branch_in_python(true_fun if chosen else false_fun, operands)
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

    try:
        recording = _record("cond", [branch(true_fun), branch(false_fun)], output.path, operands=operands)
    except CompileError as error:
        _fall_back(error, is_possible=cutting_observer([chosen]) is not None)
        return _branch_in_python(true_fun if chosen else false_fun, operands)
    when_true, when_false = recording.tapes
    results = branches.cond(
        chosen, *recording.carries, *recording.constants, when_true=when_true, when_false=when_false
    )
    # Otherwise the branch that is taken could decide whether a later `+=` reaches the result's aliases.
    return output.tree(list(map(as_scalar, recording.finish(results, looped=False))))


def _record(*job: Any, **more: Any) -> "Recording":
    from bibun.capture.bodies.tracer import (  # Importing a recurrent layer should not load the compiler.
        Job,
        record_body,
    )

    return record_body(Job(*job, **more))


def _branch_in_python(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """A recorded branch cannot hand on an array itself, so this one gives copies too."""
    return tree_map(lambda x: as_scalar(snapshot(x)), call_user(function, *operands))


def _fall_back(error: CompileError, *, is_possible: bool) -> None:
    """Raise the refusal of a body, unless Python can run the loop or branch instead, with cuts."""
    if not (is_possible and _may_fall_back.get()) or type(error) is NeedsRealCall or cutting_observer() is None:
        raise error
    (refusals.get() or []).clear()
    if not isinstance(error, NeedsRealCall):  # The next call will find what this one makes.
        warn(f"{error} As it is, this loop or branch runs in Python, step by step, which is slower.")


def _length(arrays: Sequence[Value], length: int | None) -> int:
    if any(not x.shape for x in arrays):
        raise ValueError("scan runs along axis 0 of each array in xs, but one is a scalar; for a list, use np.array.")
    lengths = [x.shape[0] for x in arrays] + ([] if length is None else [as_length(length)])
    if not lengths or lengths[0] < 0 or any(each != lengths[0] for each in lengths):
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
