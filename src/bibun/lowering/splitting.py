"""Splits one loop of a nest into shards, which threads can run independently."""

from bibun.lowering.indices import Coordinate, along, loops_of
from bibun.lowering.memory import Partition
from bibun.lowering.nest import REDUCTIONS, BufferAccess, LoopNest, Operation, Store


def split_loop(nest: LoopNest, loop: int, partition: Partition, *, parallel: bool = True) -> LoopNest:
    """Strip-mine `loop`, with a new last loop over its shards. Accesses to sharded arrays use that already."""
    assert parallel or partition.is_even
    shards, length, new = partition.shards, partition.share(nest.lengths[loop]), len(nest.lengths)

    def moved(at: Coordinate) -> Coordinate:
        return at._replace(steps=(*((new, step * length) for each, step in at.steps if each == loop), *at.steps))

    return nest._replace(
        lengths=(*nest.lengths[:loop], length, *nest.lengths[loop + 1 :], shards),
        accesses=tuple(
            access if new in loops_of(access.at) else access._replace(at=tuple(map(moved, access.at)))
            for access in nest.accesses
        ),
        reduced=nest.reduced + (new,) * (loop in nest.reduced and not parallel),
        ordered=nest.ordered + (new,) * (loop in nest.ordered),
        shard_loop=new if parallel else None,
        shortfall=partition.shortfall(loop, nest.lengths[loop]),
    )


def split_reduction(nest: LoopNest, loop: int, partition: Partition) -> tuple[LoopNest, LoopNest]:
    """One nest reduces each shard of a reduced `loop`; a second combines the partial results and runs the epilogue.

    Both have the original's accesses, though neither uses all, and then one more for each reduction's partial results.
    """
    shards, first = partition.shards, split_loop(nest, loop, partition)
    outer = [each for each in range(len(nest.lengths)) if each not in nest.reduced]
    shape, at = (shards, *(nest.lengths[each] for each in outer)), tuple(map(along, (first.shard_loop or 0, *outer)))
    operations, stores = list(nest.operations), []
    accesses: list[BufferAccess] = []
    for number, (name, _, dtype, _) in enumerate(nest.operations):
        if name in REDUCTIONS:
            access_id = len(nest.accesses) + len(accesses)
            accesses.append(BufferAccess(shape, dtype, at, None, is_sharded=True))
            stores.append(Store(number, access_id))
    # The loads of the partial results go in front, which moves every other operation along.
    loads = [Operation("load", (), operations[store.operation].dtype, store.access_id) for store in stores]
    combined = [each._replace(operands=tuple(n + len(loads) for n in each.operands)) for each in operations]
    for position, store in enumerate(stores):
        name, _, dtype, _ = operations[store.operation]
        combined[store.operation] = Operation("sum" if name == "dot" else name, (position,), dtype)
    second = nest._replace(
        lengths=(*(1 if each in nest.reduced else n for each, n in enumerate(nest.lengths)), shards),
        reduced=(*nest.reduced, len(nest.lengths)),
        operations=(*loads, *combined),
        stores=tuple(each._replace(operation=each.operation + len(loads)) for each in nest.stores if not each.inner),
        accesses=(*nest.accesses, *accesses),
    )
    inner = [each for each in nest.stores if each.inner]
    return first._replace(stores=(*inner, *stores), accesses=(*first.accesses, *accesses), ordered=()), second
