"""Operators as functions, conversions to numbers, and the builtins that add and compare."""

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np

from bibun import dialect
from bibun.autodiff.batched import Batched
from bibun.autodiff.variable import Variable
from bibun.backends.guards import MISSING
from bibun.capture.heap.unions import are_held_exactly
from bibun.capture.heap.values import NUMBERS, Symbol, is_users_variable, is_varying, stands_for_numpy
from bibun.capture.interpreter.frames import Machine
from bibun.capture.interpreter.models.registry import models
from bibun.capture.interpreter.operators import BINARY
from bibun.capture.interpreter.python_numbers import require_room
from bibun.ops.calling import call_user
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import Wrapper, type_of
from bibun.ops.shaping import as_shape, cast
from bibun.ops.sizes import Size
from bibun.tape.tracing import Traced

_MOST_SUMMED = 32

# Operators.

for _function in BINARY:
    models(_function)(lambda machine, left, right, function=_function: machine.binary(function, left, right))
for _function, _name in {operator.neg: "neg", operator.pos: "pos", operator.invert: "invert", abs: "abs"}.items():
    models(_function)(lambda machine, x, function=_function, name=_name: machine.unary(function, f"__{name}__", x))
models(operator.abs)(models[id(abs)])
models(operator.getitem)(Machine.get_item)
models(operator.setitem)(Machine.set_item)
models(operator.contains)(Machine.contains)
models(operator.is_)(Machine.is_same)
models(operator.is_not)(lambda machine, left, right: not machine.is_same(left, right))
models(operator.not_)(lambda machine, value: not machine.truth(value))
models(operator.truth, bool)(lambda machine, value=False: machine.truth(value))
models(operator.delitem)(lambda machine, owner, key: machine.call(machine.get_attribute(owner, "__delitem__"), (key,)))
models(operator.call, call_user, dialect.call)(
    lambda machine, function, /, *args, **named: machine.call(function, args, named)
)
models(slice)(lambda machine, *bounds: slice(*bounds))


@models(pow)
def _power(machine: Machine, *args: Any) -> Any:
    return machine.binary(operator.pow, *args) if len(args) == 2 else machine.pure(pow, args)


@models(len)
def _length(machine: Machine, value: Any) -> Any:
    if isinstance(value, Wrapper):
        return value.__len__()  # type: ignore[attr-defined]  # It may be a size, which `len` would refuse.
    if type(value) in (tuple, list, dict):
        return machine.length(value)
    if machine.special(value, "__len__") is MISSING:
        raise TypeError(f"object of type {machine.type_of(value).__name__!r} has no len()")
    return machine.unary(len, "__len__", value)


# Numbers.


def as_python_number(value: Any, dtype: Any) -> Any:
    """A traced array of one element as the Python number that it will be, which needs no cut."""
    if value.size != 1:
        raise TypeError("only arrays of one element can be converted to Python scalars")
    number = cast(as_shape(value, ()), dtype=np.dtype(dtype))
    if isinstance(number, Traced):
        number.weak = number.scalar = True
    return number


def item_of(machine: Machine, array: Any) -> Any:
    value = stop_gradient(array)
    if not isinstance(value, Traced) or value.size != 1 or value.dtype == np.uint64:
        return machine.natively(type(array).item, (array,))
    return _from_array(machine, value, {"f": float, "c": complex, "b": bool}.get(value.dtype.kind, int))


def _from_array(machine: Machine, array: Any, kind: type) -> Any:
    number = as_python_number(array, kind)
    if array.dtype == np.int64 and not array.weak and not machine.heap.can_cut():
        require_room(number)
    return number


@models(operator.index)
def _index(machine: Machine, value: Any) -> Any:
    return value if type(value) is int else machine.unary(operator.index, "__index__", value)


models(range)(lambda machine, *bounds: range(*(machine.fix(_index(machine, each)) for each in bounds)))


@models(float)
def _float(machine: Machine, *args: Any) -> Any:
    value = 0.0 if not args else args[0].traced() if type(args[0]) is Size else machine.heap.current(args[0])
    if not isinstance(value, Wrapper):
        return _convert(machine, float, args)
    value = value.concretize() if is_users_variable(value) else value  # type: ignore[attr-defined]
    if isinstance(value, Traced) and (value.level < 0 or value.eager_type() is not Variable):
        return as_python_number(value, float)
    return machine.natively(dialect.replacement(float), (value,))


@models(complex)
def _complex(machine: Machine, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(machine.heap.current(x), Wrapper) or is_varying(x) for x in (*args, *kwargs.values())):
        return _convert(machine, complex, args, kwargs)
    given, named = machine.prepare((list(args), kwargs), lift=True)
    given = [x.concretize() if is_users_variable(x) else x for x in given]
    result = machine.natively(dialect.replacement(complex), given, named)
    return as_python_number(result, complex) if stands_for_numpy(result) else result


@models(int)
def _int(machine: Machine, *args: Any, **kwargs: Any) -> Any:
    value = machine.heap.current(args[0]) if args else 0
    if isinstance(value, Wrapper) and isinstance(plain := stop_gradient(value), Traced | Batched):
        if plain.dtype.kind not in "bi" and _may_cut(machine, plain):  # Python's integers have no largest value.
            return machine.unknown(int, (plain,))
        if plain.dtype.kind in "bi":
            return _from_array(machine, plain, int)
        return as_python_number(dialect.replacement(math.trunc)(plain), int)  # type: ignore[misc]
    return _convert(machine, int, args, kwargs)


def _may_cut(machine: Machine, value: Any) -> bool:
    return isinstance(value, Traced) and machine.heap.can_cut()


def _convert(machine: Machine, kind: type, args: tuple, kwargs: dict[str, Any] | None = None) -> Any:
    if len(args) == 1 and type(args[0]) not in NUMBERS and not isinstance(args[0], np.ndarray | Wrapper):
        return machine.unary(kind, f"__{kind.__name__}__", args[0])
    return machine.pure(kind, args, kwargs or {})


@models(round)
def _round(machine: Machine, number: Any, ndigits: Any = None) -> Any:
    if isinstance(number, Wrapper) and (ndigits is None or number.weak):
        if ndigits is None and not _may_cut(machine, plain := stop_gradient(number)):
            return _int(machine, np.rint(plain) if plain.dtype.kind == "f" else plain)
        return machine.pure(round, (stop_gradient(number), ndigits))
    return machine.unary(round, "__round__", number, *[ndigits] * (ndigits is not None))


@models(sum)
def _sum(machine: Machine, iterable: Any, /, start: Any = 0) -> Any:
    items = machine.iterate(iterable)
    numbers = []
    for item in itertools.chain([start], items):
        numbers.append(item)
        if type(item) not in NUMBERS:
            return functools.reduce(functools.partial(machine.binary, operator.add), itertools.chain(numbers, items))
    # Python may add floats more exactly than one by one.
    return machine.pure(_sum_of, numbers) if len(numbers) < _MOST_SUMMED else _sum_of(*map(machine.fix, numbers))


def _sum_of(start: Any, *numbers: Any) -> Any:
    return sum(numbers, start)


def _extremum(function: Any, beats: Any) -> None:
    @models(function)
    def model(machine: Machine, *args: Any, key: Any = None, **options: Any) -> Any:
        items = list(machine.iterate(args[0])) if len(args) == 1 else args
        if not items:
            return function(items, **options)
        if key is None and 1 < len(items) < _MOST_SUMMED and all(type(each) in NUMBERS for each in items):
            return machine.pure(function, items)
        are_scalars = all(type(x) in NUMBERS or (isinstance(x, Wrapper) and not x.shape) for x in items)
        if key is None and are_scalars and not _must_choose(machine, items):
            return machine.extremum(function, machine.prepare(items, lift=True))
        best, *others = [(each if key is None else machine.call(key, (each,)), each) for each in items]
        for other in others:
            best = other if machine.truth(machine.binary(beats, other[0], best[0])) else best
        return best[1]


def _must_choose(machine: Machine, items: Any) -> bool:
    """Whether to cut and pick one, because code could tell that from a selection: by its type, or by its graph."""
    if not machine.heap.can_cut() or machine.in_bibun or any(isinstance(x, Wrapper) and x.level > 0 for x in items):
        return False
    kinds = {type_of(x.value if type(x) is Symbol else x) for x in items}
    return (
        any(map(is_users_variable, items))
        or not are_held_exactly(kinds)
        or any(isinstance(x, Wrapper) and not x.is_scalar for x in items)
    )


_extremum(min, operator.lt)
_extremum(max, operator.gt)
models(any)(lambda machine, items: any(map(machine.truth, machine.iterate(items))))
models(all)(lambda machine, items: all(map(machine.truth, machine.iterate(items))))


@models(sorted)
def _sorted(machine: Machine, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    keyed = [(each if key is None else machine.call(key, (each,)), each) for each in list(machine.iterate(iterable))]
    # A sort asks only whether one key is less than another.
    order: Any = functools.cmp_to_key(lambda a, b: -machine.truth(machine.binary(operator.lt, a, b)))
    return [each for _, each in sorted(keyed, key=lambda pair: order(pair[0]), reverse=machine.truth(reverse))]
