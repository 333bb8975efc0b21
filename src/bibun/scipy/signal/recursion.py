"""Recursive filters. Each is a convolution with its numerator, and then the one recursion here."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.signal

from bibun.codegen.ir import Function, Phi, Register
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand, inexact_operand
from bibun.ops.primitive import ArrayType, Primitive, Value
from bibun.ops.shaping import as_dtype, batch_all, spread_to
from bibun.scipy.correlation import along, correlate_stacks, correlate_valid, extended
from bibun.scipy.kernels import kernel_of
from bibun.scipy.rows import refuse_options, stands_for


def _delayed(y: Value, order: int) -> Value:
    return extended(y[..., :-1], y.ndim - 1, order, 0, "constant")


class Recursion(Primitive):
    """`y[t] = x[t] - a[0] * y[t - 1] - a[1] * y[t - 2] - ...`, where `y` is zero before it starts.

    `a` is a stack of filters, and `x` has for each of them a matrix whose rows are signals.
    """

    name = "recursion"

    def evaluate(self, a: Value, x: Value) -> Value:
        y = np.empty(x.shape, x.dtype)
        for at, each in enumerate(a):
            y[at] = scipy.signal.lfilter(np.ones(1, a.dtype), np.insert(each, 0, 1), x[at])
        return y

    def abstract_eval(self, a: ArrayType, x: ArrayType) -> ArrayType:
        return ArrayType(x.shape, x.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (True, False, wanted[0])

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], y: Value) -> Value:
        da, dx = tangents
        if da is not None:
            moved = correlate_stacks(_delayed(y, da.shape[1]), da[:, None, ::-1])
            dx = -moved if dx is None else dx - moved
        return self(operands[0], dx)

    def vjp(self, gradient: Value, wanted: Sequence[bool], operands: Sequence[Value], y: Value) -> list[Value]:
        to_x = self(a := operands[0], gradient[..., ::-1])[..., ::-1]
        return [-correlate_stacks(_delayed(y, a.shape[1]), to_x)[:, 0, ::-1] if wanted[0] else None, to_x]

    def batch(self, batched: Sequence[bool], *operands: Value) -> Value:
        a, x = batch_all(batched, operands)
        return self(*(each.reshape(math.prod(each.shape[:2]), *each.shape[2:]) for each in (a, x))).reshape(x.shape)


recursion = Recursion()


@kernel_of(recursion, lambda a, x: (*x.shape, a.shape[1]))
def _recur(code: Function, dtypes: Sequence[np.dtype], *arguments: Register) -> None:
    dtype = dtypes[-1]
    filters, signals, length, order, coefficients, inputs, outputs = arguments
    with code.loop(0, filters * signals) as signal:
        a = coefficients.offset(signal / signals * order, dtype)
        x, y = inputs.offset(signal * length, dtype), outputs.offset(signal * length, dtype)
        first, latest = a.load(dtype), Phi(code.literal(0, dtype))
        with code.loop(0, length, [latest]) as t:
            # The latest output comes last, and from a register, since each step waits for it.
            total, reach = Phi(x.offset(t, dtype).load(dtype)), (t < order).select(t, order)
            with code.when(reach > 1, [total]), code.loop(1, reach, [total]) as step:
                lag = reach - step
                total.value = total.value - a.offset(lag, dtype).load(dtype) * y.offset(t - 1 - lag, dtype).load(dtype)
            latest.value = (-first).multiply_add(latest.value, total.value)
            y.offset(t, dtype).store(latest.value)


def _normalised(b: Any, a: Any, *others: Value) -> tuple[Value, Value]:
    b, a = (np.atleast_1d(inexact_operand(each)) for each in (b, a))
    if b.ndim != 1 or a.ndim != 1 or not (b.size and a.size):
        raise ValueError(f"a filter's coefficients are two vectors, but have the shapes {b.shape} and {a.shape}.")
    require(a[0] != 0, "the first coefficient of a filter's denominator cannot be zero.")
    dtype = np.result_type(b.dtype, a.dtype, *(x.dtype for x in others))
    return as_dtype(b, dtype) / a[0], as_dtype(a, dtype) / a[0]


def _padded(x: Value, before: int, length: int) -> Value:
    """With zeros in front along the last axis, and then cut or filled to a length."""
    x = x[..., : max(length - before, 0)]
    return extended(x, x.ndim - 1, before, length - before - x.shape[-1], "constant")


def _convolved(x: Value, weights: Value, start: int, stop: int) -> Value:
    """A part of the full convolution along the last axis."""
    padded = _padded(x, len(weights) - 1, stop + len(weights) - 1)[..., start:]
    return correlate_valid(padded, along(weights[::-1], -1, x.ndim))


@stands_for(scipy.signal.lfilter)
def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    x = np.moveaxis(array_operand(x), axis, -1)
    b, a = _normalised(b, a, x, *[] if zi is None else [zi := array_operand(zi)])
    x, n, order = as_dtype(x, b.dtype), x.shape[-1], max(len(a), len(b)) - 1
    y = _convolved(x, b, 0, n)
    if zi is not None:
        if zi.ndim != x.ndim or (zi := np.moveaxis(zi, axis, -1)).shape[-1] != order:
            raise ValueError(f"zi needs the axes of x, with the length {order} along the one that is filtered.")
        y = y + spread_to(_padded(zi, 0, n), x.shape)
    if len(a) > 1 and y.size:
        y = recursion(a[None, 1:], y.reshape(1, -1, n)).reshape(x.shape)
    if zi is None:
        return np.moveaxis(y, -1, axis)
    # The state at the end is what the last inputs and outputs would add to the outputs that follow.
    last = min(n, order)
    tails = [_convolved(signal[..., n - last :], weights, last, last + order) for signal, weights in ((x, b), (y, a))]
    return np.moveaxis(y, -1, axis), np.moveaxis(tails[0] - tails[1] + _padded(zi[..., n:], 0, order), -1, axis)


@stands_for(scipy.signal.lfilter_zi)
def lfilter_zi(b: Any, a: Any) -> Value:
    b, a = _normalised(b, a)
    size = max(len(a), len(b))
    return np.cumsum((_padded(b, 0, size) - np.sum(b) / np.sum(a) * _padded(a, 0, size))[:0:-1])[::-1]


@stands_for(scipy.signal.filtfilt)
def filtfilt(
    b: Any,
    a: Any,
    x: Any,
    axis: int = -1,
    padtype: Any = "odd",
    padlen: Any = None,
    method: str = "pad",
    irlen: Any = None,
) -> Value:
    refuse_options("signal.filtfilt", method=method != "pad")
    if padtype not in ("odd", "even", "constant", None):
        raise ValueError(f"padtype must be 'even', 'odd', 'constant', or None, not {padtype!r}.")
    x, (b, a) = np.moveaxis(array_operand(x), axis, -1), _normalised(b, a)
    edge, n = 0 if padtype is None else 3 * max(len(a), len(b)) if padlen is None else padlen, x.shape[-1]
    if n <= edge:
        raise ValueError(f"The length of the input vector x must be greater than padlen, which is {edge}.")
    y = extended(x, x.ndim - 1, edge, edge, "nearest" if padtype == "constant" else "mirror")
    y = 2 * extended(x, x.ndim - 1, edge, edge, "nearest") - y if padtype == "odd" else y
    for _ in range(2):
        y = lfilter(b, a, y, zi=lfilter_zi(b, a) * y[..., :1])[0][..., ::-1]
    return np.moveaxis(y[..., edge : edge + n], -1, axis)


@stands_for(scipy.signal.sosfilt)
def sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    sos, states = np.atleast_2d(array_operand(sos)), []
    if sos.shape[1:] != (6,):
        raise ValueError("sos array must be shape (n_sections, 6)")
    require(sos[:, 3] == 1, "sos[:, 3] should be all ones")
    for at, section in enumerate(sos):
        # SciPy never reads the ones, so they have no derivative.
        result = lfilter(section[:3], np.insert(section[4:], 0, 1), x, axis, None if zi is None else zi[at])
        x = result if zi is None else result[0]
        states += [] if zi is None else [result[1]]
    return x if zi is None else (x, np.stack(states))
