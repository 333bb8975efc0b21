"""Integers that say at run time which array a result of a loop or branch is, as `id` does in Python.

A tape passes values, so `b = a if c else 2 * a` is always a new array there. Its identity goes through the branch
beside it, and the caller gets `a` itself where the two are equal. An identity is even, or odd for a view of the array.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bibun.capture.bodies.aliases import owner
from bibun.capture.bodies.nesting import BodyHeap
from bibun.capture.heap.overlay import Heap
from bibun.capture.heap.values import is_users_variable
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.primitive import Value, Wrapper
from bibun.tape.tracing import Traced

_ANY = np.int64(1)
"""That of an array which may be a view of any other."""


def identity_of(heap: Heap, array: Any) -> Value:
    """An array that has none yet is given a new one. A Variable has that of its data."""
    if (whole := owner(heap, array)) is None:
        return heap.identities.new()
    found = next((identity for x, identity in heap.identities.known() if owner(heap, x) is whole), None)
    if found is None:
        if isinstance(heap, BodyHeap) and heap.is_shared(whole):
            found = identity_of(heap.parent, heap.outer(whole))
        else:
            found = identity_of(heap, whole.data) if is_users_variable(whole) else heap.identities.new()
        heap.identities.add(whole, found)
    return found if whole is heap.current(array) else found | 1


def identify(heap: Heap, array: Any, identity: Value = _ANY) -> None:
    """For an array that a tape has just made. Across a `vmap` it has no one identity, as it is a new array eagerly."""
    identity = stop_gradient(identity)
    if owner(heap, array) is not None and (isinstance(identity, Traced) or not isinstance(identity, Wrapper)):
        for each in (array, array.data) if is_users_variable(array) else (array,):
            heap.identities.add(each, identity)


def are_same(first: Value, second: Value) -> Value:
    return (first == second) & (first & 1 == 0)


def share_memory(first: Value, second: Value) -> Value:
    return (first | 1 == second | 1) | (first == _ANY) | (second == _ANY)


def renumbered(heap: BodyHeap, identities: Sequence[Value]) -> Iterator[Value]:
    """Those of a loop's carries, at the end of a step.

    The next step gives its new arrays the identities that this one did. So each array that this step has made takes
    another, which belongs to the first carry that holds it.
    """
    own = [heap.identities.new() for _ in identities]
    for at, identity in enumerate(identities):
        new = own[at]
        for earlier in reversed(range(at)):
            new = where(identities[earlier] | 1 == identity | 1, own[earlier], new)
        yield where(identity < heap.identities.lowest, identity, new | (identity & 1))
