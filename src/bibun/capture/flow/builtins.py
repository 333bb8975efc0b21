"""The builtins that make or consume a loop's items, in a form that a native loop can use."""

import functools
import inspect
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.capture.flow.frames import Fold, UsersFrame
from bibun.capture.flow.iterators import Cursor, Product, Reversed, RunTimeRange, Steps, Zipped, as_integer, indexed
from bibun.capture.flow.loops import Looping
from bibun.capture.heap.values import Symbol
from bibun.capture.interpreter.generators import Generator
from bibun.capture.interpreter.models.registry import Models
from bibun.capture.interpreter.operands import NO_KEYWORDS
from bibun.dialect import call_for_examples
from bibun.ops.gathering import require
from bibun.ops.primitive import Wrapper
from bibun.ops.sizes import Size

_models = Models()
"""One that returns NotImplemented has done nothing, and leaves the call to the usual model."""


class Structuring(Looping):
    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (model := _models.get(id(function))) is not None and self.is_structuring:
            result = model(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return super().intercept(function, args, kwargs)

    def unknown(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] = NO_KEYWORDS) -> Any:
        """An iterator that was made before a cut cannot be made again by a real call, as any other is."""
        if self.heap.can_cut() and self.recording.has_run():
            args = [each.real() if type(each) is Cursor else each for each in args]
        return call_for_examples(super().unknown, function, args, kwargs)


# Iterators.


@_models(range)
def _range(machine: Structuring, *bounds: Any, **others: Any) -> Any:
    kinds = [type(x.value if type(x) is Symbol else x) for x in bounds]
    are_integers = all(
        not x.shape and x.dtype.kind in "iu" if isinstance(x, Wrapper) else issubclass(kind, int | np.integer | Size)
        for x, kind in zip(bounds, kinds, strict=True)
    )
    varies = any(isinstance(x, Wrapper | Size) or (type(x) is Symbol and machine.may_lift(x)) for x in bounds)
    if others or not (are_integers and varies and 0 < len(bounds) < 4):
        return NotImplemented
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if isinstance(step, Wrapper):
        require(step != 0, "range() arg 3 must not be zero")
    elif not (step := operator.index(machine.fix(step))):
        return NotImplemented
    machine.structure.is_native = True
    return RunTimeRange(machine, start, stop, step)


def _all_indexed(machine: Structuring, iterables: Sequence[Any]) -> list[Any] | None:
    """An iterator is handed over, so it comes only after the others have passed."""
    others = [each for each in iterables if type(each) is not Cursor or machine.heap.is_shared(each)]
    if not iterables or None in (indexed(machine, each) for each in others):
        return None
    machine.structure.is_native |= len(others) < len(iterables)
    return [indexed(machine, each) for each in iterables]


@_models(zip)
def _zip(machine: Structuring, *iterables: Any, strict: Any = False) -> Any:
    if (strict is not False and Cursor in map(type, iterables)) or (parts := _all_indexed(machine, iterables)) is None:
        return NotImplemented
    lengths = [part.length() for part in parts] if strict is not False else [0]
    is_even = all(isinstance(each, int) and each == lengths[0] for each in lengths)
    return Cursor(Zipped(machine, parts), zip) if is_even else NotImplemented


@_models(enumerate)
def _enumerate(machine: Structuring, iterable: Any, start: Any = 0) -> Any:
    if (parts := _all_indexed(machine, [iterable])) is None:
        return NotImplemented
    return Cursor(Zipped(machine, [Steps(machine, as_integer(machine, start), None, 1), *parts]), enumerate)


@_models(reversed)
def _reversed(machine: Structuring, sequence: Any) -> Any:
    if type(sequence) is Cursor or (whole := indexed(machine, sequence)) is None:
        return NotImplemented
    return Cursor(Reversed(machine, whole), reversed)


@_models(itertools.count)
def _count(machine: Structuring, start: Any = 0, step: Any = 1) -> Any:
    are_integers = type(start) is type(step) is int
    return Cursor(Steps(machine, start, None, step), itertools.count) if are_integers else NotImplemented


@_models(itertools.product)
def _product(machine: Structuring, *iterables: Any, repeat: Any = 1) -> Any:
    if type(repeat) is not int or not iterables or any(type(each) is not range for each in iterables):
        return NotImplemented
    parts = [Steps(machine, each.start, each.stop, each.step) for each in iterables * repeat]
    return Cursor(Product(machine, parts), itertools.product)


@_models(np.ndindex)
def _every_index(machine: Structuring, *shape: Any) -> Any:
    lengths = machine.items(shape[0]) if len(shape) == 1 and type(shape[0]) is tuple else shape
    return _product(machine, *(range(machine.fix(each)) for each in lengths))


# Generator expressions.


def _fold(machine: Structuring, generator: Any, start: Any, fold: Fold) -> Any:
    """Run a new generator to its end in one go. Its loop could not be native if it stopped at each item."""
    frame = generator._frame if type(generator) is Generator and not machine.heap.is_shared(generator) else None
    if type(frame) is not UsersFrame or frame.is_finished or not frame.code.co_flags & inspect.CO_GENERATOR:
        return NotImplemented
    yields = [
        at for at, (name, _) in enumerate(frame.decoded.instructions) if name in ("yield_value", "send", "send_and_end")
    ]
    if frame.code.co_name != "<genexpr>" or frame.position != yields[0] + 1:
        return NotImplemented
    frame.fold = fold
    frame.locals.append(start)
    frame.stack.append(None)
    try:
        return frame.run()
    except StopIteration as stop:
        raise RuntimeError("generator raised StopIteration") from stop
    finally:
        machine.structure.is_native |= fold.until is not None
        generator._heap, frame.is_finished = None, fold.until is None  # Eagerly it may have items left.


@_models(sum)
def _sum(machine: Structuring, iterable: Any, /, start: Any = 0) -> Any:
    return _fold(machine, iterable, start, Fold(functools.partial(machine.binary, operator.add)))


@_models(any)
def _any(machine: Structuring, iterable: Any) -> Any:
    return _fold(machine, iterable, False, Fold(lambda _, item: machine.condition(item), until=True))


@_models(all)
def _all(machine: Structuring, iterable: Any) -> Any:
    return _fold(machine, iterable, True, Fold(lambda _, item: machine.condition(item), until=False))
