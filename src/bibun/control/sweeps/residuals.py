"""Which values a backward sweep stores and which it computes again: a minimum cut, as in Enzyme."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from bibun.control.scan_reverse import CHEAP
from bibun.tape.tape import Node, constant

_CHEAP = CHEAP | {"dynamic_slice", "check_index", "divide", "sqrt", "floor", "ceil", "trunc", "bitwise_or", "signbit"}
_CHEAP |= {"logical_and", "logical_or", "logical_not", "left_shift", "right_shift", "positive", "fabs"}
"""All round exactly, so a branch or an index that is computed again comes out the same."""
_SOURCE, _SINK = -1, -2


def is_cheap(node: Node) -> bool:
    return node.primitive is constant or node.primitive.name in _CHEAP


def bytes_of(node: Node) -> float:
    return math.inf if node.primitive.multiple else node.type.size * node.type.dtype.itemsize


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
