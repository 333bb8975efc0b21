"""Primitives that give a derivative of their own to results that have been computed already.

The results are computed first, by ordinary code on values that have no derivatives, so that code runs once and is
traced or batched like any other. Then they pass through one of these primitives, along with what they depend on.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, NoReturn

from bibun.autodiff.batched import map_batch, repeated
from bibun.autodiff.dual import push_forward
from bibun.autodiff.reverse import linearize
from bibun.control import dependence, tapes
from bibun.ops.primitive import ArrayType, Params, Primitive, Value, Wrapper, snapshot, type_of, zeros
from bibun.ops.registry import UFUNCS
from bibun.ops.shaping import derivative_as, reduce_sum, sum_to
from bibun.tape.tracing import record

Rule = Callable[[Sequence[Value], Sequence[bool], Sequence[Value], Sequence[Value]], Sequence[Value]]
"""`rule(gradients, wanted, operands, results)` gives a gradient, or None, for each operand."""

_OTHER_BUILT_INS = ("sigmoid", "relu", "where", "stop_gradient", "scan", "while", "cond", "cumsum")


class PassThrough(Primitive):
    """Its results are its first `count` operands. The others matter only to its derivative."""

    count = 1

    def __call__(self, *operands: Value, **params: Any) -> Value:
        if any(isinstance(x, Wrapper) and x.level >= 0 for x in operands):
            return super().__call__(*operands, **params)
        # Below the Variables nothing is left to differentiate, so a compiled step need not hold this node.
        known = [snapshot(x) if isinstance(x, Wrapper) else x for x in operands[: self.count]]
        return tuple(known) if self.multiple else known[0]


class CustomDerivative(PassThrough):
    """Adds a derivative in the other operands to whatever the known results have, from values that they close over."""

    multiple = True

    def __init__(self, name: str, count: int) -> None:
        self.name, self.count = name, count

    def evaluate(self, *operands: Value) -> tuple[Value, ...]:
        return operands[: self.count]

    def abstract_eval(self, *types: ArrayType) -> tuple[ArrayType, ...]:
        return tuple(ArrayType(each.shape, each.dtype) for each in types[: self.count])

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False,) * self.count + (True,) * (len(wanted) - self.count) + (isinstance(self, CustomRule),)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
        own, others = tangents[self.count :], operands[self.count :]
        pushed = self.attached_jvp(own, others, results) if any(x is not None for x in own) else [None] * self.count
        passed = [None if x is None else first_order_only(self.name, x, others) for x in tangents[: self.count]]
        return [a if b is None else b if a is None else a + b for a, b in zip(pushed, passed, strict=True)]

    def masked_vjp(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> tuple:
        count, others = self.count, operands[self.count :]
        pulled, masks = [None] * len(others), [None] * len(others)
        if any(wanted[count:]):
            pulled, masks = self.attached_vjp(gradient, mask, wanted[count:], others, result)
        pairs = zip(gradient, wanted, strict=False)
        passed = [first_order_only(self.name, x, others) if flag and x is not None else None for x, flag in pairs]
        return [*passed, *pulled], [*(mask or [None] * count), *masks]

    def batch(self, batched: Sequence[bool], *operands: Value) -> Value:
        size = next(compress(operands, batched)).shape[0]
        known = [x if flag else repeated(x, size) for flag, x in zip(batched, operands[: self.count], strict=False)]
        return self.mapped(batched[self.count :], size)(*known, *operands[self.count :])

    attached_jvp: Callable[..., Sequence[Value]]
    attached_vjp: Callable[..., tuple[Any, list[Any]]]
    mapped: Callable[[Sequence[bool], int], "CustomDerivative"]


class Rematerialized(CustomDerivative, dependence.WithPaths):
    """The derivative is that of `body`, which computes the results again from the other operands."""

    def __init__(self, name: str, count: int, body: Callable[..., Sequence[Value]]) -> None:
        super().__init__(name, count)
        self.body = body

    def attached_jvp(self, tangents: Sequence[Value], operands: Sequence[Value], results: Any) -> list[Value]:
        return push_forward(self.body, operands, tangents)[1]

    def attached_vjp(
        self, gradients: Sequence[Value], masks: Any, wanted: Sequence[bool], operands: Sequence[Value], results: Any
    ) -> tuple[Sequence[Value], list[Any]]:
        pulled, passed = linearize(self.body, operands, wanted)[1](gradients, masks)
        for mask in filter(None, passed):
            mask()  # Until it is computed, a mask keeps the body's values alive.
        return pulled, passed

    def mapped(self, batched: Sequence[bool], size: int) -> CustomDerivative:
        def body(*operands: Value) -> list[Value]:
            if any(batched):
                return map_batch(self.body, batched, operands)
            return [repeated(y, size) for y in self.body(*operands)]

        return Rematerialized(self.name, self.count, body)

    def static_tags(self, types: Sequence[Any], tags: Sequence[int], join: Any, params: Params) -> list[int]:
        return dependence.static_tags(tapes.retrace(self.body, types[self.count :]), tags[self.count :], join)

    def dynamic_tags(self, operands: Sequence[Value], tags: Value, params: Params) -> Value:
        inputs = operands[self.count :]
        return dependence.dynamic_tags(tapes.retrace(self.body, map(type_of, inputs)), inputs, tags[self.count :])


class CustomRule(CustomDerivative):
    """The derivative is a user's rule for reverse mode. It gets zeros for results that have no gradient."""

    def __init__(self, name: str, count: int, rule: Rule) -> None:
        super().__init__(name, count)
        self.rule = rule

    def differentiable_operands(self, operands: Sequence[Any]) -> list[bool]:
        count, found = self.count, list[bool]()

        def try_rule(*values: Value) -> list[Value]:
            results, inputs = values[:count], values[count:]
            gradients = self.rule(results, [x.dtype.kind in "fc" for x in inputs], inputs, results)
            found.extend(gradient is not None for gradient in gradients)
            return []

        with suppress(Exception):  # A user's rule that fails says so if it is ever needed.
            record(try_rule, [ArrayType(x.shape, x.dtype) for x in operands])
        return [True] * count + (found or [True] * (len(operands) - count))

    def attached_vjp(
        self, gradients: Sequence[Value], masks: Any, wanted: Sequence[bool], operands: Sequence[Value], results: Any
    ) -> tuple[Sequence[Value], list[Any]]:
        given = [zeros(y) if gradient is None else gradient for gradient, y in zip(gradients, results, strict=True)]
        return self.rule(given, wanted, operands, results), [None] * len(wanted)

    def attached_jvp(self, tangents: Sequence[Value], operands: Sequence[Value], results: Any) -> list[Value]:
        """The rule is linear in the gradients, and forward mode is its transpose."""
        wanted = [tangent is not None for tangent in tangents]
        _, transposed = linearize(
            lambda *gradients: filled(self.rule(gradients, wanted, operands, results), wanted, operands),
            list(map(zeros, results)),
        )
        return transposed(list(compress(tangents, wanted)))

    def mapped(self, batched: Sequence[bool], size: int) -> CustomDerivative:
        count = self.count

        def rule(gradients: Sequence[Value], wanted: Sequence[bool], operands: Sequence[Value], results: Any) -> list:
            def for_one(*values: Value) -> list[Value]:
                one = values[2 * count :]
                return filled(self.rule(values[:count], wanted, one, values[count : 2 * count]), wanted, one)

            parts = map_batch(for_one, [True] * 2 * count + list(batched), [*gradients, *results, *operands])
            flags = compress(batched, wanted)
            summed = (
                x if flag else reduce_sum(x, axes=(0,), keepdims=False) for x, flag in zip(parts, flags, strict=True)
            )
            return [next(summed) if flag else None for flag in wanted]

        return CustomRule(self.name, count, rule)


def first_order_only(name: str, derivative: Value, inputs: Sequence[Value]) -> Value:
    """A derivative in a closed-over value. It depends on the inputs too, but the code saw those as constants."""

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(
            f"{name} uses a differentiated value that is not one of its inputs, and could not be traced with it, so it "
            "has no second derivative in both. Pass the value as an input, or detach() it."
        )

    return CustomRule(name, 1, refuse)(derivative, *inputs)[0]


def filled(gradients: Sequence[Value], wanted: Sequence[bool], operands: Sequence[Value]) -> list[Value]:
    """The wanted gradients alone, each with its operand's shape and dtype."""
    pairs = compress(zip(gradients, operands, strict=True), wanted)
    return [
        zeros(x) if gradient is None else derivative_as(sum_to(gradient, x.shape), x.dtype) for gradient, x in pairs
    ]


def users_name(name: str) -> str:
    """Back ends know the built-in operations by name, so a user's own must not share one."""
    return f"user_{name}" if name in UFUNCS or name in _OTHER_BUILT_INS else name
