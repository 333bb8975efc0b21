"""Printing that happens when a traced program runs, rather than while it is traced."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import ArrayType, Value, Wrapper
from bibun.ops.recording import Recorded
from bibun.ops.sizes import Size


class Print(Recorded):
    """Calls `show` on the operands. Each entry of `batches` flags those that an enclosing `vmap` runs over."""

    name = "debug_print"
    multiple = effectful = True

    def evaluate(self, *values: Value, show: Callable[..., None], batches: tuple[tuple[bool, ...], ...]) -> tuple[()]:
        if not batches:
            show(*(np.asarray(x)[()] for x in values))
            return ()
        for index in range(len(values[batches[0].index(True)])):
            example = [x[index] if flag else x for flag, x in zip(batches[0], values, strict=True)]
            self.evaluate(*example, show=show, batches=batches[1:])
        return ()

    def abstract_eval(self, *types: ArrayType, **params: Any) -> tuple[()]:
        return ()

    def jvp(self, *arguments: Any, **params: Any) -> tuple[()]:
        return ()

    def batch(self, batched: Sequence[bool], *values: Value, show: Callable[..., None], batches: tuple) -> tuple[()]:
        return self(*values, show=show, batches=(tuple(batched), *batches))


class Fail(Print):
    """Its `show` raises."""

    name = "raise"
    only_raises = True


print_values, fail = Print(), Fail()


class DelayedCall:
    """A call whose arguments hold arrays that have no values yet. `make` takes those of its `operands`."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.operands: list[Value] = []
        self._function, self._fill = function, _with_gaps((args, kwargs), self.operands)

    def make(self, *values: Any) -> Any:
        args, kwargs = self._fill(values)
        return self._function(*args, **kwargs)


def debug_print(template: Any, /, *values: Any, **named: Any) -> None:
    """Print `template.format(*values, **named)` each time the code runs: compiled, in a loop or under a transform.

    A template with no fields is followed by the values, as with `print`. Under `vmap` each example prints a line.
    """
    has_fields = isinstance(template, str) and any(part[1] is not None for part in string.Formatter().parse(template))

    def show(first: Any, /, *rest: Any, **keywords: Any) -> None:
        if has_fields:
            print(first.format(*rest, **keywords), flush=True)
        else:
            print(first, *rest, *(f"{name}={value}" for name, value in keywords.items()), flush=True)

    call = DelayedCall(show, (template, *values), named)
    print_values(*call.operands, show=call.make, batches=())


def _with_gaps(x: Any, operands: list[Value]) -> Callable[[Sequence[Any]], Any]:
    """Move the arrays within `x` to `operands`. The result builds `x` again around their values."""
    position, x = len(operands), x.traced() if type(x) is Size else x
    if isinstance(x, DelayedCall):
        operands += x.operands
        return lambda arrays: x.make(*arrays[position : position + len(x.operands)])
    if isinstance(x, Wrapper):
        operands.append(stop_gradient(x))
        return (lambda arrays: arrays[position].item()) if x.weak else lambda arrays: arrays[position]
    if type(x) in (tuple, list):
        items = [_with_gaps(item, operands) for item in x]
        kind = type(x)
        return lambda arrays: kind(item(arrays) for item in items)
    if type(x) is dict:
        entries = {key: _with_gaps(item, operands) for key, item in x.items()}
        return lambda arrays: {key: item(arrays) for key, item in entries.items()}
    kept = x.copy() if isinstance(x, np.ndarray) else x
    return lambda arrays: kept
