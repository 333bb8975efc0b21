"""Runs an eager update of many arrays as one native call, which rounds as NumPy does."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from bibun.eager.fused import LARGE, traps_errors
from bibun.ops.primitive import PLAIN

_WARM = 50
"""Small updates are compiled at this call, as a run that has come so far is likely to go on."""
_MOST_SIGNATURES = 64


class Updates:
    """The native code of one owner's updates. A copy starts with none."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, Callable[..., Any]] = {}
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._visits: Counter[Hashable] = Counter()

    def repeat(self, key: Hashable, arrays: Sequence[Any]) -> bool:
        """Do what was last compiled under `key`, if the arrays fit it. Native code checks them."""
        return key in self._latest and not traps_errors() and self._latest[key](*arrays) is None

    def run(self, function: Callable[..., None], key: Hashable, arrays: Sequence[Any]) -> None:
        """Call a function that writes into some of its arrays. `key` says what it computes."""
        if all(type(x) in PLAIN and x.dtype.char in "fd" and x.dtype.isnative for x in arrays):
            signature = (key, *((x.shape, x.dtype) for x in arrays))
            if signature not in self._compiled and len(self._compiled) < _MOST_SIGNATURES:
                self._consider(function, signature, arrays)
            if signature in self._compiled:
                self._latest[key] = self._compiled[signature]
                if self.repeat(key, arrays):
                    return
        function(*arrays)

    def _consider(self, function: Callable[..., None], signature: Hashable, arrays: Sequence[np.ndarray]) -> None:
        if len(self._visits) > 16 * _MOST_SIGNATURES:
            self._visits.clear()
        self._visits[signature] += 1
        is_large = any(x.size >= LARGE for x in arrays)
        if is_large or self._visits[signature] >= _WARM:
            from bibun.eager.calls import trace_update  # A short run need not load the compiler.

            self._compiled[signature] = trace_update(function, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Updates, ()
