"""Users' own elementwise functions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.boundaries import entering
from bibun.custom.callbacks import Examples, call_anywhere
from bibun.custom.closures import closes_over_values, converted
from bibun.custom.rules import PassThrough, first_order_only, users_name
from bibun.ops.calling import call_user
from bibun.ops.elementwise import stop_gradient
from bibun.ops.operands import array_operand, inexact_operand, operand
from bibun.ops.primitive import ArrayType, Value, type_of
from bibun.ops.shaping import as_dtype, batch_all
from bibun.ops.sizes import broadcast_shapes
from bibun.ops.slopes import Elementwise, Slope, common_dtype


class CustomSlopes(PassThrough, Elementwise):
    """Gives slopes to a result that has been computed already, which is its first operand."""

    steep = True  # Trying a user's slope at a few points would prove nothing.

    def __init__(self, slopes: Sequence[Slope], name: str) -> None:
        def own_slope(known: Value, *operands: Value) -> Value:
            """The known result has a derivative of its own if the function closes over a differentiated value."""
            return first_order_only(name, np.ones((), known.dtype), operands[:-1])

        Elementwise.__init__(self, lambda known, *operands: known, [own_slope, *slopes], name)

    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [each.dtype for each in (*types, types[0])]

    def batch(self, batched: Sequence[bool], *operands: Value) -> Value:
        # The result is the first operand, which needs the batch axis even if `f` ignored what is batched.
        return super().batch([True, *batched[1:]], batch_all(batched, operands)[0], *operands[1:])


def elementwise(f: Callable[..., Any], slope: Any, name: str | None = None) -> Callable[..., Any]:
    """Give an elementwise function every mode of differentiation, to any order that its slope allows.

    `slope(x, y)` or `slope(x)` is the derivative at `x`, where `y = f(x)`. For a function of several operands, give a
    sequence of slopes, each of all the operands and optionally `y`; None stands for zero.
    """
    slopes = list(slope) if isinstance(slope, Sequence) else [slope]
    label = name or getattr(f, "__name__", "elementwise").replace("<lambda>", "elementwise")
    rules: list[Any] = [_as_slope(each, len(slopes), label) for each in slopes]
    primitive, examples = CustomSlopes(rules, users_name(label)), Examples()

    def both(xs: Sequence[Value], ys: Sequence[Value], gradients: Sequence[Value]) -> tuple[list, list]:
        found = [rule(*ys, *xs, *ys) if callable(rule) else rule for rule in rules]
        again = as_dtype(array_operand(call_user(f, *xs)), ys[0].dtype)
        return [again], [None if each is None else gradients[0] * each for each in found]

    def function(*arguments: Any) -> Any:
        if len(arguments) != len(slopes):
            raise TypeError(f"{label} has slopes for {len(slopes)} operands, but was given {len(arguments)}.")
        operands = _floats(arguments)
        known = entering(
            call_anywhere(label, lambda *xs: [call_user(f, *xs)], list(map(stop_gradient, operands)), examples)[0]
        )
        if known.shape != (shape := broadcast_shapes(*(x.shape for x in operands))):
            raise ValueError(
                f"{label} is not elementwise: it gave shape {known.shape} for operands of shape {shape}. "
                "Write it as a bb.Function."
            )
        known = as_dtype(known, operands[0].dtype)
        results = converted(primitive.name, both, operands, [known]) if closes_over_values([known], operands) else None
        result = primitive(known, *operands) if results is None else results[0]
        return result[()] if isinstance(result, np.ndarray) else result

    function.__name__ = function.__qualname__ = label
    function.nin = len(slopes)  # type: ignore[attr-defined]  # As a ufunc has, so that it can be another's slope.
    return function


def _floats(arguments: Sequence[Any]) -> list[Value]:
    """The operands in one float dtype, which is also the result's."""
    operands = list(map(operand, arguments))
    dtype = common_dtype(*map(type_of, operands))
    return [inexact_operand(as_dtype(x, dtype)) for x in operands]


def _as_slope(slope: Any, count: int, label: str) -> Slope:
    if slope is None or isinstance(slope, int | float | complex):
        return slope
    if not callable(slope):
        raise TypeError(f"the slope of {label} must be a function or a number, but is {slope!r}.")
    taken = _arguments_taken(slope, count)
    if taken not in (count, count + 1):
        raise TypeError(
            f"a slope of {label} takes {taken} arguments, but must take its {count} operands and optionally the "
            "result, as in `lambda x, y: ...`. For several operands, give a list with a slope for each."
        )
    name, examples = f"the slope of {label}", Examples()
    return lambda known, *rest: call_anywhere(name, lambda *xs: [call_user(slope, *xs)], rest[:taken], examples)[0]


def _arguments_taken(slope: Callable[..., Any], count: int) -> int:
    if hasattr(slope, "nin"):
        return slope.nin
    parameters = inspect.signature(slope).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    required = sum(each.default is each.empty for each in positional)
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return max(required, count + 1)
    return max(required, min(count, len(positional)))
