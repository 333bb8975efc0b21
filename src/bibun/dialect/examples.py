"""NumPy's and Python's generators under `vmap`, which runs the code once for all examples.

A draw is refused where a loop would give each example other numbers: unless the example has seeded the generator.
"""

import copy
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.batched import seeded_by_example

_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_BITS = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
_MAKERS = {id(each) for each in (np.random.default_rng, *_GENERATORS, *_BITS)}
_GLOBAL = (np.random.seed, np.random.set_state, np.random.sample, np.random.ranf)
"""These use the global generator without being its methods."""
FUNCTIONS = (np.random.default_rng, copy.deepcopy, *_GENERATORS, *_BITS, *_GLOBAL)
"""What `call_for_examples` must see, besides the methods of generators."""


def is_watched(owner: Any) -> bool:
    """Whether a call of this object's methods must go through `call_for_examples`."""
    return seeded_by_example.get() is not None and issubclass(type(owner), _GENERATORS)


def call_for_examples(call: Callable[[], Any], callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of `call`, which calls `callee` with these arguments. A method may be bound or not."""
    if (seeded := seeded_by_example.get()) is None:
        return call()
    if callee is copy.deepcopy:  # Every example's copy starts from the same state.
        return _noted(call(), seeded)
    if id(callee) in _MAKERS:
        return _noted(call(), seeded) if _is_seed([*args, *kwargs.values()], seeded) else call()
    name = getattr(callee, "__name__", "")
    if any(callee is each for each in _GLOBAL):
        args = (np.random.mtrand._rand, *args)
    elif is_watched(owner := getattr(callee, "__self__", None)):
        args = (owner, *args)
    if not args or not is_watched(args[0]) or name.startswith(("_", "get_state", "getstate")):
        return call()
    if name in ("seed", "set_state", "setstate"):
        seeded.pop(id(args[0]), None)
        if _is_seed([*args[1:], *kwargs.values()], seeded):
            _noted(args[0], seeded)
        return call()
    if id(args[0]) in seeded:
        return _noted(call(), seeded)  # It may spawn others.
    if not hasattr(type(args[0]), name):  # The generator is only an argument.
        return call()
    raise RuntimeError(
        f"under vmap, {type(args[0]).__name__}.{name} would run once and give every example the same numbers. Use "
        "bb.random, which gives each its own; or draw outside vmap, and pass the numbers in."
    )


def _is_seed(arguments: list[Any], seeded: dict[int, Any]) -> bool:
    first = arguments[0] if arguments else None
    return id(first) in seeded if is_watched(first) else first is not None


def _noted(result: Any, seeded: dict[int, Any]) -> Any:
    seeded.update({id(each): each for each in (result if type(result) is list else [result]) if is_watched(each)})
    return result
