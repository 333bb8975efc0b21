"""Whole Jacobians, as one batched pass in either mode."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.batched import map_batch
from bibun.autodiff.boundaries import fresh
from bibun.autodiff.dual import push_forward
from bibun.autodiff.reverse import linearize
from bibun.custom.recording import run_recording
from bibun.ops.complex_parts import complex_counterpart, imag, join, real
from bibun.ops.gathering import require
from bibun.ops.operands import without_derivatives
from bibun.ops.primitive import Value, is_complex, zeros
from bibun.ops.shaping import as_dtype, as_shape, transpose
from bibun.tape.tracing import Traced
from bibun.transforms.arguments import FlatFunction, function_transform, select
from bibun.trees import unflatten

Blocks = list[list[Value]]
"""For each output, its derivative in each input, with the output's axes first."""


@function_transform
def jacobian(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the Jacobian of `fun`, with the output's axes first.

    It uses reverse mode for one output or for fewer outputs than inputs, and forward mode otherwise. For trees, the
    result is the output's tree with the argument's tree at each leaf. In a complex argument, a real output has its
    gradient, and a complex output must be holomorphic and has its complex derivative.
    """
    return _jacobian(fun, argnums, has_aux, "jacobian")


@function_transform
def hessian(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the second derivatives of `fun`: the Jacobian of its Jacobian."""
    first = _jacobian(fun, argnums, has_aux, "hessian")
    return _jacobian(first, argnums, has_aux, "hessian")


def _jacobian(fun: Callable[..., Any], argnums: Any, has_aux: bool, transform: str) -> Callable[..., Any]:
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        flat, inputs = select(fun, argnums, args, kwargs, has_aux, transform)
        # The cheaper mode is known only once the function has run, and it must run only once.
        results, tape, operands = run_recording(flat, inputs)
        outputs, inputs, others = results[: flat.output.size], operands[: len(inputs)], operands[len(inputs) :]

        def replay(*arguments: Value) -> list[Value]:
            return tape.replay([*arguments, *others])

        find = _by_parts if any(map(is_complex, inputs)) else _in_cheaper_mode
        tree = _as_tree(find(replay, inputs, outputs), flat)
        return (tree, flat.aux_of(tape.replay(operands))) if has_aux else tree

    return differentiated


def _in_cheaper_mode(function: Callable[..., list[Value]], inputs: list[Value], outputs: list[Value]) -> Blocks:
    is_wide = _size(outputs) < max(_size(inputs), 2)
    first, second = (_by_rows, _by_columns) if is_wide else (_by_columns, _by_rows)
    try:
        return first(function, inputs, outputs)
    except (TypeError, RuntimeError) as error:  # A custom rule, say, has only one of the two modes.
        try:
            return second(function, inputs, outputs)
        except (TypeError, RuntimeError):
            raise error from None


def _by_parts(function: Callable[..., list[Value]], inputs: list[Value], outputs: list[Value]) -> Blocks:
    """Differentiate in the real and the imaginary part of each complex input, and make one block of the two."""

    def paired(parts: Sequence[Value], combine: Callable[[Value, Value], Value]) -> list[Value]:
        left = iter(parts)
        return [combine(next(left), next(left)) if is_complex(x) else next(left) for x in inputs]

    parts = [part for x in inputs for part in ([real(x), imag(x)] if is_complex(x) else [x])]
    blocks = _in_cheaper_mode(lambda *xs: function(*paired(xs, join)), parts, outputs)
    return [paired(row, _complex_derivative if is_complex(y) else join) for y, row in zip(outputs, blocks, strict=True)]


def _complex_derivative(along_real: Value, along_imaginary: Value) -> Value:
    """It exists only where the Cauchy-Riemann equations hold."""
    sizes = np.abs(without_derivatives(along_real))
    gaps = np.abs(without_derivatives(along_imaginary) - 1j * without_derivatives(along_real))
    rounding = np.sqrt(np.finfo(sizes.dtype).eps) * np.max(sizes, initial=0, where=np.isfinite(sizes))
    require(
        ~(gaps > rounding),
        "a complex result, such as a real loss's gradient, has no Jacobian in a complex argument unless it is "
        "holomorphic, and this is not. Pass the parts x and y, and write x + 1j * y inside; or use bb.jvp or bb.vjp.",
    )
    return along_real


def _by_rows(function: Callable[..., list[Value]], inputs: list[Value], outputs: list[Value]) -> Blocks:
    if any(y.dtype.kind == "c" for y in outputs):
        first, second = (
            _by_rows(lambda *xs, part=part: list(map(part, function(*xs))), inputs, list(map(part, outputs)))
            for part in (np.real, np.imag)
        )
        return [
            list(map(join, a, b)) if y.dtype.kind == "c" else a for y, a, b in zip(outputs, first, second, strict=True)
        ]
    _, pull = linearize(lambda *xs: function(*xs)[: len(outputs)], inputs)
    rows = _on_basis(pull, outputs, inputs)
    return [[as_shape(rows[i][j], y.shape + x.shape) for j, x in enumerate(inputs)] for i, y in enumerate(outputs)]


def _by_columns(function: Callable[..., list[Value]], inputs: list[Value], outputs: list[Value]) -> Blocks:
    columns = _on_basis(lambda tangents: push_forward(function, inputs, tangents)[1][: len(outputs)], inputs, outputs)

    def block(column: Value, y: Value, x: Value) -> Value:
        moved = transpose(column, axes=(*range(1, len(column.shape)), 0))
        return as_dtype(
            as_shape(moved, y.shape + x.shape), complex_counterpart(x.dtype) if y.dtype.kind == "c" else x.dtype
        )

    return [[block(columns[j][i], y, x) for j, x in enumerate(inputs)] for i, y in enumerate(outputs)]


def _on_basis(linear: Callable[[list[Value]], list[Value]], sources: list[Value], targets: list[Value]) -> Blocks:
    """Apply a linear map to each unit vector. Block [i][j] has target j for each element of source i, along axis 0."""
    total = _size(sources)
    starts = list(itertools.accumulate((math.prod(x.shape) for x in sources), initial=0))
    spans = list(itertools.pairwise(starts))

    def on_one(position: Value) -> list[Value]:
        unit = [
            as_dtype(as_shape(np.arange(*span) == position, x.shape), x.dtype) if x.dtype.kind == "f" else None
            for x, span in zip(sources, spans, strict=True)
        ]
        return [zeros(like) if y is None else y for y, like in zip(linear(unit), targets, strict=True)]

    if total == 1:
        stacks = [as_shape(y, (1, *y.shape)) for y in on_one(0)]
    else:
        positions, plain = np.arange(total), without_derivatives(sources[0])
        # On a tape the unit vectors stay a comparison, where NumPy would work out and store a square matrix.
        stacks = map_batch(on_one, [True], [plain.recorder.lift(positions) if isinstance(plain, Traced) else positions])
    return [[stack if (start, stop) == (0, total) else stack[start:stop] for stack in stacks] for start, stop in spans]


def _size(arrays: Sequence[Value]) -> int:
    return sum(math.prod(x.shape) for x in arrays)


def _as_tree(blocks: Blocks, flat: FlatFunction) -> Any:
    return unflatten(flat.output, [unflatten(flat.argument, map(fresh, row)) for row in blocks])
