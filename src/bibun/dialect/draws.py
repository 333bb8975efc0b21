"""Lets users' code be tried out without using up its random numbers. Its generators are seen as it calls them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from bibun.autodiff.batched import seeded_by_example
from bibun.ops.modes import Setting, mode

_rewinds: ContextVar[tuple[dict[int, Callable[[], None]], ...]] = mode("rewinds", ())


@contextmanager
def noting_draws(unseen: bool = False) -> Iterator[Callable[[], None]]:
    """Gives a function that rewinds each of NumPy's generators that code in the eager dialect has since drawn from.

    With `unseen` it always rewinds the global one, from which libraries such as `scipy.stats` draw out of sight.
    """
    noted = {id(np.random.mtrand._rand): _rewind(np.random.mtrand._rand)} if unseen else {}

    def rewind() -> None:
        for each in reversed(noted.values()):  # Two generators may share their bits.
            each()

    seeded = None if unseen else seeded_by_example.get()  # Draws that are all taken back reach no example.
    with Setting(_rewinds, (*_rewinds.get(), noted)), Setting(seeded_by_example, seeded):
        yield rewind


def note_call_on(owner: Any) -> None:
    """Functions such as `np.random.rand` are methods too, of the global `RandomState`."""
    for noted in _rewinds.get():
        if id(owner) not in noted and isinstance(owner, np.random.Generator | np.random.RandomState):
            noted[id(owner)] = _rewind(owner)


def _rewind(generator: Any) -> Callable[[], None]:
    if isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
        return lambda: generator.set_state(state)
    bits = generator.bit_generator.state
    return lambda: setattr(generator.bit_generator, "state", bits)
