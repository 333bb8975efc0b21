"""SciPy's ways to make a sparse matrix. `compile` interprets what is not marked native."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from bibun.capture.origins import native
from bibun.ops.operands import array_operand
from bibun.ops.registry import unsupported
from bibun.ops.shaping import spread_to
from bibun.scipy.rows import stands_for
from bibun.scipy.sparse import entries
from bibun.scipy.sparse.compressed import compressed
from bibun.scipy.sparse.entries import Entries
from bibun.scipy.sparse.foreign import FORMATS, is_beyond_scipy
from bibun.scipy.sparse.matrices import SparseArray, adopted, can_be_plain, is_sparse

BUILDERS: dict[str, Callable[..., Any]] = {}
"""By SciPy's names. Called directly, they give a `SparseArray` even for plain data, so that it can meet Variables."""


def _builds(name: str, builder: Callable[..., SparseArray]) -> None:
    def implementation(*args: Any, **kwargs: Any) -> Any:
        if name[:3] in FORMATS and args and _is_plain_and_dense(args[0]):
            return NotImplemented  # Its pattern is its values' own, which SciPy finds.
        return builder(*args, **kwargs) if is_beyond_scipy(*args, *kwargs.values()) else NotImplemented

    BUILDERS[name] = builder
    stands_for(getattr(scipy.sparse, name), followed=True)(implementation)


def _is_plain_and_dense(x: Any) -> bool:
    return not isinstance(x, tuple) and not is_sparse(x) and can_be_plain([x])


def _finished(matrix: SparseArray, format: str | None, dtype: Any) -> SparseArray:
    return (matrix if dtype is None else matrix.astype(dtype, copy=False)).asformat(format)


def _count_axes(arg1: Any) -> int:
    if not isinstance(arg1, tuple):
        return len(arg1.shape) if is_sparse(arg1) else np.ndim(arg1)
    if np.isscalar(arg1[0]):
        return len(arg1)
    return len(arg1[1]) if len(arg1) == 2 and isinstance(arg1[1], tuple) and np.ndim(arg1[1][0]) else 2


def _construct(
    format: str, is_matrix: bool, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False
) -> SparseArray:
    if not is_matrix and _count_axes(arg1) != 2:
        raise unsupported("sparse arrays that have not two axes")
    if not isinstance(arg1, tuple):
        source = adopted(arg1)
        if shape is not None and tuple(shape) != source.shape:
            raise ValueError(f"inconsistent shapes: {source.shape} != {shape}")
        matrix = source.sharing(is_matrix)
    elif len(arg1) == 3:
        held = compressed(arg1[0], arg1[1], arg1[2], shape, format == "csr")
        matrix = SparseArray(held, format, is_matrix, is_stored=True)
    elif np.isscalar(arg1[0]):
        matrix = SparseArray(entries.from_triplets(np.zeros(0), [], [], arg1), format, is_matrix)
    elif format == "dia":
        matrix = SparseArray(entries.from_diagonals(arg1[0], arg1[1], shape), format, is_matrix)
    else:
        found = entries.from_triplets(arg1[0], arg1[1][0], arg1[1][1], shape)
        matrix = SparseArray(found, "coo", is_matrix, is_stored=True)
    return _finished(matrix.copy() if copy else matrix, format, dtype)


@native
def _diagonals(diagonals: Any, offsets: Any, shape: Any) -> Entries:
    if not np.ndim(offsets):
        is_listed = isinstance(diagonals, list | tuple) and len(diagonals) == 1 and np.ndim(diagonals[0])
        diagonals, offsets = diagonals if is_listed else [diagonals], [offsets]
    diagonals, offsets = [np.atleast_1d(array_operand(each)) for each in diagonals], list(map(operator.index, offsets))
    if len(diagonals) != len(offsets) or any(each.ndim > 1 for each in diagonals):
        raise ValueError("Different number of diagonals and offsets.")
    if len(set(offsets)) < len(offsets):
        raise ValueError("offset array contains duplicates")
    height, width = (len(diagonals[0]) + abs(offsets[0]),) * 2 if shape is None else map(operator.index, shape)
    parts = []
    for values, offset in zip(diagonals, offsets, strict=True):
        length = min(height + offset, width - offset, height, width)
        if length < 0 or 1 != len(values) < length:
            raise ValueError(f"a diagonal of {len(values)} at offset {offset} does not fit the shape {height, width}.")
        rows = np.arange(length) - min(offset, 0)
        parts.append(Entries(spread_to(values[:length], (length,)), rows, rows + offset, (height, width)))
    return entries.joined(parts, (height, width))._replace(is_diagonal=offsets == [0] and height == width)


def _diags(
    is_matrix: bool, diagonals: Any, offsets: Any = 0, shape: Any = None, format: Any = None, dtype: Any = None
) -> SparseArray:
    matrix = SparseArray(_diagonals(diagonals, offsets, shape), "dia", is_matrix)
    return _finished(matrix, format, float if dtype is None and matrix.dtype.kind not in "fc" else dtype)


def _spdiags(data: Any, diags: Any, m: Any = None, n: Any = None, format: Any = None) -> SparseArray:
    shape = (len(data[0]),) * 2 if m is None else m if n is None else (m, n)
    return SparseArray(entries.from_diagonals(data, diags, shape), "dia", True).asformat(format)


def _eye(is_matrix: bool, m: int, n: Any = None, k: int = 0, dtype: Any = float, format: Any = None) -> SparseArray:
    return _diags(is_matrix, [1.0], k, (m, m if n is None else n), format, dtype)


def _are_matrices(parts: Sequence[Any]) -> bool:
    """SciPy gives an array if it was given one."""
    return not any(is_sparse(each) and not adopted(each).is_matrix for each in parts)


def _drop_zeros(parts: Sequence[Any]) -> bool:
    """SciPy turns each part into COO, in which a diagonal's zeros are lost."""
    return any(is_sparse(each) and (each.format == "dia" or adopted(each).drops_zeros) for each in parts)


def _kron(A: Any, B: Any, format: Any = None) -> SparseArray:
    found = entries.kronecker(adopted(A).entries, adopted(B).entries)
    return SparseArray(found, "coo", _are_matrices([A, B]), drops_zeros=_drop_zeros([A, B])).asformat(format)


@native
def _assembled(grid: Sequence[Sequence[Entries | None]]) -> Entries:
    blocks = [(i, j, block) for i, row in enumerate(grid) for j, block in enumerate(row) if block is not None]
    heights, widths = [0] * len(grid), [0] * len(grid[0])
    for i, j, block in blocks:
        heights[i], widths[j] = block.shape
    tops, lefts = ([0, *itertools.accumulate(sizes)] for sizes in (heights, widths))
    for i, j, block in blocks:
        if block.shape != (heights[i], widths[j]):
            raise ValueError(f"blocks[{i}, {j}] has shape {block.shape}, which does not fit its row and column.")
    moved = [block._replace(rows=block.rows + tops[i], columns=block.columns + lefts[j]) for i, j, block in blocks]
    return entries.joined(moved, (tops[-1], lefts[-1]))


def _blocks(blocks: Any, format: Any = None, dtype: Any = None, *, is_array: bool = False) -> SparseArray:
    grid = [[None if block is None else adopted(block).entries for block in row] for row in blocks]
    parts = [block for row in blocks for block in row]
    is_matrix = not is_array and _are_matrices(parts)
    return _finished(SparseArray(_assembled(grid), "coo", is_matrix, drops_zeros=_drop_zeros(parts)), format, dtype)


def _block_diag(mats: Any, format: Any = None, dtype: Any = None) -> SparseArray:
    found = _down_the_diagonal([adopted(each).entries for each in mats])
    return _finished(SparseArray(found, "coo", _are_matrices(mats), drops_zeros=_drop_zeros(mats)), format, dtype)


@native
def _down_the_diagonal(blocks: Sequence[Entries]) -> Entries:
    moved, top, left = [], 0, 0
    for block in blocks:
        moved.append(block._replace(rows=block.rows + top, columns=block.columns + left))
        top, left = top + block.shape[0], left + block.shape[1]
    return entries.joined(moved, (top, left))


def _is_matrix(formats: Sequence[str], x: Any) -> bool:
    is_matrix = x.is_matrix if isinstance(x, SparseArray) else isinstance(x, scipy.sparse.spmatrix)
    return is_matrix and x.format in formats


for _format, _kind in itertools.product(("csr", "csc", "coo", "dia"), ("array", "matrix")):
    _builds(f"{_format}_{_kind}", functools.partial(_construct, _format, _kind == "matrix"))
for _name, _builder in {"diags": _diags, "eye": _eye}.items():
    _builds(_name, functools.partial(_builder, True))
    _builds(f"{_name}_array", functools.partial(_builder, False))
_builds("identity", lambda n, dtype="d", format=None: _eye(True, n, dtype=dtype, format=format))
_builds("spdiags", _spdiags)
_builds("kron", _kron)
_builds("bmat", _blocks)
_builds("block_array", functools.partial(_blocks, is_array=True))
_builds("block_diag", _block_diag)
_builds("hstack", lambda blocks, format=None, dtype=None: _blocks([blocks], format, dtype))
_builds("vstack", lambda blocks, format=None, dtype=None: _blocks([[each] for each in blocks], format, dtype))
for _format in FORMATS:
    stands_for(getattr(scipy.sparse, f"isspmatrix_{_format}"), followed=True)(functools.partial(_is_matrix, (_format,)))
stands_for(scipy.sparse.isspmatrix, followed=True)(functools.partial(_is_matrix, FORMATS))
BUILDERS["issparse"] = stands_for(scipy.sparse.issparse, followed=True)(lambda x: is_sparse(x))
