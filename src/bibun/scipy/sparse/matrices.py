"""The class that stands for SciPy's sparse arrays and matrices. `compile` interprets it, but not `entries`."""

import operator
from typing import Any, NamedTuple, cast

import numpy as np
import scipy.sparse

from bibun.capture.origins import native
from bibun.dialect.promotion import is_data
from bibun.dialect.table import StandIn, wrappers_in
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand, resolved
from bibun.ops.primitive import Value
from bibun.ops.recording import running_trace
from bibun.ops.registry import unsupported
from bibun.scipy.sparse import compressed, entries
from bibun.scipy.sparse.compressed import Compressed
from bibun.scipy.sparse.dense import Matrix
from bibun.scipy.sparse.entries import Entries
from bibun.tape.tracing import cutting_observer

_TRANSPOSED = {"csr": "csc", "csc": "csr"}
_SCIPYS = (scipy.sparse.sparray, scipy.sparse.spmatrix)


def is_sparse(x: Any) -> bool:
    return isinstance(x, (SparseArray, *_SCIPYS))


def adopted(x: Any) -> "SparseArray":
    """One of SciPy's matrices, or a dense one, in this form. Its values are shared, not copied."""
    if isinstance(x, SparseArray):
        return x
    if not is_sparse(x):
        return SparseArray(entries.from_dense(x), "coo", False)
    if len(x.shape) != 2:
        raise unsupported(f"sparse arrays of {len(x.shape)} axes")
    is_matrix = isinstance(x, scipy.sparse.spmatrix)
    if x.format in _TRANSPOSED:
        found: Compressed | Entries = compressed.compressed(x.data, x.indices, x.indptr, x.shape, x.format == "csr")
    elif x.format == "dia":
        found = entries.from_diagonals(x.data, x.offsets, x.shape)
    else:
        stored = x if x.format == "coo" else x.tocoo()
        found = entries.from_triplets(stored.data, stored.coords[0], stored.coords[1], x.shape)
    return SparseArray(found, x.format, is_matrix, is_stored=x.format in ("csr", "csc", "coo"))


def _stored_property(name: str, formats: tuple[str, ...], read: Any) -> property:
    def getter(self: "SparseArray") -> Any:
        if self.format not in formats:
            raise unsupported(f"the .{name} of a sparse matrix in the {self.format} format")
        return read(self._shown(with_zeros=True), self.format == "csr")

    return property(getter)


def _comparison(name: str) -> Any:
    return lambda self, other: getattr(operator, name)(self._scipys("comparisons"), other)


class _Storage(NamedTuple):
    held: Compressed | Entries
    is_stored: bool
    """The entries are those that SciPy would hold, in its order."""
    drops_zeros: bool
    """SciPy would hold no zeros, as after a sum. They go when the entries are read, if they have no derivative."""
    extra_zeros: Value = 0
    """How many have stayed then."""
    shows_zeros: bool | None = None
    """Whether the user has seen the entries with those or without, if at all."""


class SparseArray(StandIn):
    """A sparse array or matrix whose values may be bibun's arrays. It is a list of entries, unless it was given
    as CSR or CSC.

    It has SciPy's arithmetic, slicing and conversions. `to_scipy` gives SciPy's own, where no derivative would be lost.
    """

    __array_ufunc__ = None
    """So that dense arrays leave their operators to this class."""
    ndim = 2

    def __init__(
        self,
        held: Compressed | Entries,
        format: str,
        is_matrix: bool,
        *,
        is_stored: bool = False,
        drops_zeros: bool = False,
    ) -> None:
        self.format, self.is_matrix = format, is_matrix
        self._take(_Storage(held, is_stored, drops_zeros))

    def _take(self, storage: _Storage) -> None:
        """Have entries of its own, which the matrices that shared the old ones do not get."""
        self._cell, self._is_transposed = [storage], False

    def sharing(self, is_matrix: bool, *, transposed: bool = False) -> "SparseArray":
        """Another matrix that a write to `data` reaches, even if the entries have yet to be merged for that."""
        other = SparseArray(
            self.held, _TRANSPOSED.get(self.format, self.format) if transposed else self.format, is_matrix
        )
        other._cell, other._is_transposed = self._cell, self._is_transposed != transposed
        return other

    def _turned(self, storage: _Storage) -> _Storage:
        return storage._replace(held=compressed.transposed(storage.held)) if self._is_transposed else storage

    @property
    def _storage(self) -> _Storage:
        return self._turned(self._cell[0])

    def _tidy(self, **changes: Any) -> None:
        """Hold the same matrix in another way, as do all that share it."""
        self._cell[0] = self._turned(self._storage._replace(**changes))

    def _change(self, **changes: Any) -> None:
        self._take(self._storage._replace(**changes))

    def library_class(self) -> type:
        return getattr(scipy.sparse, self.format + ("_matrix" if self.is_matrix else "_array"))

    def __repr__(self) -> str:
        return f"<{self.format} sparse {'matrix' if self.is_matrix else 'array'} of {self.dtype}, shape {self.shape}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(
            scipy.sparse.csr_matrix if self.is_matrix else scipy.sparse.csr_array, name
        ):
            raise AttributeError(f"a sparse array has no attribute {name!r}")
        if name in ("resize", "prune"):
            raise unsupported(f"scipy.sparse's {name} inside a transform or a compiled function")
        return getattr(self._scipys(f"scipy.sparse's {name}"), name)

    def _with(self, values: Value) -> "SparseArray":
        other = self.sharing(self.is_matrix)
        other._change(held=entries.with_values(self.held, values))
        return other

    def _compressed(self, found: Entries, *, drops_zeros: bool = True) -> "SparseArray":
        return SparseArray(found, "csc" if self.format == "csc" else "csr", self.is_matrix, drops_zeros=drops_zeros)

    # What it holds.

    @property
    def held(self) -> Compressed | Entries:
        return self._storage.held

    @property
    def drops_zeros(self) -> bool:
        return self._cell[0].drops_zeros

    @property
    def shape(self) -> tuple[int, int]:
        return self.held.shape

    @property
    def dtype(self) -> np.dtype:
        return self.held.values.dtype

    @property
    def entries(self) -> Entries:
        return compressed.listed(self.held)

    def _merge(self) -> None:
        self._tidy(held=entries.canonical(self.entries, self.format != "csc"), is_stored=True)

    def stored(self) -> Entries:
        if not self._storage.is_stored:
            self._merge()
        if self.drops_zeros and self.can_be_scipys():
            self._tidy(held=entries.without_zeros(self.entries), drops_zeros=False, extra_zeros=0)
        elif self.drops_zeros:
            self._tidy(drops_zeros=False, extra_zeros=entries.count_zeros(self.held.values))
        return self.entries

    def _shown(self, with_zeros: bool) -> Entries:
        """Either view is right alone, but code such as `a.data[: a.nnz]` would mix them."""
        stored, storage = self.stored(), self._cell[0]
        if storage.shows_zeros is None:
            self._tidy(shows_zeros=with_zeros)
        elif storage.shows_zeros != with_zeros:
            _require_no_zeros(storage.extra_zeros)
        return stored

    def _set_data(self, values: Any) -> None:
        self._change(held=entries.with_values(self.stored(), values))

    @property
    def nnz(self) -> Any:
        if self.format not in ("csr", "csc", "coo", "dia"):
            raise unsupported(f"the .nnz of a sparse matrix in the {self.format} format")
        return len(self._shown(with_zeros=False).values) - self._storage.extra_zeros

    size = nnz

    data = _stored_property("data", ("csr", "csc", "coo"), lambda a, by_rows: a.values).setter(_set_data)
    row = _stored_property("row", ("coo",), lambda a, by_rows: _read_only(a.rows))
    col = _stored_property("col", ("coo",), lambda a, by_rows: _read_only(a.columns))
    coords = _stored_property("coords", ("coo",), lambda a, by_rows: (_read_only(a.rows), _read_only(a.columns)))
    indices = _stored_property(
        "indices", ("csr", "csc"), lambda a, by_rows: _read_only(a.columns if by_rows else a.rows)
    )
    indptr = _stored_property(
        "indptr",
        ("csr", "csc"),
        lambda a, by_rows: _read_only(entries.pointers_of(a.rows if by_rows else a.columns, a.shape[not by_rows])),
    )

    def sum_duplicates(self) -> None:
        self._change(is_stored=False)

    sort_indices = sum_duplicates

    def eliminate_zeros(self) -> None:
        self._change(drops_zeros=True, shows_zeros=False)

    # Conversions.

    def asformat(self, format: str | None, copy: bool = False) -> "SparseArray":
        if format in (None, self.format):
            return self.copy() if copy else self
        if format not in ("csr", "csc", "coo", "dia", "bsr", "lil", "dok"):
            raise ValueError(f"Format {format} is unknown.")
        converted = self.copy()
        converted.format = format
        converted._change(
            is_stored=self._storage.is_stored and format == "coo", drops_zeros=self.drops_zeros or self.format == "dia"
        )
        return converted

    def tocsr(self, copy: bool = False) -> "SparseArray":
        return self.asformat("csr", copy)

    def tocsc(self, copy: bool = False) -> "SparseArray":
        return self.asformat("csc", copy)

    def tocoo(self, copy: bool = False) -> "SparseArray":
        return self.asformat("coo", copy)

    def tolil(self, copy: bool = False) -> "SparseArray":
        return self.asformat("lil", copy)

    def copy(self) -> "SparseArray":
        return self._with(self.held.values.copy())

    def astype(self, dtype: Any, casting: str = "unsafe", copy: bool = True) -> "SparseArray":
        held = self.held if np.dtype(dtype).kind in "fc" else self.stored()
        if not np.can_cast(self.dtype, dtype, cast(Any, casting)):
            raise TypeError(f"cannot cast a sparse matrix from {self.dtype} to {dtype} by the rule {casting!r}.")
        return self._with(held.values.astype(dtype, copy=copy))

    def toarray(self, order: str | None = None) -> Value:
        return entries.dense(entries.transposed(self.entries)).T if order == "F" else entries.dense(self.entries)

    def todense(self, order: str | None = None) -> Value:
        if self.is_matrix:
            return self._scipys("todense, whose result is an np.matrix, in place of toarray").todense(order)
        return self.toarray(order)

    def can_be_scipys(self) -> bool:
        return can_be_plain(self.held)

    def to_scipy(self) -> Any:
        values, rows, columns = (np.asarray(x) for x in self.entries[:3])
        if max(self.shape) < 2**31:  # SciPy's solvers take no wider indices.
            rows, columns = rows.astype(np.int32), columns.astype(np.int32)
        kind = scipy.sparse.coo_matrix if self.is_matrix else scipy.sparse.coo_array
        # A plain call of the class would come back here under `compile`.
        matrix = type.__call__(kind, (values, (rows, columns)), self.shape, copy=self.drops_zeros)
        if self.drops_zeros:
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
        return matrix.asformat(self.format)

    def restored(self) -> Any:
        return self if wrappers_in(self.held) else self.to_scipy()

    def resume(self, restored: Any) -> None:
        if restored is not self:
            self._take(adopted(restored)._storage)

    def _scipys(self, use: str) -> Any:
        """SciPy's own, for a use that this class lacks."""
        if not self.can_be_scipys():
            raise unsupported(f"{use} for a sparse matrix that holds its arrays")
        return self.to_scipy()

    def transpose(self, axes: Any = None, copy: bool = False) -> "SparseArray":
        if axes not in (None, (1, 0)):
            raise ValueError("a sparse matrix's axes can only be swapped.")
        return (self.copy() if copy else self).sharing(self.is_matrix, transposed=True)

    T = property(transpose)

    def conjugate(self, copy: bool = True) -> "SparseArray":
        return self._with(np.conjugate(self.held.values))

    conj = conjugate

    # Parts and sums.

    def diagonal(self, k: int = 0) -> Value:
        return entries.diagonal(self.entries, k)

    def trace(self, offset: int = 0) -> Value:
        return self.diagonal(offset).sum()

    def sum(self, axis: int | None = None) -> Value:
        if self.is_matrix and axis is not None and self.can_be_scipys():
            return self.to_scipy().sum(axis)  # It is an np.matrix.
        sums = entries.total(self.entries, axis)
        return Matrix(np.expand_dims(sums, axis)) if self.is_matrix and axis is not None else sums

    def mean(self, axis: int | None = None) -> Value:
        return self.sum(axis) / (self.shape[0] * self.shape[1] if axis is None else self.shape[axis])

    def __getitem__(self, key: Any) -> Any:
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        ranks = _rank(rows), _rank(columns)
        if ranks == (0, 0):
            return entries.total(entries.submatrix(self.entries, rows, columns), None)
        if not _is_outer(rows, columns) or (0 in ranks and not self.is_matrix):
            return self._scipys("an index other than slices, rows or columns, np.ix_ or one element")[key]
        return self._compressed(entries.submatrix(self.entries, rows, columns), drops_zeros=self.drops_zeros)

    def __setitem__(self, key: Any, value: Any) -> None:
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        if is_sparse(value) or (None in (_rank(rows), _rank(columns)) and not _is_outer(rows, columns)):
            raise unsupported("this assignment to a sparse matrix")
        assign = entries.with_block if _is_outer(rows, columns) else entries.with_points
        self._change(
            held=assign(self.entries, rows, columns, value), is_stored=False, drops_zeros=self.format in ("lil", "dok")
        )

    def setdiag(self, values: Any, k: int = 0) -> None:
        length = min(self.shape[0] + min(k, 0), self.shape[1] - max(k, 0))
        steps = np.arange(min(length, len(values)) if _rank(values) else length)
        self[steps - min(k, 0), steps + max(k, 0)] = values[: len(steps)] if _rank(values) else values

    # Arithmetic.

    def __neg__(self) -> "SparseArray":
        return self._with(-self.held.values)

    def __abs__(self) -> "SparseArray":
        self._merge()
        return self._with(np.abs(self.held.values))

    def power(self, n: Any) -> "SparseArray":
        if not np.isscalar(n) or n == 0:
            raise NotImplementedError("a sparse matrix's power must be a scalar other than zero.")
        self._merge()
        return self._with(self.held.values**n)

    def __pow__(self, n: Any) -> "SparseArray":
        if not self.is_matrix:
            return self.power(n)
        if operator.index(n) < 1:
            return self._scipys("this power") ** n
        return self.copy() if n == 1 else self @ self ** (n - 1)

    def __add__(self, other: Any) -> Any:
        if is_sparse(other):
            return self._compressed(entries.added(self.entries, adopted(other).entries))
        if _rank(other):
            return self.todense() + other
        if wrappers_in([other]) or other != 0:
            raise NotImplementedError("adding a nonzero scalar to a sparse array is not supported")
        return self.copy()

    def __radd__(self, other: Any) -> Any:
        return adopted(other) + self if is_sparse(other) else self + other

    def __sub__(self, other: Any) -> Any:
        return self + -(adopted(other) if is_sparse(other) else other)

    def __rsub__(self, other: Any) -> Any:
        return (-self).__radd__(other)

    def _combined(self, function: Any, other: Any) -> Value:
        return entries.combined(function, self.entries if _rank(other) else self.held, other).values

    def multiply(self, other: Any) -> "SparseArray":
        if is_sparse(other):
            return self._compressed(entries.multiplied(self.entries, adopted(other).entries))
        product = self._with(self._combined(np.multiply, other))
        return product.tocoo() if _rank(other) else product

    def __mul__(self, other: Any) -> Any:
        return self @ other if self.is_matrix and _rank(other) != 0 else self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return adopted(other) * self
        return self.__rmatmul__(other) if self.is_matrix and _rank(other) != 0 else self.multiply(other)

    def __truediv__(self, other: Any) -> "SparseArray":
        if is_sparse(other):
            return self._scipys("division by another") / other
        quotient = self._with(self._combined(np.divide, other))
        return quotient.tocoo() if _rank(other) else quotient

    def __imul__(self, other: Any) -> Any:
        return NotImplemented if _rank(other) != 0 else self._become(self.multiply(other))

    def __itruediv__(self, other: Any) -> Any:
        return NotImplemented if _rank(other) != 0 else self._become(self / other)

    def _become(self, other: "SparseArray") -> "SparseArray":
        """In place, since a transpose shares the values. A plain array could not take bibun's."""
        values = self.held.values
        if values.dtype == other.dtype and (wrappers_in([values]) or not wrappers_in([other.held.values])):
            values[...] = other.held.values
        else:
            self._take(other._storage)
        return self

    def __matmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return self._compressed(entries.times_sparse(self.entries, adopted(other).entries))
        return compressed.times_dense(self.held, other)

    def __rmatmul__(self, other: Any) -> Any:
        return adopted(other) @ self if is_sparse(other) else (self.T @ array_operand(other).T).T

    def dot(self, other: Any) -> Any:
        return self.multiply(other) if _rank(other) == 0 else self @ other

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, ("eq", "ne", "lt", "le", "gt", "ge"))
    __hash__ = None  # type: ignore[assignment]


def _rank(x: Any) -> int | None:
    """None for a slice."""
    return None if isinstance(x, slice) else 2 if is_sparse(x) else _ndim(x)


def _is_outer(rows: Any, columns: Any) -> bool:
    """Whether two indices choose the crossings of rows and columns, rather than pairs."""
    ranks = _rank(rows), _rank(columns)
    if 2 not in ranks:
        return ranks != (1, 1)
    return ranks[0] == 2 and ranks[1] is not None and np.shape(rows)[1] == 1 and np.shape(columns)[:-1] in ((), (1,))


@native
def can_be_plain(held: Any) -> bool:
    found = wrappers_in(held)
    return all(map(is_data, found)) if running_trace() is None else cutting_observer(found) is not None


@native
def _require_no_zeros(count: Value) -> None:
    require(
        count == 0,
        "a differentiated zero stays in a sparse matrix's data and indices, since it may have a derivative, so those "
        "disagree with nnz and eliminate_zeros. Use len(a.data) for the one, and the mask a.data != 0 for the other.",
        TypeError,
    )


@native
def _ndim(x: Any) -> int:
    return array_operand(resolved(x)).ndim


@native
def _read_only(index: Value) -> Value:
    """A write to it could leave the matrix with an index out of range."""
    return np.broadcast_to(index, index.shape)
