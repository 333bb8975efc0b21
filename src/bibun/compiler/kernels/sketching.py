"""Makes one group of nodes into one kernel launch."""

import math

from bibun.compiler.kernels.expand import assemble, blank, duplicate
from bibun.compiler.kernels.fusion import PARTIAL_WRITES, Group, Member, is_running
from bibun.compiler.kernels.indices import Coordinate, Index, address, loops_of, region_index
from bibun.compiler.kernels.lowering import Held, Lowering
from bibun.compiler.kernels.memory import Launch, View, allocate
from bibun.compiler.kernels.nest import Operation, Port, Sketch, Store
from bibun.ops.contraction import contract
from bibun.ops.gathering import gather, scatter
from bibun.ops.shaping import Reduction, broadcast
from bibun.ops.windows import place
from bibun.tape.tape import Node, constant

_FIRST_PART = {duplicate: 0, place: 1, assemble: 1, scatter: 2}
"""For the nodes that only move values: their first operand that is moved."""


class Sketcher:
    def __init__(self, lowering: Lowering, group: Group) -> None:
        self.lowering, self.group, self.nodes = lowering, group, lowering.tape.nodes
        self.operations: dict[Operation, int] = {}
        self.computed: dict[int, int] = {}
        self.ports: list[Port] = []
        self.reads: dict[tuple[Held, Index, int | None], int] = {}
        self.writes: dict[int, tuple[int, View | None]] = {}
        """For each written port, its node and the view that it must go to, if any."""
        self.stores: list[Store] = []
        self.ordered: list[int] = []
        self.updates = False
        self.start: View | None = None
        """What a partial write's array must be filled with first."""

    def launch(self) -> None:
        group, lowering = self.group, self.lowering
        for number in sorted(group.members):
            self.computed[number] = self._compute(self.nodes[number], group.members[number])
        for number in reversed(group.stored):
            if self.nodes[number].primitive in PARTIAL_WRITES:
                self._store_parts(number)
            else:
                self._store(number)
        sketch = Sketch(
            *(tuple(group.lengths), tuple(group.reduced), tuple(self.operations), tuple(self.stores)),
            *(tuple(self.ports), tuple(self.ordered), self.updates),
        )
        block, site = lowering.block, self.nodes[group.position].site
        plan = block.device.plan(sketch)

        views = {port: held.laid_out(plan.strides[port], site) for (held, _, _), port in self.reads.items()}
        made = set()
        for port, (number, target) in self.writes.items():
            if number in made:  # A further part of one array.
                views[port] = lowering.held[number].view
                continue
            made.add(number)
            if target is None or target.strides != plan.strides[port]:
                views[port] = allocate(self.ports[port].shape, self.ports[port].dtype, plan.strides[port])
            else:
                views[port] = target
            lowering.held[number] = Held(views[port], block)
            views[port].buffer.part = plan.parts[port] if plan.parts else None
            if self.start is not None and number == group.position:
                block.copy(self.start, views[port], site)
        starts = []
        for port, description in enumerate(self.ports):
            offset, _ = address(description.at, views[port].strides, len(group.lengths))
            starts.append(views[port]._replace(offset=views[port].offset + offset))
        block.steps.append(Launch(plan.kernel, starts, site))
        for port, (number, target) in self.writes.items():
            if target is not None and target is not views[port]:
                block.copy(views[port], target, site)
                lowering.held[number] = Held(target, block, {views[port].strides: views[port]})

    def _emit(self, operation: Operation) -> int:
        return self.operations.setdefault(operation, len(self.operations))

    def _compute(self, node: Node, member: Member) -> int:
        primitive, dtype, indices = node.primitive, node.type.dtype, member.operands
        if primitive is gather:
            return self._emit(
                Operation("load", (), dtype, self._read(node.operands[0], indices[0], self._via(node, indices)))
            )
        if primitive in _FIRST_PART:
            return [self._value(part, member.at) for part in node.operands[_FIRST_PART[primitive] :]][-1]
        operands = tuple(self._value(operand, index) for operand, index in zip(node.operands, indices, strict=True))
        if primitive is contract:
            return self._emit(Operation("dot" if member.reduces else "multiply", operands, dtype))
        if (isinstance(primitive, Reduction) or is_running(node)) and not member.reduces:
            return operands[0]
        return self._emit(Operation(primitive.name, operands, dtype))

    def _value(self, number: int, index: Index | None) -> int:
        assert index is not None
        number, index = self.lowering.resolve(number, index)
        node = self.nodes[number]
        if number in self.computed:
            return self.computed[number]
        if node.primitive is constant and not loops_of(index):
            element = node.params["value"][tuple(at.start for at in index)]
            return self._emit(Operation("literal", (), node.type.dtype, element.tobytes()))
        return self._emit(Operation("load", (), node.type.dtype, self._read(number, index)))

    def _via(self, node: Node, indices: list[Index | None]) -> int:
        return self._read(node.operands[1], indices[1])

    def _read(self, number: int, index: Index | None, via: int | None = None) -> int:
        assert index is not None
        held = self.lowering.memory(number)
        if (held, index, via) not in self.reads:
            self.reads[held, index, via] = len(self.ports)
            weight = held.block.repeats / self.lowering.block.repeats / (1 + 3 * len(held.copies))
            view = held.view
            # What a loop only reads is soon in every core's cache.
            part = view.buffer.part if held.block is self.lowering.block else None
            self.ports.append(Port(view.shape, view.dtype, index, view.strides, via, weight, part=part))
        return self.reads[held, index, via]

    def _write(self, number: int, index: Index, target: View | None, via: int | None, *, whole: bool) -> int:
        kind = self.nodes[number].type
        strides, preferred = None if target is None else target.strides, self.lowering.preferred.get(number)
        self.writes[len(self.ports)] = (number, target)
        self.ports.append(Port(kind.shape, kind.dtype, index, strides, via, 1 if whole else None, preferred))
        return len(self.ports) - 1

    def _store(self, number: int) -> None:
        index, loops = self.group.members[number].at, len(self.group.lengths)
        inner = any(loop in self.group.reduced for loop in loops_of(index))

        def place_of(view: View, index: Index) -> tuple[int, tuple[int, ...]]:
            offset, moves = address(index, view.strides, loops)
            return view.offset + offset, moves

        def clashes(target: View) -> bool:
            """Each element may be overwritten only by the very step that reads it."""
            return any(
                held.view.buffer is target.buffer
                and (via is not None or place_of(held.view, at) != place_of(target, index))
                for held, at, via in self.reads
            )

        target = self.lowering.destination(number, self.group.position, clashes)
        self.updates |= target is not None and any(held.view.buffer is target.buffer for held, _, _ in self.reads)
        self.stores.append(Store(self.computed[number], self._write(number, index, target, None, whole=True), inner))

    def _store_parts(self, number: int) -> None:
        node, member, lowering = self.nodes[number], self.group.members[number], self.lowering
        base, accumulates, via, covers = node.operands[0], node.params.get("add", False), None, False
        if node.primitive is scatter:
            positions = member.operands[1] or ()
            indices, via = [(Coordinate(), *member.at[len(positions) :])], self._via(node, member.operands)
            self.ordered = loops_of(positions)
        else:
            regions = node.params["regions"] if node.primitive is assemble else [node.params["region"]]
            indices = [region_index(member.at, region) for region in regions]
            if regions[0].overlapping():
                self.ordered = [loop for at in indices[0] if len(at.steps) > 1 for loop in loops_of((at,))]
            else:
                covers = math.prod(regions[0].shape) == node.type.size

        if base in lowering.held and lowering.is_spare(base, number):
            target: View | None = lowering.held[base].view
        else:
            needless = self.nodes[base].primitive is blank or (covers and (not accumulates or self._is_zero(base)))
            accumulates &= not needless
            self.start = None if needless else lowering.memory(base).view
            sources = [held.view.buffer for held, _, _ in self.reads] + [self.start and self.start.buffer]
            target = lowering.destination(number, number, lambda view: view.buffer in sources)
        for part, index in zip(node.operands[-len(indices) :], indices, strict=True):
            port = self._write(number, index, target, via, whole=False)
            self.stores.append(Store(self._value(part, member.at), port, accumulates=accumulates))

    def _is_zero(self, number: int) -> bool:
        node = self.nodes[number]
        node = self.nodes[node.operands[0]] if node.primitive is broadcast else node
        return node.primitive is constant and not node.params["value"].any()
