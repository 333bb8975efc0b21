"""Convolution and pooling of images of shape (N, C, H, W), with the book's signatures."""

from typing import Any

import numpy as np

from bibun.dezero.operands import on_variables
from bibun.dezero.utils import get_deconv_outsize, pair
from bibun.nn import convolution
from bibun.nn.checks import expect_shape, per_axis
from bibun.nn.pooling import avg_pool2d, max_pool2d
from bibun.nn.sliding import Margins, Sliding, with_margins
from bibun.ops.operands import array_operand
from bibun.ops.primitive import ArrayType, Shape, Value, zeros
from bibun.ops.windows import place, window

_IMAGES = ("batch", "channels", "height", "width")


@on_variables
def conv2d(x: Any, W: Any, b: Any = None, stride: Any = 1, pad: Any = 0) -> Value:
    """`W` has shape (out channels, channels, KH, KW)."""
    return convolution.conv2d(x, W, b, stride, pad)


@on_variables
def deconv2d(x: Any, W: Any, b: Any = None, stride: Any = 1, pad: Any = 0, outsize: Any = None) -> Value:
    """`W` has shape (channels, out channels, KH, KW). `outsize` picks among the sizes that convolve to that of `x`."""
    extras: Any = 0
    if outsize is not None:
        least = tuple(map(get_deconv_outsize, x.shape[2:], W.shape[2:], pair(stride), pair(pad)))
        extras = tuple(n - smallest for n, smallest in zip(pair(outsize), least, strict=True))
        if not all(0 <= extra < step for extra, step in zip(extras, pair(stride), strict=True)):
            raise ValueError(f"deconv2d cannot give the size {outsize}: it gives {least}, or less than a stride more.")
    return convolution.conv_transpose2d(x, W, b, stride, pad, extras)


@on_variables
def pooling(x: Any, kernel_size: Any, stride: Any = 1, pad: Any = 0) -> Value:
    """The maximum of each window. Padding never wins, and the first of a tie gets the gradient."""
    x = expect_shape("pooling", "input", x, _IMAGES)
    sliding, margins = _geometry("pooling", x.shape, kernel_size, stride, pad)
    if any(margin >= n for (margin, _), n in zip(margins, sliding.kernel, strict=True)):
        raise ValueError(f"pooling with pad {pad} has windows of nothing but padding; keep it below {kernel_size}.")
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return max_pool2d(with_margins(x, margins, lowest), sliding.kernel, sliding.stride)


@on_variables
def average_pooling(x: Any, kernel_size: Any, stride: Any = 1, pad: Any = 0) -> Value:
    """The mean of each window, in which padding counts as zeros."""
    x = expect_shape("average_pooling", "input", x, _IMAGES)
    sliding, margins = _geometry("average_pooling", x.shape, kernel_size, stride, pad)
    return avg_pool2d(with_margins(x, margins), sliding.kernel, sliding.stride)


@on_variables
def im2col(x: Any, kernel_size: Any, stride: Any = 1, pad: Any = 0, to_matrix: bool = True) -> Value:
    """Every window, in shape (N·OH·OW, C·KH·KW) or, without `to_matrix`, (N, C, KH, KW, OH, OW)."""
    x = expect_shape("im2col", "input", x, _IMAGES)
    sliding, margins = _geometry("im2col", x.shape, kernel_size, stride, pad)
    padded = with_margins(x, margins)
    windows = window(padded, region=sliding.region(padded.shape))
    n, c, kh, kw, oh, ow = windows.shape
    return (windows.transpose(0, 4, 5, 1, 2, 3).reshape(n * oh * ow, c * kh * kw) if to_matrix else windows).copy()


@on_variables
def col2im(x: Any, input_shape: Shape, kernel_size: Any, stride: Any = 1, pad: Any = 0, to_matrix: bool = True) -> Any:
    """The transpose of `im2col`: windows are added back where they came from."""
    x, (n, c, height, width) = array_operand(x), input_shape
    sliding, margins = _geometry("col2im", tuple(input_shape), kernel_size, stride, pad)
    (top, _), (left, _) = margins
    padded = (n, c, height + 2 * top, width + 2 * left)
    (kh, kw), (oh, ow) = sliding.kernel, (walk[2] for walk in sliding.walks(padded)[2])
    if to_matrix:
        x = x.reshape(n, oh, ow, c, kh, kw).transpose(0, 3, 4, 5, 1, 2)
    x = expect_shape("col2im", "input", x, (n, c, kh, kw, oh, ow))
    images = place(zeros(ArrayType(padded, x.dtype)), x, region=sliding.region(padded), add=True)
    return images[:, :, top : top + height, left : left + width]


def _geometry(name: str, shape: Shape, kernel_size: Any, stride: Any, pad: Any) -> tuple[Sliding, Margins]:
    sliding = Sliding(per_axis(name, "kernel_size", kernel_size, 2), per_axis(name, "stride", stride, 2), (1, 1))
    margins = [(n, n) for n in per_axis(name, "pad", pad, 2, least=0)]
    sliding.expect_room(name, shape, margins)
    return sliding, margins


conv2d_simple, pooling_simple = conv2d, pooling
