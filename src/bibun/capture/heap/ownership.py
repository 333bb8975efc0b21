"""Which arrays are still the call's own, though they have come from an unknown call or been given to one.

The real array cannot hold a differentiated or batched value, so its twin may be promoted only if no other code could
miss the write. As in the eager dialect, reference counts tell.
"""

import sys
from typing import Any

import numpy as np

from bibun.backends.guards import Check
from bibun.capture.heap.guards import Guards, Source


def holds_alone(holder: list[Any]) -> bool:
    """Whether its item is an array whose memory nothing else reaches. Not every Python would count a local."""
    if type(holder[0]) is not np.ndarray or sys.getrefcount(holder[0]) > 2:
        return False
    if type(holder[0].base) is np.ndarray:
        return sys.getrefcount(holder[0].base) == 2 and holder[0].base.flags.owndata
    return holder[0].flags.owndata


def count_references(arrays: tuple[Any, ...], holder: list[Any]) -> list[int]:
    """Leave out that of the holder, which has a call's result: one that takes `out=` returns its argument."""
    return [sys.getrefcount(each) - (each is holder[0]) for each in arrays]


class Ownership:
    """Of twins that own their memory."""

    def __init__(self) -> None:
        self._conditions: dict[int, list[Source]] = {}
        """By a twin's id, the findings of cuts that all have to be true."""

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
