"""Picks the one axis along which a whole tape is sharded over threads.

Reading what another core has written costs more than most kernels' arithmetic, and waiting for it more than a small
kernel. If each thread keeps its own rows of the batch (or its own hidden units) from kernel to kernel, they do neither.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from bibun.lowering.fusion import FusionGroup
from bibun.lowering.in_place import PARTIAL_WRITES
from bibun.lowering.indices import Coordinate, Index, identity, loops_of, region_index
from bibun.lowering.lowering import Lowering
from bibun.lowering.memory import Partition, dense_strides
from bibun.ops.contraction import contract
from bibun.ops.shaping import reshape
from bibun.tape.tape import constant, pick

# Measured between cores that share no cache, as those of a large or a virtual machine often do not.
FORK_CYCLES = 4000
"""The cost of one fork and join."""
REMOTE_BYTE_CYCLES = 0.35
"""The cost of reading one byte from another core's cache."""
FALSE_SHARING_BYTES = 2048
"""Threads that write interleaved runs of fewer bytes than this keep taking each other's cache lines."""
_CACHE_TILE = 1 << 18
"""The bytes of the largest array in one cache tile, which a thread takes through all its kernels at once."""
_MOST_CACHE_TILES = 16
_PRODUCT_ROWS = 16
_UNEVEN = 0.04
"""A short last shard needs code of its own, so equal shards may keep the threads this much less busy."""
_GATHERS = -1
"""In place of a loop, for one of `Sharding.gathering_groups`."""


class Sharding(NamedTuple):
    partition: Partition
    """It has one shard for each thread, or several cache tiles for each."""
    loops: dict[FusionGroup, int]
    gathering_groups: frozenset[FusionGroup] = frozenset()
    """Groups for which one all-gather of a sharded operand costs less than running sharded themselves."""


_UNSHARDED = Sharding(Partition.even(1), {})


class _Axes:
    """A union-find that puts array axes and groups' loops in one class wherever a loop indexes an axis."""

    def __init__(self, lowering: Lowering) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self.nodes = lowering.tape.nodes
        self.reads: dict[FusionGroup, dict[int, list[int]]] = defaultdict(dict)
        """For each group, the nodes that it loads, with the loops that walk their axes."""
        for group in lowering.groups:
            for number, member in group.members.items():
                node, index = self.nodes[number], member.at
                if node.primitive in PARTIAL_WRITES:
                    regions = node.params.get("regions") or [node.params.get("region")]
                    index = region_index(index, regions[0]) if regions[0] else (Coordinate(),) * node.type.ndim
                    for axis in range(node.type.ndim):
                        self._join((number, axis), (node.operands[0], axis))
                if number in group.stored:
                    self._walk(group, group.lengths, number, index)
                for operand, at in zip(node.operands, member.operands, strict=True):
                    if at is not None and (source := lowering.resolve(operand, at))[0] not in group.members:
                        self.reads[group][source[0]] = self._walk(group, group.lengths, *source)
        for number, node in enumerate(self.nodes):
            if node.primitive is reshape:
                self._follow_reshape(lowering, number)

    def find(self, key: Hashable) -> Hashable:
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key] = key = self._parents.get(parent, parent)
        return key

    def may_lie_along(self, number: int, axis: Hashable) -> bool:
        """Whether a node may be sharded along `axis`. The stacked outputs of a scan are sharded by batch, if at all."""
        node = self.nodes[number]
        is_stack = node.primitive is pick and node.type.ndim > 2 and node.type.shape[1] >= _PRODUCT_ROWS
        return not is_stack or self.find((number, 1)) == axis

    def _join(self, one: Hashable, other: Hashable) -> None:
        self._parents[self.find(one)] = self.find(other)

    def _walk(self, owner: Hashable, lengths: list[int], number: int, index: Index) -> list[int]:
        loops = []
        for axis, (at, n) in enumerate(zip(index, self.nodes[number].type.shape, strict=True)):
            reach, loop = max(((step * lengths[loop], loop) for loop, step in at.steps), default=(0, 0))
            if 3 * reach > 2 * n:
                loops.append(loop)
                if self.nodes[number].primitive is not constant:
                    self._join((number, axis), (owner, loop))
        return loops

    def _follow_reshape(self, lowering: Lowering, number: int) -> None:
        """Unify the axes before and after a reshape that have the same number of elements in front of them."""
        node = self.nodes[number]
        shape = self.nodes[node.operands[0]].type.shape
        lengths = [n for n in shape if n != 1]
        self._walk(("reshape", number), lengths, *lowering.resolve(node.operands[0], identity(shape)))
        starts = {math.prod(lengths[:loop]): loop for loop in range(len(lengths))}
        for axis, n in enumerate(node.type.shape):
            if n != 1 and (loop := starts.get(math.prod(node.type.shape[:axis]))) is not None:
                self._join((number, axis), (("reshape", number), loop))


def choose_sharding(lowering: Lowering, threads: int) -> Sharding:
    works = {group: _work(lowering, group) for group in lowering.groups if group.native}
    threads = min(threads, int(math.sqrt(sum(works.values()) / FORK_CYCLES)) + 1)
    if threads < 2:
        return _UNSHARDED
    axes = _Axes(lowering)
    gains: dict[Hashable, float] = defaultdict(float)
    loops: dict[Hashable, dict[FusionGroup, int]] = defaultdict(dict)
    gathering_groups: dict[Hashable, set[FusionGroup]] = defaultdict(set)
    for group, work in works.items():
        for axis, loop, gain in _options(lowering, axes, group, work):
            gains[axis] += gain
            if loop == _GATHERS:
                gathering_groups[axis].add(group)
            elif loop is not None:
                loops[axis][group] = loop
    options = [(FORK_CYCLES - 1.0, _UNSHARDED)]
    for axis, gain in sorted(gains.items(), key=lambda item: -item[1])[:2]:
        if gain >= FORK_CYCLES and loops[axis] and (partition := _partition(lowering, loops[axis], threads)):
            if not partition.is_even:  # A fifth of the gain pays for twice the code, and threads wait for one another.
                idle = 1 / _busy(partition, threads) - 1
                gain = 0.8 * gain - idle * sum(map(works.__getitem__, loops[axis])) / threads
            # Of two axes that are about as good, take one that allows cache tiling.
            gain *= 1.1 if partition.shards > threads else 1
            options.append((gain, Sharding(partition, loops[axis], frozenset(gathering_groups[axis]))))
    return max(options, key=lambda each: each[0])[1]


def _partition(lowering: Lowering, loops: dict[FusionGroup, int], threads: int) -> Partition | None:
    """One that balances the threads, with about as many shards as cache tiling asks for."""
    length = math.gcd(*(group.lengths[loop] for group, loop in loops.items()))
    wanted, affordable = _cache_tiles(lowering, loops, threads) if threads == lowering.block.threads else (1, 1)

    def merit(each: Partition) -> tuple[float, int]:
        busy = _busy(each, threads) if each.is_even else min(_busy(each, threads) - _UNEVEN, 1 - 2 * _UNEVEN)
        return busy, each.shards if each.shards <= threads * wanted else -each.shards

    def is_balanced(each: Partition) -> bool:
        return _busy(each, threads) > (0.88 if each.shards > threads else 0.5 if each.is_even else 0.8)

    options = filter(None, (_cut(length, shards) for shards in range(2, threads * affordable + 1)))
    return max(filter(is_balanced, options), key=merit, default=None)


def _cut(length: int, shards: int) -> Partition | None:
    if length % shards == 0:
        return Partition.even(shards)
    least = -(-length // shards)
    # Whole vectors need no code for a remainder.
    own = next(n for unit in (16, 8, 4, 1) if (n := least + -least % unit) <= 1.03 * least)
    return Partition(shards, own, length) if (shards - 1) * own < length else None


def _busy(partition: Partition, threads: int) -> float:
    """The share of their time for which the threads have work."""
    return partition.whole / (partition.own * -(-partition.shards // threads) * threads)


def _cache_tiles(lowering: Lowering, loops: dict[FusionGroup, int], threads: int) -> tuple[int, int]:
    """Cache tiles for each thread: how many would make a tile fit the cache, and the most that cost little."""
    nodes = lowering.tape.nodes

    def size(numbers: Iterable[int]) -> int:
        return sum(nodes[number].type.size * nodes[number].type.dtype.itemsize for number in numbers)

    # What goes straight to a result, as an update of the weights does, gains nothing by staying in the cache.
    stored = [number for group, loop in loops.items() if loop not in group.reduced for number in group.stored]
    made = [size([number]) for number in stored if number not in lowering.output_aliases]
    # Each shard has partial sums of its own, and reads the weights again.
    weights = [
        operand
        for group, loop in loops.items()
        for number, member in group.members.items()
        if nodes[number].primitive is contract
        for operand, at in zip(nodes[number].operands, member.operands, strict=True)
        if at is not None and loop not in loops_of(at)
    ]
    repeated = (
        sum(size(group.stored[:1]) for group, loop in loops.items() if loop in group.reduced) + size(weights) // 2
    )
    rows = max(group.lengths[loop] for group, loop in loops.items()) // threads
    fewest = _PRODUCT_ROWS if any(group.closed for group in loops) else 1
    wanted = max(made, default=0) // (threads * _CACHE_TILE)
    affordable = min(sum(made) // (threads * 8 * repeated + 1), rows // fewest, max(4 * wanted, 3), _MOST_CACHE_TILES)
    return max(wanted, 1), max(affordable, 1)


def _options(
    lowering: Lowering, axes: _Axes, group: FusionGroup, work: float
) -> Iterator[tuple[Hashable, int | None, float]]:
    """For each axis of a group: the loop to shard, if that is worth it, and the cycles that are gained."""
    nodes = lowering.tape.nodes
    inputs = set(lowering.tape.inputs)
    given = inputs - set(lowering.overwritten.values())
    # Read-only data is replicated in every core's cache, unless it is too large for that.
    traffic = {
        number: nodes[number].type.size * nodes[number].type.dtype.itemsize * REMOTE_BYTE_CYCLES / 2
        for number in axes.reads[group]
        if (number not in given and nodes[number].primitive is not constant) or nodes[number].type.size > 1 << 17
    }
    results = math.prod(n for loop, n in enumerate(group.lengths) if loop not in group.reduced) * 4 * REMOTE_BYTE_CYCLES
    is_used_later = any(
        use.group.native for number in group.stored for use in lowering.uses[number] if use.group is not group
    )
    seen = set()
    for loop in range(len(group.lengths)):
        if (axis := axes.find((group, loop))) in seen:
            continue
        seen.add(axis)
        own = sum(
            cost
            for number, cost in traffic.items()
            if loop in axes.reads[group][number] and axes.may_lie_along(number, axis)
        )
        crossing = sum(traffic.values()) - own
        crossing += (false_sharing := sum(_false_sharing(lowering, axes, number, axis) for number in group.stored))
        saved = min(work / 2, FORK_CYCLES + own)
        if false_sharing > 8 * (
            gathering := FORK_CYCLES + sum(cost for number, cost in traffic.items() if number not in inputs)
        ):
            yield axis, _GATHERS, -gathering
        elif loop not in group.reduced:
            yield axis, loop, saved - crossing
        elif own and results < own + FORK_CYCLES / 4:
            yield axis, loop, saved - crossing - results - FORK_CYCLES * is_used_later
        else:
            yield axis, None, -own - FORK_CYCLES * is_used_later if own else 0


def _false_sharing(lowering: Lowering, axes: _Axes, number: int, axis: Hashable) -> float:
    """The cost of false sharing in a result that is sharded along `axis` but must keep its dense layout."""
    if all(use.group.native for use in lowering.uses[number]) and number not in lowering.output_aliases:
        return 0
    shape, dtype, _ = lowering.tape.nodes[number].type
    strides = lowering.output_aliases[number].strides if number in lowering.output_aliases else dense_strides(shape)
    runs = [n * abs(strides[at]) for at, n in enumerate(shape) if axes.find((number, at)) == axis]
    is_interleaved = runs and runs[0] < math.prod(shape) and runs[0] * dtype.itemsize < 2 * FALSE_SHARING_BYTES
    return math.prod(shape) * dtype.itemsize * REMOTE_BYTE_CYCLES if is_interleaved else 0


def _work(lowering: Lowering, group: FusionGroup) -> float:
    """Roughly, in cycles."""
    products = sum(lowering.tape.nodes[number].primitive is contract for number in group.members)
    light = math.prod(n for loop, n in enumerate(group.lengths) if not (group.closed and loop in group.reduced))
    return products * math.prod(group.lengths) / 30 + light * (2 + len(group.members)) / 16
