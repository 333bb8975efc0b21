"""NumPy's functions on arrays whose lengths are known only at run time, by their names.

Each takes the machine and then NumPy's arguments, and returns NotImplemented for those that it cannot take.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.capture.extents.indexing import columns, nonzero, select
from bibun.capture.extents.lengths import Index, common, fold, is_one, value_of
from bibun.capture.extents.ragged import Ragged, Reader, View, elementwise, example, made, reader_of, shape_of, write
from bibun.ops.elementwise import reorderable_add, stop_gradient, where
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.shaping import as_dtype

FUNCTIONS: dict[str, Callable[..., Any]] = {}
_ALL = slice(None)


def _named(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


# Reductions.


def _axes(x: Any, axis: Any) -> tuple[int, ...]:
    count = len(shape_of(x))
    return tuple(range(count)) if axis is None else tuple(sorted(np.lib.array_utils.normalize_axis_tuple(axis, count)))


def _count(x: Any, axis: Any) -> Value:
    return math.prod(value_of(shape_of(x)[each]) for each in _axes(x, axis))


def reduce(machine: Any, x: Any, axis: Any, keepdims: bool, step: Callable[..., Any], starts: Sequence[Value]) -> Any:
    """The last of the totals that `step(element, position, *totals)` makes along the axes."""
    shape, axes, reader = shape_of(x), _axes(x, axis), reader_of(machine, x)
    kept = [each for each in range(len(shape)) if each not in axes]

    def read(outer: Index) -> Value:
        def take(inner: Index, *totals: Value) -> Any:
            index = dict(zip([*kept, *axes], outer + inner, strict=True))
            position = functools.reduce(lambda flat, at: flat * value_of(shape[at]) + index[at], axes[1:], inner[0])
            return step(reader.read(tuple(index[at] for at in range(len(shape)))), position, *totals)

        return fold([shape[at] for at in axes], take, starts)[-1]

    result = made(machine, [shape[at] for at in kept], starts[-1].dtype, Reader(read))
    if type(result) is Ragged:
        result.stored()  # Each element is a loop, which is not worth running again.
    return _indexed(machine, result, [None if at in axes else _ALL for at in range(len(shape))]) if keepdims else result


def _indexed(machine: Any, x: Any, items: Sequence[Any]) -> Any:
    return select(machine, x, items) if type(x) is Ragged else array_operand(x)[tuple(items)]


def _as_type(machine: Any, x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else _converted(machine, x, dtype) if type(x) is Ragged else as_dtype(x, dtype)


@_named("sum")
def _sum(machine: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    dtype = np.sum(example(a)).dtype
    wide = np.dtype(float) if dtype.kind == "f" else dtype  # NumPy's pairwise sum loses less than a running one.
    total = reduce(machine, a, axis, keepdims, lambda x, _, s: [reorderable_add(s, as_dtype(x, wide))], [wide.type(0)])
    return _as_type(machine, total, dtype)


@_named("count_nonzero")
def _count_nonzero(machine: Any, a: Any, axis: Any = None) -> Any:
    return _sum(machine, elementwise(machine, operator.ne, a, 0), axis)


def _over(machine: Any, total: Any, count: Value, dtype: np.dtype) -> Any:
    return _as_type(machine, machine.binary(operator.truediv, total, as_dtype(count, np.dtype(float))), dtype)


@_named("mean")
def _mean(machine: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = _sum(machine, _as_type(machine, a, np.dtype(float)), axis, keepdims=keepdims)
    return _over(machine, total, _count(a, axis), np.mean(example(a)).dtype)


@_named("var")
def _variance(machine: Any, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    squares = elementwise(machine, lambda x, mean: np.square(x - mean), a, _mean(machine, a, axis, keepdims=True))
    total = _sum(machine, squares, axis, keepdims=keepdims)
    return _over(machine, total, np.maximum(_count(a, axis) - ddof, 0), squares.dtype)


@_named("std")
def _deviation(machine: Any, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return machine.call(np.sqrt, (_variance(machine, a, axis, ddof=ddof, keepdims=keepdims),))


@_named("norm")
def _norm(machine: Any, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and (ord != 2 or len(_axes(x, axis)) > 1):
        return NotImplemented
    total = _sum(machine, elementwise(machine, lambda x: np.square(x * 1.0), x), axis, keepdims=keepdims)
    # At zero the slope is taken to be zero, as it is for an array of fixed length.
    root = lambda s: where(s == 0, 0 * s, np.sqrt(where(s == 0, 1 + s, s)))  # noqa: E731
    return elementwise(machine, root, total) if type(total) is Ragged else root(total)


def _folding(name: str, combine: Callable[[Value, Value], Value], start: Any) -> None:
    @_named(name)
    def function(machine: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        dtype = getattr(np, name)(example(a)).dtype
        return reduce(machine, a, axis, keepdims, lambda x, _, total: [combine(total, x)], [dtype.type(start)])


_folding("prod", operator.mul, 1)
_folding("any", np.logical_or, False)
_folding("all", np.logical_and, True)


def _extremum(name: str, combine: Callable[[Value, Value], Value], beats: Callable[[Value, Value], Value]) -> None:
    def worst(a: Any, axis: Any) -> Value:
        require(_count(a, axis) > 0, f"{name} has no result for an array with no elements.")
        ends = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(a.dtype.kind) or (np.iinfo(a.dtype).min, np.iinfo(a.dtype).max)
        return a.dtype.type(ends[name == "min"])

    @_named(name, f"a{name}")
    def value(machine: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        def step(x: Value, _: Value, ties: Value, best: Value) -> list[Value]:
            """The running mean of the tied elements, so that they share the gradient evenly."""
            is_tie = (x == best) & np.isfinite(x)
            ties = where(is_tie, ties + 1, where(beats(x, best), 1, ties))
            return [ties, where(is_tie, best + where(is_tie, x - best, 0) / ties, combine(best, x))]

        found = reduce(machine, a, axis, keepdims, lambda x, _, best: [combine(best, x)], [worst(a, axis)])
        held = found
        while type(held) is Ragged:
            held = held.own(held.stored().source)
        may_have_gradient = a.dtype.kind == "f" and isinstance(held, Wrapper) and held.level >= 0
        return (
            reduce(machine, a, axis, keepdims, step, [a.dtype.type(1), worst(a, axis)]) if may_have_gradient else found
        )

    @_named(f"arg{name}")
    def position(machine: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        def step(x: Value, at: Value, best: Value, found: Value) -> list[Value]:
            x = stop_gradient(x)
            is_better = beats(x, best) | ((x != x) & (best == best))
            return [where(is_better, x, best), where(is_better, at, found)]

        return reduce(machine, a, axis, keepdims, step, [worst(a, axis), np.int64(0)])


_extremum("max", np.maximum, operator.gt)
_extremum("min", np.minimum, operator.lt)


# Products.


@_named("matmul", "dot")
def product(machine: Any, a: Any, b: Any) -> Any:
    left, right = len(shape_of(a)), len(shape_of(b))
    if not {left, right} <= {1, 2} or "b" in (a.dtype.kind, b.dtype.kind):
        return NotImplemented
    depth, first, second = common(shape_of(a)[-1], shape_of(b)[0]), reader_of(machine, a), reader_of(machine, b)
    terms = Reader(lambda index: first.read(index[:left]) * second.read(index[left - 1 :]))
    shape, dtype = (*shape_of(a)[:-1], depth, *shape_of(b)[1:]), np.result_type(a.dtype, b.dtype)
    return _as_type(machine, _sum(machine, Ragged(machine, shape, dtype, terms), left - 1), dtype)


@_named("inner", "vdot")
def _inner(machine: Any, a: Any, b: Any) -> Any:
    return product(machine, a, b) if len(shape_of(a)) == len(shape_of(b)) == 1 else NotImplemented


@_named("outer")
def _outer(machine: Any, a: Any, b: Any) -> Any:
    if not len(shape_of(a)) == len(shape_of(b)) == 1:
        return NotImplemented
    return elementwise(machine, operator.mul, _indexed(machine, a, (_ALL, None)), b)


# Element by element.


@_named("astype")
def _converted(machine: Any, x: Any, dtype: Any) -> Any:
    return elementwise(machine, lambda each: as_dtype(each, np.dtype(dtype)), x)


@_named("copy", "array")
def _copy(machine: Any, a: Any, dtype: Any = None) -> Any:
    copy = _converted(machine, a, a.dtype if dtype is None else dtype)
    copy.stored()
    return copy


_named("asarray", "ascontiguousarray")(lambda machine, a: a)
_named("fill")(lambda machine, a, value: write(machine, a, value))
_named("clip")(
    lambda machine, a, *ends: (
        NotImplemented if any(x is None for x in ends) else elementwise(machine, np.clip, a, *ends)
    )
)
_named("zeros_like", "empty_like")(lambda machine, a, dtype=None: filled(machine, a.shape, 0, dtype or a.dtype))
_named("ones_like")(lambda machine, a, dtype=None: filled(machine, a.shape, 1, dtype or a.dtype))


def filled(machine: Any, shape: Any, value: Any, dtype: Any) -> Any:
    return made(machine, shape, np.dtype(dtype), Reader(lambda index: np.dtype(dtype).type(value)))


@_named("where")
def _where(machine: Any, condition: Any, *choices: Any) -> Any:
    return elementwise(machine, np.where, condition, *choices) if choices else _nonzero(machine, condition)


@_named("diff")
def _differences(machine: Any, a: Any) -> Any:
    later, earlier = (_indexed(machine, a, (..., part)) for part in (slice(1, None), slice(-1)))
    return elementwise(machine, operator.ne if a.dtype == bool else operator.sub, later, earlier)


@_named("trapezoid")
def _trapezoid(machine: Any, y: Any, x: Any = None, /) -> Any:
    if x is not None and (len(shape_of(x)) != 1 or x.dtype.kind == "b"):
        return NotImplemented
    later, earlier = (_indexed(machine, y, (..., part)) for part in (slice(1, None), slice(-1)))
    steps = 1.0 if x is None else _differences(machine, x)
    return _sum(machine, elementwise(machine, lambda step, a, b: step * (a + b) / 2.0, steps, later, earlier), -1)


# Positions and shapes.

_named("argwhere")(nonzero)


@_named("nonzero")
def _nonzero(machine: Any, a: Any) -> Any:
    return columns(machine, nonzero(machine, a))


@_named("flatnonzero")
def _flat_nonzero(machine: Any, a: Any) -> Any:
    return (
        NotImplemented
        if type(a) is Ragged and len(a.shape) > 1
        else _nonzero(machine, a if type(a) is Ragged else np.ravel(a))[0]
    )


@_named("transpose")
def transposed(machine: Any, a: Any) -> Any:
    return Ragged(machine, a.shape[::-1], a.dtype, View(a, lambda index: index[::-1], np.transpose, ()))


@_named("flip")
def _flipped(machine: Any, m: Any, axis: Any = None) -> Any:
    return select(machine, m, [slice(None, None, -1) if at in _axes(m, axis) else _ALL for at in range(len(m.shape))])


@_named("reshape")
def _reshaped(machine: Any, a: Any, *shape: Any) -> Any:
    """Only as a way to add axes of length 1 to a vector."""
    lengths = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
    if (
        len(a.shape) != 1
        or not all(type(each) is int for each in lengths)
        or [x for x in lengths if not is_one(x)] != [-1]
    ):
        return NotImplemented
    return select(machine, a, [None if is_one(each) else _ALL for each in lengths])


_named("ravel")(lambda machine, a: _reshaped(machine, a, -1))
_named("flatten")(lambda machine, a: _copy(machine, a) if len(a.shape) == 1 else NotImplemented)
_named("shape")(lambda machine, a: tuple(map(value_of, a.shape)))
_named("size")(lambda machine, a: _count(a, None))
_named("ndim")(lambda machine, a: len(a.shape))
