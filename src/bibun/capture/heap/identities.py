"""Each heap's store of the identities that `bodies/identities.py` gives to arrays."""

import itertools
import weakref
from typing import Any

import numpy as np

from bibun.ops.primitive import Value


class Identities:
    """A nested heap's are greater than those of all the heaps that were made before it."""

    def __init__(self, outer: "Identities | None" = None) -> None:
        self.are_kept: bool = outer is not None and outer.are_kept
        """Loops and branches carry them. That lengthens a trace, so it waits until a function is seen to need them."""
        self._heaps: itertools.count[int] = itertools.count(1) if outer is None else outer._heaps
        self.lowest = next(self._heaps) << 24
        self._unused = itertools.count(self.lowest, 2)
        self._known: list[tuple[weakref.ref[Any], Value]] = []

    def new(self) -> Value:
        return np.int64(next(self._unused))

    def add(self, array: Any, identity: Value) -> None:
        self._known.append((weakref.ref(array), identity))

    def known(self) -> list[tuple[Any, Value]]:
        """Each array that is still alive, with its identity."""
        self._known = [each for each in self._known if each[0]() is not None]
        return [(reference(), identity) for reference, identity in self._known]
