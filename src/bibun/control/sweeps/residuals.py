"""Which values a backward sweep stores and which it computes again: a minimum cut, as in Enzyme."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from bibun.control.scan_reverse import CHEAP
from bibun.tape.parts import WRITES, Part
from bibun.tape.rewriting import Rewriter
from bibun.tape.tape import Node, Tape, constant

_CHEAP = CHEAP | {"dynamic_slice", "check_index", "divide", "sqrt", "floor", "ceil", "trunc", "bitwise_or", "signbit"}
_CHEAP |= {"logical_and", "logical_or", "logical_not", "left_shift", "right_shift", "positive", "fabs"}
"""All round exactly, so a branch or an index that is computed again comes out the same."""
_SOURCE, _SINK = -1, -2


def is_cheap(node: Node) -> bool:
    return node.primitive is constant or node.primitive.name in _CHEAP


def bytes_of(node: Node) -> float:
    return math.inf if node.primitive.multiple else node.type.size * node.type.dtype.itemsize


class Undo(NamedTuple):
    """How a step's writes to one carry are taken back."""

    position: int
    writes: dict[int, int]
    """From the last to the first, each write and the read of what it replaces."""


def undo_of(new: Rewriter, body: Tape, position: int) -> Undo | None:
    """For a carry of which a step only writes a small part. The reads are added to `new`, which continues the body."""
    writes, index = [], body.outputs[position]
    while body.nodes[index].primitive in WRITES:
        writes.append(index)
        index = body.nodes[index].operands[0]
    parts = [Part.of(body.nodes[write]) for write in writes]
    written = sum(math.prod(part.region.shape) for part in parts)
    is_small = 0 < 8 * written <= body.nodes[body.inputs[position]].type.size
    if index != body.inputs[position] or not is_small or any(part.region.overlapping() for part in parts):
        return None
    reads = [part.read(new, body.nodes[write].operands[0]) for part, write in zip(parts, writes, strict=True)]
    return Undo(position, dict(zip(writes, reads, strict=True)))


def choose(
    nodes: Sequence[Node],
    needed: Sequence[int],
    is_source: Callable[[int], bool],
    price: Callable[[int], float],
    undos: Sequence[Undo],
) -> tuple[set[int], list[Undo]]:
    """The nodes to store, and the carries to restore instead, of which rules read much more than a step writes."""

    def cut_with(chosen: list[Undo]) -> set[int]:
        writes = [write for undo in chosen for write in undo.writes]
        reads = {read for undo in chosen for read in undo.writes.values()}
        shifts = [shift for write in writes for shift in nodes[write].operands[2:]]
        first = {*reads, *minimum_cut(nodes, shifts, is_source, price)}
        restored = {*writes, *(nodes[write].operands[0] for write in writes)}
        free = first | restored
        rest = minimum_cut(nodes, needed, lambda x: x in free or is_source(x), lambda x: 0 if x in free else price(x))
        return first.union(rest) - restored

    cut, chosen = cut_with([]), list[Undo]()
    for undo in undos:
        whole = bytes_of(nodes[next(iter(undo.writes))])
        if sum(map(price, cut)) >= whole / 2:
            other = cut_with([*chosen, undo])
            if sum(map(price, cut)) - sum(map(price, other)) >= whole / 2:
                cut, chosen = other, [*chosen, undo]
    return cut, chosen


def minimum_cut(
    nodes: Sequence[Node], needed: Iterable[int], is_source: Callable[[int], bool], price: Callable[[int], float]
) -> list[int]:
    """The nodes of least total price from which the `needed` ones follow, without computing any source.

    Node n is an edge from 2n to 2n + 1, with its price as its capacity. Of equal cuts, this gives the last.
    """
    room: dict[int, dict[int, float]] = defaultdict(dict)

    def join(start: int, end: int, capacity: float) -> None:
        room[start][end], room[end][start] = capacity, 0

    found = list(dict.fromkeys(needed))
    for index in found:
        join(2 * index + 1, _SINK, math.inf)
    seen = set(found)
    for index in found:
        join(2 * index, 2 * index + 1, price(index))
        if is_source(index):
            join(_SOURCE, 2 * index, math.inf)
            continue
        for operand in nodes[index].operands:
            join(2 * operand + 1, 2 * index, math.inf)
            found += {operand} - seen
            seen.add(operand)
    while _SOURCE in (towards := _paths_to_sink(room)):
        path = [_SOURCE]
        while path[-1] != _SINK:
            path.append(towards[path[-1]])
        edges = list(itertools.pairwise(path))
        flow = min(room[start][end] for start, end in edges)
        for start, end in edges:
            room[start][end] -= flow
            room[end][start] += flow
    return sorted(index for index in found if 2 * index + 1 in towards and 2 * index not in towards)


def _paths_to_sink(room: dict[int, dict[int, float]]) -> dict[int, int]:
    """For each vertex from which more can flow to the sink, the next on a shortest path."""
    towards, waiting = {_SINK: _SINK}, [_SINK]
    for end in waiting:
        for start in room[end]:
            if start not in towards and room[start][end] > 0:
                towards[start] = end
                waiting.append(start)
        if _SOURCE in towards:
            break
    return towards
