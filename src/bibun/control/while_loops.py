"""The loop whose trip count is known only when it ends."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from bibun.autodiff.batched import repeated
from bibun.autodiff.variable import Variable
from bibun.control import dependence, tapes
from bibun.control.loop_vjp import Looping
from bibun.control.scan import map_by_loop
from bibun.ops.devices import suits_a_thread
from bibun.ops.elementwise import where
from bibun.ops.primitive import ArrayType, Params, Value, Wrapper, type_of
from bibun.ops.shaping import align_batch
from bibun.tape.tape import Tape


class While(Looping):
    """Operands: `carried` carries, then constants. Both tapes take them all; the results are the last carries."""

    name = "while"

    def evaluate(self, *operands: Value, **params: Any) -> tuple[Value, ...]:
        return tuple(map(np.array, self.unrolled(list(map(np.asarray, operands)), **params)))

    def unrolled(self, operands: Sequence[Value], **params: Any) -> list[Value]:
        values, test, body, carried = list(operands), params["test"], params["body"], params["carried"]
        while test.replay(values)[0]:
            values[:carried] = body.replay(values)
        return values[:carried]

    def abstract_eval(self, *types: ArrayType, test: Tape, body: Tape, carried: int) -> tuple[ArrayType, ...]:
        return tuple(body.output_types)

    def trim(self, used: Sequence[bool], **params: Any) -> tuple[list[int], list[int], dict]:
        test, body, carried = params["test"], params["body"], params["carried"]
        needed = {*compress(range(carried), used), *tapes.inputs_read(test, [0])}
        while not (read := tapes.inputs_read(body, results := sorted(at for at in needed if at < carried))) <= needed:
            needed |= read
        operands = sorted(needed)
        if len(operands) < len(body.inputs):
            test, body = tapes.narrowed(test, operands, [0]), tapes.narrowed(body, operands, results)
        return operands, results, {"test": test, "body": body, "carried": len(results)}

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value], params: Params) -> tuple:
        test, body, carried = params["test"], params["body"], params["carried"]
        inputs, outputs = tapes.spread(body, [x is not None for x in tangents], carried, differentiable=True)
        step = tapes.with_tangents(body, inputs, outputs)
        goes_on = tapes.retrace(lambda *xs: test.replay(tapes.unpaired(inputs, xs)[0]), step.input_types)
        starts = tapes.paired(inputs, operands, tapes.dense(inputs, tangents, operands))
        return tapes.unpaired(outputs, self(*starts, test=goes_on, body=step, carried=len(step.outputs)))

    def batch_where_needed(
        self, batched: Sequence[bool], *operands: Value, test: Tape, body: Tape, carried: int
    ) -> tuple:
        size = tapes.batch_size(batched, operands)
        inputs, outputs = tapes.spread(body, batched, carried)
        uneven = tapes.spread(test, inputs)[1][0]

        def alone(*xs: Value) -> Sequence[Value]:
            return self(*xs, test=test, body=body, carried=carried)

        is_harmless = tapes.harmless(test) and tapes.harmless(body)
        if tapes.writes_unevenly(body, inputs) or (
            uneven and (not is_harmless or _has_threads(alone, body, operands, size))
        ):
            return map_by_loop(alone, batched, operands)
        if uneven:
            inputs[:carried] = outputs = [True] * carried
        goes_on, step = tapes.with_batch(test, inputs, [uneven], size), tapes.with_batch(body, inputs, outputs, size)
        if uneven:
            goes_on, step = _until_all_end(goes_on, step)
        flags = zip(operands, batched, inputs, strict=True)
        starts = [repeated(x, size) if needed and not flag else x for x, flag, needed in flags]
        with np.errstate(all="ignore" if uneven else None):
            return self(*starts, test=goes_on, body=step, carried=carried), outputs

    def static_tags(self, types: Any, tags: Sequence[int], join: dependence.Join, params: Params) -> list[int]:
        body, carried = params["body"], params["carried"]
        found = list(tags[:carried])  # It may take no step, or any number.
        while (later := [*map(join, found, dependence.static_tags(body, [*found, *tags[carried:]], join))]) != found:
            found = later
        return found

    def dynamic_tags(self, operands: Sequence[Value], tags: Value, params: Params) -> Value:
        test, body, carried = params["test"], params["body"], params["carried"]

        def goes_on(rows: Value, *arguments: Value) -> list[Value]:
            return [
                dependence.values_of(test, test.outputs, arguments)[0] & ~dependence.is_settled(body, carried, rows)
            ]

        def step(rows: Value, *arguments: Value) -> list[Value]:
            later = np.concatenate([dependence.dynamic_tags(body, arguments, rows), rows[carried:]])
            return [later, *dependence.values_of(body, body.outputs, arguments)]

        types = [type_of(tags), *body.input_types]
        tagging = {"test": tapes.retrace(goes_on, types), "body": tapes.retrace(step, types)}
        return self(tags, *operands, **tagging, carried=carried + 1)[0][:carried]


while_loop = While()


def _has_threads(loop: Callable[..., Sequence[Value]], body: Tape, operands: Sequence[Value], size: int) -> bool:
    """Whether each example can run the loop in a thread of a GPU. A loop over examples would have a slow derivative."""
    wrappers = [x for x in operands if isinstance(x, Wrapper)]
    if not all(x.level < 0 or (isinstance(x, Variable) and not x.level and not x.requires_grad) for x in wrappers):
        return False
    tests = [suits_a_thread[x.device] for x in wrappers if x.device in suits_a_thread]
    return bool(tests) and tests[0](tapes.retrace(loop, body.input_types), size)


def _until_all_end(test: Tape, body: Tape) -> tuple[Tape, Tape]:
    """A batch goes on while any example does. Those that have ended keep their values."""

    def step(*values: Value) -> list[Value]:
        (going,) = test.replay(values)
        pairs = zip(body.replay(values), values, strict=False)
        return [where(align_batch(going, len(new.shape) - 1), new, old) for new, old in pairs]

    def any_going(*values: Value) -> list[Value]:
        return [np.sum(test.replay(values)[0].astype(np.int32)) > 0]

    return tapes.retrace(any_going, test.input_types), tapes.retrace(step, body.input_types)
