"""What the solvers' derivative rules share: operands as one vector, and a check for functions that jump."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, compress

import numpy as np

from bibun.autodiff.batched import map_batch
from bibun.autodiff.dual import push_forward
from bibun.control import tapes
from bibun.control.direct import repeat, repeat_while, row, sweep, with_row
from bibun.ops import elementwise
from bibun.ops.gathering import require
from bibun.ops.primitive import Value, zeros
from bibun.ops.registry import Unsupported
from bibun.ops.shaping import as_dtype
from bibun.ops.slopes import Elementwise
from bibun.scipy.solving.closures import DOUBLE
from bibun.tape.tape import Tape, subtapes

MOST_FORWARD = 16
"""Parameters, beyond which one pass in reverse is cheaper than a tangent for each."""
_AT_POINTS = ("equal", "not_equal", "isnan", "isinf", "isfinite", "stop_gradient")
_PIECEWISE = ("remainder", "fmod", "copysign", "heaviside")
_LONGEST_STEP, _SHORTEST_STEP = 1e-4, 1e-6


def joined(values: Sequence[Value]) -> Value:
    if any(x.dtype.kind == "c" for x in values):
        raise Unsupported("a solver has no derivative in a complex value; pass its real and imaginary parts instead.")
    return np.concatenate([as_dtype(x, DOUBLE).reshape(-1) for x in values])


def parted(vector: Value, wanted: Sequence[bool], operands: Sequence[Value]) -> list[Value]:
    """The inverse of `joined` for the wanted operands, with None for the others."""
    likes = list(compress(operands, wanted))
    ends = list(accumulate(math.prod(x.shape) for x in likes))
    parts = [vector[end - math.prod(x.shape) : end].reshape(x.shape) for end, x in zip(ends, likes, strict=True)]
    return tapes.scattered(wanted, [as_dtype(part, x.dtype) for part, x in zip(parts, likes, strict=True)])


def moved(operands: Sequence[Value], wanted: Sequence[bool], vector: Value) -> list[Value]:
    return [x if dx is None else x + dx for x, dx in zip(operands, parted(vector, wanted, operands), strict=True)]


def slope_along(function: Callable[..., Value], arguments: Sequence[Value], tangents: Sequence[Value]) -> Value:
    (value,), (slope,) = push_forward(lambda *xs: [function(*xs)], arguments, tangents)
    return zeros(value) if slope is None else slope


def for_each(function: Callable[..., Value], *arrays: Value) -> Value:
    """`vmap`."""
    if len(arrays[0]) == 1:
        return function(*(x[0] for x in arrays))[None]
    return map_batch(lambda *rows: [function(*rows)], [True] * len(arrays), arrays)[0]


def relative_steps(point: Value, directions: Value, least: float = 0.0) -> Value:
    """How far to go along each direction for some element of the point to change by its own size, or by `least`."""
    size = np.where(point == 0, 1, np.maximum(np.abs(point), least))
    reach = np.max(np.abs(directions) / size, axis=-1)
    return np.where(reach > 0, 1 / reach, 1)


def may_jump(tape: Tape, flags: Sequence[bool]) -> bool:
    """Whether the result may be discontinuous in the flagged inputs.

    Differentiating under an integral, or along a trajectory, would miss the movement of such a jump.
    """
    moving = tapes.dependents(tape, flags)
    for index in moving & tapes.ancestors(tape, tape.outputs):
        node = tape.nodes[index]
        given = [at in moving and not tape.nodes[at].primitive.multiple for at in node.operands]
        floats = [
            flag and tape.nodes[at].type.dtype.kind in "fc" for flag, at in zip(given, node.operands, strict=True)
        ]
        for inner in subtapes(node):
            if may_jump(inner, tapes.spread(inner, given[-len(inner.inputs) :], node.params.get("carried", 0))[0]):
                return True
        if node.primitive.multiple or not any(floats) or node.primitive.name in _AT_POINTS:
            continue
        slopes = node.primitive.slopes if isinstance(node.primitive, Elementwise) else ()
        is_flat = any(slope is None for slope in compress(slopes, floats))
        if (is_flat or node.type.dtype.kind not in "fc" or node.primitive.name in _PIECEWISE) and not _is_kink(
            tape, index
        ):
            return True
    return False


def jump_guard(checked: Value, smooth: Value, allowed: Value, raises: bool) -> Value:
    """A factor for a second derivative: 1, or a failure if a moving jump is part of the first derivative.

    `checked` includes that part. `smooth` lacks it, and is the only form that can be differentiated again.
    """
    matters = np.any(np.abs(elementwise.stop_gradient(checked - smooth)) > elementwise.stop_gradient(allowed))
    if raises:
        problem = "the solver's function jumps at a place that moves, and then only first derivatives are known."
        require(~matters, f"{problem} Split the interval there, or smooth the jump.", RuntimeError)
    return np.where(matters, np.nan, 1.0)


def _is_kink(tape: Tape, index: int) -> bool:
    """Whether a comparison only chooses between its own operands, as `min` and `max` do."""
    users = [node for node in tape.nodes if index in node.operands]
    compared = set(tape.nodes[index].operands)
    return index not in tape.outputs and all(
        node.primitive is elementwise.where and set(node.operands[1:]) == compared for node in users
    )


def checked_by_differences(
    slopes: Value, function: Callable[[Value, Value], Value], allowed: Callable[[Value], Value], count: Value = None
) -> tuple[Value, Value]:
    """Keep each row of `slopes` if difference quotients confirm it, and otherwise take those. Say whether they settled.

    `function(i, step)` is very accurate at that step along direction `i`, where a step of 1 is large.
    `allowed(slope)` is the error that a row may have. Only the first `count` rows are checked.
    """

    def check(i: Value, state: tuple[Value, Value]) -> tuple[Value, Value]:
        exact = row(state[0], i)

        def refine(trial: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
            step, earlier, _ = trial
            ahead, behind = sweep(lambda _, sign: (None, function(i, sign * step)), None, np.array([1.0, -1.0]))
            quotient = (ahead - behind) / (2 * step)
            is_exact, has_settled = (np.all(np.abs(quotient - x) <= allowed(quotient)) for x in (exact, earlier))
            return step / 4, np.where(is_exact, exact, quotient), is_exact | has_settled

        _, slope, is_found = repeat_while(
            lambda trial: ~trial[2] & (trial[0] > _SHORTEST_STEP), refine, (_LONGEST_STEP, exact, False)
        )
        return with_row(state[0], i, slope), state[1] & is_found

    return repeat(len(slopes) if count is None else count, check, (slopes, True))
