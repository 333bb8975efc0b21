"""The counted loop as a primitive, and the passes that move work out of it."""

import operator
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.batched import repeated
from bibun.control import dependence, rows, tapes
from bibun.control.loop_vjp import Looping
from bibun.control.scan_reverse import BackwardLoop, Reversal, reversal
from bibun.control.unrolled import swap_leading, unstack
from bibun.ops.contraction import contract
from bibun.ops.cotangents import Mask
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice, scratch
from bibun.ops.primitive import ArrayType, Params, Value, snapshot, type_of
from bibun.ops.shaping import broadcast, cast
from bibun.ops.windows import place, window
from bibun.tape.masks import marked, read_marks, unmarked
from bibun.tape.tape import Tape, constant, is_effectful, subtapes

SHORTEST_SUM = 8
"""A product that sums fewer terms is cheaper to compute within a step than to store and read back."""
_MOST_HOISTED_BYTES = 2**26
MOST_STACKED_BYTES = 2**30


class Scan(Looping):
    """Operands: `carried` carries, `scanned` arrays, then constants. Results: the carries, then what was stacked.

    The body takes the same with a slice of each scanned array, and returns the carries, then the slices to stack.
    """

    name = "scan"
    has_residuals = True

    def evaluate(self, *operands: Value, body: Tape, length: int, carried: int, scanned: int, reverse: bool) -> tuple:
        carries, arrays, constants = _split(list(map(np.asarray, operands)), carried, scanned)
        stacks = [np.empty((length, *kind.shape), kind.dtype) for kind in body.output_types[carried:]]
        for step in reversed(range(length)) if reverse else range(length):
            results = body.replay([*carries, *(x[step] for x in arrays), *constants])
            carries = results[:carried]
            for stack, row in zip(stacks, results[carried:], strict=True):
                stack[step] = row
        return (*map(np.array, carries), *stacks)

    def unrolled(self, operands: Sequence[Value], **params: Any) -> list[Value]:
        loop, direction = Loop.of(operands, **params), -1 if params["reverse"] else 1
        carries, arrays, ys = list(loop.carries), list(map(unstack, loop.arrays)), []
        for step in range(loop.length)[::direction]:
            results = loop.body.replay([*carries, *(x[step] for x in arrays), *loop.constants])
            carries = results[: len(carries)]
            ys.append(results[len(carries) :])
        return [*carries, *map(np.stack, zip(*ys[::direction], strict=True))]

    def abstract_eval(
        self, *types: ArrayType, body: Tape, length: int, carried: int, **params: Any
    ) -> tuple[ArrayType, ...]:
        kinds = body.output_types
        return (*kinds[:carried], *(tapes.stacked_type(kind, length) for kind in kinds[carried:]))

    def trim(self, used: Sequence[bool], **params: Any) -> tuple[list[int], list[int], dict[str, Any]]:
        body, carried, scanned = params["body"], params["carried"], params["scanned"]
        results = set(compress(range(len(used)), used))
        while not (carries := {at for at in tapes.inputs_read(body, results) if at < carried}) <= results:
            results |= carries
        carries = {at for at in results if at < carried}
        operands = sorted(tapes.inputs_read(body, results) | carries)
        if (len(operands), len(results)) == (len(body.inputs), len(used)):
            return operands, sorted(results), params
        counts = {"carried": len(carries), "scanned": sum(carried <= at < carried + scanned for at in operands)}
        return operands, sorted(results), params | counts | {"body": tapes.narrowed(body, operands, sorted(results))}

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value], params: Params) -> tuple:
        loop = Loop.of(operands, **params)
        given = [tangent is not None for tangent in tangents]
        inputs, outputs = tapes.spread(loop.body, given, len(loop.carries), differentiable=True)
        groups = zip(loop.split(inputs), loop.split(operands), loop.split(tangents), strict=True)
        carries, arrays, constants = (tapes.paired(f, xs, tapes.dense(f, ts, xs)) for f, xs, ts in groups)
        body = tapes.with_tangents(loop.body, inputs, outputs)
        return tapes.unpaired(outputs, Loop(body, carries, arrays, constants, loop.length, loop.reverse).run())

    def batch_where_needed(self, batched: Sequence[bool], *operands: Value, **params: Any) -> tuple:
        loop, size = Loop.of(operands, **params), tapes.batch_size(batched, operands)
        inputs, outputs = tapes.spread(loop.body, batched, len(loop.carries))
        if tapes.writes_unevenly(loop.body, inputs):
            return map_by_loop(lambda *xs: self(*xs, **params), batched, operands)
        starts = zip(loop.carries, batched, inputs, strict=False)
        carries = [repeated(x, size) if needed and not flag else x for x, flag, needed in starts]
        arrays = [swap_leading(x) if flag else x for x, flag in zip(loop.arrays, loop.split(batched)[1], strict=True)]
        body = tapes.with_batch(loop.body, inputs, outputs, size)
        results = loop._replace(body=body, carries=carries, arrays=arrays).run()
        return [swap_leading(y) if outputs[at] and at >= len(carries) else y for at, y in enumerate(results)], outputs

    def call_with_residuals(
        self, wanted: Sequence[bool], operands: Sequence[Value], params: Params
    ) -> tuple[tuple, tuple]:
        loop = Loop.of(operands, **params)
        if _needs_stack(loop, wanted):
            return self(*operands, **params), ()
        results = tuple(loop._replace(body=_reversal(loop, wanted).forward).run())
        return results[: len(loop.body.outputs)], results[len(loop.body.outputs) :]

    def masked_vjp(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> tuple:
        """Another loop, in the other direction, which reads the residuals that the forward one stacked."""
        loop = Loop.of(operands, **params)
        if _needs_stack(loop, wanted):
            return super().masked_vjp(gradient, mask, wanted, operands, result, params)
        plan = _reversal(loop, wanted)
        gradients, masks = gradient[: len(loop.body.outputs)], mask[: len(loop.body.outputs)]
        given = [each is not None for each in gradients]

        def run(guarded: bool, counting: bool = False) -> list[Value]:
            back = BackwardLoop(plan, given, guarded, counting)
            seeds = list(map(marked, gradients, masks)) if guarded else gradients
            seeds = tapes.dense(back.seeded, seeds, map(type_of, result[: len(gradients)]))
            carries = [*seeds[: len(back.carries)], *back.totals]
            arrays = [*seeds[len(back.carries) :], *loop.arrays, *result[len(loop.carries) :]]
            results = Loop(back.body(), carries, arrays, loop.constants, loop.length, not loop.reverse).run()
            return back.gradients(results, arrays)

        def mask_of(at: int) -> Mask | None:
            return read_marks(found[at]) if at < plan.carried else Mask(lambda each: each[at] != 0, counts)

        guarded = plan.always_guarded or any(masks) or plan.has_unused_carry(given) or plan.has_unused_stack(given)
        found, counts = run(guarded), Mask(lambda: run(guarded=True, counting=True))
        plain = [unmarked(x) if guarded and at < plan.carried else x for at, x in enumerate(found)]
        return plain, [mask_of(at) if flag else None for at, flag in enumerate(plan.partial[-1 if guarded else 0])]

    def has_paths(self, params: Params) -> bool:
        """A scan of no steps stands for no Python code: it is recorded when it runs eagerly too."""
        return params["length"] > 0

    def static_tags(self, types: Any, tags: Sequence[int], join: dependence.Join, params: Params) -> list[int]:
        body, carried, length = params["body"], params["carried"], params["length"]
        history, stacked = [list(tags[:carried])], [0] * (len(body.outputs) - carried)
        while len(history) <= length:
            later = dependence.static_tags(body, [*history[-1], *tags[carried:]], join)
            stacked = list(map(operator.or_, stacked, later[carried:]))
            if later[:carried] in history:  # From here on the steps repeat.
                start = history.index(later[:carried])
                return [*history[start + (length - start) % (len(history) - start)], *stacked]
            history.append(later[:carried])
        return [*history[-1], *stacked]

    def dynamic_tags(self, operands: Sequence[Value], tags: Value, params: Params) -> Value:
        loop = Loop.of(operands, **params)
        body, carried = loop.body, len(loop.carries)

        def step(earlier: Value, *rest: Value) -> list[Value]:
            *arguments, fixed = rest
            later = dependence.dynamic_tags(body, arguments, np.concatenate([earlier[:carried], fixed[carried:]]))
            carries = dependence.values_of(body, body.outputs[:carried], arguments)
            return [np.concatenate([later[:carried], later[carried:] | earlier[carried:]]), *carries]

        start = np.concatenate([tags[:carried], np.zeros((len(body.outputs) - carried, tags.shape[1]), bool)])
        tagging = tapes.retrace(step, [type_of(start), *body.input_types, type_of(tags)])
        return loop._replace(body=tagging, carries=[start, *loop.carries], constants=[*loop.constants, tags]).run()[0]


scan = Scan()


class Loop(NamedTuple):
    """A call of `scan`, taken apart."""

    body: Tape
    carries: Sequence[Value]
    arrays: Sequence[Value]
    constants: Sequence[Value]
    length: int
    reverse: bool

    @classmethod
    def of(
        cls, operands: Sequence[Value], body: Tape, length: int, carried: int, scanned: int, reverse: bool
    ) -> "Loop":
        return cls(body, *_split(operands, carried, scanned), length, reverse)

    def split(self, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """One item for each operand, in three groups."""
        return _split(items, len(self.carries), len(self.arrays))

    def run(self) -> list[Value]:
        """Apply the primitive, having done outside it all that can be."""
        body, carried = self.body, len(self.carries)
        moving = [at for at in range(carried) if body.outputs[at] != body.inputs[at]]
        if len(moving) < carried:
            results = iter(_fix_carries(self, moving).run())
            return [next(results) if at in moving else snapshot(x) for at, x in enumerate(self.carries)] + [*results]
        if self.length and _is_dense(body) and (found := _by_rows(self)) is not None:
            return found
        loop = _hoist_products(_hoist_invariants(self)) if self.length else self
        operands = [*loop.carries, *loop.arrays, *loop.constants]
        params = {"body": loop.body, "length": loop.length, "reverse": loop.reverse}
        params |= {"carried": len(loop.carries), "scanned": len(loop.arrays)}
        needed, _, params = scan.trim([True] * len(loop.body.outputs), **params)
        return list(scan(*(operands[at] for at in needed), **params))


def map_by_loop(function: Any, batched: Sequence[bool], operands: Sequence[Value]) -> tuple[list[Value], list[bool]]:
    """Batch a function by running it on one example after another, so that each takes only its own path."""
    order = sorted(range(len(operands)), key=lambda at: not batched[at])
    values, count = [operands[at] for at in order], sum(batched)
    types = [ArrayType(np.shape(x)[at < count :], x.dtype) for at, x in enumerate(values)]
    body = tapes.retrace(lambda *xs: function(*(xs[order.index(at)] for at in range(len(xs)))), types)
    results = Loop(body, [], values[:count], values[count:], tapes.batch_size(batched, operands), False).run()
    return results, [True] * len(results)


def _fix_carries(loop: Loop, moving: Sequence[int]) -> Loop:
    """Make constants of the other carries, such as weights that are handed from step to step."""
    body, carried = loop.body, len(loop.carries)
    fixed = [at for at in range(carried) if at not in moving]
    body = tapes.narrowed(
        body, [*moving, *range(carried, len(body.inputs)), *fixed], [*moving, *range(carried, len(body.outputs))]
    )
    carries, constants = ([loop.carries[at] for at in group] for group in (moving, fixed))
    return loop._replace(body=body, carries=carries, constants=[*loop.constants, *constants])


def _is_dense(body: Tape) -> bool:
    """Whether it multiplies by a matrix of some size, as a recurrent cell does."""
    operands = [operand for node in body.nodes if node.primitive is contract for operand in node.operands]
    shapes = [sorted(body.nodes[operand].type.shape) for operand in operands]
    inner = (each for node in body.nodes for each in subtapes(node))
    return any(len(shape) > 1 and shape[-2] >= SHORTEST_SUM for shape in shapes) or any(map(_is_dense, inner))


def _by_rows(loop: Loop) -> list[Value] | None:
    """Run it with `xs[t]` of a constant as a slice, and `ys[t] = y` as a stack. None if it has neither."""
    body = loop.body
    known, (carries, slices, constants) = rows.progressions(body, loop.carries, loop.length), loop.split(body.inputs)
    uses = Counter([*body.outputs, *(operand for node in body.nodes for operand in node.operands)])
    reads, writes = {}, {}
    for index, node in enumerate(body.nodes):
        if node.primitive in (dynamic_slice, dynamic_update_slice) and not loop.reverse:
            whole = node.operands[0]
            region = rows.swept(node, known, loop.length, body.nodes[whole].type.shape)
            if region and node.primitive is dynamic_slice and whole in constants:
                reads[index] = window(loop.constants[constants.index(whole)], region=region)
            is_next_carry = (whole, index) in zip(carries, body.outputs, strict=False)
            if region and node.primitive is dynamic_update_slice and is_next_carry and uses[whole] == uses[index] == 1:
                writes[carries.index(whole)] = (node, region)
    if not reads and not writes:
        return None
    outputs = [carries[at] if at in writes else index for at, index in enumerate(body.outputs)]
    outputs += [node.operands[1] for node, _ in writes.values()]
    body = tapes.section(body, [*carries, *slices, *reads, *constants], outputs, tapes.effects(body))
    results = loop._replace(body=body, arrays=[*loop.arrays, *reads.values()]).run()
    for (at, (node, region)), stack in zip(writes.items(), results[len(loop.body.outputs) :], strict=True):
        results[at] = place(results[at], stack, region=region, add=node.params["add"])
    return results[: len(loop.body.outputs)]


def _hoist_invariants(loop: Loop) -> Loop:
    """Compute once, in front of the loop, what depends on its constants alone."""
    body = loop.body
    carries, slices, constants = loop.split(body.inputs)
    inside = {*carries, *slices}
    for index, node in enumerate(body.nodes):
        if is_effectful(node) or node.primitive is scratch or not inside.isdisjoint(node.operands):
            inside.add(index)
    # Literals and broadcasts cost nothing where they are, and as operands they would take memory.
    read = {*body.outputs, *(operand for index in inside for operand in body.nodes[index].operands)} - inside
    read = {body.nodes[index].operands[0] if body.nodes[index].primitive is broadcast else index for index in read}
    hoisted = sorted(index for index in read - {*constants} if body.nodes[index].primitive is not constant)
    if not hoisted:
        return loop
    values = tapes.section(body, constants, hoisted).replay(loop.constants)
    body = tapes.section(body, [*body.inputs, *hoisted], body.outputs, tapes.effects(body))
    return loop._replace(body=body, constants=[*loop.constants, *values])


def _hoist_products(loop: Loop) -> Loop:
    """Multiply all the slices by a constant at once: one large product is faster than many small ones."""
    body = loop.body
    carries, slices, constants = loop.split(body.inputs)
    sliced, fixed, products = set(slices), set(constants), []
    for index, node in enumerate(body.nodes):
        if node.primitive is constant:
            fixed.add(index)
        elif (node.primitive.views or node.primitive is cast) and node.operands[0] in sliced:
            sliced.add(index)
        elif node.primitive is contract and sliced & {*node.operands} and fixed & {*node.operands}:
            (left, _, out), shape = node.params["labels"], body.nodes[node.operands[0]].type.shape
            terms = np.prod([n for letter, n in zip(left, shape, strict=True) if letter not in out])
            if terms >= SHORTEST_SUM and node.type.size * node.type.dtype.itemsize * loop.length <= _MOST_HOISTED_BYTES:
                products.append(index)
    if not products:
        return loop
    front, flags = tapes.section(body, [*slices, *constants], products), [True] * len(slices) + [False] * len(constants)
    values = tapes.with_batch(front, flags, [True] * len(products), loop.length).replay([*loop.arrays, *loop.constants])
    body = tapes.section(body, [*carries, *slices, *products, *constants], body.outputs, tapes.effects(body))
    return loop._replace(body=body, arrays=[*loop.arrays, *values])


def _needs_stack(loop: Loop, wanted: Sequence[bool]) -> bool:
    """Whether `loop_vjp` is to reverse it. A dense cell is better served by `scan_reverse`, which stacks each residual
    in an array of its own, and makes one product of those of all steps."""
    if not loop.length:
        return False
    names = tapes.primitive_names(loop.body)
    if names & {"while", "dynamic_slice", "dynamic_update_slice"}:
        return True
    if names & {"cond", "window", "place"} and not _is_dense(loop.body):
        return True
    residuals = _reversal(loop, wanted).forward.output_types[len(loop.body.outputs) :]
    return loop.length * sum(kind.size * kind.dtype.itemsize for kind in residuals) > MOST_STACKED_BYTES


def _reversal(loop: Loop, wanted: Sequence[bool]) -> Reversal:
    return reversal(loop.body, len(loop.carries), len(loop.arrays), tuple(wanted))


def _split(items: Sequence[Any], carried: int, scanned: int) -> tuple[list[Any], list[Any], list[Any]]:
    return list(items[:carried]), list(items[carried : carried + scanned]), list(items[carried + scanned :])
