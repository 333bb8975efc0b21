"""The loop whose trip count is known only when it ends."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NoReturn

import numpy as np

from bibun.autodiff.batched import repeated
from bibun.control import dependence, tapes
from bibun.control.scan import map_by_loop
from bibun.control.structured import Structured
from bibun.ops.elementwise import where
from bibun.ops.primitive import ArrayType, Params, Value
from bibun.ops.shaping import align_batch
from bibun.tape.tape import Tape

NO_REVERSE = (
    "reverse mode cannot pass through bb.while_loop, whose number of steps is not known in advance. Use bb.scan with "
    "a fixed length, or forward mode (bb.jvp); or detach what enters the loop. "
    "For values alone, call the function under bb.no_grad()."
)


class While(Structured):
    """Operands: `carried` carries, then constants. Both tapes take them all; the results are the last carries."""

    name = "while"

    def evaluate(self, *operands: Value, test: Tape, body: Tape, carried: int) -> tuple[Value, ...]:
        values = list(map(np.asarray, operands))
        while test.replay(values)[0]:
            values[:carried] = body.replay(values)
        return tuple(map(np.array, values[:carried]))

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

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False,) * (len(wanted) + 1)

    def masked_vjp(self, *arguments: Any, **params: Any) -> NoReturn:
        raise TypeError(NO_REVERSE)

    def batch_where_needed(
        self, batched: Sequence[bool], *operands: Value, test: Tape, body: Tape, carried: int
    ) -> tuple:
        size = tapes.batch_size(batched, operands)
        inputs, outputs = tapes.spread(body, batched, carried)
        uneven = tapes.spread(test, inputs)[1][0]
        if uneven and not (tapes.harmless(test) and tapes.harmless(body)):
            return map_by_loop(lambda *xs: self(*xs, test=test, body=body, carried=carried), batched, operands)
        if uneven:
            inputs[:carried] = outputs = [True] * carried
        goes_on, step = tapes.with_batch(test, inputs, [uneven], size), tapes.with_batch(body, inputs, outputs, size)
        if uneven:
            goes_on, step = _until_all_end(goes_on, step)
        flags = zip(operands, batched, inputs, strict=True)
        starts = [repeated(x, size) if needed and not flag else x for x, flag, needed in flags]
        with np.errstate(all="ignore" if uneven else None):
            return self(*starts, test=goes_on, body=step, carried=carried), outputs

    def static_tags(self, types: Any, tags: Sequence[int], join: Any, params: Params) -> list[int]:
        """No gradient passes back through it, so its number of steps need not be followed."""
        return dependence.after_any_steps(params["body"], tags, params["carried"])

    def dynamic_tags(self, operands: Sequence[Value], tags: Value, params: Params) -> Value:
        places = range(len(operands))
        sets = dependence.after_any_steps(params["body"], [1 << at for at in places], params["carried"])
        return np.stack([np.any(tags & np.array([[bool(bits >> at & 1)] for at in places]), 0) for bits in sets])


while_loop = While()


def _until_all_end(test: Tape, body: Tape) -> tuple[Tape, Tape]:
    """A batch goes on while any example does. Those that have ended keep their values."""

    def step(*values: Value) -> list[Value]:
        (going,) = test.replay(values)
        pairs = zip(body.replay(values), values, strict=False)
        return [where(align_batch(going, len(new.shape) - 1), new, old) for new, old in pairs]

    def any_going(*values: Value) -> list[Value]:
        return [np.sum(test.replay(values)[0].astype(np.int32)) > 0]

    return tapes.retrace(any_going, test.input_types), tapes.retrace(step, body.input_types)
