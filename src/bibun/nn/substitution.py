"""Calls a module with other values for its parameters and buffers, on a copy, so that it never changes itself."""

import functools
from collections import deque
from collections.abc import Mapping, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from bibun.nn.module import Module, StateError, may_hold_members
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value, Wrapper
from bibun.transforms.arguments import Derived

State = Mapping[str, Any]

_COLLECTIONS = (list, tuple, dict, deque)


def functional_call(module: Module, state: State | Sequence[State], /, *args: Any, **kwargs: Any) -> Any:
    """`module(*args, **kwargs)`, with the arrays in `state` for the parameters and buffers under those keys.

    It is differentiable in `state`, which may also be several dicts. The arguments may be given as one tuple.
    """
    if len(args) == 1 and type(args[0]) is tuple:
        args = args[0]
    members = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    twins: dict[int, Any] = {}
    keys: dict[int, str] = {}
    for part in [state] if isinstance(state, Mapping) else state:
        for key, value in part.items():
            value = _checked(module, members, key, value)
            first = twins.setdefault(id(members[key]), value)
            if not _is_same(first, value):
                raise StateError(
                    f"{keys[id(members[key])]} and {key} are one array in the module, but the state gives each its "
                    "own. Keep one key, as dict(module.named_parameters()) does."
                )
            keys[id(members[key])] = key
    parameters = frozenset([id(twins[id(each)]) for each in module.parameters() if id(each) in twins])
    return _Copier(twins, parameters).twin(module)(*args, **kwargs)


def _checked(module: Module, members: State, key: str, value: Any) -> Value:
    if key not in members:
        raise StateError(f"{type(module).__name__} has no parameter or buffer {key!r}; see its named_parameters().")
    value = array_operand(value)
    if value.shape != members[key].shape:
        raise StateError(f"{key} has shape {members[key].shape} in the module, but {value.shape} in the state.")
    return value


def _is_filled(cell: CellType) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


def _is_same(a: Value, b: Value) -> bool:
    return a is b or (not isinstance(a, Wrapper) and not isinstance(b, Wrapper) and np.array_equal(a, b))


class _Copier:
    """Copies modules, and whatever leads from one to another or to a parameter. All else is shared."""

    def __init__(self, twins: dict[int, Any], parameters: frozenset[int]) -> None:
        self.twins, self.parameters = twins, parameters

    def twin(self, value: Any) -> Any:
        if id(value) not in self.twins and (callable(value) or isinstance(value, _COLLECTIONS)):
            self.twins[id(value)] = value  # What a container or function that holds itself finds there.
            self.twins[id(value)] = self._module(value) if isinstance(value, Module) else self._holder(value)
        return self.twins.get(id(value), value)

    def _module(self, module: Module) -> Module:
        self.twins[id(module)] = copy = object.__new__(type(module))
        vars(copy).update({name: self.twin(value) for name, value in vars(module).items()})
        vars(copy)["_substitutes"] = self.parameters
        return copy

    def _holder(self, value: Any) -> Any:
        if isinstance(value, _COLLECTIONS):
            return self._container(value) if may_hold_members(value) else value
        if isinstance(value, MethodType):
            return MethodType(value.__func__, *twins) if (twins := self._changed([value.__self__])) else value
        if isinstance(value, Derived):
            make, arguments = value.__reduce__()
            return make(*twins) if (twins := self._changed(arguments)) else value
        if isinstance(value, functools.partial):
            twins = self._changed([value.func, value.args, value.keywords])
            return functools.partial(twins[0], *twins[1], **twins[2]) if twins else value
        if isinstance(value, FunctionType):
            return self._function(value) if value.__closure__ or value.__defaults__ else value
        if callable(value) and hasattr(value, "__wrapped__"):  # A compiled layer runs as its original here.
            return (self._changed([value.__wrapped__]) or [value])[0]
        return value

    def _changed(self, items: Sequence[Any]) -> list[Any] | None:
        """The twins of the items, or None if each is its own."""
        twins = [self.twin(each) for each in items]
        return twins if any(twin is not each for twin, each in zip(twins, items, strict=True)) else None

    def _container(self, value: Any) -> Any:
        twins = self._changed(list(value.values() if isinstance(value, dict) else value))
        if twins is None:
            return value
        if isinstance(value, tuple):
            return tuple.__new__(type(value), twins)
        copy = value.copy()
        for key, twin in zip(value if isinstance(value, dict) else range(len(value)), twins, strict=True):
            copy[key] = twin
        return copy

    def _function(self, function: FunctionType) -> FunctionType:
        """An attribute such as `lambda x: x * self.scale` would otherwise read the original module."""
        cells = function.__closure__ or ()
        twins = [self._changed([cell.cell_contents]) if _is_filled(cell) else None for cell in cells]
        defaults = self.twin(function.__defaults__)
        if not any(twins) and defaults is function.__defaults__:
            return function
        closure = tuple([CellType(*twin) if twin else cell for twin, cell in zip(twins, cells, strict=True)])
        copy = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        if hasattr(function, "__wrapped__"):
            vars(copy)["__wrapped__"] = self.twin(function.__wrapped__)
        return copy
