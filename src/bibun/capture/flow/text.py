"""Messages in a native loop or branch. They are formatted at run time, when they are printed or raised."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

from bibun.capture.heap.unions import UNIONS, restored, tag_of
from bibun.capture.heap.values import IMMUTABLE_TYPE, Surrogate, is_users_variable
from bibun.capture.interpreter.frames import Machine
from bibun.capture.interpreter.operands import Opaque
from bibun.dialect.table import wrappers_in
from bibun.ops.printing import DelayedCall, fail, print_values
from bibun.tape.tracing import refuse


class Text(DelayedCall, Surrogate):
    """A string that is made of traced values."""

    STANDS_FOR = str

    def __add__(self, other: Any) -> "Text":
        return Text(str.__add__, (self, other), {})

    def __radd__(self, other: Any) -> "Text":
        return Text(str.__add__, (other, self), {})

    def _refuse(self, *_: Any) -> NoReturn:
        refuse("the code reads a string that is made of computed values.", "")

    __bool__ = __len__ = __eq__ = __ne__ = __hash__ = __iter__ = __contains__ = __str__ = __repr__ = _refuse


def delayed(
    machine: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any], kind: type[DelayedCall] = DelayedCall
) -> DelayedCall:
    given, named = _prepared(machine, (tuple(args), kwargs))
    is_a_number = function is format and len(given) == 2 and given[1]
    if not is_a_number and any(map(is_users_variable, wrappers_in([*given, *named.values()]))):
        refuse("the code writes a Variable as text.", "")
    return kind(function, given, named)


def print_at_run_time(machine: Machine, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    call = delayed(machine, print, args, kwargs)
    print_values(*call.operands, show=call.make, batches=())


def raise_at_run_time(machine: Machine, error: BaseException) -> None:
    if error.__cause__ is not None:
        refuse("the code raises an exception that has a cause.", "")
    call = delayed(machine, functools.partial(_raise, type(error)), [error.args, vars(error)], {})
    fail(*call.operands, show=call.make, batches=())


def _raise(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> NoReturn:
    """Its class's own `__init__` has run, in the trace."""
    base = next(each for each in kind.__mro__ if each.__flags__ & IMMUTABLE_TYPE)
    base.__init__(error := base.__new__(kind, *args), *args)
    vars(error).update(attributes)
    raise error


def _prepared(machine: Machine, value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_prepared(machine, each) for each in machine.items(value))
    if type(value) is dict:
        return {key: _prepared(machine, each) for key, each in machine.entries(value).items()}
    try:
        found = value if type(value) is Text else machine.prepare(value, lift=True)
    except Opaque:
        found = refuse(f"the code writes a {type(value).__name__} as text.", "")
    if isinstance(found, tuple | list | dict):
        refuse(f"the code writes a {type(value).__name__} as text.", "")
    is_union = id(found) in UNIONS and not is_users_variable(found)
    return DelayedCall(restored, (tag_of(found), found), {}) if is_union else found
