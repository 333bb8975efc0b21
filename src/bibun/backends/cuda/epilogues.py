"""Takes a heavy epilogue, such as an optimizer's update, out of a product with many results.

A product's threads hold too many registers for enough of them to be waiting on memory at once.
"""

import math

from bibun.backends.cuda.grids import Grid
from bibun.backends.cuda.scheduling import fastest
from bibun.codegen.elements import StridedAccess
from bibun.lowering.memory import Launch, Step, allocate, blocks_of, dense_strides
from bibun.lowering.nest import REDUCTIONS, Operation, Store

_MANY_RESULTS = 2**17
_HEAVY = 3
"""The arrays as large as the result that a heavy epilogue reads."""


def split_epilogues(steps: list[Step]) -> None:
    for step in steps:
        for block in blocks_of(step):
            split_epilogues(block)
    steps[:] = [part for step in steps for part in (_parts(step) if _is_heavy(step) else [step])]


def _is_heavy(step: Step) -> bool:
    if not (isinstance(step, Launch) and isinstance(grid := step.kernel, Grid) and grid.tile and not grid.atomic):
        return False
    large = [each for each in grid.loaded(grid.epilogue) if all(each.loop_strides[loop] for loop in grid.parallel)]
    is_one_sum = sum(each.name in REDUCTIONS for each in grid.operations) == 1
    return is_one_sum and len(large) >= _HEAVY and grid.tiles * grid.tile_size >= _MANY_RESULTS


def _parts(step: Step) -> list[Step]:
    assert isinstance(step, Launch)
    grid: Grid = step.kernel
    total, place = grid.term[-1], len(grid.accesses)
    dtype, stored = grid.operations[total].dtype, grid.accesses[grid.stores[0].access_id]
    lengths = tuple(n if loop in grid.parallel else 1 for loop, n in enumerate(grid.lengths))
    order = sorted(range(len(lengths)), key=lambda loop: -abs(stored.loop_strides[loop]))
    strides = tuple(stride * (n > 1) for n, stride in zip(lengths, dense_strides(lengths, order), strict=True))
    whole = grid._replace(accesses=(*grid.accesses, StridedAccess(dtype, strides)), inner=(), tile=(), team=1)
    product = fastest(whole._replace(stores=(Store(total, place),), spread=grid.spread + grid.inner[::-1]))
    epilogue = whole._replace(
        lengths=lengths,
        operations=(*grid.operations[:total], Operation("load", (), dtype, place), *grid.operations[total + 1 :]),
        parallel=tuple(loop for loop in reversed(order) if loop in grid.parallel),
        spread=(),
        adjacent=False,
    )
    views = [*step.views, allocate((math.prod(lengths),), dtype)]
    return [Launch(product, views, step.site), Launch(fastest(epilogue), views, step.site)]
