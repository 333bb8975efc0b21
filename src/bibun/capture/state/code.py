"""What a function's bytecode names, and whose code it is."""

import dis
import enum
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from bibun.tape.tape import Site

_ENGINE = "ops tape autodiff control transforms trees lowering backends eager capture compilation profiling".split()  # noqa
_ENGINE += ["codegen", "custom", "dialect"]
# Their code keeps no state of the user's, and is far too large to read. Any other package counts as the user's own.
_FOREIGN = {
    *("numpy", "scipy", "pandas", "polars", "xarray", "h5py", "sklearn", "matplotlib", "PIL", "sympy", "numba"),
    *("torch", "jax", "cupy", "mpi4py", "llvmlite", "lmfit", "IPython", "ipykernel", "pytest", "_pytest"),
    *("hypothesis", "tqdm", "rich", "typer", "click"),
}
_STANDARD_FOLDER = os.path.dirname(functools.__file__)
_REFLECTION = {"vars", "dir", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "eval", "exec"}
_REFLECTION |= {"asdict", "astuple", "replace", "deepcopy"}
_ITERATING = ("GET_ITER", "LIST_EXTEND")
_ITERATORS = {"keys", "values", "items", "iter", "list", "tuple", "map", "zip"}
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
# From Python 3.13 one instruction can load two locals, of which the second would be a computed name.
_CONSTANT_NAME = re.compile(r"LOAD_(?!\w+_LOAD_)\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_CONST )?(PRE)?CALL ")
# These instructions keep flags in the low bits of their argument.
_FLAG_BITS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(sys.version_info >= (3, 12)), "LOAD_SUPER_ATTR": 2}
_FLAG_BITS["IMPORT_NAME"] = 2 if sys.version_info >= (3, 15) else 0
# Later Pythons have more ways to load a constant.
_OPERATIONS = ["LOAD_CONST" if name in ("LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT") else name for name in dis.opname]
_NAMING = frozenset(dis.hasname)


class Author(enum.Enum):
    USER = enum.auto()
    ENGINE = enum.auto()
    """bibun's array types, transforms and compiler."""
    LIBRARY = enum.auto()
    """The rest of bibun, such as layers and optimizers: ordinary code, except that nobody rebinds its functions."""
    STANDARD = enum.auto()
    FOREIGN = enum.auto()


@functools.cache
def author_of(module: Any) -> Author:
    """Who wrote the module of this name."""
    package, _, rest = str(module).partition(".")
    if package == "bibun":
        return Author.ENGINE if rest.partition(".")[0] in _ENGINE else Author.LIBRARY
    if package in sys.stdlib_module_names:
        # A user's script may share its name with a standard module.
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return Author.USER if file.endswith(".py") and not file.startswith(_STANDARD_FOLDER) else Author.STANDARD
    return Author.FOREIGN if package in _FOREIGN else Author.USER


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]
    reflects: bool
    """It may read attributes that it does not name."""
    iterates: bool
    compares_identity: bool
    """It may ask whether two arrays are the same one."""


@functools.lru_cache(maxsize=2048)
def names_in(code: CodeType) -> Names:
    """What the code, and the functions defined inside it, name."""
    variables: set[str] = set()
    attributes: set[str] = set()
    imports: set[str] = set()
    reflects = iterates = compares = False
    for each in _nested(code):
        instructions = list(_instructions(each))
        for position, (operation, name) in enumerate(instructions):
            if name is None:
                reflects |= operation == "MATCH_CLASS"
                iterates |= operation in _ITERATING
                compares |= operation == "IS_OP" and instructions[position - 1][0] != "LOAD_CONST"
            elif operation == "IMPORT_NAME":
                imports.add(name)
            elif operation.endswith(("_GLOBAL", "_NAME")):
                variables.add(name)
                if name in _BY_NAME:
                    following = "".join(f"{later} " for later, _ in instructions[position + 1 : position + 9])
                    reflects |= not _CONSTANT_NAME.match(following)
                    attributes.update(text for text in each.co_consts if isinstance(text, str))
            elif operation != "STORE_ATTR" or each.co_name != "__init__":  # A constructor fills a new object.
                attributes.add(name)
    reflects |= not _REFLECTION.isdisjoint(variables | attributes)
    if "type" in variables or "replace" in variables | attributes:
        attributes.add("__class__")  # It can reach the constructor of any object.
    iterates |= not _ITERATORS.isdisjoint(variables | attributes)
    attributes.discard("__init__")
    return Names(frozenset(variables), frozenset(attributes), frozenset(imports), reflects, iterates, compares)


@functools.lru_cache(maxsize=512)
def names_in_methods(kind: Any) -> frozenset[str]:
    """The attributes that a class's own methods name."""
    members = [getattr(member, "fget", member) for member in vars(kind).values()]
    return frozenset().union(*(names_in(each.__code__).attributes for each in members if type(each) is FunctionType))


def site_of(names: Iterable[str], codes: Iterable[CodeType]) -> Site | None:
    """The line that most likely changed something called by one of `names`, of which the first is likeliest."""
    everything = [(each, step) for code in codes for each in _nested(code) for step in dis.get_instructions(each)]
    for name in names:
        uses = [(code, step) for code, step in everything if step.argval == name and code.co_name != "__init__"]
        for code, step in sorted(uses, key=lambda use: not use[1].opname.startswith(("STORE", "DELETE"))):
            if step.positions and step.positions.lineno:
                return Site(code.co_filename, step.positions.lineno)
    return Site(everything[0][0].co_filename, everything[0][0].co_firstlineno) if everything else None


def _nested(code: CodeType) -> list[CodeType]:
    found = [code]
    for each in found:
        found += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    return found


def _instructions(code: CodeType) -> Iterator[tuple[str, str | None]]:
    """Each operation and the name that it uses. `dis` gives the same, but would take longer than the trace."""
    raw, high = code.co_code, 0
    for opcode, low in zip(raw[::2], raw[1::2], strict=True):
        if opcode == dis.EXTENDED_ARG:
            high = (high | low) << 8
        elif opcode:
            operation = _OPERATIONS[opcode]
            yield operation, code.co_names[(high | low) >> _FLAG_BITS.get(operation, 0)] if opcode in _NAMING else None
            high = 0
