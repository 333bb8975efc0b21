"""Whose code a function is, which decides whether capture follows it, runs it natively or cuts at it."""

import enum
import functools
import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Origin(enum.Enum):
    ENGINE = enum.auto()
    """bibun's array types and compiler. It keeps no state of the user's, so it runs natively."""
    LIBRARY = enum.auto()
    """The rest of bibun, and Python's own building blocks: followed, and taken not to be patched."""
    USER = enum.auto()
    FOREIGN = enum.auto()
    """An installed package. One cut at the call is cheaper than one at each of its own calls into C."""


_ENGINE = {
    "ops",
    "tape",
    "autodiff",
    "control",
    "custom",
    "dialect",
    "lowering",
    "codegen",
    "backends",
    "eager",
    "capture",
}
_BUILDING_BLOCKS = {
    "abc",
    "collections",
    "contextlib",
    "dataclasses",
    "enum",
    "functools",
    "numbers",
    "types",
    "typing",
}
_FOR_REAL_ARRAYS = {"data", "viz", "profiling"}
_STANDARD_FOLDER = os.path.dirname(functools.__file__)

_DECLARED: dict[Any, Origin] = {}
"""The functions that do not go by their module."""
FILTERS: set[Any] = set()


class Transparent:
    """A callable that does what its `__wrapped__` does, so that capture can follow that instead."""

    __slots__ = ()


def native(function: Function) -> Function:
    """Declare that a function reads nothing but its arguments, and calls users' code only through `call_user`."""
    _DECLARED[function] = Origin.ENGINE
    return function


def as_users_code(function: Function) -> Function:
    """Have one of bibun's functions followed as a user's is, with native loops and branches and varying lengths."""
    _DECLARED[function] = Origin.USER
    return function


def container_filter(function: Function) -> Function:
    """Declare a test of whether a container is worth going through, for which True is never wrong.

    Of a container that is long or growing, a guard then checks only the answer, rather than every item.
    """
    FILTERS.add(function)
    return function


def origin_of_function(function: FunctionType) -> Origin:
    return _DECLARED.get(function) or origin_of(function.__globals__)


def is_in_engine(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module in one of the engine's packages, even one that is followed."""
    package, part, *_ = f"{namespace.get('__name__')}.".split(".")
    return package == "bibun" and part in _ENGINE


def origin_of_class(kind: type) -> Origin:
    name = kind.__module__
    module = sys.modules.get(name) if type(name) is str else None
    return Origin.USER if module is None else origin_of(vars(module))


def origin_of(namespace: Mapping[str, Any]) -> Origin:
    """Of the module that has these globals."""
    return _origin(str(namespace.get("__name__")), namespace.get("__file__"))


@functools.lru_cache(maxsize=4096)
def _origin(name: str, file: str | None) -> Origin:
    package, _, rest = name.partition(".")
    if package == "bibun" and rest.partition(".")[0] in _FOR_REAL_ARRAYS:
        return Origin.FOREIGN
    if package == "bibun":
        # The random stream is state like any other.
        return Origin.ENGINE if rest.partition(".")[0] in _ENGINE and rest != "ops.random" else Origin.LIBRARY
    if file is not None and name != "__main__" and _is_installed(package, file):
        return Origin.USER if _uses_bibun(name) else Origin.FOREIGN
    if package in sys.stdlib_module_names and (file is None or file.startswith(_STANDARD_FOLDER)):
        return Origin.LIBRARY if package in _BUILDING_BLOCKS else Origin.FOREIGN
    return Origin.USER


def _is_installed(package: str, file: str) -> bool:
    """`pip --target` may put a package in any folder, but leaves a record of its files there."""
    if "site-packages" in file or "dist-packages" in file:
        return True
    path = Path(os.path.splitext(file)[0])
    return any(each.name == package and package in _packages_in(each.parent) for each in (path, *path.parents))


@functools.cache
def _packages_in(folder: Path) -> frozenset[str]:
    records = (each.read_text("utf-8", "replace") for each in folder.glob("*.dist-info/RECORD"))
    return frozenset(re.split("[/.]", line, maxsplit=1)[0] for record in records for line in record.splitlines())


def _uses_bibun(name: str) -> bool:
    members = list(vars(sys.modules[name]).values()) if name in sys.modules else []
    homes = [each.__name__ for each in members if type(each) is ModuleType]
    homes += [each.__module__ for each in members if type(each) in (type, FunctionType)]
    return any(str(home).partition(".")[0] == "bibun" for home in homes)


@functools.cache
def is_pure_python(package: str) -> bool:
    """Whether an installed package has no extension module, so that following it is likely to reach NumPy alone."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    files = [str(getattr(module, "__dict__", {}).get("__file__")) for module in modules]
    return package not in (*sys.stdlib_module_names, "bibun") and not any(
        each.endswith(tuple(EXTENSION_SUFFIXES)) for each in files
    )
