"""Finds runs of kernels that a batch's members go through independently, as the networks of an ensemble do.

Such a region becomes one kernel with a block for each member, whose intermediate arrays never leave its processor.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from bibun.backends.cuda.grids import Grid
from bibun.backends.cuda.members import Members
from bibun.backends.cuda.scheduling import PROCESSORS, product_loops
from bibun.backends.cuda.staging import Share, Slice, staged
from bibun.codegen.steps import written_views
from bibun.lowering.memory import Buffer, Launch, Step, all_steps, blocks_of, is_check, views_of

_LEAST_RESULTS = 128
"""Of one member's product. With fewer, most threads of its block would be idle."""
_LIGHT = 2**18
"""One block does this many steps of a nest in about the time that a kernel of its own would take."""
_MOST_TERMS = 512
"""One thread adds all the terms of a result."""
_MOST_PARTS = 64


def fuse_regions(steps: list[Step], uses: Counter[Buffer], shared_bytes: int) -> None:
    """`uses` are those of the whole program, and `shared_bytes` is the most shared memory that a block can have."""
    for step in steps:
        for block in () if isinstance(step, Members) else blocks_of(step):
            fuse_regions(block, uses, shared_bytes)
    for count in sorted(set(filter(None, map(_batch_size, steps)))):
        steps[:] = list(_fused(steps, count, uses, shared_bytes))


def _fused(steps: Sequence[Step], count: int, uses: Counter[Buffer], shared_bytes: int) -> Iterator[Step]:
    region: dict[int, Share] = {}

    def close(numbers: list[int]) -> list[Step]:
        if len(numbers) < 2 or count not in (_batch_size(steps[n]) for n in numbers):
            return [steps[n] for n in numbers]
        inside = Counter(view.buffer for n in numbers for view in views_of(steps[n]))
        private = {buffer for buffer, times in inside.items() if buffer.in_arena and times == uses[buffer]}
        launch = staged([region[n] for n in numbers], count, private, shared_bytes)
        return [launch] if launch else close(numbers[: len(numbers) // 2]) + close(numbers[len(numbers) // 2 :])

    for number, step in enumerate(steps):
        part = _part(step, count, shared_bytes)
        if part and len(region) < _MOST_PARTS and all(_stays_in_members(part, each) for each in region.values()):
            region[number] = part
        elif not part and all(_may_pass(step, steps[n]) for n in region):
            yield step
        else:
            yield from close(list(region))
            region = {number: part} if part else {}
            yield from () if part else [step]
    yield from close(list(region))


def _batch_size(step: Step) -> int | None:
    """How many matrices it multiplies, if it is a product of two stacks."""
    if not (isinstance(step, Launch) and isinstance(grid := step.kernel, Grid) and len(product_loops(grid)) == 2):
        return None
    loop = _outermost(grid)
    results = math.prod(grid.lengths[n] for n in grid.parallel if n != loop)
    return grid.lengths[loop] if loop not in product_loops(grid) and results >= _LEAST_RESULTS else None


def _outermost(grid: Grid) -> int:
    strides = grid.accesses[grid.stores[0].access_id].loop_strides
    return max(grid.parallel, key=strides.__getitem__)


def _part(step: Step, count: int, shared_bytes: int) -> Share | None:
    """What each of `count` members does of a kernel, if a block is a fit place for that."""
    if not (isinstance(step, Launch) and isinstance(grid := step.kernel, Grid) and grid.parallel):
        return None
    loop = _outermost(grid)
    share, rest = divmod(grid.lengths[loop], count)
    if rest or grid.serial or grid.atomic:
        return None
    lengths = (*grid.lengths[:loop], share, *grid.lengths[loop + 1 :])
    own = grid._replace(lengths=lengths, spread=(), inner=grid.inner + grid.spread[::-1], tile=(), team=1)
    pairs = zip(step.views, grid.accesses, strict=True)
    part = Share(own, [Slice(x.buffer, x.offset, access.loop_strides[loop] * share) for x, access in pairs], step.site)
    terms = math.prod(own.lengths[n] for n in own.inner)
    if terms > _MOST_TERMS or (2 * count < PROCESSORS and math.prod(own.lengths) > _LIGHT):
        return None
    # Every block reads anew what the members have in common.
    common, apart = (sum(part.size(n) for n, x in enumerate(part.slices) if bool(x.stride) == b) for b in (False, True))
    is_fit = common <= 2 * apart + 1024 and _stays_in_members(part, part)
    return part if is_fit and staged([part], count, set(), shared_bytes) else None


def _stays_in_members(later: Share, earlier: Share) -> bool:
    """Whether each element that one of them writes, and both use, belongs to the same member in both."""
    for one, first in enumerate(earlier.slices):
        for other, second in enumerate(later.slices):
            if first.buffer.root is second.buffer.root and (one in earlier.grid.written or other in later.grid.written):
                sides = (earlier, one), (later, other)
                if len({(x.slices[n].buffer, x.slices[n].stride, x.grid.accesses[n].dtype) for x, n in sides}) > 1:
                    return False
                reaches = [part.reach(n) for part, n in sides]
                if any(part.grid.accesses[n].indirect for part, n in sides):
                    return False
                if max(each.stop for each in reaches) - min(each.start for each in reaches) > first.stride:
                    return False
    return True


def _may_pass(step: Step, earlier: Step) -> bool:
    """Whether a kernel or a check may run before an earlier kernel. Nothing that a check guards comes before it."""
    if not (isinstance(step, Launch) and isinstance(step.kernel, Grid)) and not is_check(step):
        return False
    used = [{view.buffer.root for each in all_steps([x]) for view in views_of(each)} for x in (step, earlier)]
    written = {view.buffer.root for each in all_steps([step, earlier]) for view in written_views(each)}
    return not written & used[0] & used[1]
