"""Lets one thread add up a small product's terms as it computes the factors, as in `rows @ rows.T`.

Stored, the factors of all threads together would be far larger than the GPU's caches.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence

from bibun.backends.cuda.grids import Grid
from bibun.codegen.elements import StridedAccess
from bibun.lowering.memory import Branch, Buffer, Launch, Repeat, Step, View
from bibun.lowering.nest import Operation, Store

_MOST_SUMS = 105
"""Each takes two of a thread's 255 registers."""


def streamed(steps: Sequence[Step], uses: Counter[Buffer]) -> list[Step]:
    """The steps of one thread, with each such pair of nests as one. `uses` are those of the whole program."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Branch):
            blocks = {name: streamed(getattr(step, name), uses) for name in ("test", "when_true", "when_false")}
            step = dataclasses.replace(step, **blocks)  # type: ignore[arg-type]
        elif isinstance(step, Repeat):
            step = dataclasses.replace(step, body=streamed(step.body, uses))
        elif result and (both := _as_one(result[-1], step, uses)):
            result[-1] = both
            continue
        result.append(step)
    return result


def _as_one(first: Step, second: Step, uses: Counter[Buffer]) -> Launch | None:
    if not (isinstance(first, Launch) and isinstance(second, Launch)):
        return None
    maker, product = first.kernel, second.kernel
    if (loop := _only_loop(maker)) is None or (depth := _depth(product)) is None:
        return None
    if (
        maker.lengths[loop] != product.lengths[depth]
        or math.prod(product.lengths) > 4 * _MOST_SUMS * maker.lengths[loop]
    ):
        return None
    inside = Counter(view.buffer for view in first.views + second.views)
    factors = {second.views[each.detail].buffer for each in product.operations if each.name == "load"}
    stores = [store._replace(inner=store.inner or loop in maker.parallel) for store in maker.stores]
    gone = [store for store in stores if first.views[store.access_id].buffer in factors]
    made = {
        (view.buffer, view.offset, maker.accesses[store.access_id].loop_strides[loop]): store.operation
        for store in gone
        if store.inner and (view := first.views[store.access_id]).buffer.in_arena and not store.accumulates
    }
    target = second.views[product.stores[0].access_id]
    is_read = {first.views[n].buffer.root for n in range(len(first.views)) if n not in {x.access_id for x in gone}}
    if len(made) < len(gone) or any(inside[each] != uses[each] for each in factors):
        return None
    if not is_read.isdisjoint({*factors, target.buffer.root}):
        return None

    operations, views = list(maker.operations), list(first.views)
    accesses = [each._replace(loop_strides=(each.loop_strides[loop],)) for each in maker.accesses]
    stores, sums = [store for store in stores if store not in gone], dict[tuple[int, ...], int]()
    dot = product.operations[-1]
    for result in itertools.product(*(range(1 if n == depth else each) for n, each in enumerate(product.lengths))):
        places = [_moved(view, each, result) for view, each in zip(second.views, product.accesses, strict=True)]
        loads = [product.operations[operand].detail for operand in dot.operands]
        keys = [(places[n].buffer, places[n].offset, product.accesses[n].loop_strides[depth]) for n in loads]
        if not all(key in made for key in keys):
            return None
        if (pair := tuple(sorted(made[key] for key in keys))) not in sums:
            sums[pair] = len(operations)
            operations.append(Operation("dot", pair, dot.dtype))
        stores.append(Store(sums[pair], len(views)))
        views.append(places[product.stores[0].access_id])
        accesses.append(StridedAccess(dot.dtype, (0,)))
    # The accesses of the factors keep their numbers, but no longer hold on to that memory.
    views = [target if view.buffer in factors else view for view in views]
    nest = (maker.lengths[loop],), tuple(operations), tuple(stores), tuple(accesses)
    grid = Grid(*nest, (), (), (), (0,), (), False, 1, 1, False)
    return Launch(grid, views, second.site) if len(sums) <= _MOST_SUMS else None


def _only_loop(grid: Grid) -> int | None:
    loops = [loop for loop, length in enumerate(grid.lengths) if length > 1]
    return loops[0] if len(loops) == 1 and not (grid.serial or grid.atomic) else None


def _depth(grid: Grid) -> int | None:
    """The one reduced loop of a nest that only stores a product of two arrays."""
    names, reduced = [each.name for each in grid.operations], grid.spread + grid.inner
    is_plain = names == ["load", "load", "dot"] and not grid.is_indirect and not (grid.serial or grid.atomic)
    is_stored = grid.stores == (Store(2, grid.stores[0].access_id),)
    return reduced[0] if is_plain and is_stored and len(reduced) == 1 else None


def _moved(view: View, access: StridedAccess, counters: Sequence[int]) -> View:
    return view._replace(offset=view.offset + sum(map(math.prod, zip(counters, access.loop_strides, strict=True))))
