"""Finds the axis along which threads can best divide a whole tape.

Reading what another core has written costs more than most kernels' arithmetic, and waiting for it more than a small
kernel. If each thread keeps its own rows of the batch (or its own hidden units) from kernel to kernel, they do neither.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from bibun.lowering.fusion import PARTIAL_WRITES, Group
from bibun.lowering.indices import Coordinate, Index, identity, region_index
from bibun.lowering.lowering import Lowering
from bibun.lowering.memory import dense_strides
from bibun.ops.contraction import contract
from bibun.ops.shaping import reshape
from bibun.tape.tape import constant, pick

# Measured between cores that share no cache, as those of a large or a virtual machine often do not.
FORK = 4000
"""The cycles that it takes to hand parts to the workers and hear back."""
REMOTE = 0.35
"""The cycles that a byte takes from another core's cache."""
STRIPE = 2048
"""Threads that write interleaved runs of fewer bytes than this keep taking each other's cache lines."""
_STRIP = 1 << 18
"""The bytes of its largest array that a thread takes through all its kernels at a time."""
_MOST_STRIPS = 16
_PRODUCT_ROWS = 16
_APART = -1
"""In place of a loop, for a group that is `apart`."""


class Division(NamedTuple):
    parts: int
    """One for each thread, or several strips for each."""
    loops: dict[Group, int]
    apart: frozenset[Group] = frozenset()
    """The groups that had better gather what lies in pieces than be divided as it is."""


_WHOLE = Division(1, {})


class _Axes:
    """Which arrays' axes and which groups' loops are one and the same axis."""

    def __init__(self, lowering: Lowering) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self.nodes = lowering.tape.nodes
        self.reads: dict[Group, dict[int, list[int]]] = defaultdict(dict)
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
        """Whether threads may have written a node in parts along `axis`. A loop's stacks are divided by its batch."""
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
        """An axis that starts where another does is its outermost part."""
        node = self.nodes[number]
        shape = self.nodes[node.operands[0]].type.shape
        lengths = [n for n in shape if n != 1]
        self._walk(("reshape", number), lengths, *lowering.resolve(node.operands[0], identity(shape)))
        starts = {math.prod(lengths[:loop]): loop for loop in range(len(lengths))}
        for axis, n in enumerate(node.type.shape):
            if n != 1 and (loop := starts.get(math.prod(node.type.shape[:axis]))) is not None:
                self._join((number, axis), (("reshape", number), loop))


def choose_division(lowering: Lowering, threads: int) -> Division:
    works = {group: _work(lowering, group) for group in lowering.groups if group.native}
    threads = min(threads, int(math.sqrt(sum(works.values()) / FORK)) + 1)
    if threads < 2:
        return _WHOLE
    axes = _Axes(lowering)
    gains: dict[Hashable, float] = defaultdict(float)
    loops: dict[Hashable, dict[Group, int]] = defaultdict(dict)
    apart: dict[Hashable, set[Group]] = defaultdict(set)
    for group, work in works.items():
        for axis, loop, gain in _options(lowering, axes, group, work):
            gains[axis] += gain
            if loop == _APART:
                apart[axis].add(group)
            elif loop is not None:
                loops[axis][group] = loop
    options = [
        (gain, _divided_along(lowering, loops[axis], frozenset(apart[axis]), threads))
        for axis, gain in sorted(gains.items(), key=lambda item: -item[1])[:2]
        if gain >= FORK
    ]
    # Of two axes that are about as good, take one that can be cut into strips.
    return max(options, key=lambda each: each[0] * (1.1 if each[1].parts > threads else 1), default=(0, _WHOLE))[1]


def _divided_along(lowering: Lowering, loops: dict[Group, int], apart: frozenset[Group], threads: int) -> Division:
    """In equal parts that keep the threads busy: as many as the cache wants, or more where those come out unevenly."""
    if not loops:
        return _WHOLE
    length = math.gcd(*(group.lengths[loop] for group, loop in loops.items()))
    wanted, affordable = _strips(lowering, loops, threads) if threads == lowering.block.threads else (1, 1)

    def busy(parts: int) -> float:
        return parts / -(-parts // threads) / threads

    even = [
        n for n in range(2, threads * affordable + 1) if length % n == 0 and busy(n) > (0.88 if n > threads else 0.5)
    ]
    parts = max(even, key=lambda n: (busy(n), n if n <= threads * wanted else -n), default=1)
    return Division(parts, loops, apart) if parts > 1 else _WHOLE


def _strips(lowering: Lowering, loops: dict[Group, int], threads: int) -> tuple[int, int]:
    """How many strips of each thread's share would stay in cache through all its kernels; and how many cost little."""
    nodes = lowering.tape.nodes

    def size(numbers: Iterable[int]) -> int:
        return sum(nodes[number].type.size * nodes[number].type.dtype.itemsize for number in numbers)

    made = [size([number]) for group, loop in loops.items() if loop not in group.reduced for number in group.stored]
    # Each part has partial sums of its own, and reads the weights anew.
    repeated = sum(size(group.stored[:1]) for group, loop in loops.items() if loop in group.reduced)
    rows = max(group.lengths[loop] for group, loop in loops.items()) // threads
    fewest = _PRODUCT_ROWS if any(group.closed for group in loops) else 1
    wanted = max(made, default=0) // (threads * _STRIP)
    affordable = min(sum(made) // (threads * 8 * repeated + 1), rows // fewest, max(4 * wanted, 3), _MOST_STRIPS)
    return max(wanted, 1), max(affordable, 1)


def _options(
    lowering: Lowering, axes: _Axes, group: Group, work: float
) -> Iterator[tuple[Hashable, int | None, float]]:
    """For each axis of a group: the loop to divide, if that is worth it, and the cycles that are gained."""
    nodes = lowering.tape.nodes
    inputs = set(lowering.tape.inputs)
    given = inputs - set(lowering.overwritten.values())
    # What is only read comes to lie in every core's cache, unless it is too large for that.
    traffic = {
        number: nodes[number].type.size * nodes[number].type.dtype.itemsize * REMOTE / 2
        for number in axes.reads[group]
        if (number not in given and nodes[number].primitive is not constant) or nodes[number].type.size > 1 << 17
    }
    results = math.prod(n for loop, n in enumerate(group.lengths) if loop not in group.reduced) * 4 * REMOTE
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
        crossing += (stripes := sum(_striped(lowering, axes, number, axis) for number in group.stored))
        saved = min(work / 2, FORK + own)
        if stripes > 8 * (gathering := FORK + sum(cost for number, cost in traffic.items() if number not in inputs)):
            yield axis, _APART, -gathering
        elif loop not in group.reduced:
            yield axis, loop, saved - crossing
        elif own and results < own + FORK / 4:
            yield axis, loop, saved - crossing - results - FORK * is_used_later
        else:
            yield axis, None, -own - FORK * is_used_later if own else 0


def _striped(lowering: Lowering, axes: _Axes, number: int, axis: Hashable) -> float:
    """What it costs to divide a result along `axis`, if that result cannot be kept in pieces."""
    if all(use.group.native for use in lowering.uses[number]) and number not in lowering.wishes:
        return 0
    shape, dtype, _ = lowering.tape.nodes[number].type
    strides = lowering.wishes[number].strides if number in lowering.wishes else dense_strides(shape)
    runs = [n * abs(strides[at]) for at, n in enumerate(shape) if axes.find((number, at)) == axis]
    is_striped = runs and runs[0] < math.prod(shape) and runs[0] * dtype.itemsize < 2 * STRIPE
    return math.prod(shape) * dtype.itemsize * REMOTE if is_striped else 0


def _work(lowering: Lowering, group: Group) -> float:
    """Roughly, in cycles."""
    products = sum(lowering.tape.nodes[number].primitive is contract for number in group.members)
    light = math.prod(n for loop, n in enumerate(group.lengths) if not (group.closed and loop in group.reduced))
    return products * math.prod(group.lengths) / 30 + light * (2 + len(group.members)) / 16
