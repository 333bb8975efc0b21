"""Takes back an eager call of a function that turns out not to compile."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bibun.autodiff.graph import leaves
from bibun.compiler.reach import Reach
from bibun.compiler.stand_ins import Scene

_DATA_SET_BYTES = 2**24


@contextmanager
def undone_on_error(reach: Reach) -> Iterator[None]:
    """If the block raises, put reachable state back. Data sets are not copied, so writes into them stay."""
    sizes = {variable.size for variable in reach.variables}  # Optimizer state has its parameter's size.
    arrays = [each for each in reach.arrays.values() if isinstance(each, np.ndarray) and each.flags.writeable]
    copies = [(each, each.copy()) for each in arrays if each.nbytes <= _DATA_SET_BYTES or each.size in sizes]
    # Through an earlier graph, backward can reach Variables that the code itself cannot.
    behind = leaves(variable.creator for variable in reach.variables if variable.creator is not None)
    grads = [(owner, owner.grad) for node in behind if node.owner and (owner := node.owner()) is not None]
    scene = Scene(reach)
    try:
        yield
    except BaseException:
        scene.restore()
        for array, copy in copies:
            array[...] = copy
        for variable, grad in grads:
            variable.grad = grad
        raise
