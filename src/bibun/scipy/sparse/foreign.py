"""SciPy's own sparse matrices as operands, and the choice between them and `SparseArray`."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

from bibun.dialect.table import ROWS
from bibun.ops.registry import unsupported
from bibun.scipy.rows import is_ours, stands_for
from bibun.scipy.sparse.matrices import SparseArray, adopted, is_sparse

FORMATS = ("csr", "csc", "coo", "dia", "bsr", "lil", "dok")


def is_beyond_scipy(*values: Any) -> bool:
    """Whether a matrix made from these is to be a `SparseArray`."""
    return _holds_ours(values) or is_ours(_arrays_in(values))


def _holds_ours(values: Any) -> bool:
    return any(isinstance(x, SparseArray) or (_is_nested(x) and _holds_ours(x)) for x in values)


def _is_nested(x: Any) -> bool:
    """Whether it is a list that may hold matrices, rather than numbers."""
    return isinstance(x, list | tuple) and len(x) > 0 and not isinstance(x[0], int | float)


def _arrays_in(values: Any) -> list[Any]:
    return [_arrays_in(x) if _is_nested(x) else x for x in values if not is_sparse(x)]


def _method_row(name: str) -> Callable[..., Any]:
    def implementation(matrix: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_beyond_scipy(*args):
            return NotImplemented
        result = getattr(own := adopted(matrix), name.replace("__i", "__"))(*args, **kwargs)
        return matrix if result is own else result

    return implementation


_OPERATORS = [f"__{side}{name}__" for name in ("add", "sub", "mul", "matmul") for side in ("", "r")]
_METHODS = [
    "__iadd__",
    "__isub__",
    "__truediv__",
    "dot",
    "multiply",
    "transpose",
    "diagonal",
    "tocsr",
    "tocsc",
    "__neg__",
    "copy",
]
_KINDS = [getattr(scipy.sparse, f"{format}_{kind}") for format in FORMATS for kind in ("array", "matrix")]
for _name in (*_OPERATORS, *_METHODS):
    for _callee in {getattr(kind, _name) for kind in _KINDS}:
        stands_for(_callee, followed=True)(_method_row(_name))


def _property_row(name: str) -> Callable[[Any], Any]:
    """SciPy's getters would be cuts under `compile`."""
    return (lambda matrix: matrix.transpose()) if name == "T" else lambda matrix: getattr(matrix, f"_{name}")


for _name in ("T", "shape", "format"):
    for _callee in {getattr(kind, _name).fget for kind in _KINDS}:
        stands_for(_callee, followed=True)(_property_row(_name))


def _call_with_scipys(name: str, callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def converted(x: Any) -> Any:
        if isinstance(x, SparseArray) and not x.can_be_scipys():
            raise unsupported(f"{name} for a sparse matrix that holds its arrays")
        return x.to_scipy() if isinstance(x, SparseArray) else x

    if not any(isinstance(x, SparseArray) for x in (*args, *kwargs.values())):
        return NotImplemented
    return callee(*map(converted, args), **{key: converted(x) for key, x in kwargs.items()})


def convert_for_the_rest() -> None:
    """SciPy's other functions would not take a `SparseArray` for a matrix at all, and so fail in ways of their own."""
    for module in (scipy.sparse, scipy.sparse.linalg, scipy.sparse.csgraph):
        for name in module.__all__:
            if type(callee := getattr(module, name)) is FunctionType and id(callee) not in ROWS:
                stands_for(callee, followed=True)(
                    functools.partial(_call_with_scipys, f"{module.__name__}.{name}", callee)
                )
