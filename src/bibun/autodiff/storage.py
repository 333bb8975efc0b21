"""How a `Variable` holds its data, so that no later write changes what a graph has saved.

Data is either exposed, which means that user code can reach and change it, or it never changes. A graph copies only
exposed data, and exposing data copies it only if something else still holds it.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from bibun.autodiff import nesting
from bibun.ops.array import Array
from bibun.ops.devices import refuse_mixture
from bibun.ops.levels import paused
from bibun.ops.primitive import Shape, Value, Wrapper, shape_property, snapshot, type_of
from bibun.ops.views import Origin, RunTimeView, family
from bibun.tape.tracing import Traced

if TYPE_CHECKING:
    from bibun.autodiff.graph import Node

_copying: ContextVar[bool] = ContextVar("copying", default=True)

# Until glibc has freed one large block, it hands a graph's memory back to the system after each step, and the page
# faults of the next then take longer than its arithmetic. This block is never touched.
np.empty(16 << 20, np.uint8)


@contextmanager
def keep_references() -> Iterator[None]:
    """Let the graph keep references to the arrays that it needs, rather than copies.

    This saves time and memory. In return, do not change those arrays before `backward`.
    """
    token = _copying.set(False)
    try:
        yield
    finally:
        _copying.reset(token)


def saved(value: Value, exposed: bool) -> Value:
    """What a graph keeps of a value that a rule will read: the same, out of reach of later writes."""
    if type(value) is not np.ndarray:
        return value.snapshot() if exposed and isinstance(value, Wrapper) else value
    # A small view would keep its whole array alive.
    if (exposed or (type(base := value.base) is np.ndarray and base.size > 4 * value.size)) and _copying.get():
        return value.copy("K")
    return value


def check_devices(operands: Sequence[Value]) -> None:
    """Plain arrays and single numbers are constants, which go where they are needed. Other Variables do not."""
    for x in operands:
        if isinstance(x, Storage) and type(x._value) is np.ndarray and x.shape:
            refuse_mixture(f"the {type(x).__name__} {x._name or type_of(x)}")


class Storage(Array):
    """The part of a `Variable` that is an array like NumPy's."""

    __slots__ = ("_computed", "_exposed", "_name", "_node", "_spent", "_value", "level")
    _value: Value
    """Not `_data`: `np.ma` takes that from any object, and would lose the gradient."""
    _node: "Node | None"
    """None for a constant."""
    _name: str | None
    _exposed: bool
    _computed: bool | None
    """An operation made it, so that NumPy would have a scalar here if it is 0-d. None if that one gives an array."""
    _spent: bool
    """`backward` has been called on it, so that `float` loses nothing."""

    @shape_property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype:
        return self._value.dtype

    @property
    def size(self) -> int:
        return self._value.size

    @property
    def is_scalar(self) -> bool:
        is_marked = self._origin is not None or self._computed is None
        return self._value.shape == () and not is_marked and (self._computed or self._in_transform)

    def mark_as_array(self) -> None:
        self._computed = None

    @property
    def _in_transform(self) -> bool:
        """Whether this is a transform's own Variable, rather than a user's."""
        return self.level > 0 and self.level % 2 == 0

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._value.item()

    def layout(self) -> np.ndarray:
        if self._exposed and type(self._value) is np.ndarray and not self._value.flags.forc:
            return self._value  # A stand-in would lack its gaps.
        return nesting.layout_of(self._value)

    def follow(self, origin: Origin) -> None:
        if getattr(origin.parent, "is_scalar", False):  # A scalar has no memory to share.
            self._computed = nesting.keeps_scalar(origin) or None
            return
        super().follow(origin)
        if isinstance(origin.primitive, RunTimeView) and getattr(origin.parent, "_exposed", False):
            self._value, self._exposed = snapshot(self._value), True  # It was gathered, but eagerly it is a view.
        if self._exposed and isinstance(self._value, Array) and isinstance(origin.parent, Storage):
            self._value.follow(origin._replace(parent=origin.parent._value))

    def concretize(self) -> Value:
        ended = self._in_transform and self.level not in nesting.running
        if self._node is not None and not self._spent and self.level > paused() and not ended:
            from bibun.autodiff.presence import may_be_constant  # It reads the graph, which is built on this file.

            if not may_be_constant(self._node, nesting.LOSES_GRADIENT):
                nesting.refuse_release()
        return self._expose()

    def _expose(self) -> Value:
        """Hand the data to user code. Graphs and other Variables may hold it too, and they keep the original."""
        if self._exposed:
            return self._value
        root: Any
        root, *views = family(self) if self._views or self._origin else (self,)
        if not root._exposed:
            if isinstance(root._value, Wrapper):
                root._value = root._value.snapshot()
                if isinstance(root._value, Traced):
                    root._value.scalar = root._value.weak = False
            elif type(root._value) is not np.ndarray:
                root._value = np.array(root._value)
            elif not root._holds_alone():
                root._value = np.array(root._value, order="K" if all(root._value.strides) else "C")
            root._exposed = True
        each: Any
        for each in views:
            if not each._exposed:
                each._value, each._exposed = each._origin.apply(each._origin.parent._value), True
                each.follow(each._origin)
        return self._value

    def _holds_alone(self) -> bool:
        """Whether nothing else refers to the memory of its ndarray."""
        return self._value.base is None and sys.getrefcount(self._value) <= 2 and self._value.flags.writeable

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        if isinstance(self._value, Wrapper):
            shown = repr(self._value)
        else:
            shown = np.array2string(np.asarray(self._value), separator=", ", prefix=prefix)
            shown += "" if self.dtype in (np.float64, np.int64, bool) else f", dtype={self.dtype}"
        return prefix + shown + ("" if self._name is None else f", name={self._name!r}") + ")"

    def __bool__(self) -> bool:
        return bool(self._value)

    def __index__(self) -> int:
        return self._value.__index__()

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        if isinstance(self._value, Wrapper):
            return format(self._value, spec)
        if self._value.size == 1:
            return format(self.item(), spec)
        return np.array2string(self._value, separator=", ", formatter={"all": lambda x: format(x, spec)})
