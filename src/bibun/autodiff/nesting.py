"""What all transforms share: a level to run at, and a base for the array types that live only there."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np

from bibun.ops import levels
from bibun.ops.array import Array
from bibun.ops.conversions import refused_conversion
from bibun.ops.devices import device_of
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import Shape, Value, shape_property, type_of
from bibun.ops.shaping import broadcast
from bibun.ops.views import Origin
from bibun.ops.windows import window

running: set[int] = set()
"""The levels of the transforms that have started and not yet ended, in any thread."""

LOSES_GRADIENT = """\
this would turn a differentiated value v into a plain array or number, and lose its gradient.
  y[i] = v, y += v         make y with np.zeros_like(v, shape=n), or write y = y + v
  np.array([v, w])         np.stack([v, w]), as for any list
  np.asarray(v)            v
  a.dot(v), math.sin(v)    a @ v, np.sin(v)
  float(v), for the value  v.item(), v.detach() or v.data"""


class transform_level:
    """A `with` block in which a transform runs. It gives the level."""

    __slots__ = ("_setting",)

    def __enter__(self) -> int:
        self._setting = levels.new_level()
        running.add(self._setting.value)
        return self._setting.__enter__()

    def __exit__(self, *_: object) -> None:
        running.discard(self._setting.value)
        self._setting.__exit__()


class Transformed(Array):
    """An array inside a transform. It holds a `value` of a lower level, which nobody changes."""

    __slots__ = ("_is_array", "level", "value")

    def __init__(self, value: Value, level: int) -> None:
        self.value, self.level = value, level
        self._origin = self._views = None
        self._is_array = False

    @shape_property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def device(self) -> str:
        return device_of(self.value)

    @property
    def data(self) -> Value:
        """The values, without any derivative."""
        return values_only(self)

    def detach(self) -> Value:
        """A copy that no derivative passes through."""
        return stop_gradient(self)

    def item(self) -> Any:
        return self.value.item()

    @property
    def is_scalar(self) -> bool:
        return not self.shape and self._origin is None and not self._is_array

    def mark_as_array(self) -> None:
        self._is_array = True

    def follow(self, origin: Origin) -> None:
        if not origin.parent.is_scalar:  # A scalar has no memory to share.
            super().follow(origin)
        elif not keeps_scalar(origin):
            self.mark_as_array()

    def like(self, original: Array) -> Self:
        """Itself, as a scalar only if `original` is one."""
        if not original.shape and not original.is_scalar:
            self.mark_as_array()
        return self

    def layout(self) -> np.ndarray:
        return layout_of(self.value)

    def sources(self) -> Sequence[Value]:
        return [self.value]

    def backward(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_backward()

    def check_running(self) -> None:
        if self.level not in running:
            raise RuntimeError(
                f"a {type_of(self)} from inside a transform is used after that transform has ended. "
                "Return it from the transformed function (has_aux=True) instead of storing it."
            )

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return self.concretize().__index__()

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec and self.value.shape == () else str(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


def keeps_scalar(origin: Origin) -> bool:
    """NumPy's scalars stay scalars when they are reshaped or transposed, but `s[...]` is an array."""
    return origin.primitive not in (window, broadcast)


def layout_of(value: Value) -> np.ndarray:
    """A stand-in with the value's order in memory, which decides whether a reshape is a view."""
    return value.layout() if isinstance(value, Array) else np.empty_like(value, bool)


def values_only(x: Value) -> Value:
    """A copy without derivatives. It is read-only, since a write into it would not reach `x`."""
    values = stop_gradient(x)
    return read_only(values) if isinstance(values, np.ndarray) else values


def read_only(x: Value) -> np.ndarray:
    view = np.asarray(x).view()
    view.flags.writeable = False
    return view


def refuse_backward() -> NoReturn:
    raise RuntimeError(
        "inside a transform, backward() can only reach Variables that were made inside it, since the transform's "
        "values cannot be stored in an outer .grad. Use bb.grad there, or return the value and call backward() outside."
    )


def refuse_concretization() -> NoReturn:
    raise refused_conversion("a differentiated value v", "which would lose its gradient", LOSES_GRADIENT)


def refuse_unrecorded_write() -> NoReturn:
    raise RuntimeError(
        "an array that a transform is differentiating cannot be changed in place under no_grad: its derivative would "
        "no longer match its value. Change a .detach() of it, or write outside no_grad."
    )
