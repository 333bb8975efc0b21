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
    __slots__ = ("_data", "_exposed", "_node", "level")
    _data: Value
    _exposed: bool
    _node: Node | None

    @shape_property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def dtype(self) -> np.dtype:
        return self._data.dtype

    @property
    def size(self) -> int:
        return self._data.size

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._data.item()

    def layout(self) -> np.ndarray:
        return layout_of(self._data)

    def follow(self, origin: Origin) -> None:
        if getattr(origin.parent, "is_scalar", False):  # A scalar has no memory to share.
            return
        super().follow(origin)
        if isinstance(origin.primitive, RunTimeView) and getattr(origin.parent, "_exposed", False):
            self._data, self._exposed = snapshot(self._data), True  # It was gathered, but eagerly it is a view.
        if self._exposed and isinstance(self._data, Array) and isinstance(origin.parent, Storage):
            self._data.follow(origin._replace(parent=origin.parent._data))

    def _expose(self) -> Value:
        """Hand the data to user code. Graphs and other Variables may hold it too, and they keep the original."""
        if self._exposed:
            return self._data
        root: Any
        root, *views = family(self) if self._views or self._origin else (self,)
        if not root._exposed:
            if isinstance(root._data, Wrapper):
                root._data = root._data.snapshot()
                if isinstance(root._data, Traced):
                    root._data.scalar = root._data.weak = False
            elif type(root._data) is not np.ndarray:
                root._data = np.array(root._data)
            elif not root._holds_alone():
                root._data = np.array(root._data, order="K" if all(root._data.strides) else "C")
            root._exposed = True
        each: Any
        for each in views:
            if not each._exposed:
                each._data, each._exposed = each._origin.apply(each._origin.parent._data), True
                each.follow(each._origin)
        return self._data

    def _holds_alone(self) -> bool:
        """Whether nothing else refers to the memory of its ndarray."""
        return self._data.base is None and sys.getrefcount(self._data) <= 2 and self._data.flags.writeable

    def _take(self, value: "Storage", in_place: bool) -> None:
        """Take over the data of `value`. `in_place` makes it an ordinary write, which other holders see."""
        if in_place and self._exposed and self._origin is None:
            self._data[...] = value._data
        elif self._origin is None and value._exposed:
            self._data, self._exposed = snapshot(value._data), False
        else:
            self._data, self._exposed = value._data, value._exposed

    def _show(self, prefix: str) -> str:
        if isinstance(self._data, Wrapper):
            return repr(self._data)
        shown = np.array2string(np.asarray(self._data), separator=", ", prefix=prefix)
        return shown if self.dtype in (np.float64, np.int64, bool) else f"{shown}, dtype={self.dtype}"

    def __bool__(self) -> bool:
        return bool(self._data)

    def __index__(self) -> int:
        return self._data.__index__()

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        if isinstance(self._data, Wrapper):
            return format(self._data, spec)
        if self._data.size == 1:
            return format(self.item(), spec)
        return np.array2string(self._data, separator=", ", formatter={"all": lambda x: format(x, spec)})
