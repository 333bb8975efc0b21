"""SciPy's `eigh`. Its LAPACK driver is not NumPy's, and gives the vectors other signs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg

from bibun.backends.cpu import lapack
from bibun.backends.cpu.libraries import LIBRARY_CALLS
from bibun.lowering.memory import allocate
from bibun.ops import factorings
from bibun.ops.complex_parts import adjoint, conj
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.primitive import ArrayType, Value
from bibun.ops.shaping import as_dtype, spread_to
from bibun.scipy.linalg.arguments import square
from bibun.scipy.linalg.factored import hermitian
from bibun.scipy.rows import refuse_options, stands_for


class Evr(factorings.Eigh):
    """By the driver `evr`. With a `subset`, only that many of the first values and vectors are set, and the rules for
    derivatives do not hold."""

    name = "eigh_evr"

    def evaluate(self, a: Value, lower: bool, subset: Any = None) -> tuple[Value, ...]:
        values, vectors = np.zeros(a.shape[:-1], a.real.dtype), np.zeros_like(a)
        for index in np.ndindex(a.shape[:-2]):
            some, columns = scipy.linalg.eigh(a[index], lower=lower, subset_by_index=subset, check_finite=False)
            values[index][: len(some)], vectors[index][:, : len(some)] = some, columns
        return values, vectors

    def abstract_eval(self, a: ArrayType, lower: bool, subset: Any = None) -> tuple[ArrayType, ...]:
        return super().abstract_eval(a, lower)


def _evr_arguments(n: int, _: int, a: Any, values: Any, vectors: Any, lower: bool, subset: Any = None) -> list[Any]:
    def scratch(size: int, dtype: type) -> Any:
        return allocate((size,), np.dtype(dtype))

    first, last = subset or (0, n - 1)
    wanted = ["V", "I" if subset else "A", "L" if lower else "U", n, a, n, 0.0, 1.0, first + 1, last + 1, 0.0]
    results = [scratch(1, np.intc), values, vectors, n, scratch(2 * n, np.intc)]
    return [*wanted, *results, scratch(70 * n + 4200, float), 70 * n + 4200, scratch(10 * n, np.intc), 10 * n]


def _call_evr(node: Any, operands: Sequence[Any], block: Any) -> Any:
    """In single precision SciPy calls another routine, whose signs may differ."""
    return lapack.call_lapack(node, operands, block) if operands[0].view.dtype == float else None


evr = Evr()
lapack.ROUTINES[evr] = lapack.Routine(
    "dsyevr", _evr_arguments, "Eigenvalues did not converge", lambda a, *results: results, np.dtype(float), True
)
LIBRARY_CALLS[evr] = _call_evr


def _with_signs_of_subset(vectors: Value, a: Value, lower: bool, subset: tuple[int, int]) -> Value:
    """A derivative needs all the vectors, but LAPACK finds a subset in another way, with signs of its own."""
    scipys = evr(stop_gradient(a), lower=lower, subset=subset)[1][..., : vectors.shape[-1]]
    overlaps = np.sum(conj(scipys) * stop_gradient(vectors), -2, keepdims=True).real
    return where(overlaps < 0, -vectors, vectors)


def _inverse_factor(b: Value) -> Value:
    identity = spread_to(np.eye(b.shape[-1], dtype=b.dtype), b.shape)
    return factorings.solve_triangular(np.linalg.cholesky(b), identity, lower=True)


@stands_for(scipy.linalg.eigh)
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: Any = None,
) -> Any:
    refuse_options("linalg.eigh", type=type != 1, subset_by_value=subset_by_value is not None)
    a, lower = square(a, check_finite), bool(lower)
    first, last = (0, a.shape[-1] - 1) if subset_by_index is None else map(int, subset_by_index)
    if subset_by_index is not None and not 0 <= first <= last < a.shape[-1]:
        raise ValueError(f"subset_by_index must lie in [0, {a.shape[-1] - 1}], in order, but is {subset_by_index}.")
    if b is not None:  # Reduce it to the standard problem.
        b = square(b, check_finite)
        inverse = _inverse_factor(as_dtype(b if lower else adjoint(b), np.result_type(a.dtype, b.dtype)))
        a = inverse @ hermitian(a, lower) @ adjoint(inverse)
    by_evr = b is None and driver in (None, "evr") and not eigvals_only
    values, vectors = (x[..., first : last + 1] for x in (evr if by_evr else factorings.eigh)(a, lower=lower))
    if eigvals_only:
        return values
    if values.shape[-1] < a.shape[-1]:
        vectors = _with_signs_of_subset(vectors, a, lower, (first, last))
    return values, vectors if b is None else adjoint(inverse) @ vectors


@stands_for(scipy.linalg.eigvalsh)
def eigvalsh(a: Any, b: Any = None, **options: Any) -> Value:
    return eigh(a, b, eigvals_only=True, **options)
