"""Builtins and other functions in C that call their arguments' methods, written again in the interpreter's terms."""

import abc
import contextvars
import copy
import functools
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from bibun import dialect
from bibun.autodiff.variable import Variable
from bibun.backends.guards import MISSING
from bibun.capture.bytecode import NULL
from bibun.capture.frames import Frame, Machine, is_expression
from bibun.capture.heap import Effect
from bibun.capture.operators import BINARY
from bibun.capture.origins import is_in_engine
from bibun.capture.values import ATOMS, Symbol, is_constant, is_users_variable
from bibun.ops.calling import call_user
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import Wrapper
from bibun.ops.shaping import as_shape, cast
from bibun.tape.tracing import Traced

Model = Callable[..., Any]
MODELS: dict[int, Model] = {}
"""By the callee's id. Each takes the interpreter, and then the callee's arguments."""

_NUMBERS = ATOMS | {Symbol}
_MOST_SUMMED = 32


def models(*callees: Any) -> Callable[[Model], Model]:
    def register(model: Model) -> Model:
        MODELS.update(dict.fromkeys(map(id, callees), model))
        return model

    return register


# Operators.

for _function in BINARY:
    models(_function)(lambda machine, left, right, function=_function: machine.binary(function, left, right))
for _function, _name in {operator.neg: "neg", operator.pos: "pos", operator.invert: "invert", abs: "abs"}.items():
    models(_function)(lambda machine, x, function=_function, name=_name: machine.unary(function, f"__{name}__", x))
models(operator.abs)(MODELS[id(abs)])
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
models(range)(lambda machine, *bounds: range(*(machine.fix(_index(machine, each)) for each in bounds)))


@models(pow)
def _power(machine: Machine, *args: Any) -> Any:
    return machine.binary(operator.pow, *args) if len(args) == 2 else machine.pure(pow, args)


@models(len)
def _length(machine: Machine, value: Any) -> Any:
    if isinstance(value, Wrapper):
        return len(value)  # type: ignore[arg-type]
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
    number.weak = number.scalar = True
    return number


def item_of(machine: Machine, array: Any) -> Any:
    value = stop_gradient(array)
    if not isinstance(value, Traced) or value.size != 1 or value.dtype == np.uint64:
        return machine.natively(type(array).item, (array,))
    return as_python_number(value, {"f": float, "b": bool}.get(value.dtype.kind, int))


@models(operator.index)
def _index(machine: Machine, value: Any) -> Any:
    return value if type(value) is int else machine.unary(operator.index, "__index__", value)


@models(float)
def _float(machine: Machine, *args: Any) -> Any:
    value = machine.heap.current(args[0]) if args else 0.0
    if not isinstance(value, Wrapper):
        return _convert(machine, float, args)
    value = value.concretize() if is_users_variable(value) else value  # type: ignore[attr-defined]
    if isinstance(value, Traced) and (value.level < 0 or value.eager_type() is not Variable):
        return as_python_number(value, float)
    return machine.natively(dialect.replacement(float), (value,))


@models(int)
def _int(machine: Machine, *args: Any, **kwargs: Any) -> Any:
    value = machine.heap.current(args[0]) if args else 0
    if isinstance(value, Wrapper) and isinstance(plain := stop_gradient(value), Traced):
        # Python's `int` raises for a float that is not finite, and has no largest value.
        is_exact = plain.dtype.kind in "bi" or not machine.heap.can_cut()
        return as_python_number(plain, int) if is_exact else machine.unknown(int, (plain,))
    return _convert(machine, int, args, kwargs)


def _convert(machine: Machine, kind: type, args: tuple, kwargs: dict[str, Any] | None = None) -> Any:
    if len(args) == 1 and type(args[0]) not in _NUMBERS and not isinstance(args[0], np.ndarray | Wrapper):
        return machine.unary(kind, f"__{kind.__name__}__", args[0])
    return machine.pure(kind, args, kwargs or {})


@models(round)
def _round(machine: Machine, number: Any, ndigits: Any = None) -> Any:
    if isinstance(number, Wrapper) and (ndigits is None or number.weak):
        return machine.pure(round, (stop_gradient(number), ndigits))
    return machine.unary(round, "__round__", number, *[ndigits] * (ndigits is not None))


@models(sum)
def _sum(machine: Machine, iterable: Any, /, start: Any = 0) -> Any:
    items = machine.iterate(iterable)
    numbers = []
    for item in itertools.chain([start], items):
        numbers.append(item)
        if type(item) not in _NUMBERS:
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
        if key is None and 1 < len(items) < _MOST_SUMMED and all(type(each) in _NUMBERS for each in items):
            return machine.pure(function, items)
        are_scalars = all(type(x) in _NUMBERS or (isinstance(x, Wrapper) and not x.shape) for x in items)
        if key is None and are_scalars and not _must_choose(machine, items):
            numbers = machine.prepare(items, lift=True)
            result = dialect.replacement(function)(numbers)  # type: ignore[misc]
            is_python = all(type(each) is float or (isinstance(each, Traced) and each.weak) for each in numbers)
            return as_python_number(result, result.dtype) if is_python and isinstance(result, Traced) else result
        best, *others = [(each if key is None else machine.call(key, (each,)), each) for each in items]
        for other in others:
            best = other if machine.truth(machine.binary(beats, other[0], best[0])) else best
        return best[1]


def _must_choose(machine: Machine, items: Any) -> bool:
    """Whether to cut and pick one, because code could tell that from a selection: by its type, or by its graph."""
    if not machine.heap.can_cut() or machine.in_bibun or any(isinstance(x, Wrapper) and x.level > 0 for x in items):
        return False
    kinds = {float if (kind := machine.type_of(x)) is np.float64 else kind for x in items}
    return len(kinds) > 1 or any(map(is_users_variable, items))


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


# Iterators.


@models(iter)
def _iter(machine: Machine, value: Any, *sentinel: Any) -> Any:
    return machine.unknown(iter, (value, *sentinel)) if sentinel else machine.get_iter(value)


@models(next)
def _next(machine: Machine, iterator: Any, *default: Any) -> Any:
    try:
        return machine.next(iterator)
    except StopIteration:
        if not default:
            raise
    return default[0]


@models(reversed)
def _reversed(machine: Machine, value: Any) -> Any:
    if (method := machine.special(value, "__reversed__")) is not MISSING:
        return machine.call(method, ())
    return (machine.get_item(value, at) for at in reversed(range(machine.fix(_length(machine, value)))))


def _structural(function: Any, roles: str) -> None:
    """Declare a function that looks at no item. Its arguments' roles, of which the last repeats, are: an Iterable, a
    Function, a Predicate, a Number or any Value.
    """

    @models(function)
    def model(machine: Machine, *args: Any, **kwargs: Any) -> Any:
        def convert(role: str, value: Any) -> Any:
            if role == "p":
                return lambda item: machine.truth(item if value is None else machine.call(value, (item,)))
            if role == "f":
                return lambda *items: machine.call(value, items)
            return {"i": machine.iterate, "n": machine.fix}.get(role, lambda value: value)(value)

        named = {name: convert("v" if name in ("fillvalue", "initial") else "n", x) for name, x in kwargs.items()}
        return function(*map(convert, itertools.chain(roles, itertools.repeat(roles[-1])), args), **named)


_ROLES: dict[Any, str] = {
    **dict.fromkeys((zip, itertools.chain, itertools.product, itertools.zip_longest, itertools.pairwise), "i"),
    **dict.fromkeys((enumerate, itertools.islice, itertools.combinations, itertools.permutations, itertools.tee), "in"),
    itertools.combinations_with_replacement: "in",
    **dict.fromkeys((filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile), "pi"),
    map: "fi",
    functools.reduce: "fiv",
    itertools.cycle: "i",
    itertools.repeat: "vn",
    itertools.count: "n",
}
for _function, _roles in _ROLES.items():
    _structural(_function, _roles)


@models(vars(itertools.chain)["from_iterable"])
def _chain(machine: Machine, kind: type, iterables: Any) -> Any:
    return itertools.chain.from_iterable(map(machine.iterate, machine.iterate(iterables)))


@models(itertools.starmap)
def _starmap(machine: Machine, function: Any, iterable: Any) -> Any:
    return (machine.call_unpacking(function, each, NULL) for each in machine.iterate(iterable))


@models(itertools.compress)
def _compress(machine: Machine, data: Any, selectors: Any) -> Any:
    return itertools.compress(machine.iterate(data), map(machine.truth, machine.iterate(selectors)))


@models(itertools.accumulate)
def _accumulate(machine: Machine, iterable: Any, func: Any = None, **options: Any) -> Any:
    return itertools.accumulate(
        machine.iterate(iterable), lambda *pair: machine.call(func or operator.add, pair), **options
    )


# Objects and their classes.

models(getattr)(lambda machine, value, name, default=MISSING: _get_attribute(machine, value, name, default))
models(hasattr)(lambda machine, value, name: _get_attribute(machine, value, name, NULL) is not NULL)
models(setattr)(lambda machine, value, name, new: machine.set_attribute(value, machine.fix(name), new))
models(delattr)(lambda machine, value, name: machine.set_attribute(value, machine.fix(name), MISSING))
models(object.__getattribute__)(lambda machine, value, name: machine.get_plainly(value, machine.fix(name)))
models(object.__setattr__)(lambda machine, value, name, new: machine.set_plainly(value, machine.fix(name), new))
models(object.__delattr__)(lambda machine, value, name: machine.set_plainly(value, machine.fix(name), MISSING))
models(object.__init__)(lambda machine, *args, **kwargs: None)
models(object.__eq__)(lambda machine, value, other: machine.is_same(value, other) or NotImplemented)
models(*(vars(object)[f"__{name}__"] for name in ("lt", "le", "gt", "ge")))(
    lambda machine, value, other: NotImplemented
)
models(callable)(lambda machine, value: callable(value))
models(np.errstate.__exit__)(lambda machine, state, *error: state.__exit__(*error))
models(types.CellType)(lambda machine, *contents: types.CellType(*contents))
models(types.MethodType)(lambda machine, function, owner: types.MethodType(function, owner))
models(issubclass)(lambda machine, kind, kinds: issubclass(kind, machine.prepare(kinds, lift=False, for_engine=True)))
models(tuple.__new__)(lambda machine, kind, items=(): tuple.__new__(kind, machine.iterate(items)))
models(frozenset.__new__)(
    lambda machine, kind, items=(): frozenset.__new__(kind, map(machine.key, machine.iterate(items)))
)
models(types.SimpleNamespace.__init__)(
    lambda machine, owner, *args, **named: vars(owner).update(*map(machine.pairs, args), **named)
)
models(weakref.ref.__call__)(lambda machine, reference: machine.heap.query(weakref.ref.__call__, reference))
models(sys.getrecursionlimit)(lambda machine: sys.getrecursionlimit())
models(globals)(lambda machine: machine.heap.pin(machine.frames[-1].globals))


def _get_attribute(machine: Machine, value: Any, name: Any, default: Any) -> Any:
    try:
        return machine.get_attribute(value, machine.fix(name))
    except AttributeError:
        if default is MISSING:
            raise
    return default


@models(types.FunctionType)
def _new_function(
    machine: Machine, code: Any, namespace: Any, name: Any = None, defaults: Any = None, cells: Any = None
) -> Any:
    tuples = (None if each is None else tuple(machine.items(each)) for each in (defaults, cells))
    return types.FunctionType(code, machine.heap.pin(namespace), machine.fix(name), *tuples)


@models(object.__ne__)
def _not_equal(machine: Machine, value: Any, other: Any) -> Any:
    equal = machine.call(machine.special(value, "__eq__"), (other,))
    return equal if equal is NotImplemented else not machine.truth(equal)


@models(vars(dict)["fromkeys"])
def _from_keys(machine: Machine, kind: type, keys: Any, value: Any = None) -> Any:
    return machine.call(kind, (dict.fromkeys(map(machine.key, machine.iterate(keys)), value),))


@models(functools.partial.__new__)
def _partial(machine: Machine, kind: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = functools.partial.__new__(kind, print)
    made.__setstate__((function, args, kwargs, None))  # The constructor would look inside another partial.
    return made


@models(functools.partial.__call__)
def _call_partial(machine: Machine, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, named = (machine.get_plainly(partial, name) for name in ("func", "args", "keywords"))
    return machine.call(function, (*machine.items(first), *args), machine.entries(named) | kwargs)


@models(operator.itemgetter.__call__, operator.attrgetter.__call__)
def _call_getter(machine: Machine, getter: Any, value: Any) -> Any:
    keys = machine.items(machine.heap.query(_arguments_of, getter))
    if type(getter) is operator.itemgetter:
        found = [machine.get_item(value, key) for key in keys]
    else:
        found = [functools.reduce(machine.get_attribute, machine.fix(key).split("."), value) for key in keys]
    return tuple(found) if len(found) > 1 else found[0]


@models(operator.methodcaller)
def _method_caller(machine: Machine, name: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operator.methodcaller(machine.fix(name), *args, **kwargs)


@models(operator.methodcaller.__call__)
def _call_method_caller(machine: Machine, caller: Any, value: Any) -> Any:
    name, args, kwargs = machine.items(machine.heap.query(_parts_of_caller, caller))
    return machine.call_unpacking(machine.get_attribute(value, machine.fix(name)), args, kwargs)


def _parts_of_caller(caller: Any) -> tuple[Any, ...]:
    make, args = caller.__reduce__()
    return (args[0], args[1:], {}) if make is operator.methodcaller else (make.args[0], args, make.keywords)


def _arguments_of(getter: Any) -> tuple[Any, ...]:
    return getter.__reduce__()[1]


def _setting(variable: Any, _: None) -> Any:
    return variable.get(MISSING)


@models(contextvars.ContextVar.get)
def _get_setting(machine: Machine, variable: Any, *default: Any) -> Any:
    """The engine's settings are those of the trace itself. Any other is state."""
    if is_in_engine(machine.frames[-1].globals):
        return variable.get(*default)
    if (value := machine.heap.get(_setting, variable, None)) is not MISSING:
        return value
    return default[0] if default else machine.heap.pin(contextvars.Context().run(variable.get))


@models(contextvars.ContextVar.set)
def _set_setting(machine: Machine, variable: Any, value: Any) -> Any:
    if is_in_engine(machine.frames[-1].globals):
        return variable.set(value)
    if not machine.frames[-1].discards_result():  # Only the real call can make a token.
        return machine.unknown(contextvars.ContextVar.set, (variable, value))
    return machine.heap.set(_setting, variable, None, Effect(contextvars.ContextVar.set, (variable, value)))


@models(contextvars.ContextVar.reset)
def _reset_setting(machine: Machine, variable: Any, token: Any) -> Any:
    if is_in_engine(machine.frames[-1].globals):
        return variable.reset(token)
    return machine.unknown(contextvars.ContextVar.reset, (variable, token))


@models(copy.copy)
def _shallow_copy(machine: Machine, value: Any) -> Any:
    if type(value) in (list, dict, set):
        return machine.call(type(value), (value,))
    return (
        machine.natively(copy.copy, (value,))
        if isinstance(value, Wrapper) and value.level
        else machine.unknown(copy.copy, (value,))
    )


@models(type)
def _type(machine: Machine, *args: Any) -> Any:
    return machine.type_of(args[0]) if len(args) == 1 else machine.unknown(type, args)


@models(isinstance)
def _is_instance(machine: Machine, value: Any, kinds: Any) -> bool:
    kinds = machine.prepare(kinds, lift=False, for_engine=True)
    for kind in kinds if type(kinds) is tuple else [kinds]:
        meta, actual = type(kind), machine.type_of(value)
        if meta.__module__ not in ("builtins", "types", "abc") and "__instancecheck__" in vars(meta):
            found = machine.truth(machine.unknown(isinstance, (value, kind)))
        else:
            found = issubclass(actual, kind)
            if not found and meta is abc.ABCMeta and not machine.in_library:  # It may yet be registered.
                found = machine.heap.query(issubclass, machine.heap.pin(actual), machine.heap.pin(kind))
        if found:
            return True
    return False


@models(np.isscalar)
def _is_scalar(machine: Machine, value: Any) -> bool:
    if isinstance(value, Wrapper) and not is_users_variable(value):
        return value.is_scalar
    return np.isscalar(value.value if type(value) is Symbol else value)


@models(id)
def _identity(machine: Machine, value: Any) -> Any:
    """A library only tells objects apart with it. Users' code may also keep it, or look it up."""
    if not machine.in_library and not is_constant(value) and (type(value) is Symbol or machine.heap.is_shared(value)):
        return machine.heap.query(id, value)
    machine.heap.tell_apart(value, lasting=True)
    return id(value)


@models(hash, object.__hash__)
def _hash(machine: Machine, value: Any) -> Any:
    return machine.heap.query(hash, value) if machine.heap.is_shared(value) else hash(machine.key(value))


@models(super)
def _super(machine: Machine, *args: Any) -> Any:
    if not args:
        frame = machine.frames[-1]
        frame.load_deref(frame.decoded.names.index("__class__"))
        (frame.load_deref if frame.decoded.names[0] in frame.code.co_cellvars else frame.load_fast)(0)
        args = frame.stack.pop(-2), frame.stack.pop()
    return super(*args)


@models(locals)
def _locals(machine: Machine) -> dict[str, Any]:
    frame, found = machine.frames[-1], {}
    for index, name in enumerate(frame.decoded.names):
        try:
            (frame.load_deref if name in frame.code.co_cellvars + frame.code.co_freevars else frame.load_fast)(index)
        except NameError:
            continue
        found[name] = frame.stack.pop()
    return found


@models(vars)
def _vars(machine: Machine, *args: Any) -> Any:
    if not args:
        return _locals(machine)
    if (found := _get_attribute(machine, args[0], "__dict__", NULL)) is NULL:
        raise TypeError("vars() argument must have __dict__ attribute")
    return found


@models(eval)
def _evaluate(machine: Machine, code: Any, namespace: Any = None, names: Any = None) -> Any:
    if namespace is None:
        namespace, names = machine.call(globals, ()), _locals(machine) if names is None else names
    if type(code := machine.fix(code)) is str:
        code = compile(code.lstrip(" \t"), "<string>", "eval")
    if type(code) is not types.CodeType or code.co_name != "<module>" or not is_expression(code):
        return machine.unknown(eval, (code, namespace, names))
    if not machine.heap.is_shared(namespace):
        machine.private_globals[id(namespace)] = namespace
    frame = Frame(machine, code, namespace, is_library=False)
    frame.namespace = {} if names is None or names is namespace else dict(machine.pairs(names))
    return frame.run()


@models(exec)
def _execute(machine: Machine, code: Any, *scopes: Any) -> Any:
    return machine.unknown(exec, (code, *(scopes or (machine.call(globals, ()), _locals(machine)))))
