"""The interpreter's operators, items and calls, where an array's length is known only at run time."""

import inspect
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.capture.extents import functions
from bibun.capture.extents.indexing import is_mask, nonzero, select, selection
from bibun.capture.extents.lengths import length_of, value_of
from bibun.capture.extents.ragged import (
    MOST_STORED,
    NeedsMemory,
    Ragged,
    Reader,
    View,
    as_operand,
    elementwise,
    example,
    made,
    reaching,
    shape_of,
    write,
)
from bibun.capture.flow.builtins import Structuring
from bibun.capture.flow.iterators import Cursor, Indexed, Items, Steps, as_integer
from bibun.capture.heap.unions import as_sum
from bibun.capture.heap.values import Symbol
from bibun.capture.interpreter.operands import ArrayMethod, Opaque
from bibun.capture.interpreter.operators import BINARY
from bibun.capture.modes import needs_eager_call
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.gathering import require
from bibun.ops.primitive import Wrapper
from bibun.ops.shaping import as_dtype
from bibun.tape.intervals import interval_of
from bibun.tape.tracing import CompileError, Traced, refuse

_FINDERS = ("nonzero", "flatnonzero", "argwhere", "where")
_FILLERS = {"zeros": 0, "empty": 0, "ones": 1}
_UNROLLED = 16
"""A builtin goes through an array of up to this many elements one by one."""


class Machine(Structuring):
    """The interpreter of `compile`."""

    def __init__(self, heap: Any) -> None:
        super().__init__(heap)
        self._found: dict[Any, tuple[Any, Ragged]] = {}

    @property
    def _allows_ragged(self) -> bool:
        return not (self.in_library or self.attempts or needs_eager_call())

    def speculate(self, attempt: Callable[[], Any]) -> Any:
        while isinstance(result := super().speculate(attempt), NeedsMemory):
            if result.array.holder is self.heap:
                result.array.stored()
            elif self.nesting:
                raise result
            else:
                break
        return result

    # The way back to an ordinary array.

    def settled(self, value: Any) -> Any:
        """A ragged array as an ordinary view, for which its lengths have to be known."""
        if type(value) is not Ragged:
            return value
        function, source, *arguments = value.rebuilt()
        if function is not operator.getitem:
            return self.call(function, (self.settled(source), *arguments))
        source = self.settled(source)
        try:
            return super().get_item(source, arguments[0])
        except CompileError:
            if not self.nesting:
                raise
        refuse("the call or operation here needs the length of an array, which varies from step to step.", "")

    def prepare(self, value: Any, *, lift: bool, for_engine: bool = False) -> Any:
        return super().prepare(
            self.settled(value) if type(value) is Ragged else value, lift=lift, for_engine=for_engine
        )

    def type_of(self, value: Any) -> type:
        return super().type_of(self.settled(value) if self.in_library else value)

    def set_attribute(self, value: Any, name: str, new: Any) -> None:
        if type(value) is Ragged:
            refuse(f"the code sets .{name} of an array whose length varies.", "Bind a new array.")
        super().set_attribute(value, name, new)

    def truth(self, value: Any) -> bool:
        return super().truth(self.settled(value))

    def contains(self, container: Any, value: Any) -> bool:
        return super().contains(self.settled(container), value)

    def get_iter(self, value: Any) -> Any:
        return Cursor(Items(self, value)) if type(value) is Ragged else super().get_iter(value)

    def rows_of(self, value: Any) -> Indexed | None:
        return Items(self, value) if type(value) is Ragged else super().rows_of(value)

    # Operators.

    def binary(self, function: Any, left: Any, right: Any) -> Any:
        if type(left) is not Ragged and type(right) is not Ragged:
            return super().binary(function, left, right)
        in_place, plain, _ = BINARY[function]
        if function is not divmod and function is not operator.imatmul and (operands := self._operands((left, right))):
            if function is operator.matmul:
                result = functions.product(self, *operands)
            elif in_place and isinstance(left, Ragged | np.ndarray | Wrapper) and not getattr(left, "is_scalar", False):
                with np.errstate(all="ignore"):
                    function(*map(example, operands))  # It raises if the result does not fit the dtype.
                write(self, operands[0], operands[1], getattr(operator, plain))
                return left
            else:
                result = elementwise(self, getattr(operator, plain), *operands)
            if result is not NotImplemented:
                return result
        result = super().binary(function, settled := self.settled(left), self.settled(right))
        return left if result is settled else result

    def unary(self, function: Any, name: str, value: Any, *more: Any) -> Any:
        if type(value) is Ragged and self._allows_ragged and name in ("__neg__", "__pos__", "__abs__", "__invert__"):
            return elementwise(self, function, value)
        return super().unary(function, name, self.settled(value), *more)

    def _operands(self, values: Sequence[Any]) -> list[Any] | None:
        try:
            return self.agreed([as_operand(self, each) for each in values]) if self._allows_ragged else None
        except (Opaque, TypeError):
            return None

    def get_attribute(self, value: Any, name: str) -> Any:
        if type(value) is Ragged and self._allows_ragged:
            if name in ("dtype", "T"):
                return value.dtype if name == "dtype" else functions.transposed(self, value)
            if name in ("shape", "size", "ndim"):
                return functions.FUNCTIONS[name](self, value)
            if callable(getattr(np.ndarray, name, None)):
                return types.MethodType(ArrayMethod(name), value)
        return super().get_attribute(self.settled(value), name)

    # Items.

    def get_item(self, container: Any, key: Any) -> Any:
        if (items := self._ragged_index(container, key)) is None:
            return super().get_item(self.settled(container), key)
        return select(self, self._array(container), items, key)

    def set_item(self, container: Any, key: Any, value: Any) -> None:
        items = self._ragged_index(container, key, type(value) is Ragged)
        if items is None or (operands := self._operands([value])) is None:
            return super().set_item(self.settled(container), key, value)
        array, (given,) = self._array(container), operands
        if (
            type(given) is Ragged
            and isinstance(view := given.contents, View)
            and view.source is array
            and view.arguments[0] is key
        ):
            return None  # The last step of `x[key] += y`, which has already written through the view.
        if len(items) == 1 and is_mask(items[0]) and Ragged not in map(type, (array, given, *items)):  # noqa: SIM102
            if len(shape_of(given)) <= array.ndim - items[0].ndim:  # Each chosen place gets the same.
                return super().set_item(container, key, value)
        is_window = type(given) is not Ragged and not any(
            is_mask(each) or np.ndim(each) if type(each) is not Ragged else True for each in items
        )
        target = (
            select(self, array, items, key)
            if is_window and type(array) is not Ragged
            else selection(self, array, items, key)[0]
        )
        return write(self, target, given) if type(target) is Ragged else super().set_item(target, ..., given)

    def _array(self, container: Any) -> Any:
        return container if type(container) is Ragged else self.heap.current(container)

    def _ragged_index(self, container: Any, key: Any, is_needed: bool = False) -> list[Any] | None:
        """The items of an index that takes or gives a ragged array. None for any other."""
        kind = type(container)
        is_array = (
            kind is Ragged or issubclass(kind, Wrapper) or (kind is np.ndarray and not self.heap.is_shared(container))
        )
        if not (
            is_array and self._allows_ragged and (kind is Ragged or (self._is_array(container) and container.shape))
        ):
            return None
        given = self.items(key) if type(key) is tuple else [key]
        parts = [
            slice(*(self.get_attribute(x, name) for name in ("start", "stop", "step"))) if type(x) is slice else x
            for x in given
        ]
        if not (kind is Ragged or is_needed or any(map(self._is_ragged_item, parts))):
            return None
        try:
            items = [self._index_item(each) for each in parts]
        except (Opaque, TypeError):
            return None
        is_plain = all(type(x) not in (bool, np.bool_) and not (is_mask(x) and not x.shape) for x in items)
        return items if is_plain else None

    def _is_ragged_item(self, item: Any) -> bool:
        if type(item) is slice:
            return self.is_structuring and (self._is_computed(item.start) or self._is_computed(item.stop))
        return type(item) is Ragged or (is_mask(item) and bool(item.shape) and self._is_computed(item))

    def _is_computed(self, value: Any) -> bool:
        """Whether it is an array whose contents only native code will know."""
        if not isinstance(value, Wrapper) or not isinstance(value := stop_gradient(value), Wrapper):
            return False
        return not (
            isinstance(value, Traced) and value.recorder is self.recording.trace and self.recording.is_known(value)
        )

    def _index_item(self, item: Any) -> Any:
        if type(item) is slice:
            start, stop = (None if each is None else self._bound(each) for each in (item.start, item.stop))
            return slice(start, stop, None if item.step is None else operator.index(self.fix(item.step)))
        if item is None or item is ... or type(item) is Ragged:
            return item
        found = as_integer(self, item) if type(item) is Symbol else as_operand(self, item)
        return stop_gradient(found) if isinstance(found, Wrapper) else found

    def _bound(self, value: Any) -> Any:
        if isinstance(value, Wrapper) and (value.shape or value.dtype.kind not in "iub"):
            raise TypeError("slice indices must be integers")
        return as_integer(self, value)

    def nonzero(self, mask: Any) -> Ragged:
        """Arrays that one mask picks from then share their length."""
        mask = stop_gradient(mask) if isinstance(mask, Wrapper) else mask
        if not isinstance(mask, Traced):
            return nonzero(self, mask)
        self._found = {key: pair for key, pair in self._found.items() if pair[0] is self.structure}
        if (key := (self.heap, mask.recorder, _origin(mask))) not in self._found:
            self._found[key] = (self.structure, nonzero(self, mask))
        return self._found[key][1]

    # Calls.

    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if args and self._allows_ragged and (result := self._call_ragged(function, args, kwargs)) is not NotImplemented:
            return result
        if type(function) is ArrayMethod and type(args[0]) is Ragged:
            return self.call(function, (self.settled(args[0]), *args[1:]), kwargs)
        return super().intercept(function, args, kwargs)

    def _call_ragged(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is len or function is sum or function is min or function is max:
            return NotImplemented if kwargs or len(args) > 1 else self._call_builtin_on_array(function, args[0])
        if type(function) is not ArrayMethod and id(function) not in _NUMPY:
            is_ufunc = (
                type(function) is np.ufunc
                and function.nout == 1
                and len(args) == function.nin
                and not function.signature
            )
            operands = is_ufunc and not kwargs and Ragged in map(type, args) and self._operands(args)
            return elementwise(self, function, *operands) if operands else NotImplemented
        name = function.__name__
        if name in _FILLERS or name == "arange":
            return (
                self._make(name, *args, **kwargs)
                if self.is_structuring and set(kwargs) <= {"dtype"}
                else NotImplemented
            )
        finds = name in _FINDERS and len(args) == 1 and self._is_computed(args[0]) and args[0].shape
        if name not in functions.FUNCTIONS or not (finds or Ragged in map(type, args)):
            return NotImplemented
        count = _ARRAY_ARGUMENTS.get(name, 1)
        try:
            rest, named = self.prepare((tuple(args[count:]), kwargs), lift=False)
            inspect.signature(functions.FUNCTIONS[name]).bind(self, *args, **named)
        except (Opaque, TypeError):
            return NotImplemented
        operands = self._operands(args[:count])
        return functions.FUNCTIONS[name](self, *operands, *rest, **named) if operands else NotImplemented

    def _call_builtin_on_array(self, function: Any, array: Any) -> Any:
        if function is len:
            return value_of(array.shape[0]) if type(array) is Ragged else NotImplemented
        is_long = (
            isinstance(array, Wrapper) and self.is_structuring and len(array.shape) == 1 and array.shape[0] > _UNROLLED
        )
        if not (is_long or (type(array) is Ragged and len(array.shape) == 1)):
            return NotImplemented
        array = self._array(array)
        if function is sum:
            start = (0 + example(array)[0]).dtype.type(0)
            total = functions.reduce(self, array, 0, False, lambda x, _, total: [total + x], [start])
            return as_sum(total, value_of(shape_of(array)[0]))
        require(value_of(shape_of(array)[0]) > 0, f"{function.__name__}() iterable argument is empty")
        beats = operator.gt if function is max else operator.lt
        return functions.reduce(
            self,
            array,
            0,
            False,
            lambda x, at, best: [where((at == 0) | beats(x, best), x, best)],
            [array.dtype.type(0)],
        )

    def _make(self, name: str, *args: Any, dtype: Any = None) -> Any:
        """`np.zeros(j)` or `np.arange(i, j)`, where the loops around it bound the length."""
        sizes = args if name == "arange" else self.items(args[0]) if type(args[0]) is tuple else args[:1]
        is_integer = [
            x.dtype.kind == "i" and not x.shape if isinstance(x, Wrapper) else type(x) in (int, Symbol) for x in sizes
        ]
        if not all(is_integer) or not any(map(self._is_computed, sizes)) or len(args) > (2 if name == "arange" else 1):
            return NotImplemented
        sizes, dtype = [as_integer(self, each) for each in sizes], self.prepare(dtype, lift=False)
        steps, own = Steps(self, (0, *sizes)[-2], sizes[-1], 1), reaching(self)
        lengths = [steps.length()] if name == "arange" else sizes
        if any(interval_of(each)[1] > MOST_STORED for each in lengths):
            return NotImplemented
        for each in lengths:
            if interval_of(each)[0] < 0:
                require(each >= 0, "negative dimensions are not allowed")
        shape = [length_of(each, MOST_STORED) for each in lengths]
        if name != "arange":
            return functions.filled(self, shape, _FILLERS[name], dtype or float)
        kind, first = np.dtype(dtype or int), (0, *sizes)[-2]
        return made(self, shape, kind, Reader(lambda index: as_dtype(own(first) + index[0], kind)))


def _origin(array: Traced) -> int:
    """Its node, seen through those that only stop gradients."""
    index, nodes = array.index, array.recorder.nodes
    while nodes[index].primitive is stop_gradient:
        index = nodes[index].operands[0]
    return index


_ARRAY_ARGUMENTS = dict.fromkeys(("matmul", "dot", "inner", "vdot", "outer", "fill", "trapezoid"), 2)
_ARRAY_ARGUMENTS |= {"where": 3, "clip": 3}
_NUMPY = {id(np.linalg.norm), *(id(getattr(np, name, np.sum)) for name in (*functions.FUNCTIONS, *_FILLERS, "arange"))}
