"""How a `Variable` holds its data, so that no later write changes what a graph has saved.

Data is either exposed, which means that user code can reach and change it, or it never changes. A graph copies only
exposed data, and exposing data copies it only if something else still holds it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from bibun.autodiff.graph import Node
from bibun.autodiff.nesting import layout_of
from bibun.ops.array import Array
from bibun.ops.primitive import Shape, Value, Wrapper, shape_property, snapshot
from bibun.ops.views import Origin, RunTimeView, family
from bibun.tape.tracing import Traced

_copying: ContextVar[bool] = ContextVar("copying", default=True)
copying = _copying.get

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
    if (exposed or (type(base := value.base) is np.ndarray and base.size > 4 * value.size)) and copying():
        return value.copy("K")
    return value


class Storage(Array):
    __slots__ = ("_exposed", "_node", "_value", "level")
    _value: Value
    """Not `_data`: `np.ma` takes that from any object, and would lose the gradient."""
    _exposed: bool
    _node: Node | None

    @shape_property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype:
        return self._value.dtype

    @property
    def size(self) -> int:
        return self._value.size

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._value.item()

    def layout(self) -> np.ndarray:
        return layout_of(self._value)

    def follow(self, origin: Origin) -> None:
        if getattr(origin.parent, "is_scalar", False):  # A scalar has no memory to share.
            return
        super().follow(origin)
        if isinstance(origin.primitive, RunTimeView) and getattr(origin.parent, "_exposed", False):
            self._value, self._exposed = snapshot(self._value), True  # It was gathered, but eagerly it is a view.
        if self._exposed and isinstance(self._value, Array) and isinstance(origin.parent, Storage):
            self._value.follow(origin._replace(parent=origin.parent._value))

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

    def _take(self, value: "Storage", in_place: bool) -> None:
        """Take over the data of `value`. `in_place` makes it an ordinary write, which other holders see."""
        if in_place and self._exposed and self._origin is None:
            self._value[...] = value._value
        elif self._origin is None and value._exposed:
            self._value, self._exposed = snapshot(value._value), False
        else:
            self._value, self._exposed = value._value, value._exposed

    def _show(self, prefix: str) -> str:
        if isinstance(self._value, Wrapper):
            return repr(self._value)
        shown = np.array2string(np.asarray(self._value), separator=", ", prefix=prefix)
        return shown if self.dtype in (np.float64, np.int64, bool) else f"{shown}, dtype={self.dtype}"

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
