"""Modules that hold others. The members are ordinary attributes, named by position or key as in PyTorch."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from bibun.autodiff.variable import Parameter
from bibun.nn.module import Module
from bibun.ops.calling import call_user


class _Container(Module):
    def __len__(self) -> int:
        return len(self._items())

    def _shown(self) -> Iterable[tuple[str, Any]]:
        return self._items().items()

    def _items(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if callable(value)}

    def _put(self, name: str, member: Any) -> None:
        self.add_module(name, member)

    def _at(self, index: int) -> str:
        names = list(self._items())
        if not -len(names) <= operator.index(index) < len(names):
            raise IndexError(f"index {index} is out of range for a {type(self).__name__} of {len(names)}.")
        return names[index]


class _OfParameters(_Container):
    def _shown(self) -> Iterable[tuple[str, Any]]:
        return ()

    def _items(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Parameter) or id(x) in self._substitutes}

    def _put(self, name: str, member: Any) -> None:
        self.register_parameter(name, member if isinstance(member, Parameter) else Parameter(member))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {parameter.shape}" for name, parameter in self._items().items())


class ModuleList(_Container):
    """A list of modules. A plain list works too."""

    def __init__(self, modules: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def append(self, module: Any) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Any]) -> Self:
        # A slice keeps its members' names, so the next free number may be past its length.
        start = max([len(self), *(int(name) + 1 for name in self._items() if name.isdecimal())])
        for position, module in enumerate(list(modules), start):
            if module is None:
                raise TypeError(f"{type(self).__name__} cannot hold None; use nn.Identity() for an empty place.")
            self._put(str(position), module)
        return self

    def insert(self, index: int, module: Any) -> Self:
        modules = list(self)
        modules.insert(index, module)
        return self._renumber(modules)

    def pop(self, index: int = -1) -> Any:
        module = self[index]
        del self[index]
        return module

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items().values())

    def __getitem__(self, index: int | slice) -> Any:
        return self._plain(list(self)[index]) if isinstance(index, slice) else vars(self)[self._at(index)]

    def __setitem__(self, index: int, module: Any) -> None:
        self._put(self._at(index), module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def __iadd__(self, modules: Iterable[Any]) -> Self:
        return self.extend(modules)

    def _plain(self, members: list[Any]) -> "ModuleList":
        """A list of this kind. A user's subclass may have any constructor."""
        return (ParameterList if isinstance(self, ParameterList) else ModuleList)(members)

    def _renumber(self, modules: list[Any]) -> Self:
        checked = self._plain(modules)
        for name in self._items():
            delattr(self, name)
        return self.extend(checked)


class Sequential(ModuleList):
    """Calls modules, or plain functions, one after another. Given one dict, it names them by its keys."""

    def __init__(self, *modules: Any) -> None:
        if modules and isinstance(modules[0], list | tuple):
            raise TypeError("Sequential takes each layer as an argument; write Sequential(*layers).")
        named = modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else None
        super().__init__(modules if named is None else ())
        for name, module in (named or {}).items():
            self.add_module(name, module)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._items().items())[index]))
        return super().__getitem__(index)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = call_user(module, input)
        return input


class ModuleDict(_Container):
    """A dict of modules, which are its attributes too. A plain dict works as well."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update({} if modules is None else modules)

    def update(self, modules: Any) -> None:
        for name, module in dict(modules).items():
            self._put(name, module)

    def pop(self, key: str) -> Any:
        module = self[key]
        delattr(self, key)
        return module

    def keys(self) -> Iterable[str]:
        return self._items().keys()

    def values(self) -> Iterable[Any]:
        return self._items().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._items().items()

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __getitem__(self, key: str) -> Any:
        return self._items()[key]

    def __setitem__(self, key: str, module: Any) -> None:
        self._put(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)


class ParameterList(_OfParameters, ModuleList):
    """A list of parameters. An array that is put in it becomes one. A plain list of Parameters works too."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__(values)


class ParameterDict(_OfParameters, ModuleDict):
    """A dict of parameters. An array that is put in it becomes one."""

    def __init__(self, parameters: Any = None) -> None:
        super().__init__(parameters)
