"""What all transforms share: a level to run at, and a base for the array types that live only there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from bibun.ops import levels
from bibun.ops.array import Array
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import Shape, Value, shape_property, type_of

running: set[int] = set()
"""The levels of the transforms that have started and not yet ended, in any thread."""


@contextmanager
def transform_level() -> Iterator[int]:
    with levels.new_level() as level:
        running.add(level)
        try:
            yield level
        finally:
            running.discard(level)


class Transformed(Array):
    """An array inside a transform. It holds a `value` of a lower level, which nobody changes."""

    __slots__ = ("level", "value")
    value: Value

    @shape_property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def data(self) -> Value:
        """The values, without any derivative."""
        return values_only(self)

    def detach(self) -> Value:
        """A copy that no derivative passes through."""
        return stop_gradient(self)

    def item(self) -> Any:
        return self.value.item()

    def layout(self) -> np.ndarray:
        return layout_of(self.value)

    def sources(self) -> Sequence[Value]:
        """The values of lower levels through which gradients would pass."""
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
        return self.release().__index__()

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec and self.value.shape == () else str(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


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


def refuse_release() -> NoReturn:
    raise TypeError(
        "this would turn a differentiated value into a plain array or number, and lose its gradient. Use np.stack for "
        "np.array([...]) or any list, @ for .dot, np.sin for math.sin, and np.zeros(n, like=v) for an array to write "
        "into. SciPy's functions, apart from its ufuncs, convert too: use np.linalg, or np.logaddexp.reduce for "
        "logsumexp. For the value alone, use .item(), .detach() or .data."
    )


def refuse_unrecorded_write() -> NoReturn:
    raise RuntimeError(
        "an array that a transform is differentiating cannot be changed in place under no_grad: its derivative would "
        "no longer match its value. Change a .detach() of it, or write outside no_grad."
    )
