"""Attributes, types, identity and the callables that are written in C."""

import abc
import copy
import functools
import operator
import sys
import types
import weakref
from typing import Any

import numpy as np

from bibun.backends.guards import MISSING
from bibun.capture.forms import class_without_transforms
from bibun.capture.heap.values import Symbol, is_constant, is_users_variable
from bibun.capture.interpreter.bytecode import NULL
from bibun.capture.interpreter.following import recursion_limit
from bibun.capture.interpreter.frames import Machine
from bibun.capture.interpreter.models.registry import models
from bibun.dialect.table import StandIn
from bibun.ops.primitive import Wrapper

models(getattr)(lambda machine, value, name, default=MISSING: attribute_or(machine, value, name, default))
models(hasattr)(lambda machine, value, name: attribute_or(machine, value, name, NULL) is not NULL)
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
models(sys.getrecursionlimit)(lambda machine: recursion_limit())


def attribute_or(machine: Machine, value: Any, name: Any, default: Any) -> Any:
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
            if not found and issubclass(actual, StandIn) and not machine.in_bibun:
                found = issubclass(machine.call(actual.library_class, (value,)), kind)
            if not found and issubclass(actual, Wrapper) and isinstance(value, Wrapper | np.ndarray):
                actual = actual if machine.in_library else class_without_transforms(machine.heap.current(value))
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
    return id(value)


@models(hash, object.__hash__)
def _hash(machine: Machine, value: Any) -> Any:
    return machine.heap.query(hash, value) if machine.heap.is_shared(value) else hash(machine.key(value))
