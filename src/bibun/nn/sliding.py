"""The geometry that convolutions and pooling share: a kernel that slides over the last axes of an array."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from bibun.nn.checks import expect_shape
from bibun.ops.primitive import Shape, Value
from bibun.ops.shaping import as_dtype, spread_to
from bibun.ops.windows import Region, Walk, place

_AXIS_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
Margins = Sequence[tuple[int, int]]
"""The padding before and after each of the last axes."""


class Sliding(NamedTuple):
    kernel: Shape
    stride: Shape
    dilation: Shape

    @property
    def spans(self) -> Shape:
        """How far the kernel reaches along each axis."""
        return tuple(gap * (n - 1) + 1 for n, gap in zip(self.kernel, self.dilation, strict=True))

    def walks(self, shape: Shape) -> tuple[list[Walk], list[Walk], list[Walk]]:
        """The walks over the leading axes, within the kernel, and over the kernel's positions."""
        first = len(shape) - len(self.kernel)
        axes = range(first, len(shape))
        return (
            [Walk(axis, 1, shape[axis]) for axis in range(first)],
            list(map(Walk, axes, self.dilation, self.kernel)),
            [
                Walk(axis, step, (shape[axis] - span) // step + 1)
                for axis, step, span in zip(axes, self.stride, self.spans, strict=True)
            ],
        )

    def region(self, shape: Shape) -> Region:
        leading, kernel, positions = self.walks(shape)
        return Region((0,) * len(shape), (*leading, *kernel, *positions))

    def expect_room(self, layer: str, shape: Shape, margins: Margins) -> None:
        least = tuple(max(span - sum(margin), 1) for span, margin in zip(self.spans, margins, strict=True))
        if any(n < needed for n, needed in zip(shape[-len(least) :], least, strict=True)):
            raise ValueError(
                f"{layer} with a kernel of {self.kernel} expects input whose last axes are at least {least}, "
                f"but got shape {shape}; use a larger input, a smaller kernel or more padding."
            )


def expect_grid(layer: str, input: Any, axes: int, channels: int | str = "channels") -> Value:
    """A signal, image or volume, or a batch of them."""
    names = _AXIS_NAMES[axes]
    return expect_shape(layer, "input", input, ("batch", channels, *names), (channels, *names))


def with_margins(x: Value, margins: Margins, fill: Any = 0) -> Value:
    """`x` surrounded by a constant."""
    if not any(map(any, margins)):
        return x
    margins = [(0, 0)] * (x.ndim - len(margins)) + list(margins)
    base = spread_to(as_dtype(fill, x.dtype), tuple(n + sum(each) for n, each in zip(x.shape, margins, strict=True)))
    walks = tuple(Walk(axis, 1, n) for axis, n in enumerate(x.shape))
    return place(base, x, region=Region(tuple(before for before, _ in margins), walks), add=False)
