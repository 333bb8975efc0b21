"""Convolutions, each one contraction of the weight with a sliding window of the input, and padding."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.eager.fused import LARGE, fused
from bibun.nn import init
from bibun.nn.checks import Size, expect_choice, expect_count, expect_multiple, expect_shape, is_off, per_axis
from bibun.nn.dense import new_parameter
from bibun.nn.module import Module
from bibun.nn.sliding import Margins, Sliding, expect_grid, with_margins
from bibun.ops.contraction import contract
from bibun.ops.operands import array_operand
from bibun.ops.primitive import ArrayType, Shape, Value, zeros
from bibun.ops.shaping import as_shape
from bibun.ops.windows import place, window

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def conv1d(
    input: Any, weight: Any, bias: Any = None, stride: Size = 1, padding: Any = 0, dilation: Size = 1, groups: int = 1
) -> Value:
    """As `conv2d`, with a weight of shape (out, in / groups, length)."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any, weight: Any, bias: Any = None, stride: Size = 1, padding: Any = 0, dilation: Size = 1, groups: int = 1
) -> Value:
    """The weight has shape (out, in / groups, height, width). `padding` may also be `"same"` or `"valid"`."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Any, weight: Any, bias: Any = None, stride: Size = 1, padding: Any = 0, dilation: Size = 1, groups: int = 1
) -> Value:
    """As `conv2d`, with a weight of shape (out, in / groups, depth, height, width)."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Value:
    """The weight has shape (in, out / groups, length)."""
    return _spread(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Value:
    """The weight has shape (in, out / groups, height, width)."""
    return _spread(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    """Pad by `(before, after)` for the last axis, then the one before it, and so on. Negative amounts crop."""
    x = array_operand(input)
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"pad expects two amounts for each of up to {x.ndim} axes, but got {tuple(pad)}.")
    fill = 0 if value is None else value
    if expect_choice("pad", "a mode", mode, ("constant", *_NUMPY_MODES)) != "constant" and not is_off(fill):
        raise ValueError(f"pad takes a value only in mode 'constant', but the mode is {mode!r}.")
    amounts = list(zip(pad[-2::-2], pad[::-2], strict=True))
    if any(n + sum(pair) < 0 for n, pair in zip(x.shape[::-1], amounts[::-1], strict=False)):
        raise ValueError(f"pad cannot crop input of shape {x.shape} by {tuple(pad)}.")
    margins = [(max(before, 0), max(after, 0)) for before, after in amounts]
    kept = (..., *(slice(max(-before, 0), after if after < 0 else None) for before, after in amounts))
    if mode == "circular" and min(pad, default=0) < 0:  # PyTorch crops first in this mode alone.
        if 0 in x[kept].shape[-len(amounts) :] and max(pad) > 0:
            raise ValueError(f"pad cannot wrap input of shape {x.shape} by {tuple(pad)}: the crop leaves nothing.")
        return _extend("pad", x[kept].copy(), margins, mode)
    y = with_margins(x, margins, fill) if mode == "constant" else _extend("pad", x, margins, mode)
    if min(pad, default=0) < 0:
        y = y[kept]
    return y.copy() if y is x or min(pad) < 0 else y


def _extend(layer: str, x: Value, margins: Margins, mode: str) -> Value:
    """`x` surrounded by its own values."""
    if mode == "reflect" and any(max(pair) >= n for n, pair in zip(x.shape[::-1], margins[::-1], strict=False)):
        raise ValueError(f"{layer} cannot reflect input of shape {x.shape} by {margins}: an axis is too short.")
    for axis, margin in enumerate(margins, x.ndim - len(margins)):
        if any(margin):
            x = np.take(x, np.pad(np.arange(x.shape[axis]), margin, _NUMPY_MODES[mode]), axis)  # type: ignore[call-overload]
    return x


def _sliding(layer: str, axes: int, kernel: Size, stride: Size, dilation: Size) -> Sliding:
    sizes = {"kernel_size": kernel, "stride": stride, "dilation": dilation}
    return Sliding(*(per_axis(layer, what, size, axes) for what, size in sizes.items()))


def _margins(layer: str, padding: Any, sliding: Sliding) -> Margins:
    if not isinstance(padding, str):
        return [(n, n) for n in per_axis(layer, "padding", padding, len(sliding.kernel), least=0)]
    if expect_choice(layer, "a padding", padding, ("same", "valid")) == "valid":
        return [(0, 0)] * len(sliding.kernel)
    if max(sliding.stride) > 1:
        raise ValueError(f"{layer} with padding='same' needs a stride of 1, but got {sliding.stride}; give a number.")
    return [((span - 1) // 2, span // 2) for span in sliding.spans]


def _labels(axes: int, batched: bool, groups: int) -> tuple[str, str, str]:
    """The labels of a convolution's weight, window and output."""
    kernel, positions, group = "ijk"[:axes], "xyz"[:axes], "g" * (groups > 1)
    leading = "n" * batched + group
    return f"{group}oc{kernel}", f"{leading}c{kernel}{positions}", f"{leading}o{positions}"


def _grouped(shape: Shape, axis: int, groups: int) -> Shape:
    return shape if groups == 1 else (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


def _expect_weight(layer: str, axes: int, weight: Any, groups: int) -> Value:
    weight = expect_shape(layer, "a weight", weight, ("channels", "channels", *["kernel_size"] * axes))
    expect_multiple(layer, "the weight's first axis", weight.shape[0], "groups", groups)
    return weight


def _add_bias(layer: str, y: Value, bias: Any, axes: int) -> Value:
    if bias is None:
        return y
    channels = y.shape[-axes - 1]
    return y + as_shape(expect_shape(layer, "a bias", bias, (channels,)), (channels, *(1,) * axes))


@fused(LARGE / 2)
def _convolve(
    axes: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Size,
    padding: Any,
    dilation: Size,
    groups: int,
    mode: str = "zeros",
) -> Value:
    layer = f"Conv{axes}d"
    weight = _expect_weight(layer, axes, weight, groups)
    x = expect_grid(layer, input, axes, weight.shape[1] * groups)
    sliding = _sliding(layer, axes, weight.shape[2:], stride, dilation)
    margins, batch = _margins(layer, padding, sliding), x.shape[: -axes - 1]
    sliding.expect_room(layer, x.shape, margins)
    x = with_margins(x, margins) if mode == "zeros" else _extend(layer, x, margins, mode)
    x = as_shape(x, _grouped(x.shape, len(batch), groups))
    # With the weight first, NumPy's copy of the window runs along the input's rows, not along the kernel's.
    y = contract(
        as_shape(weight, _grouped(weight.shape, 0, groups)),
        window(x, region=sliding.region(x.shape)),
        labels=_labels(axes, bool(batch), groups),
    )
    return _add_bias(layer, as_shape(y, (*batch, weight.shape[0], *y.shape[-axes:])), bias, axes)


@fused(LARGE / 2)
def _spread(
    axes: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
) -> Value:
    """A convolution's transpose: each input element adds a scaled kernel into the output."""
    layer = f"ConvTranspose{axes}d"
    weight = _expect_weight(layer, axes, weight, groups)
    x = expect_grid(layer, input, axes, weight.shape[0])
    sliding = _sliding(layer, axes, weight.shape[2:], stride, dilation)
    cuts, extras = per_axis(layer, "padding", padding, axes, least=0), _extras(layer, output_padding, sliding)
    lengths = [n + extra for n, extra in zip(_spread_lengths(x.shape, sliding, cuts), extras, strict=True)]
    if min(*lengths, *x.shape[-axes:]) < 1:
        raise ValueError(f"{layer} with padding {cuts} has no output for input of shape {x.shape}; pad it less.")

    batch, channels = x.shape[: -axes - 1], weight.shape[1] * groups
    of_weight, of_window, of_input = _labels(axes, bool(batch), groups)
    parts = contract(
        as_shape(weight, _grouped(weight.shape, 0, groups)),
        as_shape(x, _grouped(x.shape, len(batch), groups)),
        labels=(of_weight, of_input, of_window),
    )
    reached = _spread_lengths(x.shape, sliding, (0,) * axes)
    room = [max(reach, cut + n) for reach, cut, n in zip(reached, cuts, lengths, strict=True)]
    leading = parts.shape[: -2 * axes]
    base = zeros(ArrayType((*leading, *room), parts.dtype))
    y = place(base, parts, region=sliding.region((*leading, *reached)), add=True)
    if room != lengths:
        y = y[(..., *(slice(cut, cut + n) for cut, n in zip(cuts, lengths, strict=True)))]
    return _add_bias(layer, as_shape(y, (*batch, channels, *lengths)), bias, axes)


def _spread_lengths(shape: Shape, sliding: Sliding, cuts: Shape) -> list[int]:
    """The lengths of a transposed convolution's output, before any output padding."""
    along = zip(shape[-len(cuts) :], sliding.stride, sliding.spans, cuts, strict=True)
    return [(n - 1) * step + span - 2 * cut for n, step, span, cut in along]


def _extras(layer: str, output_padding: Size, sliding: Sliding) -> Shape:
    extras = per_axis(layer, "output_padding", output_padding, len(sliding.kernel), least=0)
    if any(extra >= max(pair) for extra, *pair in zip(extras, sliding.stride, sliding.dilation, strict=True)):
        raise ValueError(
            f"{layer} expects output_padding {extras} to be less than the stride {sliding.stride} "
            f"or the dilation {sliding.dilation}."
        )
    return extras


class _Convolution(Module):
    axes: int
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        layer = type(self).__name__
        for what, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            expect_multiple(layer, what, expect_count(layer, what, channels), "groups", groups)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = sliding = _sliding(
            layer, self.axes, kernel_size, stride, dilation
        )
        margins = _margins(layer, padding, sliding)
        self.padding: Any = padding if isinstance(padding, str) else tuple(before for before, _ in margins)
        modes = ("zeros",) if self.transposed else ("zeros", *_NUMPY_MODES)
        self.padding_mode = expect_choice(layer, "a padding_mode", padding_mode, modes)
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.weight = new_parameter((first, second // groups, *self.kernel_size), dtype)
        self.bias = new_parameter((out_channels,), dtype, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.fan_uniform_(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def forward(self, input: Any) -> Value:
        geometry = (self.stride, self.padding, self.dilation, self.groups, self.padding_mode)
        return _convolve(self.axes, input, self.weight, self.bias, *geometry)


class _TransposedConvolution(_Convolution):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        *,
        dtype: Any = None,
    ) -> None:
        layer = type(self).__name__
        padding = per_axis(layer, "padding", padding, self.axes, least=0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, dtype=dtype
        )
        self.output_padding = _extras(layer, output_padding, Sliding(self.kernel_size, self.stride, self.dilation))

    def forward(self, input: Any, output_size: Sequence[int] | None = None) -> Value:
        """Several input sizes convolve to one output size; `output_size` says which of them to go back to."""
        extras = self.output_padding if output_size is None else self._extras_for(input, output_size)
        geometry = (self.stride, self.padding, extras, self.groups, self.dilation)
        return _spread(self.axes, input, self.weight, self.bias, *geometry)

    def _extras_for(self, input: Any, output_size: Sequence[int]) -> Shape:
        layer = type(self).__name__
        x = expect_grid(layer, input, self.axes, self.in_channels)
        wanted = per_axis(layer, "output_size", tuple(output_size)[-self.axes :], self.axes)
        least = _spread_lengths(x.shape, Sliding(self.kernel_size, self.stride, self.dilation), self.padding)
        extras = tuple(n - smallest for n, smallest in zip(wanted, least, strict=True))
        if not all(0 <= extra < step for extra, step in zip(extras, self.stride, strict=True)):
            most = [n + step - 1 for n, step in zip(least, self.stride, strict=True)]
            raise ValueError(f"{layer} can give sizes {least} to {most} for input of shape {x.shape}, not {wanted}.")
        return extras


class Conv1d(_Convolution):
    """A convolution over (batch, channels, length)."""

    axes = 1


class Conv2d(_Convolution):
    """A convolution over (batch, channels, height, width)."""

    axes = 2


class Conv3d(_Convolution):
    """A convolution over (batch, channels, depth, height, width)."""

    axes = 3


class ConvTranspose1d(_TransposedConvolution):
    """The transpose of `Conv1d`, which lengthens its input."""

    axes = 1


class ConvTranspose2d(_TransposedConvolution):
    """The transpose of `Conv2d`, which enlarges its input."""

    axes = 2
