"""Which arrays are still the call's own, though they have come from an unknown call or been given to one.

The real array cannot hold a differentiated or batched value, so its twin may be promoted only if no other code could
miss the write. As in the eager dialect, reference counts tell.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.backends.guards import Check
from bibun.capture.heap.guards import Guards, Source

_MOST_RESULTS = 16


def holds_alone(holder: list[Any]) -> bool:
    """Whether its item is an array, or a short tuple, and nothing else reaches the memory of any array there."""
    if not isinstance(holder[0], tuple):
        return type(holder[0]) is np.ndarray and _is_alone(holder, 0)
    if sys.getrefcount(holder[0]) > 2 or len(items := holder[0]) > _MOST_RESULTS:
        return False
    return all(_is_alone(items, at) for at in range(len(items)) if type(items[at]) is np.ndarray)


def _is_alone(holder: Sequence[Any], at: int) -> bool:
    """The array is never named, since not every Python would count a local."""
    if sys.getrefcount(holder[at]) > 2:
        return False
    if type(holder[at].base) is np.ndarray:
        return sys.getrefcount(holder[at].base) == 2 and holder[at].base.flags.owndata
    return holder[at].flags.owndata


def count_references(arrays: tuple[Any, ...], holder: list[Any]) -> list[int]:
    """Leave out that of the holder, which has a call's result: one that takes `out=` returns its argument."""
    return [sys.getrefcount(each) - (each is holder[0]) for each in arrays]


class Ownership:
    """Of twins that own their memory."""

    def __init__(self) -> None:
        self._conditions: dict[int, list[Source]] = {}
        """By a twin's id, the findings of cuts that all have to be true."""
        self._unread: dict[int, tuple[Any, Source]] = {}
        """By the id of a real array that a cut has returned, the whole result and the finding on it."""
        self._items: dict[int, list[Any]] = {}
        """By a result's id, the twins of its arrays."""

    def add_result(self, result: Any, is_alone: Source) -> None:
        if is_alone.value:
            arrays = [x for x in (result if isinstance(result, tuple) else [result]) if type(x) is np.ndarray]
            self._unread |= dict.fromkeys(map(id, arrays), (result, is_alone))

    def add_twin(self, twin: Any, real: Any) -> None:
        if id(real) in self._unread:
            result, is_alone = self._unread.pop(id(real))
            self._items.setdefault(id(result), []).append(twin)
            self.keep_if(twin, is_alone)

    def take_items(self, result: tuple[Any, ...]) -> list[Any]:
        """The tuple leaves the trace, and its real arrays with it. Give the twins that they have."""
        for each in result if len(result) <= _MOST_RESULTS else ():
            self._unread.pop(id(each), None)
        twins = self._items.pop(id(result), [])
        for twin in twins:
            self.give_away(twin)
        return twins

    def __contains__(self, twin: Any) -> bool:
        return id(twin) in self._conditions

    def keep_if(self, twin: Any, finding: Source) -> None:
        self._conditions.setdefault(id(twin), []).append(finding)

    def give_away(self, twin: Any) -> None:
        self._conditions.pop(id(twin), None)

    def require(self, twin: Any, guards: Guards) -> bool:
        """Whether the array is the call's own. The guard then checks that on each call."""
        for finding in self._conditions.get(id(twin), ()):
            guards.here(finding).expect(Check.IS, finding.value)
            if not finding.value:
                return False
        return twin in self
