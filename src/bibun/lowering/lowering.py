"""Turns a tape into steps: it decides where each value lives, and has each group of nodes made into a kernel."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from bibun.lowering import fusion
from bibun.lowering.blocks import Block, Materialized, constant_view
from bibun.lowering.expand import assertion, expand, with_copies
from bibun.lowering.in_place import PARTIAL_WRITES, protect_reads, rearranged, updates
from bibun.lowering.indices import VIEWS, Index, identity, loops_of, through, visits_each_once
from bibun.lowering.memory import Branch, Buffer, Callback, View, allocate
from bibun.lowering.slices import uninitialized
from bibun.ops.dynamic_slices import dynamic_slice
from bibun.ops.gathering import check_index
from bibun.ops.primitive import Shape
from bibun.ops.printing import fail
from bibun.ops.shaping import reshape, transpose
from bibun.tape.tape import Node, Tape, argument, constant, pick


class Lowering:
    """The state of one tape's lowering into one block.

    A target may be the very view of an input, which is then overwritten: in place where that is safe, and otherwise
    by a copy at the end. If the block is `atomic`, no input is overwritten while an error can still be raised.
    """

    def __init__(
        self, tape: Tape, inputs: Sequence[Materialized], targets: Sequence[View], block: Block, *, atomic: bool = False
    ) -> None:
        tape = expand(block.prepare(tape), kernels_block_sums=block.scheduler.blocks_sums)
        given = {number: value.view for number, value in zip(tape.inputs, inputs, strict=True)}
        tape = with_copies(tape, [given.get(n) == view for n, view in zip(tape.outputs, targets, strict=True)])
        buffers = {target.buffer for target in targets}
        tape, deadlines = protect_reads(tape, {n for n, view in given.items() if view.buffer not in buffers})
        self.tape = tape
        self.block, self.targets = block, targets
        self.groups, self.uses = fusion.fuse(tape, block.scheduler.is_native, deadlines)
        self.materialized: dict[int, Materialized] = dict(zip(tape.inputs, inputs, strict=True))
        self.results: dict[int, list[Materialized]] = {}
        self.picks = {
            (node.operands[0], node.params["index"]): n for n, node in enumerate(tape.nodes) if node.primitive is pick
        }
        self.overwritten = {
            value.view.buffer: n for n, value in self.materialized.items() if value.view.buffer in buffers
        }
        self.holders: dict[Buffer, int | None] = {buffer: self.overwritten.get(buffer) for buffer in buffers}
        """For each target, the node whose value lies there for now."""
        # Inputs may be overwritten only after the last step that can raise: a callback, or a loop that Ctrl-C stops.
        risky = [group.position for group in self.groups if not group.native]
        self.safe_from = max(risky, default=-1) if atomic else -1
        self.updates = functools.cache(functools.partial(updates, tape))
        self.output_aliases = self._output_aliases()
        self.preferred = self._preferred_orders()

    def finish(self) -> None:
        """Copy the outputs that were not computed in their targets."""
        self.block.copy_all([self.memory(output).view for output in self.tape.outputs], self.targets)

    def memory(self, number: int) -> Materialized:
        """Where a node's value lies. It has been computed, unless it is a constant or a view."""
        chain = []
        while number not in self.materialized and self.tape.nodes[number].primitive in VIEWS:
            chain.append(number)
            number = self.tape.nodes[number].operands[0]
        if number not in self.materialized:
            node = self.tape.nodes[number]
            if node.primitive is pick:
                self.materialized[number] = self.results[node.operands[0]][node.params["index"]]
            elif node.primitive is uninitialized:
                self.materialized[number] = Materialized(allocate(node.type.shape, node.type.dtype), self.block)
            else:
                self.materialized[number] = Materialized(constant_view(node.params["value"]), self.block)
        for link in reversed(chain):
            self.materialized[link] = self.materialized[number].viewed(self.tape.nodes[link])
            number = link
        return self.materialized[number]

    def resolve(self, number: int, index: Index) -> tuple[int, Index]:
        """Look through views: the node behind them, and the index into that."""
        while (node := self.tape.nodes[number]).primitive in VIEWS:
            inner = through(node, self.tape.nodes[node.operands[0]].type.shape, index)
            if inner is None:
                break
            number, index = node.operands[0], inner
        return number, index

    def destination(self, number: int, position: int, clashes: Callable[[View], bool]) -> View | None:
        """Claim the target into which a node can be computed directly. `clashes` says if its step still reads that."""
        alias = self.output_aliases.get(number)
        if alias is None or (alias.buffer in self.overwritten and position <= self.safe_from):
            return None
        holder = self.holders[alias.buffer]
        if (holder is not None and self.last_use(holder) > position) or clashes(alias):
            return None
        self.holders[alias.buffer] = number
        return alias

    def last_use(self, number: int) -> int:
        return max((use.group.position for use in self.uses[number]), default=-1)

    def is_donatable(self, number: int, position: int) -> bool:
        """Whether the group at `position` may overwrite a node's memory, as no later one will read it."""
        owner = rearranged(self.tape.nodes, number)
        primitive = self.tape.nodes[owner].primitive
        if primitive in (*VIEWS, constant) or self.last_use(owner) > position:
            return False
        if (buffer := self.memory(number).buffer) is not self.memory(owner).buffer:
            return False
        if buffer in self.holders:
            return self.holders[buffer] == owner and (buffer not in self.overwritten or self.safe_from < position)
        return primitive is not argument and buffer.in_arena

    def hand_over(self, buffer: Buffer, number: int | None) -> None:
        """Record that a donated buffer now holds another node."""
        if buffer in self.holders:
            self.holders[buffer] = number

    def place_results(self, position: int) -> list[View]:
        """Memory for the results of a loop or branch: that of the operand that each continues, where that is free."""
        node, continued, views = self.tape.nodes[position], self.updates(position), []
        buffers = [self.memory(operand).buffer for operand in node.operands]
        counts = Counter(buffers)
        for at, (shape, dtype, _) in enumerate(node.type):
            number, view = self.picks.get((position, at)), None
            if at in continued and counts[buffers[slot := continued[at]]] == 1:
                value = self.memory(node.operands[slot]).view
                # A body's kernels are best served by a plain layout, but an outer loop's carry is never copied for it.
                if (value.is_dense or value.buffer in self.overwritten) and self.is_donatable(
                    node.operands[slot], position
                ):
                    self.hand_over((view := value).buffer, number)
            if view is None and number in self.output_aliases and self.output_aliases[number].is_dense:
                view = self.destination(number, position, lambda target: target.buffer in counts)
            views.append(view or allocate(shape, dtype))
        self.set_results(position, views)
        return views

    def call_back(self, position: int) -> None:
        node = self.tape.nodes[position]
        primitive, params, site, block = node.primitive, node.params, node.site, self.block
        views = [self.memory(operand).view for operand in node.operands]
        only_raises = primitive is assertion or primitive is fail
        if primitive is assertion:
            primitive, block = check_index, block.nested()
            self.block.steps.append(Branch(views.pop(0), block.steps))
        # A callback's ndarrays are made once, so its operands need fixed addresses.
        views = [
            view if view.buffer.in_arena or view.buffer.contents is not None else block.copied(view) for view in views
        ]
        results = [allocate(kind.shape, kind.dtype) for kind in (node.type if node.primitive.multiple else [node.type])]

        def evaluate(*arrays: np.ndarray) -> Sequence[np.ndarray]:
            try:
                values = primitive.evaluate(*arrays, **params)
            except Exception as error:
                error.add_note(f"This was raised by compiled code, for {site}.")
                raise
            return values if primitive.multiple else [values]

        block.steps.append(Callback(evaluate, views + results, len(results), primitive.name, site, only_raises))
        self.set_results(position, results)

    def set_results(self, position: int, views: Sequence[View]) -> None:
        self.results[position] = [Materialized(view, self.block) for view in views]
        if not self.tape.nodes[position].primitive.multiple:
            self.materialized[position] = self.results[position][0]

    def _output_aliases(self) -> dict[int, View]:
        """Output aliasing: the target that each node could be computed into, traced back through views and updates."""
        output_aliases: dict[int, View] = {}
        for number, target in zip(self.tape.outputs, self.targets, strict=True):
            alias: View | None = target
            until = len(self.tape.nodes)
            while alias is not None and number not in output_aliases and self.last_use(number) <= until:
                output_aliases[number], node = alias, self.tape.nodes[number]
                if node.primitive is pick:
                    owner = self.tape.nodes[until := node.operands[0]]
                    if (slot := self.updates(until).get(node.params["index"])) is None:
                        break
                    number = owner.operands[slot]
                    continue
                if node.primitive not in (reshape, transpose, *PARTIAL_WRITES):
                    break
                until, number = number if node.primitive in PARTIAL_WRITES else until, node.operands[0]
                shape = self.tape.nodes[number].type.shape
                if node.primitive is reshape:
                    alias = alias.reshaped(shape)
                elif node.primitive is transpose:
                    strides = tuple(alias.strides[node.params["axes"].index(axis)] for axis in range(len(shape)))
                    alias = alias._replace(shape=shape, strides=strides)
        return output_aliases

    def _preferred_orders(self) -> dict[int, Shape]:
        orders: dict[int, Shape] = {}
        for number in reversed(range(len(self.tape.nodes))):
            node = self.tape.nodes[number]
            if node.primitive in PARTIAL_WRITES and number in orders:
                orders[node.operands[0]] = orders[number]
            for operand in self._read_by_rows(node):
                source, index = self.resolve(operand, identity(shape := self.tape.nodes[operand].type.shape))
                if visits_each_once(index, self.tape.nodes[source].type.shape, [n for n in shape if n != 1]):
                    orders[source] = tuple(sorted(range(len(index)), key=lambda axis: loops_of((index[axis],))))
        return orders

    def _read_by_rows(self, node: Node) -> Sequence[int]:
        """The operands that are best row-major: that of a reshape which merges axes, and those that a loop slices."""
        if node.primitive is reshape:
            merges = through(node, self.tape.nodes[node.operands[0]].type.shape, identity(node.type.shape)) is None
            return node.operands * merges
        if (body := node.params.get("body")) is None:
            return ()
        sliced = {
            each.operands[0] for each in body.nodes if each.primitive is dynamic_slice and each.params["axes"] == (0,)
        }
        sliced.update(body.inputs[node.params["carried"] :][: node.params.get("scanned", 0)])
        return [operand for operand, inner in zip(node.operands, body.inputs, strict=True) if inner in sliced]
