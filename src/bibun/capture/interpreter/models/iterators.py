"""The builtins and `itertools` that make or advance iterators."""

import functools
import itertools
import operator
from typing import Any

from bibun.backends.guards import MISSING
from bibun.capture.interpreter.bytecode import NULL
from bibun.capture.interpreter.frames import Machine
from bibun.capture.interpreter.models.registry import models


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
    return (machine.get_item(value, at) for at in reversed(range(machine.fix(machine.call(len, (value,))))))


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
