"""Turns a tape into steps: it decides where each value lives, and has each group of nodes made into a kernel."""

from collections.abc import Callable, Sequence

import numpy as np

from bibun.lowering import fusion
from bibun.lowering.blocks import Block, Materialized, constant_view
from bibun.lowering.expand import assertion, expand, with_copies
from bibun.lowering.indices import VIEWS, Index, identity, loops_of, through, visits_each_once
from bibun.lowering.memory import Branch, Buffer, Callback, View, allocate
from bibun.lowering.slices import uninitialized
from bibun.ops.gathering import check_index
from bibun.ops.primitive import Shape
from bibun.ops.shaping import reshape, transpose
from bibun.tape.tape import Tape, argument, constant, pick


class Lowering:
    """The state of one tape's lowering into one block.

    A target may be the very view of an input, which is then overwritten: in place where that is safe, and otherwise
    by a copy at the end. If the block is `atomic`, no input is overwritten while an error can still be raised.
    """

    def __init__(
        self, tape: Tape, inputs: Sequence[Materialized], targets: Sequence[View], block: Block, *, atomic: bool = False
    ) -> None:
        tape = expand(tape)
        given = {number: value.view for number, value in zip(tape.inputs, inputs, strict=True)}
        self.tape = tape = with_copies(
            tape, [given.get(n) == view for n, view in zip(tape.outputs, targets, strict=True)]
        )
        self.block, self.targets = block, targets
        self.groups, self.uses = fusion.fuse(tape, block.scheduler.is_native)
        self.materialized: dict[int, Materialized] = dict(zip(tape.inputs, inputs, strict=True))
        self.results: dict[int, list[Materialized]] = {}
        buffers = {target.buffer for target in targets}
        self.overwritten = {
            value.view.buffer: n for n, value in self.materialized.items() if value.view.buffer in buffers
        }
        # Inputs may be overwritten only after the last step that can raise: a callback, or a loop that Ctrl-C stops.
        risky = [group.position for group in self.groups if not group.native]
        self.safe_from = max(risky, default=-1) if atomic else -1
        self.output_aliases = self._output_aliases()
        self.preferred = self._preferred_orders()

    def finish(self) -> None:
        """Copy the outputs that were not computed in their targets."""
        sources = [self.memory(output).view for output in self.tape.outputs]
        pending = [(source, target) for source, target in zip(sources, self.targets, strict=True) if source != target]
        changing = {target.buffer for _, target in pending}
        for source, target in [(self.block.copied(s) if s.buffer in changing else s, t) for s, t in pending]:
            self.block.copy(source, target)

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
        """The target into which a node can be computed directly. `clashes` says if its kernel still reads that."""
        alias = self.output_aliases.get(number)
        if alias is None or alias.buffer not in self.overwritten:
            return alias
        in_time = self.safe_from < position and self.last_use(self.overwritten[alias.buffer]) <= position
        return alias if in_time and not clashes(alias) else None

    def last_use(self, number: int) -> int:
        return max((use.group.position for use in self.uses[number]), default=-1)

    def is_donatable(self, number: int, position: int) -> bool:
        """Whether the group at `position` may overwrite a node's memory, as nothing else will read it."""
        node = self.tape.nodes[number]
        if node.primitive in (*VIEWS, constant, pick) or self.last_use(number) > position:
            return False
        if sum(use.group.position == position for use in self.uses[number]) > 1:
            return False
        buffer = self.materialized[number].buffer
        if node.primitive is argument:
            return (
                self.safe_from < position
                and self.overwritten.get(buffer) == number
                and self._returns_to(position, buffer)
            )
        return (buffer.in_arena and buffer not in self.overwritten) or self._returns_to(position, buffer)

    def call_back(self, position: int) -> None:
        node = self.tape.nodes[position]
        primitive, params, site, block = node.primitive, node.params, node.site, self.block
        views = [self.memory(operand).view for operand in node.operands]
        if only_raises := primitive is assertion:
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
        self.results[position] = [Materialized(view, self.block) for view in results]
        if not node.primitive.multiple:
            self.materialized[position] = self.results[position][0]

    def _returns_to(self, number: int, buffer: Buffer) -> bool:
        return number in self.output_aliases and self.output_aliases[number].buffer is buffer

    def _output_aliases(self) -> dict[int, View]:
        """Output aliasing: the target that each node could be computed into, traced back through views and updates."""
        output_aliases: dict[int, View] = {}
        for number, target in zip(self.tape.outputs, self.targets, strict=True):
            alias: View | None = target
            overwritten = False
            while (
                alias is not None and number not in output_aliases and not (overwritten and len(self.uses[number]) > 1)
            ):
                output_aliases[number], node = alias, self.tape.nodes[number]
                if node.primitive not in (reshape, transpose, *fusion.PARTIAL_WRITES):
                    break
                number = node.operands[0]
                shape = self.tape.nodes[number].type.shape
                if node.primitive is reshape:
                    alias = alias.reshaped(shape)
                elif node.primitive is transpose:
                    strides = tuple(alias.strides[node.params["axes"].index(axis)] for axis in range(len(shape)))
                    alias = alias._replace(shape=shape, strides=strides)
                else:
                    overwritten = True
        return output_aliases

    def _preferred_orders(self) -> dict[int, Shape]:
        orders: dict[int, Shape] = {}
        for number in reversed(range(len(self.tape.nodes))):
            node = self.tape.nodes[number]
            if node.primitive in fusion.PARTIAL_WRITES and number in orders:
                orders[node.operands[0]] = orders[number]
            elif node.primitive is reshape:
                shape = self.tape.nodes[node.operands[0]].type.shape
                if through(node, shape, identity(node.type.shape)) is None:
                    source, index = self.resolve(node.operands[0], identity(shape))
                    if visits_each_once(index, self.tape.nodes[source].type.shape, [n for n in shape if n != 1]):
                        orders[source] = tuple(sorted(range(len(index)), key=lambda axis: loops_of((index[axis],))))
        return orders
