"""Builds the loop nest of one fusion group, and adds its kernel launch."""

import math

from bibun.lowering.blocks import Materialized, Sharded
from bibun.lowering.expand import duplicate
from bibun.lowering.fusion import FusionGroup, Member, is_prefix_sum
from bibun.lowering.in_place import PARTIAL_WRITES, rearranged, snapshot
from bibun.lowering.indices import Coordinate, Index, address, along, loops_of, outermost_loop, region_index
from bibun.lowering.lowering import Lowering
from bibun.lowering.memory import Launch, Partition, View, allocate
from bibun.lowering.nest import BufferAccess, Indirect, LoopNest, Operation, Store, trimmed
from bibun.lowering.sharding import Sharding
from bibun.lowering.slices import assemble, uninitialized
from bibun.lowering.splitting import split_loop, split_reduction
from bibun.ops.contraction import contract
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice
from bibun.ops.gathering import gather, scatter
from bibun.ops.shaping import Reduction, broadcast
from bibun.ops.windows import Region, place
from bibun.tape.parts import READS, WRITES, Part
from bibun.tape.tape import Node, constant

_MOVED = {
    duplicate: slice(1),
    snapshot: slice(1),
    place: slice(1, 2),
    dynamic_update_slice: slice(1, 2),
    assemble: slice(1, None),
    scatter: slice(2, 3),
}
"""For the nodes that only copy values: the operands that are copied."""


class NestBuilder:
    def __init__(self, lowering: Lowering, group: FusionGroup, sharding: Sharding) -> None:
        self.lowering, self.group, self.nodes = lowering, group, lowering.tape.nodes
        self.operations: dict[Operation, int] = {}
        self.computed: dict[int, int] = {}
        self.accesses: list[BufferAccess] = []
        self.reads: dict[tuple[Materialized, Index, Indirect], int] = {}
        self.writes: dict[int, tuple[int, View | None]] = {}
        """For each access that writes: its node, and the view that it must go to, if any."""
        self.apart: set[int] = set()
        """The accesses that read none of the elements that the group's partial write replaces."""
        self.stores: list[Store] = []
        self.ordered = _ordered_loops(self.nodes[group.position], group.members[group.position])
        self.start: Materialized | None = None
        """The value that a partial write's result is initialised with."""
        root = self.nodes[group.position]
        self.may_shard = (
            root.primitive not in (scatter, dynamic_update_slice)
            and not is_prefix_sum(root)
            and group not in sharding.gathering_groups
        )
        chosen = sharding.loops.get(group)
        self.is_chosen = chosen is not None and self._can_split(chosen, sharding.partition, is_chosen=True)
        self.loop, self.partition = chosen if self.is_chosen else None, sharding.partition
        """The sharded loop, and how it is cut."""
        self.axes: dict[int, int] = {}
        """For each result that is stored as separate shards, the sharded axis."""

    def launch(self) -> None:
        group = self.group
        for number in sorted(group.members):
            self.computed[number] = self._compute(self.nodes[number], group.members[number])
        for number in reversed(group.stored):
            if self.nodes[number].primitive in PARTIAL_WRITES:
                self._store_patches(number)
            else:
                self._store(number)
        nest = LoopNest(
            *(tuple(group.lengths), tuple(group.reduced), tuple(self.operations), tuple(self.stores)),
            *(tuple(self.accesses), tuple(self.ordered)),
        )
        loop = self.loop
        partials: dict[int, Materialized] = {}
        if loop is None:
            self._run(nest, partials)
        elif loop in nest.reduced and self.is_chosen and not nest.ordered:
            for stage in split_reduction(nest, loop, self.partition):
                self._run(stage, partials)
        else:
            self._run(
                split_loop(nest, loop, self.partition, parallel=loop not in nest.reduced + nest.ordered), partials
            )

    def _can_split(self, loop: int, partition: Partition, *, is_chosen: bool) -> bool:
        """Shards that one thread takes in a loop of its own must be of one length."""
        is_serial = loop in self.ordered or (loop in self.group.reduced and not (is_chosen and not self.ordered))
        return self.may_shard and partition.fits(self.group.lengths[loop]) and (partition.is_even or not is_serial)

    def _run(self, nest: LoopNest, partials: dict[int, Materialized]) -> None:
        """Schedule a nest, allocate its new arrays, and add its launch with the layout copies that it needs."""
        lowering, block, site = self.lowering, self.lowering.block, self.nodes[self.group.position].site
        accesses = list(nest.accesses)
        for access_id, value in partials.items():
            accesses[access_id] = accesses[access_id]._replace(
                strides=value.view.strides, shard_stride=value.buffer.shard_stride, copy_weight=1
            )
        nest, numbers = trimmed(nest._replace(accesses=tuple(accesses)))
        schedule = block.scheduler.schedule(nest)
        sources = {access_id: value for (value, _, _), access_id in self.reads.items()} | partials
        made: dict[int, tuple[View, View | None]] = {}
        starts = []
        for position, (access_id, description, strides) in enumerate(
            zip(numbers, nest.accesses, schedule.strides, strict=True)
        ):
            if access_id in sources:
                view = sources[access_id].laid_out(strides, site)
            elif access_id in self.writes and self.writes[access_id][0] in made:  # A further patch of one array.
                view = made[self.writes[access_id][0]][0]
            else:
                number, target = self.writes.get(access_id, (None, None))
                view = (
                    target
                    if target and target.strides == strides
                    else allocate(description.shape, description.dtype, strides)
                )
                shard_stride = schedule.shard_strides[position] if schedule.shard_strides else None
                if self.start is not None and number == self.group.position:
                    view.buffer.shard_stride = shard_stride
                    start = (
                        self.start.per_shard(self.axes[number], self.partition) if number in self.axes else self.start
                    )
                    block.copy(start.view, view, site, like=start)
                view.buffer.shard_stride = shard_stride
                if number is None:
                    partials[access_id] = Materialized(view, block, is_sharded=True)
                else:
                    made[number] = (view, target)
            offset, _ = address(description.at, view.strides, len(nest.lengths))
            starts.append(view._replace(offset=view.offset + offset))
        if 0 not in nest.lengths:  # A kernel's loops run at least once.
            block.steps.append(Launch(schedule.kernel, starts, site))
        for number, (view, target) in made.items():
            if number in self.axes:
                stacked = Materialized(view, block, is_sharded=True)
                lowering.materialized[number] = Sharded(stacked, self.axes[number], self.partition)
            elif target is None or target is view:
                lowering.materialized[number] = Materialized(view, block)
            else:
                block.copy(view, target, site)
                lowering.materialized[number] = Materialized(target, block, {view.strides: view})

    def _emit(self, operation: Operation) -> int:
        return self.operations.setdefault(operation, len(self.operations))

    def _compute(self, node: Node, member: Member) -> int:
        primitive, dtype, indices = node.primitive, node.type.dtype, member.operands
        if primitive in (gather, dynamic_slice):
            return self._load(node, self._read(node.operands[0], indices[0], self._via(node, indices)))
        if primitive in _MOVED:
            if primitive in (scatter, dynamic_update_slice):
                self._via(node, indices)  # No other result may overwrite an index unseen.
            return [self._value(moved, member.at) for moved in node.operands[_MOVED[primitive]]][-1]
        operands = tuple(self._value(operand, index) for operand, index in zip(node.operands, indices, strict=True))
        if primitive is contract:
            return self._emit(Operation("dot" if member.reduces else "multiply", operands, dtype))
        if (isinstance(primitive, Reduction) or is_prefix_sum(node)) and not member.reduces:
            return operands[0]
        return self._emit(Operation(primitive.name, operands, dtype))

    def _value(self, number: int, index: Index | None) -> int:
        assert index is not None
        view = self.nodes[number]
        number, index = self.lowering.resolve(number, index)
        node = self.nodes[number]
        if number in self.computed:
            return self.computed[number]
        if node.primitive is constant and not loops_of(index):
            element = node.params["value"][tuple(at.start for at in index)]
            return self._emit(Operation("literal", (), node.type.dtype, element.tobytes()))
        return self._load(view, self._read(number, index))

    def _load(self, node: Node, access_id: int) -> int:
        root = self.nodes[self.group.position]
        is_of_base = node.primitive in READS and root.primitive in WRITES and node.operands[0] == root.operands[0]
        if is_of_base and Part.of(node).is_apart_from(Part.of(root), self.nodes):
            self.apart.add(access_id)
        return self._emit(Operation("load", (), node.type.dtype, access_id))

    def _via(self, node: Node, indices: list[Index | None]) -> Indirect:
        if node.primitive in (gather, scatter):
            return ((0, self._read(node.operands[1], indices[1])),)
        return tuple((axis, self._read(shift, ())) for axis, shift in Part.of(node).shifts)

    def _read(self, number: int, index: Index | None, indirect: Indirect = ()) -> int:
        assert index is not None
        value = self.lowering.memory(number)
        lengths = self.group.lengths
        if isinstance(value, Sharded) and not indirect and self.loop is None:
            loop = outermost_loop(index[value.axis], value.shape[value.axis], lengths)
            if loop is not None and self._can_split(loop, value.partition, is_chosen=False):
                self.loop, self.partition = loop, value.partition
        if self.loop is not None and not indirect:
            loops = [outermost_loop(at, n, lengths) for at, n in zip(index, value.shape, strict=True)]
            axis = loops.index(self.loop) if self.loop in loops else None
            if loops_of(index).count(self.loop) == (axis is not None) and (
                self.is_chosen or isinstance(value, Sharded)
            ):
                value, index = value.per_shard(axis, self.partition), (along(len(lengths)), *index)
        if (value, index, indirect) not in self.reads:
            self.reads[value, index, indirect] = len(self.accesses)
            weight = value.block.repeats / self.lowering.block.repeats / (1 + 3 * len(value.copies))
            view = value.view
            # A loop-invariant array is soon in every core's cache, however it was sharded.
            shard_stride = view.buffer.shard_stride if value.block is self.lowering.block else None
            self.accesses.append(
                BufferAccess(
                    view.shape, view.dtype, index, view.strides, indirect, weight, None, shard_stride, value.is_sharded
                )
            )
        return self.reads[value, index, indirect]

    def _write(self, number: int, index: Index, target: View | None, indirect: Indirect, *, whole: bool) -> int:
        shape, dtype, _ = self.nodes[number].type
        preferred = self.lowering.preferred.get(number)
        if (axis := self._sharded_axis(number, index)) is not None and (
            target is None or len(target.shape) > len(shape)
        ):
            self.axes[number], index = axis, (along(len(self.group.lengths)), *index)
            shape = (self.partition.shards, *shape[:axis], self.partition.share(shape[axis]), *shape[axis + 1 :])
            preferred = preferred and (0, *(other + 1 for other in preferred))
        self.writes[len(self.accesses)] = (number, target)
        self.accesses.append(
            BufferAccess(
                shape,
                dtype,
                index,
                target and target.strides,
                indirect,
                1 if whole else None,
                preferred,
                None,
                number in self.axes,
            )
        )
        return len(self.accesses) - 1

    def _sharded_axis(self, number: int, index: Index) -> int | None:
        """The axis along which a result may be stored as separate shards. Only kernels can read those."""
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
            offset, loop_strides = address(index, view.strides, loops + 1)
            return view.offset + offset, loop_strides[:loops]  # The shard loop only continues the loop that was split.

        def clashes(target: View) -> bool:
            """Writing in place is safe only if each element is read by the very iteration that overwrites it."""
            return any(
                value.view.buffer is target.buffer
                and (bool(indirect) or place_of(value.view, at) != place_of(target, index))
                for value, at, indirect in self.reads
            )

        target = self.lowering.destination(number, self.group.position, clashes)
        self.stores.append(Store(self.computed[number], self._write(number, index, target, (), whole=True), inner))

    def _store_patches(self, number: int) -> None:
        node, member, lowering = self.nodes[number], self.group.members[number], self.lowering
        base, accumulates, covers = node.operands[0], node.params.get("add", False), False
        indirect = self._via(node, member.operands) if node.primitive is not assemble else ()
        if node.primitive is scatter:
            indices = [(Coordinate(), *member.at[len(member.operands[1] or ()) :])]
        else:
            indices = [region_index(member.at, region) for region in _regions(node)]
            covers = not (first := _regions(node)[0]).overlapping() and math.prod(first.shape) == node.type.size

        is_blank = self.nodes[base].primitive is uninitialized
        if not is_blank and lowering.is_donatable(base, number) and not self._overtakes(base, indices, indirect):
            value, axes = lowering.memory(base), {self._sharded_axis(number, index) for index in indices}
            lowering.hand_over(value.buffer, number)
            stays = isinstance(value, Sharded) and axes == {value.axis} and value.partition == self.partition
            target: View | None = value.stacked.view if isinstance(value, Sharded) and stays else value.view
        else:
            needless = is_blank or (covers and (not accumulates or self._is_zero(base)))
            accumulates &= not needless
            self.start = None if needless else lowering.memory(base)
            sources = [value.view.buffer for value, _, _ in self.reads] + [self.start and self.start.buffer]
            target = lowering.destination(number, number, lambda view: view.buffer in sources)
        for patch, index in zip(node.operands[_MOVED[node.primitive]], indices, strict=True):
            # An array that is filled first can as well be filled in another layout.
            access_id = self._write(number, index, target, indirect, whole=self.start is not None and len(indices) == 1)
            self.stores.append(Store(self._value(patch, member.at), access_id, accumulates=accumulates))

    def _overtakes(self, number: int, indices: list[Index], indirect: Indirect) -> bool:
        """Whether one iteration might write an element of a node that another has yet to read."""
        base, owner = self.lowering.memory(number), rearranged(self.nodes, number)
        reads = [read for read, n in self.reads.items() if read[0].buffer is base.buffer and n not in self.apart]
        if isinstance(base, Sharded):  # It may also be read through its all-gather, which is the memory to be written.
            return sum(use.group is self.group for use in self.lowering.uses[owner]) > 1
        if not reads or len(self.group.lengths) == len(self.group.reduced):
            return False
        if self.ordered or len(indices) > 1 or any(loops_of(self.accesses[n].at) for *_, via in reads for _, n in via):
            return True
        # Along each axis that is walked they must coincide. If they differ along another, they never meet.
        return not all(
            value.view == base.view
            and all(
                not (own.steps or other.steps) or (own == other and dict(via).get(axis) == dict(indirect).get(axis))
                for axis, (own, other) in enumerate(zip(at, indices[0], strict=True))
            )
            for value, at, via in reads
        )

    def _is_zero(self, number: int) -> bool:
        node = self.nodes[number]
        node = self.nodes[node.operands[0]] if node.primitive is broadcast else node
        return node.primitive is constant and not node.params["value"].any()


def _regions(node: Node) -> list[Region]:
    return node.params["regions"] if node.primitive is assemble else [node.params["region"]]


def _ordered_loops(root: Node, member: Member) -> list[int]:
    """Those whose iterations may write the same element."""
    if root.primitive is scatter:
        return loops_of(member.operands[1] or ())
    if root.primitive not in PARTIAL_WRITES or not (region := _regions(root)[0]).overlapping():
        return []
    return [loop for at in region_index(member.at, region) if len(at.steps) > 1 for loop in loops_of((at,))]
