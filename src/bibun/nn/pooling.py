"""Pooling: a maximum or a mean over a sliding window."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.eager.fused import fused
from bibun.nn.checks import Size, as_tuple, expect_count, per_axis
from bibun.nn.first_maximum import first_maximum
from bibun.nn.module import Module
from bibun.nn.precision import at_least_float32
from bibun.nn.sliding import Margins, Sliding, expect_grid, with_margins
from bibun.ops.elementwise import where
from bibun.ops.gathering import gather
from bibun.ops.operands import array_operand, float_operand, without_derivatives
from bibun.ops.primitive import Shape, Value
from bibun.ops.shaping import reduce_sum
from bibun.ops.windows import Region, window

OutputSize = int | Sequence[int | None] | None
"""The lengths to pool to. None keeps an axis as it is."""

_total = functools.partial(reduce_sum, keepdims=False)


def max_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    """The largest value in each window along the last axis."""
    return _maxima(input, return_indices, 1, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    """Padding never wins. Of elements that tie for a maximum, the first gets its gradient.

    With `return_indices` the result is a pair, whose second part has each maximum's place in its flattened image.
    """
    return _maxima(input, return_indices, 2, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window along the last axis."""
    return _average_pool(input, 1, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """The mean of each window over the last two axes."""
    return _average_pool(input, 2, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def adaptive_avg_pool1d(input: Any, output_size: OutputSize) -> Value:
    """Means of `output_size` runs along the last axis, as even as its length allows."""
    return _adaptive_pool(input, 1, output_size)


def adaptive_avg_pool2d(input: Any, output_size: OutputSize) -> Value:
    """Means over windows that are as even as the output's size allows."""
    return _adaptive_pool(input, 2, output_size)


def _layout(
    layer: str, axes: int, shape: Shape, kernel: Size, stride: Size | None, padding: Size, dilation: Size, ceil: bool
) -> tuple[Sliding, Margins]:
    sizes = {"kernel_size": kernel, "stride": kernel if stride is None else stride, "dilation": dilation}
    sliding = Sliding(*(per_axis(layer, what, size, axes) for what, size in sizes.items()))
    pads = per_axis(layer, "padding", padding, axes, least=0)
    if any(2 * pad > n for pad, n in zip(pads, sliding.kernel, strict=True)):
        raise ValueError(f"{layer} expects padding {pads} to be at most half of the kernel {sliding.kernel}.")
    margins = []
    for n, pad, span, step in zip(shape[-axes:], pads, sliding.spans, sliding.stride, strict=True):
        # With `ceil`, a last window may hang over the end, provided that it starts within the input.
        overhang = -(n + 2 * pad - span) % step
        fits = ceil and n + 2 * pad + overhang - span < n + pad
        margins.append((pad, pad + overhang * fits))
    sliding.expect_room(layer, shape, margins)
    return sliding, margins


def _windows(x: Value, sliding: Sliding) -> Value:
    """The kernel's axes come first."""
    leading, kernel, positions = sliding.walks(x.shape)
    return window(x, region=Region((0,) * x.ndim, (*kernel, *leading, *positions)))


def _pool(reduction: Callable[..., Value], x: Value, sliding: Sliding) -> Value:
    return reduction(_windows(x, sliding), axes=tuple(range(len(sliding.kernel))))


def _maxima(input: Any, return_indices: bool, axes: int, *geometry: Any) -> Value:
    peaks = _max_pool(input, axes, *geometry)
    if not return_indices:
        return peaks
    x = without_derivatives(array_operand(input))
    sliding, margins = _layout(f"MaxPool{axes}d", axes, x.shape, *geometry)
    # Padding has a place past the last one, so that it loses every tie.
    count = math.prod(x.shape[-axes:])
    places = np.arange(count, dtype=np.int64).reshape((1,) * (x.ndim - axes) + x.shape[-axes:])
    values, places = (
        _windows(with_margins(x, margins), sliding),
        _windows(with_margins(places, margins, count), sliding),
    )
    winners = (values == without_derivatives(peaks)) | (values != values)
    return peaks, np.min(where(winners, places, count), tuple(range(axes)))


@fused()
def _max_pool(
    input: Any, axes: int, kernel: Size, stride: Size | None, padding: Size, dilation: Size, ceil: bool
) -> Value:
    layer = f"MaxPool{axes}d"
    x = expect_grid(layer, input, axes)
    sliding, margins = _layout(layer, axes, x.shape, kernel, stride, padding, dilation, ceil)
    lowest = -np.inf if x.dtype.kind == "f" else 0 if x.dtype.kind == "b" else np.iinfo(x.dtype).min
    return _pool(first_maximum, with_margins(x, margins, lowest), sliding)


@fused()
@at_least_float32
def _average_pool(
    input: Any, axes: int, kernel: Size, stride: Size | None, padding: Size, ceil: bool, count_pad: bool, divisor: Any
) -> Value:
    layer = f"AvgPool{axes}d"
    x = float_operand(expect_grid(layer, input, axes))
    sliding, margins = _layout(layer, axes, x.shape, kernel, stride, padding, 1, ceil)
    sums = _pool(_total, with_margins(x, margins), sliding)
    if divisor is not None:
        return sums / expect_count(layer, "divisor_override", divisor)
    if all(after == before * count_pad for before, after in margins):
        return sums / math.prod(sliding.kernel)
    counts = []
    for axis, ((pad, _), size, step) in enumerate(zip(margins, sliding.kernel, sliding.stride, strict=True), -axes):
        starts, edge = np.arange(sums.shape[axis]) * step - pad, pad * count_pad
        counts.append(np.minimum(starts + size, x.shape[axis] + edge) - np.maximum(starts, -edge))
    return sums / functools.reduce(np.multiply.outer, counts).astype(x.dtype)


@fused()
@at_least_float32
def _adaptive_pool(input: Any, axes: int, output_size: OutputSize) -> Value:
    layer = f"AdaptiveAvgPool{axes}d"
    x = float_operand(expect_grid(layer, input, axes))
    Sliding(*[(1,) * axes] * 3).expect_room(layer, x.shape, [(0, 0)] * axes)
    lengths = x.shape[-axes:]
    given = as_tuple(output_size)
    given *= axes if len(given) == 1 else 1
    if len(given) != axes:
        raise ValueError(f"{layer} expects output_size to be one integer or {axes}, but got {output_size!r}.")
    sizes = per_axis(
        layer, "output_size", [n if size is None else size for size, n in zip(given, lengths, strict=True)], axes
    )
    if max(sizes) == 1:
        return reduce_sum(x, axes=tuple(range(x.ndim - axes, x.ndim)), keepdims=True) / math.prod(lengths)
    if not any(n % size for n, size in zip(lengths, sizes, strict=True)):
        kernel = tuple(n // size for n, size in zip(lengths, sizes, strict=True))
        return _pool(_total, x, Sliding(kernel, kernel, (1,) * axes)) / math.prod(kernel)
    for axis, size in enumerate(sizes, -axes):
        x = means_along(x, axis, size)
    return x


def means_along(x: Value, axis: int, size: int) -> Value:
    """Means of `size` runs along an axis, which may differ in length and overlap."""
    x = np.moveaxis(x, axis, 0)
    edges = np.arange(size + 1) * len(x)
    starts, ends = edges[:-1] // size, -(-edges[1:] // size)
    index = starts + np.arange((ends - starts).max())[:, None]
    others = (..., *[None] * (x.ndim - 1))
    runs = where((index < ends)[others], gather(x, np.minimum(index, ends - 1)), 0)
    return np.moveaxis(_total(runs, axes=(0,)) / (ends - starts).astype(x.dtype)[others], 0, axis)


class _Pool(Module):
    axes: int

    def __init__(self, kernel_size: Size, stride: Size | None, padding: Size, ceil_mode: bool) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode


class _MaxPool(_Pool):
    return_indices = False  # For a layer that was pickled without it.

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation, self.return_indices = dilation, return_indices

    def forward(self, input: Any) -> Value:
        geometry = (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        return _maxima(input, self.return_indices, self.axes, *geometry)


class _AveragePool(_Pool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Any) -> Value:
        geometry = (self.kernel_size, self.stride, self.padding, self.ceil_mode)
        return _average_pool(input, self.axes, *geometry, self.count_include_pad, self.divisor_override)


class _AdaptivePool(Module):
    axes: int

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Any) -> Value:
        return _adaptive_pool(input, self.axes, self.output_size)


class MaxPool1d(_MaxPool):
    """Applies `functional.max_pool1d`."""

    axes = 1


class MaxPool2d(_MaxPool):
    """Applies `functional.max_pool2d`."""

    axes = 2


class AvgPool1d(_AveragePool):
    """Applies `functional.avg_pool1d`."""

    axes = 1


class AvgPool2d(_AveragePool):
    """Applies `functional.avg_pool2d`."""

    axes = 2


class AdaptiveAvgPool1d(_AdaptivePool):
    """Applies `functional.adaptive_avg_pool1d`."""

    axes = 1


class AdaptiveAvgPool2d(_AdaptivePool):
    """Applies `functional.adaptive_avg_pool2d`."""

    axes = 2
