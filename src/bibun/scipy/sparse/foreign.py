"""SciPy's own sparse matrices as operands, and the choice between them and `SparseArray`."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

from bibun.capture.origins import native
from bibun.dialect.table import ROWS, wrappers_in
from bibun.ops.levels import innermost
from bibun.ops.recording import running_trace
from bibun.ops.registry import unsupported
from bibun.scipy.rows import stands_for
from bibun.scipy.sparse.matrices import SparseArray, adopted, is_sparse
from bibun.tape.tracing import cutting_observer

FORMATS = ("csr", "csc", "coo", "dia", "bsr", "lil", "dok")


def is_beyond_scipy(*values: Any) -> bool:
    """Whether a matrix made from these must be a `SparseArray`.

    Outside transforms SciPy's own serves wherever it can, if only at a cut, so that a compiled function returns and
    stores the types that it would eagerly. A compiled transform is spared those cuts.
    """
    return _holds_ours(values) or _cannot_be_plain(_arrays_in(values))


def _holds_ours(values: Any) -> bool:
    return any(isinstance(x, SparseArray) or (_is_nested(x) and _holds_ours(x)) for x in values)


def _is_nested(x: Any) -> bool:
    """Whether it is a list that may hold matrices, rather than numbers."""
    return isinstance(x, list | tuple) and len(x) > 0 and not isinstance(x[0], int | float)


def _arrays_in(values: Any) -> list[Any]:
    return [_arrays_in(x) if _is_nested(x) else x for x in values if not is_sparse(x)]


@native
def _cannot_be_plain(values: list[Any]) -> bool:
    found = wrappers_in(values)
    if running_trace() is None:
        return bool(found)
    return innermost() > 0 or cutting_observer(found) is None


def _method_row(name: str) -> Callable[..., Any]:
    def implementation(matrix: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_product = name in ("__matmul__", "__rmatmul__", "dot") or (
            name in ("__mul__", "__rmul__") and isinstance(matrix, scipy.sparse.spmatrix)
        )
        # A product with a dense array is one too, so its type does not tell who computed it.
        gives_dense = is_product and len(args) == 1 and _is_dense_wrapper(args[0]) and len(matrix.shape) == 2
        if not gives_dense and not is_beyond_scipy(*args):
            return NotImplemented
        return getattr(adopted(matrix), name.replace("__i", "__"))(*args, **kwargs)

    return implementation


@native
def _is_dense_wrapper(x: Any) -> bool:
    return bool(wrappers_in([x])) and bool(getattr(x, "shape", True))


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
