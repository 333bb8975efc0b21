"""Turns what a segment recorded into its tape, and the Python function that runs that and then repeats its effects."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.backends.guards import Check
from bibun.backends.selection import backend
from bibun.capture.heap.guards import Source
from bibun.capture.heap.inputs import ArrayInput, Inputs, Join
from bibun.capture.heap.layouts import Joiner, Layout, overlapping, run_adapted, span, strides_of
from bibun.capture.segments.deferring import Deferred, factors_of
from bibun.capture.segments.outputs import Outputs
from bibun.capture.segments.plans import Plan
from bibun.capture.segments.segment import MISS
from bibun.capture.segments.shared_plans import SharedPlan
from bibun.ops.devices import DeviceArray, refuse_mixture
from bibun.ops.primitive import ArrayType
from bibun.ops.sizes import sizes_in
from bibun.tape.rewriting import prune
from bibun.tape.tape import Node, Tape, argument, is_effectful
from bibun.tape.tracing import refuse

_FETCHED_BYTES = 4096
"""A function on the GPU may write arrays of the CPU's up to this size, such as counters."""


class Input(NamedTuple):
    node: int
    expression: str
    layout: Layout
    end: int | None = None
    """The node that overwrites it."""


class Linker:
    """For the nodes of `heap`'s trace from `first` up to `last`."""

    def __init__(self, heap: Inputs, outputs: Outputs, first: int, last: int) -> None:
        self.heap, self.outputs, self.code, self.nodes = heap, outputs, outputs.code, heap.trace.nodes
        joined = {position for join in heap.joins for position in join.regions}
        arrays = [each for position, each in enumerate(heap.arrays) if position not in joined]
        self.effects = [index for index in range(first, last) if is_effectful(self.nodes[index])]
        roots = [*self.effects, *outputs.arrays.values(), *(each.node for each in outputs.gradients)]
        roots += [each.twin.index for each in arrays if _is_written(each)] + [x.index for x in heap.flats.values()]
        self.needed = heap.trace.ancestors(roots)
        self.used = [each for each in arrays if each.start in self.needed or _is_written(each) or each.is_read]
        self.array_types: dict[int, Any] = {}

    def joins_needed(self) -> list[Join]:
        """Groups of arrays that were traced as if apart, though one is written and they overlap."""
        arrays = [each for each in self.used if isinstance(each.source.value, np.ndarray)]
        arrays += [self.heap.arrays[position] for join in self.heap.joins for position in join.regions]
        written = {id(each.source.value) for each in arrays if _is_written(each)}
        groups = overlapping([each.source.value for each in arrays]) if written else []
        positions = {id(each.source.value): position for position, each in enumerate(self.heap.arrays)}
        return [self._join(group, positions) for group in groups if not written.isdisjoint(map(id, group))]

    def _join(self, group: list[np.ndarray], positions: dict[int, int]) -> Join:
        members = [positions[id(array)] for array in group]
        if (found := span(group)) is None:
            paths = " and ".join(self.heap.arrays[position].source.path for position in members)
            refuse(f"{paths} share memory that is written, but not a dtype and alignment.", "Copy one of them.")
        flat, regions = found
        joiner = Joiner(regions, [array.flags.writeable for array in group])
        return Join(dict(zip(members, regions, strict=True)), ArrayType(flat.shape, flat.dtype), joiner)

    def link(self, result: str, known_plan: Callable[[Plan], Plan]) -> tuple[Callable[[Any], Any], Plan | None]:
        """The segment's `run`, which takes its guard's result."""
        code, outputs, inputs = self.code, self.outputs, self._inputs()
        device = "cuda" if any(each.layout.on_card for each in inputs) else "cpu"
        plan: Plan | None = None
        shapes = self.heap.shapes
        if shapes:
            code.lines.append(f"lengths = {self._name(shapes.guard(self.heap.guards))}")
            code.lines.append(f"unknowns = {code.constant(shapes.lengths.unknowns)}(lengths)")
        if self.needed:
            executable = backend(device)
            code.namespace |= {"empty": executable.empty, "array": executable.array_type, "MISS": MISS}
            inputs += self._buffers(device)
            code.lines += [f"{name} = {self._empty(node)}" for name, node in outputs.arrays.items()]
            tape, layouts = self._tape(inputs), [each.layout for each in inputs]
            passed = ", ".join([*(each.expression for each in inputs), *outputs.arrays])
            if shapes:
                plan = shared = SharedPlan(tape, layouts, shapes.lengths)
                declines = f"{code.constant(shared.run)}(lengths, {passed}) is not None"
            else:
                plan = known_plan(Plan(tape, layouts))
                declines = f"execute[0]({passed}) is not None and retry({passed}) is not None"
                code.namespace |= _runners(plan, layouts)
            code.lines.append(f"if {declines}: return MISS")
        if shapes.lengths.failure is not None:
            shapes.lengths.fail(shapes.lengths.failure)
        code.lines += [*outputs.lines, f"return {result}"]
        return code.function("r"), plan

    def _inputs(self) -> list[Input]:
        heap, found = self.heap, []
        for node in sorted(self.needed):
            if (source := heap.constants.get(node)) is not None:
                kind, on_card = self.nodes[node].type, isinstance(source.value, DeviceArray)
                is_scalar = isinstance(source.value, np.generic)
                expression = (
                    f"{self.code.constant(np.asarray)}({self._name(source)})" if is_scalar else self._name(source)
                )
                found.append(Input(node, expression, Layout(kind, on_card=on_card)))
        for array in heap.arrays:
            if array.source.position == heap.guards.position and array not in self.used:
                self._guard_unused(array)
        found += map(self._array_input, self.used)
        for at, flat in heap.flats.items():
            join, start = heap.joins[at], heap.flat_starts[at]
            members = ", ".join(self._name(heap.arrays[position].source) for position in join.regions)
            layout = Layout(join.type, written=True)
            found.append(Input(start, f"{self.code.constant(join.joiner)}({members})", layout, flat.index))
        if any(each.layout.on_card for each in found):
            self._check_devices()
        return found

    def _array_input(self, array: ArrayInput) -> Input:
        real, written, source = array.source.value, _is_written(array), array.source
        if written and not real.flags.writeable:
            raise ValueError(f"the function writes into {source.path}, which is read-only; copy it first.")
        copyable = source.supplied and not written and not array.laid_out
        kind, on_card = self.nodes[array.start].type, isinstance(real, DeviceArray)
        layout = Layout(kind, None if copyable else strides_of(real), written, copyable, on_card)
        if source not in self.heap.shapes:
            self.array_types[self.heap.guards.here(source).slot] = (real.shape, real.dtype)
        return Input(array.start, self._name(source), layout, array.twin.index if written else None)

    def _guard_unused(self, array: ArrayInput) -> None:
        """The back end checks the arrays that it takes. The code may have asked the others for their shapes."""
        for name in ("dtype", *["shape"] * (array.source not in self.heap.shapes), *["strides"] * array.laid_out):
            source = self.heap.guards.read(getattr, [array.source, name], f"the shape or dtype of {array.source.path}")
            source.expect(Check.EQUAL, source.value)

    def _check_devices(self) -> None:
        in_variables = {id(state.data) for state in self.heap.variables}
        for array in self.used:
            real = array.source.value
            is_state = _is_written(array) and real.nbytes > _FETCHED_BYTES
            if isinstance(real, np.ndarray) and real.shape and (id(array.twin) in in_variables or is_state):
                refuse_mixture(array.source.path)

    def _buffers(self, device: str) -> list[Input]:
        """Gradients go where the last call's did. These count as inputs, which a call that fails leaves unchanged."""
        found, constant = [], self.code.constant
        used = {operand for index in self.needed for operand in self.nodes[index].operands}
        for name, node, owner in self.outputs.gradients:
            # A gradient that the step does not use itself is what the caller wants from it.
            factors = (
                factors_of(self.nodes, node) if node in used and device == "cpu" and not self.heap.shapes else None
            )
            self.code.lines.append(f"{name} = {owner}._grad")
            if factors is None:
                kind = self.nodes[node].type
                is_unfit = "True" if sizes_in(kind) else f"type({name}) is not array"
                self.code.lines.append(f"if {is_unfit}: {name} = {self._empty(node)}")
                found.append(
                    Input(-1, name, Layout(kind._replace(weak=False), written=True, on_card=device == "cuda"), node)
                )
                continue
            product = constant(factors.tape)
            test = f"type({name}) is not {constant(Deferred)} or {name}.tape is not {product}"
            self.code.lines.append(f"if {test}: {name} = {constant(Deferred)}({product})")
            for at, factor in enumerate(factors.nodes):
                found.append(Input(-1, f"{name}.factors[{at}]", Layout(self.nodes[factor].type, written=True), factor))
        return found

    def _tape(self, inputs: Sequence[Input]) -> Tape:
        nodes = [Node(argument, (), {}, each.layout.type) for each in inputs]
        moved = {each.node: position for position, each in enumerate(inputs)}
        for index in sorted(self.needed - moved.keys()):
            node, moved[index] = self.nodes[index], len(nodes)
            assert node.primitive is not argument, "a value from before a cut was not carried across it"
            nodes.append(node.renumbered(moved))
        results = [*(each.end for each in inputs if each.end is not None), *self.outputs.arrays.values()]
        return prune(Tape(tuple(nodes), tuple(range(len(inputs))), tuple(moved[index] for index in results)))

    def _name(self, source: Source) -> str:
        return f"r[{self.heap.guards.here(source).slot}]"

    def _empty(self, node: int) -> str:
        kind = self.nodes[node].type
        return f"empty({self.outputs.sized(kind.shape)}, {self.code.constant(kind.dtype)})"


def _runners(plan: Plan, layouts: Sequence[Layout]) -> dict[str, Any]:
    """`execute[0]` declines until `retry` has compiled the plan, which also tries copies of arrays that do not fit."""
    execute: list[Callable[..., Any]] = [lambda *arrays: NotImplemented]

    def run(*arrays: Any) -> Any:
        execute[0] = plan.executable.run
        return execute[0](*arrays)

    return {"execute": execute, "retry": run if plan.on_card else lambda *arrays: run_adapted(run, layouts, arrays)}


def _is_written(array: ArrayInput) -> bool:
    return array.twin.index != array.start
