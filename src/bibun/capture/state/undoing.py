"""Takes back an eager call of a function that turns out not to compile."""

import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from bibun.autodiff.graph import leaves
from bibun.capture.state.reach import Reach
from bibun.capture.state.stand_ins import Scene, uninterrupted
from bibun.ops.devices import DeviceArray

_COPIED_IN_MEMORY_BYTES = 2**28


@contextmanager
def undone_on_error(reach: Reach) -> Iterator[None]:
    """If the block raises, put reachable state back."""
    arrays = [*reach.arrays.values(), *(data for _, data in reach.frozen.values())]
    copies: list[tuple[Any, Any]]
    copies = [(each, _backup(each)) for each in arrays if isinstance(each, np.ndarray) and each.flags.writeable]
    copies += [(each, each.snapshot()) for each in arrays if isinstance(each, DeviceArray)]
    rewinds = [rewind for each in reach.forbidden.values() if (rewind := _rewinder(each, reach)) is not None]
    # Through an earlier graph, backward can reach Variables that the code itself cannot.
    behind = leaves(variable.creator for variable in reach.variables if variable.creator is not None)
    grads = [(owner, owner.grad) for node in behind if node.owner and (owner := node.owner()) is not None]
    scene = Scene(reach)

    def undo() -> None:
        scene.restore()
        for array, copy in copies:
            array[...] = copy
        for variable, grad in grads:
            variable.grad = grad
        for rewind in rewinds:
            rewind()

    try:
        yield
    except BaseException:
        uninterrupted(undo)
        raise


def _backup(array: np.ndarray) -> np.ndarray:
    """A copy. That of a large data set goes to a temporary file, as memory may not hold two."""
    if array.nbytes <= _COPIED_IN_MEMORY_BYTES or array.dtype.hasobject:
        return array.copy()
    with tempfile.TemporaryFile() as file:
        try:  # Writing through a mapping would end the process if the disk were full.
            array.tofile(file)
            file.flush()
        except OSError as error:
            raise OSError(
                f"compile could not copy an array of {array.nbytes:,} bytes to {tempfile.gettempdir()}, which it must "
                "before trying the function eagerly. Make room there, or set TMPDIR to another folder."
            ) from error
        return np.memmap(file, array.dtype, "r", shape=array.shape)


def _rewinder(source: Any, reach: Reach) -> Callable[[], Any] | None:
    """If `source` is a generator, a method of one or a module with one, a function that puts it back as it is now."""
    source = getattr(source, "__self__", source) if callable(source) else source
    if isinstance(source, np.random.Generator):
        return partial(setattr, source.bit_generator, "state", source.bit_generator.state)
    if source is np and "random" in reach.users_names:
        source = np.random
    if source is np.random or isinstance(source, np.random.RandomState):
        return partial(source.set_state, source.get_state(legacy=False))
    if source is random or (isinstance(source, random.Random) and not isinstance(source, random.SystemRandom)):
        return partial(source.setstate, source.getstate())
    return None
