"""Works on the rows of a large batch where they lie: on a GPU, or some at a time on all cores, to save memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.backends.cpu.cores import thread_count
from bibun.compilation import compile as compiled
from bibun.ops.devices import DeviceArray

_BLOCK = 2**19


def by_blocks(function: Callable[..., np.ndarray], *arrays: Any) -> np.ndarray:
    """The function's result for each row. The first array has rows, and one that has not is given whole."""
    if isinstance(arrays[0], DeviceArray):
        return by_columns(_compiled(function, tuple(map(np.shape, arrays)))(*arrays))
    size = max(1, _BLOCK // arrays[0][:1].size)
    if len(arrays[0]) <= size:
        return function(*arrays)
    from concurrent.futures import ThreadPoolExecutor

    errors = np.geterr()

    def block(first: int) -> np.ndarray:
        with np.errstate(**errors):
            return function(*(each[first : first + size] if each.ndim > 1 else each for each in arrays))

    with ThreadPoolExecutor(thread_count()) as pool:
        return np.concatenate(list(pool.map(block, range(0, len(arrays[0]), size))))


@functools.lru_cache(maxsize=64)
def _compiled(function: Callable[..., Any], shapes: tuple) -> Callable[..., Any]:
    return compiled(function)


def fetched(array: Any) -> Any:
    """A NumPy array in place of one on a GPU."""
    if not isinstance(array, DeviceArray):
        return array
    array.fetch_into(copy := np.empty(array.shape, array.dtype))
    return copy


def by_columns(table: Any) -> np.ndarray:
    """A table from a GPU, with each column in one piece, as that is how it is read."""
    return fetched(table.T).T


def row_of(array: Any, at: Any) -> np.ndarray:
    # A plain number would be compiled into the GPU's kernel.
    return fetched(array[np.array([at])])[0] if isinstance(array, DeviceArray) else array[at]


def with_rows(array: Any, rows: Sequence[int] | np.ndarray, new: Any) -> Any:
    """The array with `rows` replaced by the first ones of `new`. A NumPy array is changed in place."""
    if not isinstance(array, DeviceArray):
        array[rows] = fetched(new)[: len(rows)]
        return array
    # A GPU would assign one row after another, lest two be the same, but it looks them all up at once.
    sources = np.full(len(array), -1)
    sources[rows] = np.arange(len(rows))
    new = new if isinstance(new, DeviceArray) else np.resize(new, (rounded_up(len(rows)), *array.shape[1:]))
    return _compiled(_merged, (array.shape, new.shape))(array, new, sources)


def _merged(old: Any, new: Any, sources: Any) -> Any:
    return np.where(sources.reshape(-1, *[1] * (old.ndim - 1)) < 0, old, new[sources])


def rounded_up(rows: int) -> int:
    """One of a few sizes, so that code is seldom compiled anew. Up to 65,536 rows a GPU has threads to spare."""
    whole = 1 << (max(rows, 64) - 1).bit_length()
    return whole if whole <= 2**16 else rows + -rows % (whole // 8)
