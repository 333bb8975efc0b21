"""Partitions a tape's nodes into fusion groups, each of which becomes one loop nest.

The tape is read backwards, and a node joins the first group that uses it, if that group would compute each of its
elements exactly once. All its other users come later, so no cycle can form, and the pass takes linear time.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from bibun.lowering.expand import duplicate
from bibun.lowering.in_place import PARTIAL_WRITES, snapshot
from bibun.lowering.indices import (
    VIEWS,
    Coordinate,
    Index,
    along,
    broadcast_index,
    identity,
    loops_of,
    region_index,
    through,
    visits_each_once,
)
from bibun.lowering.slices import assemble, uninitialized
from bibun.ops.contraction import contract
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice
from bibun.ops.elementwise import ARITHMETIC
from bibun.ops.gathering import gather, scatter
from bibun.ops.shaping import Reduction, reduce_sum
from bibun.ops.windows import place
from bibun.tape.tape import Node, PairSite, Tape, argument, constant, pick

_WORTH_RECOMPUTING = 1024
_WORTH_ONE_PASS = 1 << 15
_MOST_MEMBERS = 160  # LLVM's time grows faster than the length of a block.


class Member(NamedTuple):
    at: Index
    operands: list[Index | None]
    """None where the operand is needed whole, in memory."""
    reduces: bool


@dataclass(eq=False)
class FusionGroup:
    """A loop nest. Its outer loops walk the results; its `reduced` loops, inside those, feed reductions."""

    position: int
    """The last member's place on the tape, which is when the group runs."""
    lengths: list[int] = field(default_factory=list)
    reduced: list[int] = field(default_factory=list)
    members: dict[int, Member] = field(default_factory=dict)
    stored: list[int] = field(default_factory=list)
    """The members that something outside the group uses."""
    closed: bool = False
    """It holds a matrix product or a prefix sum, and so takes no further reduction."""
    native: bool = True
    """Otherwise it is a single node that is no loop nest: a loop, a branch, or a call back into Python."""

    def new_loops(self, lengths: list[int]) -> list[int]:
        self.lengths += lengths
        return list(range(len(self.lengths) - len(lengths), len(self.lengths)))


class Use(NamedTuple):
    group: FusionGroup
    at: Index | None
    inner: bool = False
    """Inside the reduced loops."""


def fuse(
    tape: Tape, is_native: Callable[[Node, Tape], bool], deadlines: Mapping[int, int]
) -> tuple[list[FusionGroup], list[list[Use]]]:
    """The groups in the order in which they run; and for each node, where it is used, directly or through views.

    `deadlines` gives the last position at which some nodes may be read.
    """
    uses: list[list[Use]] = [[] for _ in tape.nodes]
    end = FusionGroup(len(tape.nodes), native=False)
    for output in tape.outputs:
        uses[output].append(Use(end, None))
    groups: list[FusionGroup] = []
    siblings: dict[tuple, FusionGroup] = {}
    for position in reversed(range(len(tape.nodes))):
        node, users = tape.nodes[position], uses[position]
        shapes = [getattr(tape.nodes[operand].type, "shape", ()) for operand in node.operands]
        if node.primitive in VIEWS:
            for use in users:
                index = None if use.at is None else through(node, shapes[0], use.at)
                uses[node.operands[0]].append(use._replace(at=index))
        elif node.primitive in (argument, constant, pick, uninitialized):
            continue
        elif node.primitive not in (assemble, duplicate, snapshot) and not is_native(node, tape):
            groups.append(FusionGroup(position, native=False))
            for operand in node.operands:
                uses[operand].append(Use(groups[-1], None))
        else:
            due = (deadlines.get(operand, -1) for operand in node.operands)
            deadline = min((each for each in due if each > position), default=len(tape.nodes))
            for use in _recomputing(tape, position, uses, deadline):
                _add_member(tape, position, use, uses)
                users[:] = [other for other in users if other.group is not use.group]
            # Horizontal fusion: scalars and copies are too light for kernels of their own, so they join siblings.
            is_light = (node.type.size == 1 or node.primitive is duplicate) and not _must_be_root(node)
            key: tuple = tuple(n for n in node.type.shape if n != 1)
            # So do sums over large arrays of one shape: those are often the same array, which is then read once.
            if is_sum := node.primitive is reduce_sum and not is_light and math.prod(shapes[0]) >= _WORTH_ONE_PASS:
                key = (shapes[0], node.params["axes"])
            # And so do the two parts of a complex value, which are made from the same arrays.
            if is_part := type(node.site) is PairSite and not (is_light or is_sum or _must_be_root(node)):
                key = (node.site, key)
            sibling = siblings.get(key) if is_light or is_sum or is_part else None
            placement = _placement(node, shapes, users, sibling, deadline)
            if placement is None:
                shape = _loop_shape(node, shapes)
                groups.append(FusionGroup(position, [n for n in shape if n != 1]))
                placement = Use(groups[-1], identity(shape))
                if is_light or is_part:
                    siblings[key] = groups[-1]
            if is_sum:
                siblings[key] = placement.group
            _add_member(tape, position, placement, uses)
            if any(use.group is not placement.group for use in users):
                placement.group.stored.append(position)
    return groups[::-1], uses


def _add_member(tape: Tape, position: int, placement: Use, uses: list[list[Use]]) -> None:
    """Make a node a member of a group, which then uses its operands."""
    node, group = tape.nodes[position], placement.group
    shapes = [tape.nodes[operand].type.shape for operand in node.operands]
    assert placement.at is not None
    indices = _operand_indices(node, shapes, placement.at, group)
    reduces = bool(group.reduced if is_prefix_sum(node) else _reduced_lengths(node, shapes))
    group.members[position] = Member(placement.at, indices, reduces)
    for operand, index in zip(node.operands, indices, strict=True):
        uses[operand].append(Use(group, index, placement.inner or reduces))
    for slot in _addressing(node):  # An indirect access needs these in memory, so they cannot be fused.
        uses[node.operands[slot]].append(Use(group, None))


def _recomputing(tape: Tape, position: int, uses: list[list[Use]], deadline: int) -> list[Use]:
    """Rematerialization: later groups that load a cheap node's operands anyway, and so can recompute it."""
    node, users = tape.nodes[position], uses[position]
    if node.primitive not in ARITHMETIC or node.type.size < _WORTH_RECOMPUTING:
        return []

    def is_at_hand(number: int, use: Use, depth: int) -> bool:
        other = tape.nodes[number]
        if other.type.size * 8 <= node.type.size or (number != position and use in uses[number]):
            return True
        return (
            depth > 0
            and other.primitive in ARITHMETIC
            and all(is_at_hand(each, use, depth - 1) for each in other.operands)
        )

    first = min(use.group.position for use in users)
    later = {use.group: use for use in users if use.group.position > first}
    return [
        use
        for group, use in later.items()
        if _placement(node, [], [each for each in users if each.group is group], None, deadline)
        and is_at_hand(position, use, 3)
    ]


def is_prefix_sum(node: Node) -> bool:
    return node.primitive.name == "cumsum"


def _must_be_root(node: Node) -> bool:
    """Whether its loops do not simply index its result, or it cannot be fused into a consumer for another reason."""
    return node.primitive in (*PARTIAL_WRITES, snapshot) or is_prefix_sum(node)


def _addressing(node: Node) -> Iterable[int]:
    if node.primitive in (gather, dynamic_slice):
        return range(len(node.operands))
    return (
        (1,)
        if node.primitive is scatter
        else range(2, len(node.operands))
        if node.primitive is dynamic_update_slice
        else ()
    )


def _loop_shape(node: Node, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    if node.primitive is dynamic_update_slice:
        return shapes[1]
    return shapes[-1] if node.primitive in PARTIAL_WRITES else node.type.shape


def _placement(
    node: Node, shapes: list[tuple[int, ...]], users: list[Use], sibling: FusionGroup | None, deadline: int
) -> Use | None:
    """The group that the node can join, and its index there."""
    if _must_be_root(node):
        return None
    first = min(users, key=lambda use: use.group.position)
    options = [first] if all(use == first for use in users if use.group is first.group) else []
    if sibling is not None and sibling.position < first.group.position:
        options.append(Use(sibling, identity(node.type.shape)))
    reduced = _reduced_lengths(node, shapes)
    for use in options:
        group, index, inner = use
        if index is None or len(group.members) >= _MOST_MEMBERS or group.position > deadline:
            continue
        loops = len(group.lengths) - (0 if inner else len(group.reduced))
        if not visits_each_once(index, node.type.shape, group.lengths) or len(loops_of(index)) != loops:
            continue
        # Reductions of the same lengths can share their loops, but a matrix product needs all the registers.
        shares = not group.closed and not _reuses(node, shapes) and reduced == [group.lengths[i] for i in group.reduced]
        if not reduced or (not inner and (not group.reduced or shares)):
            return use
    return None


def _reuses(node: Node, shapes: list[tuple[int, ...]]) -> bool:
    """Whether this is a product that reads each element of both operands several times."""
    work = node.type.size * math.prod(_reduced_lengths(node, shapes))
    return node.primitive is contract and all(math.prod(shape) < work for shape in shapes)


def _reduced_lengths(node: Node, shapes: list[tuple[int, ...]]) -> list[int]:
    if node.primitive is contract:
        left, _, out = node.params["labels"]
        return [n for letter, n in zip(left, shapes[0], strict=True) if letter not in out and n != 1]
    if isinstance(node.primitive, Reduction):
        return [shapes[0][axis] for axis in node.params["axes"] if shapes[0][axis] != 1]
    return []


def _operand_indices(node: Node, shapes: list[tuple[int, ...]], index: Index, group: FusionGroup) -> list[Index | None]:
    """How the group's loops walk each operand. A reduction adds its loops to the group here."""
    primitive = node.primitive
    if lengths := _reduced_lengths(node, shapes):
        group.reduced = group.reduced or group.new_loops(lengths)
        group.closed |= _reuses(node, shapes)
    inner = iter(group.reduced)

    def next_inner(n: int) -> Coordinate:
        return Coordinate() if n == 1 else along(next(inner))

    if primitive is contract:
        left, right, out = node.params["labels"]
        at = dict(zip(out, index, strict=True))
        at |= {letter: next_inner(n) for letter, n in zip(left, shapes[0], strict=True) if letter not in out}
        return [tuple(at[letter] for letter in labels) for labels in (left, right)]
    if isinstance(primitive, Reduction):
        axes = node.params["axes"]
        outer = iter([at for axis, at in enumerate(index) if not (node.params["keepdims"] and axis in axes)])
        return [tuple([next_inner(n) if axis in axes else next(outer) for axis, n in enumerate(shapes[0])])]
    if is_prefix_sum(node):
        group.reduced, group.closed = loops_of((index[node.params["axis"]],)), True
        return [index]
    if primitive in (place, assemble):
        return [None, *[index] * (len(shapes) - 1)]
    if primitive is dynamic_slice:
        return [region_index(index, node.params["region"]), *[()] * (len(shapes) - 1)]
    if primitive is dynamic_update_slice:
        return [None, index, *[()] * (len(shapes) - 2)]
    if primitive in (gather, scatter):
        positions, rest = index[: len(shapes[1])], index[len(shapes[1]) :]
        return [(Coordinate(), *rest), positions] if primitive is gather else [None, positions, index]
    return [broadcast_index(index, shape) for shape in shapes]
