"""How arrays lie in memory: which strides to compile for, which arrays overlap, and what to do when they differ."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from bibun.capture.heap.values import is_plain_array
from bibun.ops.primitive import ArrayType, Shape
from bibun.ops.windows import Region, Walk


class Layout(NamedTuple):
    """What compiled code expects of one input."""

    type: ArrayType
    strides: Shape | None = None
    """In elements, or None for C order."""
    written: bool = False
    copyable: bool = False
    """If it comes in another layout, copying it is better than compiling again."""
    on_card: bool = False


def native_type(array: Any) -> ArrayType:
    return ArrayType(array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))


def is_addressable(array: np.ndarray) -> bool:
    """Whether native code can use it where it lies."""
    return array.flags.aligned and array.dtype.isnative and not any(s % array.itemsize for s in array.strides)


def strides_of(array: np.ndarray) -> Shape | None:
    if array.flags.c_contiguous or not is_addressable(array):
        return None
    return tuple(stride // array.itemsize for stride in array.strides)


def overlapping(arrays: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """The groups of arrays whose ranges of memory meet."""
    groups: list[list[np.ndarray]] = []
    end = 0
    for (low, high), array in sorted(((byte_bounds(a), a) for a in arrays if a.size), key=operator.itemgetter(0)):
        if low >= end:
            groups.append([])
        groups[-1].append(array)
        end = max(end, high)
    return [group for group in groups if len(group) > 1]


def span(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, list[Region]] | None:
    """One flat view of the memory of overlapping arrays and where each lies in it, or None if there is no such view."""
    dtype, bounds = arrays[0].dtype, [byte_bounds(array) for array in arrays]
    low, high = min(low for low, _ in bounds), max(high for _, high in bounds)
    if any(array.dtype != dtype or not is_addressable(array) for array in arrays):
        return None
    first: Any = np.asarray(next(array for array, (start, _) in zip(arrays, bounds, strict=True) if start == low))
    forwards = first[(*(slice(None, None, -1 if stride < 0 else 1) for stride in first.strides), ...)]
    flat = as_strided(forwards, ((high - low) // dtype.itemsize,), (dtype.itemsize,))
    return flat, [_region(low, array) for array in arrays]


def owner_of(array: np.ndarray) -> np.ndarray:
    """The array that holds the memory of a view."""
    owner, base = array, array.base
    while base is not None:  # `as_strided` puts an object of its own in the chain.
        owner, base = base if isinstance(base, np.ndarray) else owner, getattr(base, "base", None)
    return owner


def region_in(owner: np.ndarray, array: np.ndarray) -> Region | None:
    """Where a view lies in its owner's memory, or None if it reads that as another dtype."""
    return _region(owner.ctypes.data, array) if array.dtype == owner.dtype else None


def region_of_parts(owner: np.ndarray, parts: np.ndarray) -> Region:
    """Where the complex elements lie of which a view shows the real or the imaginary parts."""
    return _region(owner.ctypes.data, parts, owner.itemsize)


def _region(start: int, array: np.ndarray, itemsize: int = 0) -> Region:
    itemsize = itemsize or array.itemsize
    walks = [Walk(0, stride // itemsize, n) for stride, n in zip(array.strides, array.shape, strict=True)]
    return Region(((array.ctypes.data - start) // itemsize,), tuple(walks))


class Joiner:
    """At run time, gives the flat view of arrays that overlap just as they did when traced; otherwise None."""

    def __init__(self, regions: list[Region], writeable: list[bool]) -> None:
        self._expected = (regions, writeable)
        self._last: tuple[Sequence[Any], Any] = ((None,), None)

    def __call__(self, *arrays: Any) -> np.ndarray | None:
        known, flat = self._last
        if all(map(operator.is_, arrays, known)):
            return flat
        if not all(map(is_plain_array, arrays)) or [len(group) for group in overlapping(arrays)] != [len(arrays)]:
            return None
        found = span(arrays)
        if found is None or (found[1], [array.flags.writeable for array in arrays]) != self._expected:
            return None
        self._last = (arrays, found[0])
        return found[0]


def _can_be(value: Any, layout: Layout) -> bool:
    if layout.type.weak:
        return type(value) is float
    if not is_plain_array(value) and not isinstance(value, np.generic):
        return False
    return native_type(value) == layout.type and (value.flags.writeable or not layout.written)


def run_adapted(run: Callable[..., Any], layouts: Sequence[Layout], values: Sequence[Any]) -> Any:
    """Call `run`, which has declined `values`, on copies where that helps. NotImplemented asks for another trace."""
    arrays, copied = list(values), []
    for value, layout in zip(values, layouts, strict=False):
        if not _can_be(value, layout):
            return NotImplemented
    for position, layout in enumerate(layouts):
        if layout.type.weak:
            continue
        array = arrays[position] = np.asarray(values[position])
        strides = strides_of(array)
        if strides != layout.strides and not layout.copyable:
            return NotImplemented
        if strides != layout.strides or not is_addressable(array):
            arrays[position] = np.array(array, layout.type.dtype, order="C")
            copied.append(position)
    # A copy would hide from the native code that an array shares memory with one that is written.
    written = [position for position, layout in enumerate(layouts) if layout.written]
    for position in copied:
        others = range(len(values)) if position in written else written
        if any(other != position and np.may_share_memory(values[position], values[other]) for other in others):
            return NotImplemented
    if run(*arrays) is not None:
        return NotImplemented
    for position in set(copied).intersection(written):
        values[position][...] = arrays[position]
    return None
