"""Gathers a tape's nodes into groups, each of which becomes one loop nest.

The tape is read backwards, and a node joins the first group that uses it, if that group would compute each of its
elements exactly once. All its other users come later, so no cycle can form, and the pass takes linear time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from bibun.lowering.expand import duplicate
from bibun.lowering.indices import (
    VIEWS,
    Coordinate,
    Index,
    along,
    broadcast_index,
    identity,
    loops_of,
    through,
    visits_each_once,
)
from bibun.lowering.slices import assemble, blank
from bibun.ops.contraction import contract
from bibun.ops.elementwise import ARITHMETIC
from bibun.ops.gathering import gather, scatter
from bibun.ops.shaping import Reduction, reduce_sum
from bibun.ops.windows import place
from bibun.tape.tape import Node, Tape, argument, constant, pick

PARTIAL_WRITES = (place, scatter, assemble)
_WORTH_RECOMPUTING = 1024
_WORTH_ONE_PASS = 1 << 15
_MOST_MEMBERS = 160  # LLVM's time grows faster than the length of a block.


class Member(NamedTuple):
    at: Index
    operands: list[Index | None]
    """None where the operand is needed whole, in memory."""
    reduces: bool


@dataclass(eq=False)
class Group:
    """A loop nest. Its outer loops walk the results; its `reduced` loops, inside those, feed reductions."""

    position: int
    """The last member's place on the tape, which is when the group runs."""
    lengths: list[int] = field(default_factory=list)
    reduced: list[int] = field(default_factory=list)
    members: dict[int, Member] = field(default_factory=dict)
    stored: list[int] = field(default_factory=list)
    """The members that something outside the group uses."""
    closed: bool = False
    """It takes no further reduction."""
    native: bool = True
    """Otherwise it is a single node that is no loop nest: a loop, a branch, or a call back into Python."""

    def new_loops(self, lengths: list[int]) -> list[int]:
        self.lengths += lengths
        return list(range(len(self.lengths) - len(lengths), len(self.lengths)))


class Use(NamedTuple):
    group: Group
    at: Index | None
    inner: bool = False
    """Inside the reduced loops."""


def fuse(tape: Tape, is_native: Callable[[Node, Tape], bool]) -> tuple[list[Group], list[list[Use]]]:
    """The groups in the order in which they run; and for each node, where it is used, directly or through views."""
    uses: list[list[Use]] = [[] for _ in tape.nodes]
    end = Group(len(tape.nodes), native=False)
    for output in tape.outputs:
        uses[output].append(Use(end, None))
    groups: list[Group] = []
    companies: dict[tuple, Group] = {}
    for position in reversed(range(len(tape.nodes))):
        node, users = tape.nodes[position], uses[position]
        shapes = [getattr(tape.nodes[operand].type, "shape", ()) for operand in node.operands]
        if node.primitive in VIEWS:
            for use in users:
                index = None if use.at is None else through(node, shapes[0], use.at)
                uses[node.operands[0]].append(use._replace(at=index))
        elif node.primitive in (argument, constant, pick, blank):
            continue
        elif node.primitive not in (assemble, duplicate) and not is_native(node, tape):
            groups.append(Group(position, native=False))
            for operand in node.operands:
                uses[operand].append(Use(groups[-1], None))
        else:
            for use in _recomputing(tape, position, uses):
                _enrol(tape, position, use, uses)
                users[:] = [other for other in users if other.group is not use.group]
            # Scalars and copies are too light for kernels of their own, so they may join others of their shape.
            is_light = (node.type.size == 1 or node.primitive is duplicate) and not _stands_last(node)
            key: tuple = tuple(n for n in node.type.shape if n != 1)
            # So may sums that walk large arrays alike: those are often the same arrays, which are then read once.
            if is_sum := node.primitive is reduce_sum and not is_light and math.prod(shapes[0]) >= _WORTH_ONE_PASS:
                key = (shapes[0], node.params["axes"])
            home = _home(node, shapes, users, companies.get(key) if is_light or is_sum else None)
            if home is None:
                shape = _loop_shape(node, shapes)
                groups.append(Group(position, [n for n in shape if n != 1]))
                home = Use(groups[-1], identity(shape))
                if is_light:
                    companies[key] = groups[-1]
            if is_sum:
                companies[key] = home.group
            _enrol(tape, position, home, uses)
            if any(use.group is not home.group for use in users):
                home.group.stored.append(position)
    return groups[::-1], uses


def _enrol(tape: Tape, position: int, home: Use, uses: list[list[Use]]) -> None:
    """Make a node a member of a group, which then uses its operands."""
    node, group = tape.nodes[position], home.group
    shapes = [tape.nodes[operand].type.shape for operand in node.operands]
    assert home.at is not None
    indices = _operand_indices(node, shapes, home.at, group)
    reduces = bool(group.reduced if is_running(node) else _reduced_lengths(node, shapes))
    group.members[position] = Member(home.at, indices, reduces)
    for operand, index in zip(node.operands, indices, strict=True):
        uses[operand].append(Use(group, index, home.inner or reduces))
    for slot in _addressing(node):  # These are walked by the loops, but cannot be computed in them.
        uses[node.operands[slot]].append(Use(group, None))


def _recomputing(tape: Tape, position: int, uses: list[list[Use]]) -> list[Use]:
    """Later groups that load what a cheap node is made from anyway. Computing it again there saves keeping it."""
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
        if _home(node, [], [each for each in users if each.group is group], None) and is_at_hand(position, use, 3)
    ]


def is_running(node: Node) -> bool:
    return node.primitive.name == "cumsum"


def _stands_last(node: Node) -> bool:
    """The node's loops do not simply walk its result, so it cannot be computed inside another's."""
    return node.primitive in PARTIAL_WRITES or is_running(node)


def _addressing(node: Node) -> tuple[int, ...]:
    return (0, 1) if node.primitive is gather else (1,) if node.primitive is scatter else ()


def _loop_shape(node: Node, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    return shapes[-1] if node.primitive in PARTIAL_WRITES else node.type.shape


def _home(node: Node, shapes: list[tuple[int, ...]], users: list[Use], company: Group | None) -> Use | None:
    """The group that the node can join, and its index there."""
    if _stands_last(node):
        return None
    first = min(users, key=lambda use: use.group.position)
    options = [first] if all(use == first for use in users if use.group is first.group) else []
    if company is not None and company.position < first.group.position:
        options.append(Use(company, identity(node.type.shape)))
    reduced = _reduced_lengths(node, shapes)
    for use in options:
        group, index, inner = use
        if index is None or len(group.members) >= _MOST_MEMBERS:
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


def _operand_indices(node: Node, shapes: list[tuple[int, ...]], index: Index, group: Group) -> list[Index | None]:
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
    if is_running(node):
        group.reduced, group.closed = loops_of((index[node.params["axis"]],)), True
        return [index]
    if primitive in (place, assemble):
        return [None, *[index] * (len(shapes) - 1)]
    if primitive in (gather, scatter):
        positions, rest = index[: len(shapes[1])], index[len(shapes[1]) :]
        return [(Coordinate(), *rest), positions] if primitive is gather else [None, positions, index]
    return [broadcast_index(index, shape) for shape in shapes]
