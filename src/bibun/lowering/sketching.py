"""Makes one group of nodes into one kernel launch."""

import math

from bibun.lowering.blocks import Held, InPieces
from bibun.lowering.division import Division
from bibun.lowering.expand import duplicate
from bibun.lowering.fusion import PARTIAL_WRITES, Group, Member, is_running
from bibun.lowering.indices import Coordinate, Index, address, along, loops_of, outermost_loop, region_index
from bibun.lowering.lowering import Lowering
from bibun.lowering.memory import Launch, View, allocate
from bibun.lowering.nest import Operation, Port, Sketch, Store, trimmed
from bibun.lowering.parts import divided, in_two_stages
from bibun.lowering.slices import assemble, blank
from bibun.ops.contraction import contract
from bibun.ops.gathering import gather, scatter
from bibun.ops.shaping import Reduction, broadcast
from bibun.ops.windows import place
from bibun.tape.tape import Node, constant

_FIRST_MOVED = {duplicate: 0, place: 1, assemble: 1, scatter: 2}
"""For the nodes that only move values: their first operand that is moved."""


class Sketcher:
    def __init__(self, lowering: Lowering, group: Group, division: Division) -> None:
        self.lowering, self.group, self.nodes = lowering, group, lowering.tape.nodes
        self.operations: dict[Operation, int] = {}
        self.computed: dict[int, int] = {}
        self.ports: list[Port] = []
        self.reads: dict[tuple[Held, Index, int | None], int] = {}
        self.writes: dict[int, tuple[int, View | None]] = {}
        """For each written port, its node and the view that it must go to, if any."""
        self.stores: list[Store] = []
        self.ordered: list[int] = []
        self.start: Held | None = None
        """What a partial write's array must be filled with first."""
        root = self.nodes[group.position]
        self.may_divide = root.primitive is not scatter and not is_running(root) and group not in division.apart
        self.loop, self.parts = division.loops.get(group) if self.may_divide else None, division.parts
        """The loop that is divided, and into how many parts."""
        self.is_chosen = self.loop is not None
        self.axes: dict[int, int] = {}
        """For each result that is written in pieces, the axis that is divided."""

    def launch(self) -> None:
        group = self.group
        for number in sorted(group.members):
            self.computed[number] = self._compute(self.nodes[number], group.members[number])
        for number in reversed(group.stored):
            if self.nodes[number].primitive in PARTIAL_WRITES:
                self._store_patches(number)
            else:
                self._store(number)
        sketch = Sketch(
            *(tuple(group.lengths), tuple(group.reduced), tuple(self.operations), tuple(self.stores)),
            *(tuple(self.ports), tuple(self.ordered)),
        )
        loop = self.loop
        partials: dict[int, Held] = {}
        if loop is None:
            self._run(sketch, partials)
        elif loop in sketch.reduced and self.is_chosen and not sketch.ordered:
            for stage in in_two_stages(sketch, loop, self.parts):
                self._run(stage, partials)
        else:
            self._run(divided(sketch, loop, self.parts, shared=loop not in sketch.reduced + sketch.ordered), partials)

    def _run(self, sketch: Sketch, partials: dict[int, Held]) -> None:
        """Plan a nest, give its new arrays memory, and add its launch with the copies that it needs."""
        lowering, block, site = self.lowering, self.lowering.block, self.nodes[self.group.position].site
        ports = list(sketch.ports)
        for port, held in partials.items():
            ports[port] = ports[port]._replace(strides=held.view.strides, spacing=held.buffer.spacing, copy_weight=1)
        sketch, numbers = trimmed(sketch._replace(ports=tuple(ports)))
        plan = block.device.plan(sketch)
        sources = {port: held for (held, _, _), port in self.reads.items()} | partials
        made: dict[int, tuple[View, View | None]] = {}
        starts = []
        for position, (port, description, strides) in enumerate(zip(numbers, sketch.ports, plan.strides, strict=True)):
            if port in sources:
                view = sources[port].laid_out(strides, site)
            elif port in self.writes and self.writes[port][0] in made:  # A further patch of one array.
                view = made[self.writes[port][0]][0]
            else:
                number, target = self.writes.get(port, (None, None))
                view = (
                    target
                    if target and target.strides == strides
                    else allocate(description.shape, description.dtype, strides)
                )
                spacing = plan.spacings[position] if plan.spacings else None
                if self.start is not None and number == self.group.position:
                    view.buffer.spacing = spacing
                    block.copy(self._matching(self.start, number), view, site, in_pieces=number in self.axes)
                view.buffer.spacing = spacing
                if number is None:
                    partials[port] = Held(view, block, in_pieces=True)
                else:
                    made[number] = (view, target)
            offset, _ = address(description.at, view.strides, len(sketch.lengths))
            starts.append(view._replace(offset=view.offset + offset))
        block.steps.append(Launch(plan.kernel, starts, site))
        for number, (view, target) in made.items():
            if number in self.axes:
                lowering.held[number] = InPieces(Held(view, block, in_pieces=True), self.axes[number])
            elif target is None or target is view:
                lowering.held[number] = Held(view, block)
            else:
                block.copy(view, target, site)
                lowering.held[number] = Held(target, block, {view.strides: view})

    def _matching(self, held: Held, number: int) -> View:
        """A value, in pieces if the result `number` is."""
        return (held.per_part(self.axes[number], self.parts) if number in self.axes else held).view

    def _emit(self, operation: Operation) -> int:
        return self.operations.setdefault(operation, len(self.operations))

    def _compute(self, node: Node, member: Member) -> int:
        primitive, dtype, indices = node.primitive, node.type.dtype, member.operands
        if primitive is gather:
            return self._emit(
                Operation("load", (), dtype, self._read(node.operands[0], indices[0], self._via(node, indices)))
            )
        if primitive in _FIRST_MOVED:
            return [self._value(moved, member.at) for moved in node.operands[_FIRST_MOVED[primitive] :]][-1]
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
        lengths = self.group.lengths
        if isinstance(held, InPieces) and via is None and self.may_divide and self.loop is None:
            loop = outermost_loop(index[held.axis], held.shape[held.axis], lengths)
            if loop is not None and lengths[loop] % held.parts == 0:
                self.loop, self.parts = loop, held.parts
        if self.loop is not None and via is None:
            loops = [outermost_loop(at, n, lengths) for at, n in zip(index, held.shape, strict=True)]
            axis = loops.index(self.loop) if self.loop in loops else None
            if loops_of(index).count(self.loop) == (axis is not None) and (
                self.is_chosen or isinstance(held, InPieces)
            ):
                held, index = held.per_part(axis, self.parts), (along(len(lengths)), *index)
        if (held, index, via) not in self.reads:
            self.reads[held, index, via] = len(self.ports)
            weight = held.block.repeats / self.lowering.block.repeats / (1 + 3 * len(held.copies))
            view = held.view
            # What a loop only reads is soon in every core's cache.
            spacing = view.buffer.spacing if held.block is self.lowering.block else None
            self.ports.append(
                Port(view.shape, view.dtype, index, view.strides, via, weight, None, spacing, held.in_pieces)
            )
        return self.reads[held, index, via]

    def _write(self, number: int, index: Index, target: View | None, via: int | None, *, whole: bool) -> int:
        shape, dtype, _ = self.nodes[number].type
        preferred = self.lowering.preferred.get(number)
        if (axis := self._divided_axis(number, index)) is not None and (
            target is None or len(target.shape) > len(shape)
        ):
            self.axes[number], index = axis, (along(len(self.group.lengths)), *index)
            shape = (self.parts, *(n // self.parts if other == axis else n for other, n in enumerate(shape)))
            preferred = preferred and (0, *(other + 1 for other in preferred))
        self.writes[len(self.ports)] = (number, target)
        self.ports.append(
            Port(
                shape,
                dtype,
                index,
                target and target.strides,
                via,
                1 if whole else None,
                preferred,
                None,
                number in self.axes,
            )
        )
        return len(self.ports) - 1

    def _divided_axis(self, number: int, index: Index) -> int | None:
        """The axis along which a result may be kept in pieces. Only kernels can read those."""
        if self.loop is None or (self.loop in self.group.reduced and not self.is_chosen) or self.loop in self.ordered:
            return None
        if not all(use.group.native for use in self.lowering.uses[number]):
            return None
        loops = [
            outermost_loop(at, n, self.group.lengths)
            for at, n in zip(index, self.nodes[number].type.shape, strict=True)
        ]
        return loops.index(self.loop) if self.loop in loops else None

    def _store(self, number: int) -> None:
        index, loops = self.group.members[number].at, len(self.group.lengths)
        inner = any(loop in self.group.reduced for loop in loops_of(index))

        def place_of(view: View, index: Index) -> tuple[int, tuple[int, ...]]:
            offset, moves = address(index, view.strides, loops + 1)
            return view.offset + offset, moves[:loops]  # The loop over pieces only continues another.

        def clashes(target: View) -> bool:
            """Each element may be overwritten only by the very step that reads it."""
            return any(
                held.view.buffer is target.buffer
                and (via is not None or place_of(held.view, at) != place_of(target, index))
                for held, at, via in self.reads
            )

        target = self.lowering.destination(number, self.group.position, clashes)
        self.stores.append(Store(self.computed[number], self._write(number, index, target, None, whole=True), inner))

    def _store_patches(self, number: int) -> None:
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
            held, axes = lowering.held[base], {self._divided_axis(number, index) for index in indices}
            stays = isinstance(held, InPieces) and axes == {held.axis} and held.parts == self.parts
            target: View | None = held.pieces.view if isinstance(held, InPieces) and stays else held.view
        else:
            needless = self.nodes[base].primitive is blank or (covers and (not accumulates or self._is_zero(base)))
            accumulates &= not needless
            self.start = None if needless else lowering.memory(base)
            sources = [held.view.buffer for held, _, _ in self.reads] + [self.start and self.start.buffer]
            target = lowering.destination(number, number, lambda view: view.buffer in sources)
        for patch, index in zip(node.operands[-len(indices) :], indices, strict=True):
            # An array that is filled first can as well be filled in another layout.
            port = self._write(number, index, target, via, whole=self.start is not None and len(indices) == 1)
            self.stores.append(Store(self._value(patch, member.at), port, accumulates=accumulates))

    def _is_zero(self, number: int) -> bool:
        node = self.nodes[number]
        node = self.nodes[node.operands[0]] if node.primitive is broadcast else node
        return node.primitive is constant and not node.params["value"].any()
