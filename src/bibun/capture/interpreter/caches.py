"""Calls of a `functools.cache` in a body, where there can be no cut. A guard can make those that only look up."""

import gc
from collections.abc import Sequence
from typing import Any

from bibun.backends.guards import MISSING
from bibun.capture.forms import Unsettled
from bibun.capture.heap.overlay import Heap
from bibun.tape.tracing import NeedsRealCall, Site


class NotCached(Unsettled, NeedsRealCall):
    """The function has to run, and only if the body does."""


def look_up(heap: Heap, function: Any, args: Sequence[Any], site: Site | None) -> Any:
    if not heap.is_observed():
        return heap.outside(heap.query, type(function).__call__, function, *args)
    # The wrapper's last fields are its entries, its function, three constants and its own attributes.
    entries = next(x for x in gc.get_referents(function)[-6:] if type(x) is dict and x is not vars(function))
    known = [function, entries, function.cache_parameters()["typed"]]
    if (found := heap.query(_if_cached, function, known, *args)) is MISSING:
        raise NotCached(f"{function.__name__} is first called in a traced loop or branch. Call it in front.", site)
    return found


def _if_cached(function: Any, known: list[Any], *args: Any) -> Any:
    owner, entries, is_typed = known
    is_bare = len(args) == 1 and type(args[0]) in (int, str)
    key = (*args, *map(type, args)) if is_typed else args[0] if is_bare else args
    return function(*args) if function is owner and key in entries else MISSING
