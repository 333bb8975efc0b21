"""Batching: an array type that looks like one example and holds them all."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from bibun.autodiff import nesting
from bibun.autodiff.boundaries import entering, leaving
from bibun.ops import path_conditions
from bibun.ops.conversions import refused_conversion
from bibun.ops.counting import count_to
from bibun.ops.modes import Setting, mode
from bibun.ops.primitive import Primitive, Shape, Value, shape_property, type_of, zeros
from bibun.ops.random import drawing_for
from bibun.ops.shaping import broadcast, reshape
from bibun.ops.views import Mutable
from bibun.ops.windows import concatenate

seeded_by_example: ContextVar[dict[int, Any] | None] = mode("seeded", None)
"""While users' code runs once for many examples: by id, other libraries' generators that it has seeded itself."""


class Batched(nesting.Transformed):
    """Its `value` has the examples along axis 0."""

    __slots__ = ()

    @shape_property
    def shape(self) -> Shape:
        return self.value.shape[1:]

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        self.check_running()
        batched = tuple(isinstance(x, Batched) and x.level == self.level for x in operands)
        values = [x.value if flag else x for x, flag in zip(operands, batched, strict=True)]
        if primitive.batch is None:
            result = _one_by_one(primitive, batched, values, params, operands)
            return tuple(Batched(y, self.level) for y in result) if primitive.multiple else Batched(result, self.level)
        try:
            if not primitive.multiple:
                return Batched(primitive.batch(batched, *values, **params), self.level)
            with Setting(seeded_by_example, None):  # A callback runs users' code once for each example.
                results, flags = primitive.batch_where_needed(batched, *values, **params)
        except ValueError:
            # The user knows only one example's shapes, so a mismatch is better told in those.
            primitive.abstract_eval(*map(type_of, operands), **params)
            raise
        return tuple(Batched(y, self.level) if flag else y for y, flag in zip(results, flags, strict=True))

    def layout(self) -> np.ndarray:
        whole = super().layout()
        return np.empty_like(whole[0]) if len(whole) else np.empty(self.shape, bool)

    def lift(self, value: Value) -> "Batched":
        return Batched(repeated(entering(value), self.value.shape[0]), self.level)

    def snapshot(self) -> "Batched":
        return Batched(self.value, self.level).like(self)

    def rebind(self, value: "Batched") -> None:
        self.value = value.value

    def concretize(self) -> NoReturn:
        if path_conditions.has_branched():
            (self.value if isinstance(self.value, Mutable) else self).refuse(
                f"under vmap a {type_of(self)} stands for many examples, so it cannot become a number or enter an "
                "array from outside. The result of a cond counts as such if either branch's does.",
                "Write into np.array(y), made inside the function, instead, or use np.where.",
            )
        many = f"stands for {self.value.shape[0]} examples"
        raise refused_conversion(
            f"a {type_of(self)} v",
            f"but under vmap that {many}",
            f"under vmap a {type_of(self)} {many}, so it cannot become a number or be written into outer state. Make "
            "the array that it goes into with np.zeros_like(x, shape=n), and return new state as a result.",
        )

    def item(self) -> NoReturn:
        self.concretize()

    def __bool__(self) -> NoReturn:
        problem = "under vmap a condition may differ between examples; use np.where or bb.cond instead of `if`."
        raise refused_conversion("a condition", "but under vmap that may differ between examples", problem)


def map_batch(
    function: Callable[..., Sequence[Value]], batched: Sequence[bool], operands: Sequence[Value]
) -> list[Value]:
    """Apply a function from arrays to a sequence of arrays along axis 0 of the flagged operands."""
    size = next(x.shape[0] for flag, x in zip(batched, operands, strict=True) if flag)
    results, flags = map_where_needed(function, batched, operands)
    return [y if flag else repeated(y, size) for y, flag in zip(results, flags, strict=True)]


def map_where_needed(
    function: Callable[..., Sequence[Value]], batched: Sequence[bool], operands: Sequence[Value]
) -> tuple[list[Value], list[bool]]:
    """As `map_batch`, but a result that all examples share gets no batch axis. The flags say which have one."""
    with nesting.transform_level() as level:
        arguments = [Batched(entering(x), level) if flag else x for flag, x in zip(batched, operands, strict=True)]
        results = [leaving(y, level) for y in function(*arguments)]
    flags = [isinstance(y, Batched) and y.level == level for y in results]
    return [y.value if flag else y for y, flag in zip(results, flags, strict=True)], flags


def map_examples(
    function: Callable[..., Sequence[Value]], batched: Sequence[bool], operands: Sequence[Value], size: int
) -> tuple[list[Value], list[bool]]:
    """As `map_where_needed`, for users' code: each of the `size` examples draws random numbers of its own."""

    def on_one(example: Value, *arguments: Value) -> Sequence[Value]:
        with drawing_for(example), Setting(seeded_by_example, {}):
            return function(*arguments)

    return map_where_needed(on_one, [True, *batched], [count_to(size), *operands])


def repeated(x: Value, size: int) -> Value:
    return broadcast(x, shape=(size, *x.shape))


def _one_by_one(
    primitive: Primitive, batched: Sequence[bool], values: list[Value], params: dict[str, Any], like: Sequence[Value]
) -> Value:
    """The batching rule of a primitive that declares none."""
    pairs = list(zip(batched, values, strict=True))
    size = next(x.shape[0] for flag, x in pairs if flag)
    if size == 0:
        kinds = primitive.abstract_eval(*map(type_of, like), **params)
        stacks = [repeated(zeros(kind), 0) for kind in (kinds if primitive.multiple else [kinds])]
    else:
        rows = [primitive(*(x[row] if flag else x for flag, x in pairs), **params) for row in range(size)]
        columns = zip(*rows, strict=True) if primitive.multiple else [rows]
        stacks = [concatenate(*(reshape(y, shape=(1, *np.shape(y))) for y in column), axis=0) for column in columns]
    return stacks if primitive.multiple else stacks[0]
