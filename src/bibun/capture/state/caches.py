"""Arrays that `functools.cache` holds. No stand-in can take their place, so they are guarded as constants."""

import functools
import gc
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.capture.state.code import Author, author_of
from bibun.ops.primitive import Wrapper

_CACHE = type(functools.cache(int))


def is_users_cache(value: Any) -> bool:
    return type(value) is _CACHE and author_of(getattr(value, "__module__", None)) is Author.USER


def cached_arrays(cache: Any) -> list[Any]:
    """The arrays and Variables among its results. Only the garbage collector can list those."""
    found = [each for each in gc.get_referents(cache) if each is not vars(cache)]
    seen = set()
    for each in found:
        if type(each) in (tuple, list, dict) and id(each) not in seen:
            seen.add(id(each))
            found += each.values() if type(each) is dict else each
    return [each for each in found if issubclass(type(each), np.ndarray | Wrapper)]


@contextmanager
def watching_caches(
    caches: Mapping[str, Any], known: Container[int], complain: Callable[[str, str], Any]
) -> Iterator[None]:
    """Refuse a trace that adds arrays to a cache, so that an eager call fills it. `known` has the earlier ones' ids."""
    grown = []
    try:
        yield
    finally:
        for path, cache in caches.items():
            new = [each for each in cached_arrays(cache) if id(each) not in known]
            grown += [path] * bool(new)
            if any(isinstance(each._value if isinstance(each, Variable) else each, Wrapper) for each in new):
                cache.cache_clear()  # A traced value must not outlive its trace.
    for path in grown:
        complain(path, f"every call adds arrays to the cache of {path}. Call it outside, or do not cache it.")
