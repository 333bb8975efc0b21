"""Goes through a large batch some rows at a time, on all cores, so that its temporary arrays stay small."""

from collections.abc import Callable

import numpy as np

from bibun.backends.cpu.cores import thread_count

_BLOCK = 2**19


def by_blocks(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """The function's result for each row. The first array has rows, and one that has not is given whole."""
    size = max(1, _BLOCK // arrays[0].shape[-1])
    if len(arrays[0]) <= size:
        return function(*arrays)
    from concurrent.futures import ThreadPoolExecutor

    errors = np.geterr()

    def block(first: int) -> np.ndarray:
        with np.errstate(**errors):
            return function(*(each[first : first + size] if each.ndim == 2 else each for each in arrays))

    with ThreadPoolExecutor(thread_count()) as pool:
        return np.concatenate(list(pool.map(block, range(0, len(arrays[0]), size))))
