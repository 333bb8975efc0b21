"""Finds the updates that can be made in place, and has the reads of the old value done before them.

An update is a partial write, a loop's carry, or a branch's result that is one of its operands with some writes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from bibun.lowering.indices import VIEWS
from bibun.lowering.slices import assemble
from bibun.ops import elementwise
from bibun.ops.dynamic_slices import dynamic_update_slice
from bibun.ops.gathering import scatter
from bibun.ops.shaping import broadcast, cast, reshape, transpose
from bibun.ops.slopes import Elementwise
from bibun.ops.windows import place
from bibun.tape.parts import READS, WRITES, Part
from bibun.tape.tape import Marker, Node, Tape, argument, constant, is_effectful, pick

PARTIAL_WRITES = (place, dynamic_update_slice, scatter, assemble)
_WORTH_ROTATING = 16
"""Smaller carries that change places are copied."""
_LONGEST_ROTATION = 6

snapshot = Marker("snapshot")
"""A copy that is stored where it stands on the tape, and never fused into what uses it."""


def updates(tape: Tape, position: int) -> dict[int, int]:
    """For the results of a loop or branch that continue an operand, that operand's position."""
    node = tape.nodes[position]
    name, params = node.primitive.name if node.primitive.has_body else "", node.params
    if name == "scan":
        rounds = rotation(node)
        return dict(enumerate(rounds[params["length"] % len(rounds)]))
    if name == "while":
        return {at: at for at in range(params["carried"])}
    if name != "cond":
        return {}
    # Where the sides differ, take the operand that is not needed later, and of two such the older: it is the carry.
    votes = Counter((at, n + 1) for side in params.values() for at, n in enumerate(_origins(side)) if n is not None)
    dying, found = tape.last_uses().get(position, ()), dict[int, int]()
    for at, slot in sorted(votes, key=lambda x: (-votes[x], node.operands[x[1]] not in dying, node.operands[x[1]])):
        if slot not in found.values():
            found.setdefault(at, slot)
    return found


def rotation(loop: Node) -> list[list[int]]:
    """Carries that change places, as in `u, v = v, u`, stay in their memory. This lists, for each round until they are
    back, which carry's first memory holds each."""
    body, carried, test = loop.params["body"], loop.params["carried"], loop.params.get("test")
    if test and any(is_effectful(node) and not node.primitive.only_raises for node in test.nodes):
        return [list(range(carried))]  # The last test of a rotating loop may run twice.
    kinds = [kind[:2] for kind in body.input_types[:carried]]
    origins, free, moves = _origins(body), list(range(carried)), {}
    wishes = [(at, origins[at]) for at in free if math.prod(kinds[at][0]) > _WORTH_ROTATING]
    wishes = sorted(wishes, key=lambda wish: wish[0] != wish[1]) + [(at, at) for at in free]
    for at, slot in wishes:
        if at not in moves and slot in free:
            moves[at] = free.pop(free.index(slot))
    for at in set(range(carried)) - set(moves):
        moves[at] = free.pop([kinds[slot] for slot in free].index(kinds[at]))
    rounds = [list(range(carried))]
    while (following := [rounds[-1][moves[at]] for at in range(carried)]) != rounds[0]:
        if len(rounds) == _LONGEST_ROTATION:
            return rounds[:1]
        rounds.append(following)
    return rounds


def _origins(tape: Tape) -> list[int | None]:
    """For each output, the position of the input that it is, apart from updates."""
    nodes, inner, found = tape.nodes, {}, list[int | None]()
    for output in tape.outputs:
        number = output
        while (node := nodes[number]).primitive is not argument:
            if node.primitive is pick:
                if (owner := node.operands[0]) not in inner:
                    inner[owner] = updates(tape, owner)
                if (slot := inner[owner].get(node.params["index"])) is None:
                    break
                number = nodes[owner].operands[slot]
            elif node.primitive in (*PARTIAL_WRITES, reshape, transpose, broadcast, cast, elementwise.stop_gradient):
                number = node.operands[0]
            else:
                break
        is_input = node.primitive is argument and node.type[:2] == nodes[output].type[:2]
        found.append(tape.inputs.index(number) if is_input else None)
    return found


def rearranged(nodes: Sequence[Node], number: int) -> int:
    """The node of which this is a view that shows each element once; or else itself."""
    while nodes[number].primitive in (reshape, transpose):
        number = nodes[number].operands[0]
    return number


def protect_reads(tape: Tape, read_only: Collection[int]) -> tuple[Tape, dict[int, int]]:
    """Add a snapshot wherever that lets an update take place in its operand's memory, at less cost than a copy.

    Also gives, for each value so updated and each view of it, the position of that update. No read may come later.
    """
    nodes, owners = tape.nodes, list[int]()
    reads: dict[int, list[tuple[int, int]]] = defaultdict(list)
    last_updates: dict[int, tuple[int, int]] = {}
    for position, node in enumerate(nodes):
        owners.append(owners[node.operands[0]] if node.primitive in VIEWS else position)
        if node.primitive not in VIEWS:
            for operand in node.operands:
                reads[owners[operand]].append((position, operand))
        for slot in [0] if node.primitive in PARTIAL_WRITES else updates(tape, position).values():
            if owners[operand := node.operands[slot]] == rearranged(nodes, operand):
                last_updates[owners[operand]] = (position, operand)
    for output in tape.outputs:
        reads[owners[output]].append((len(nodes), output))

    saved, deadlines = set[int](), {}
    for owner, update in last_updates.items():
        position, size = update[0], nodes[owner].type.size
        if owner in read_only or nodes[owner].primitive is constant or size == 1:
            continue
        reads[owner].remove(update)
        is_write = nodes[position].primitive in PARTIAL_WRITES
        late = {_smallest_view(nodes, operand) for at, operand in reads[owner] if at >= position + is_write}
        if max(late, default=0) < position and 2 * sum(nodes[each].type.size for each in late) <= size:
            saved |= late
            deadlines[owner] = position
            part = nodes[position].operands[2 if nodes[position].primitive is scatter else 1] if is_write else None
            if part is not None and _reads_elsewhere(nodes, owners, nodes[position], part):
                saved.add(part)

    new, moved, itself = list[Node](), list[int](), list[int]()
    for position, node in enumerate(nodes):
        itself.append(len(new))
        new.append(node._replace(operands=tuple([moved[operand] for operand in node.operands])) if saved else node)
        if position in saved:
            new.append(Node(snapshot, (itself[-1],), {}, node.type, node.site))
        moved.append(len(new) - 1)
    tape = Tape(tuple(new), tuple(itself[n] for n in tape.inputs), tuple(moved[n] for n in tape.outputs))
    return tape, {itself[n]: itself[deadlines[owner]] for n, owner in enumerate(owners) if owner in deadlines}


def _smallest_view(nodes: Sequence[Node], number: int) -> int:
    chain = [number]
    while nodes[chain[0]].primitive in VIEWS:
        chain.insert(0, nodes[chain[0]].operands[0])
    return min(chain, key=lambda each: nodes[each].type.size)


def _reads_elsewhere(nodes: Sequence[Node], owners: Sequence[int], write: Node, part: int) -> bool:
    """Whether a kernel that computed `part` as it wrote it might read an element that it has already overwritten."""
    base, kind = write.operands[0], nodes[part].type
    waiting, seen = [(part, True)] * (kind.size > 1), set()
    while waiting:
        number, in_step = entry = waiting.pop()
        node = nodes[number]
        if entry in seen or number < owners[base]:
            continue
        seen.add(entry)
        in_step &= node.type.shape == kind.shape
        if node.primitive in READS and write.primitive in WRITES and node.operands[0] == base:
            read, written = Part.of(node), Part.of(write)
            if not ((in_step and read.is_parallel_to(written)) or read.is_apart_from(written, nodes)):
                return True
        elif owners[number] == owners[base]:
            return True
        elif node.primitive not in (pick, *PARTIAL_WRITES):
            in_step &= isinstance(node.primitive, Elementwise) or node.primitive is cast
            waiting += [(each, in_step) for each in node.operands if nodes[owners[each]].type.size > 1]
    return False
