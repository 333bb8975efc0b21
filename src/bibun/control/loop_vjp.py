"""The reverse derivative of a whole loop as one primitive, which keeps the loop's residuals to itself."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from bibun.autodiff.batched import map_batch, repeated
from bibun.autodiff.dual import push_forward
from bibun.autodiff.reverse import linearize
from bibun.control import tapes
from bibun.control.structured import Structured
from bibun.ops.primitive import ArrayType, Params, Value, type_of
from bibun.ops.windows import filled
from bibun.tape.masks import marked, read_marks, unmarked


class Looping(Structured):
    """A loop. Unless it knows better, `loop_vjp` reverses it."""

    def unrolled(self, operands: Sequence[Value], **params: Any) -> list[Value]:
        """Its results, by a Python loop that any transform can follow."""
        raise NotImplementedError

    def masked_vjp(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> tuple:
        given = tuple(each is not None for each in gradient)
        seeds = compress(map(marked, gradient, mask), given)
        quiet = tapes.silenced_params(params)
        found = loop_vjp(*operands, *result, *seeds, loop=self, wanted=tuple(wanted), given=given, **quiet)
        gradients = tapes.scattered(wanted, found)
        return list(map(unmarked, gradients)), list(map(read_marks, gradients))


class Call(NamedTuple):
    """The parameters of `loop_vjp`, taken apart."""

    loop: Looping
    params: dict[str, Any]
    wanted: tuple[bool, ...]
    given: tuple[bool, ...]

    @classmethod
    def of(cls, loop: Looping, wanted: tuple[bool, ...], given: tuple[bool, ...], **params: Any) -> "Call":
        return cls(loop, params, wanted, given)

    def split(self, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """One item for each operand, in three groups: the loop's operands, its results, and the seeds."""
        first, second = len(self.wanted), len(self.wanted) + len(self.given)
        return list(items[:first]), list(items[first:second]), list(items[second:])

    def run(self, *operands: Value) -> list[Value]:
        """Those results of the loop that have seeds."""
        return list(compress(self.loop(*operands, **self.params), self.given))

    def gradients(
        self, function: Callable[..., Sequence[Value]], operands: Sequence[Value], seeds: Sequence[Value]
    ) -> tuple[Value, ...]:
        """The results of `loop_vjp`, with `function` in the loop's place."""
        found, masks = linearize(function, operands, self.wanted)[1](seeds, list(map(read_marks, seeds)))
        return tuple(tapes.dense(self.wanted, map(marked, found, masks), map(type_of, operands)))


class LoopVjp(Structured):
    """Operands: those of a loop, its results, then the `marked` gradients of the `given` ones among those.

    It gives the marked gradients of the `wanted` operands. The loop's results only tell the compiler which loop could
    record the residuals, so that it need not run again.

    With g(x, w) = J(x)'w, both derivatives of g are gradients of the tangent loop, which computes J(x)v.
    """

    name = "loop_vjp"

    def evaluate(self, *operands: Value, **params: Any) -> tuple[Value, ...]:
        call = Call.of(**params)
        primals, _, seeds = call.split(operands)
        return call.gradients(
            lambda *xs: [*compress(call.loop.unrolled(xs, **call.params), call.given)], primals, seeds
        )

    def abstract_eval(self, *types: ArrayType, wanted: Sequence[bool], **params: Any) -> tuple[ArrayType, ...]:
        return tuple(kind._replace(weak=False) for kind in compress(types, wanted))

    def trim(self, used: Sequence[bool], **params: Any) -> tuple[list[int], list[int], dict[str, Any]]:
        wanted, given = params["wanted"], params["given"]
        narrower = tuple(map(bool, tapes.scattered(wanted, used)))
        operands = list(range(len(wanted) + len(given) + sum(given)))
        return operands, list(compress(range(len(used)), used)), params | {"wanted": narrower}

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value], params: Params) -> tuple:
        call = Call.of(**params)
        (primals, _, seeds), (directions, _, seed_tangents) = call.split(operands), call.split(tangents)

        def with_tangents(*xs: Value) -> list[Value]:
            results, slopes = push_forward(call.run, xs, directions)
            return [*results, *filled(slopes, results)]

        masks = list(map(read_marks, seeds))
        found, _ = linearize(with_tangents, primals, call.wanted)[1]([*seed_tangents, *seeds], masks * 2)
        return self(*operands, **params), tuple(compress(found, call.wanted))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (*[True] * len(wanted), False)

    def masked_vjp(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> tuple:
        call = Call.of(**params)
        (primals, results, seeds), (to_primals, _, to_seeds) = call.split(operands), call.split(wanted)
        directions = tapes.scattered(call.wanted, gradient)
        slopes, vjp = linearize(
            lambda *xs: filled(push_forward(call.run, xs, directions)[1], seeds), primals, to_primals
        )
        found, masks = vjp(seeds, list(map(read_marks, seeds)))
        rest = [None] * len(results) + [slope if flag else None for slope, flag in zip(slopes, to_seeds, strict=True)]
        return [*found, *rest], [*masks, *[None] * len(rest)]

    def batch_where_needed(self, batched: Sequence[bool], *operands: Value, **params: Any) -> tuple:
        call, size = Call.of(**params), tapes.batch_size(batched, operands)
        # Each example has a gradient of its own, also for an operand that all share.
        flags = [a or b for a, b in zip(batched, call.wanted, strict=False)]
        needed = [*flags, *[False] * len(call.given), *[True] * sum(call.given)]
        values = [repeated(x, size) if a and not b else x for x, a, b in zip(operands, needed, batched, strict=True)]
        primals, _, seeds = call.split(values)
        found = call.gradients(lambda *xs: map_batch(call.run, flags, xs), primals, seeds) if any(flags) else ()
        return found, [True] * len(found)

    def has_paths(self, params: Params) -> bool:
        return False

    def pads(self, params: Params) -> bool:
        return self.has_branches(params) or super().pads(params)


loop_vjp = LoopVjp()
