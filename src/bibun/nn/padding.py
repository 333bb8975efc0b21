"""`functional.pad` as layers."""

from typing import Any

from bibun.nn.checks import Size, as_tuple
from bibun.nn.convolution import pad
from bibun.nn.module import Module
from bibun.ops.primitive import Value


class _Pad(Module):
    axes: int
    mode = "constant"
    value: float | None = None

    def __init__(self, padding: Size) -> None:
        super().__init__()
        amounts = as_tuple(padding)
        if len(amounts) not in (1, 2 * self.axes):
            name = type(self).__name__
            raise ValueError(f"{name} expects padding to be one integer or {2 * self.axes}, but got {padding!r}.")
        self.padding = amounts * (2 * self.axes // len(amounts))

    def forward(self, input: Any) -> Value:
        return pad(input, self.padding, self.mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: Size, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """Pads the last axis with zeros."""

    axes = 1


class ZeroPad2d(_Pad):
    """Pads the last two axes with zeros."""

    axes = 2


class ZeroPad3d(_Pad):
    """Pads the last three axes with zeros."""

    axes = 3


class ConstantPad1d(_ConstantPad):
    """Pads the last axis with `value`."""

    axes = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two axes with `value`."""

    axes = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three axes with `value`."""

    axes = 3


class ReflectionPad1d(_Pad):
    """Pads the last axis with a mirror image."""

    axes, mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two axes with a mirror image."""

    axes, mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads the last three axes with a mirror image."""

    axes, mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last axis with the values at the edge."""

    axes, mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads the last two axes with the values at the edge."""

    axes, mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads the last three axes with the values at the edge."""

    axes, mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads the last axis with the values from the other end."""

    axes, mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads the last two axes with the values from the other end."""

    axes, mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads the last three axes with the values from the other end."""

    axes, mode = 3, "circular"
