"""Rules that turn joins, and the gradients of slices, into patches that are computed straight into their places."""

import functools
import itertools
from collections.abc import Iterable

from bibun.ops import elementwise
from bibun.ops.shaping import broadcast, cast
from bibun.ops.windows import Region, concatenate, place, window
from bibun.tape.rewriting import Rewriter
from bibun.tape.tape import Marker, Node, Tape, constant

uninitialized = Marker("uninitialized")
"""An array that will be overwritten whole before it is read."""

assemble = Marker("assemble")
"""Its first operand, with the others written at `regions`, which are alike and do not overlap."""

_last_place = Marker("last_place")
_CHEAP = (cast, elementwise.equal, *elementwise.ARITHMETIC)
_MOST_SLICES = 16
_WIDEST_STENCIL = 4
_LARGE = 1 << 14
_DEEPEST = 12


def with_last_places(tape: Tape) -> Tape:
    """Mark the end of each run of additions into one array, since a rule sees only what comes before a node."""
    adds = {index for index, node in enumerate(tape.nodes) if node.primitive is place and node.params["add"]}
    ends = adds - {tape.nodes[index].operands[0] for index in adds}
    nodes = [node._replace(primitive=_last_place) if index in ends else node for index, node in enumerate(tape.nodes)]
    return Tape(tuple(nodes), tape.inputs, tape.outputs)


def join_in_place(new: Rewriter, node: Node) -> int | None:
    if node.primitive is not concatenate or all(new.nodes[index].primitive is constant for index in node.operands):
        return None
    regions = concatenate.regions([new.nodes[index].type.shape for index in node.operands], node.params["axis"])
    return assembled(new, node, [patch for patch in zip(node.operands, regions, strict=True) if all(patch[1].shape)])


def join_gradients(new: Rewriter, node: Node) -> int | None:
    """The gradients of slices are added into zeros. Cut them at their ends instead, and write each interval once."""
    if node.primitive is not _last_place:
        return None
    patches: list[tuple[int, Region]] = []
    base = node = node._replace(primitive=place)
    while base.primitive is place and base.params["add"] and len(patches) < _MOST_SLICES:
        patches.insert(0, (base.operands[1], base.params["region"]))
        below, base = base.operands[0], new.nodes[base.operands[0]]
    shape = node.type.shape
    for axis in range(len(shape)) if len(patches) > 1 and new.uniform(below) == 0 else ():
        spans = [(region.start[axis], region.shape[axis]) for _, region in patches if len(region.walks) == len(shape)]
        if [Region.along(shape, axis, *span) for span in spans] == [region for _, region in patches]:
            cuts = sorted({0, shape[axis], *(end for start, length in spans for end in (start, start + length))})
            overlap = any(start < cut < start + length for start, length in spans for cut in cuts)
            if not overlap or (node.type.size >= _LARGE and len(patches) <= _WIDEST_STENCIL):
                return assembled(
                    new,
                    node,
                    [
                        _stretch(new, node, patches, axis, new.uniform(below), *each)
                        for each in itertools.pairwise(cuts)
                    ],
                )
    return new.insert(node)


def slice_first(new: Rewriter, node: Node) -> int | None:
    """A slice of what is cheaply made from small arrays, such as a mask, is computed where it is used."""

    def is_small(index: int, depth: int) -> bool:
        made = new.nodes[index]
        if made.type.size * 16 <= min(node.type.size, new.nodes[node.operands[0]].type.size):
            return True
        return depth > 0 and made.primitive in _CHEAP and all(is_small(each, depth - 1) for each in made.operands)

    source = new.nodes[node.operands[0]] if node.primitive is window else None
    if source and source.primitive in _CHEAP and all(is_small(each, 2) for each in source.operands):
        return _sliced(new, node.operands[0], node.params["region"])
    return None


def _stretch(
    new: Rewriter, node: Node, patches: list[tuple[int, Region]], axis: int, zero: float, low: int, high: int
) -> tuple[int, Region]:
    """The sum of the patches between two cuts, and where it goes. The sign of the `zero` under them may be a mask."""
    terms = []
    for patch, region in patches:
        if 0 <= (start := low - region.start[axis]) < region.shape[axis]:
            whole = high - low == region.shape[axis]
            terms.append(patch if whole else _sliced(new, patch, Region.along(region.shape, axis, start, high - low)))
    target = Region.along(node.type.shape, axis, low, high - low)
    if not terms:
        return new.full(zero, node.type._replace(shape=target.shape)), target
    return functools.reduce(functools.partial(new.add, elementwise.add), terms), target


def _sliced(new: Rewriter, index: int, region: Region) -> int:
    """A region of a node, with its cheap arithmetic done again on regions of the operands."""
    shape = new.nodes[index].type.shape

    @functools.cache
    def sliced(index: int, depth: int) -> int:
        node = new.nodes[index]
        if depth and node.primitive in _CHEAP and node.type.shape == shape:
            return new.add(node.primitive, *(sliced(each, depth - 1) for each in node.operands), **node.params)
        return new.add(window, new.add(broadcast, index, shape=shape), region=region)

    return sliced(index, _DEEPEST)


def assembled(new: Rewriter, node: Node, patches: Iterable[tuple[int, Region]]) -> int:
    whole = new.insert(Node(uninitialized, (), {"serial": len(new.nodes)}, node.type, node.site))
    for _, alike in itertools.groupby(patches, key=lambda patch: patch[1].walks):
        while batch := list(itertools.islice(alike, _MOST_SLICES)):
            operands, regions = zip(*batch, strict=True)
            whole = new.insert(Node(assemble, (whole, *operands), {"regions": regions}, node.type, node.site))
    return whole
