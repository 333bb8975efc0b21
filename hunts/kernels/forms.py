"""Each form of loop nest, as a function of arrays whose lengths are named by letters.

`n`, `m` and `k` go around the multiples of the vector width; `r` takes each height that a register tile can have;
`b` is a short batch; `L` is long enough for sums in runs and for interleaved vectors. A digit is a fixed length, and
a shape after `@` is that of indices below `m`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import bibun as bb
from bibun.nn import functional as F
from bibun.ops.gathering import scatter

FLOATS = ("float32", "float64")
NUMBERS = (*FLOATS, "int8", "int32", "int64")
ALL = (*NUMBERS, "bool")


class Form(NamedTuple):
    shapes: str
    function: Callable
    dtypes: tuple[str, ...] = ALL
    exact: bool = True
    """The arrays hold small whole numbers, so any order of sums and products gives the same result."""


def _with_gradients(function):
    def both(*arrays):
        result, pull = bb.vjp(function, *arrays)
        return [result, *pull(result)]

    return both


def _layer(shapes, function):
    return Form(shapes, _with_gradients(function), FLOATS, exact=False)


def _assigned(x, key, values):
    x = x.copy()
    x[key] = values
    return [x]


def _recurrence(start, rows, reverse=False):
    return list(bb.scan(lambda carry, row: (np.maximum(carry, row), carry * row), start, rows, reverse=reverse))


def _recurrent_layer(start, weight, rows):
    return bb.scan(lambda state, row: [np.tanh(state @ weight / 64 + row)] * 2, start, rows)[1]


FORMS = {
    "elementwise": Form("n n", lambda x, y: [x * y + x, x > y]),
    "elementwise, broadcast": Form("rn n r1", lambda x, y, z: [np.where(x > y, z, x * y)]),
    "elementwise, with a constant": Form("rn", lambda x: [x * (np.arange(x.shape[1]) % 3).astype(x.dtype)]),
    "elementwise, long": Form("L", lambda x: [np.tanh(x)], FLOATS, exact=False),
    "casts": Form("n", lambda x: [abs(x).astype(dtype) for dtype in (*ALL, "int16", "uint8")]),
    "comparisons and choices": Form("n n", lambda x, y: [np.minimum(x, y), x == y, np.logical_or(x, y), x != 0]),
    "division": Form("n n", lambda x, y: [x // (y * y + 1), x % (y * y + 1), abs(x), -x, np.sign(x)], NUMBERS),
    "update": Form("rn rn rn", lambda x, y, z: [x - (y := y * 2 + z), y], NUMBERS),
    "transposed copy": Form("mn", lambda x: [x.T]),
    "transposed operand": Form("bmn bnm", lambda x, y: [x * y.mT]),
    "slices": Form("rn", lambda x: [x[:, ::-1] * x, x[::2, ::3]]),
    "joins": Form("rn rm", lambda x, y: [np.concatenate([x * x, y], 1), np.pad(y, 1)]),
    "written slice": Form("rn rn", lambda x, y: _assigned(x, np.s_[:, ::2], y[:, ::2])),
    "total": Form("n", lambda x: [x.sum(), x.max()]),
    "total, long": Form("L", lambda x: [x.sum(), x.min()]),
    "reduced rows": Form("rn", lambda x: [x.sum(1), x.max(1)]),
    "reduced columns": Form("mn", lambda x: [x.sum(0), x.min(0)]),
    "reduced middle": Form("bmn", lambda x: [x.max(1, keepdims=True) * x, x.sum((0, 2))]),
    "sums that share a pass": Form(
        "mn mn", lambda x, y: [x.sum(0), (x * y).sum(0), (y > 0).sum(0), y.sum(1), x.sum(1)]
    ),
    "position of the largest": Form("rn", lambda x: [x.argmax(1)]),
    "softmax": _layer("rn", lambda x: F.softmax(x, -1)),
    "vector product": Form("k k", lambda x, y: [x @ y]),
    "matrix by vector": Form("mk k", lambda x, y: [x @ y], NUMBERS),
    "vector by matrix": Form("k kn", lambda x, y: [x @ y], NUMBERS),
    "product": Form("rk kn", lambda x, y: [x @ y]),
    "product, left transposed": Form("km kn", lambda x, y: [x.T @ y], NUMBERS),
    "product, right transposed": Form("rk nk", lambda x, y: [x @ y.T], NUMBERS),
    "product, both transposed": Form("km nk", lambda x, y: [x.T @ y.T], NUMBERS),
    "product, result transposed": Form("mk kr", lambda x, y: [(x @ y).T], NUMBERS),
    "product, long": Form("rL Ln", lambda x, y: [x @ y], NUMBERS),
    "product with an epilogue": Form("mk kn n", lambda x, y, z: [np.tanh(x @ y + z)], FLOATS, exact=False),
    "product, narrowed": Form("rk kn", lambda x, y: [(x @ y).astype(np.int16), (x.T @ x).astype(np.float32)], NUMBERS),
    "product, subtracted": Form("mn km kn", lambda x, y, z: [x - y.T @ z], NUMBERS),
    "product of a product": Form("rk kn mn", lambda x, y, z: [(x @ y) @ z.T], NUMBERS),
    "batched product": Form("brk bkn", lambda x, y: [x @ y], NUMBERS),
    "batched, left transposed": Form("bkm bkn", lambda x, y: [x.mT @ y], NUMBERS),
    "batched, right transposed": Form("brk bnk", lambda x, y: [x @ y.mT], NUMBERS),
    "batched, both transposed": Form("bkr bnk", lambda x, y: [x.mT @ y.mT], NUMBERS),
    "batched, one shared": Form("brk kn", lambda x, y: [x @ y], NUMBERS),
    "batched, summed": Form("brk brn", lambda x, y: [np.einsum("brk,brn->kn", x, y)], NUMBERS),
    "many small products": Form("n3b nb2", lambda x, y: [x @ y], NUMBERS),
    "sliding product": Form("n b", lambda x, y: [np.convolve(x, y)], NUMBERS),
    "conv1d": _layer("b2n r23", lambda x, w: F.conv1d(x, w, padding=2, dilation=2)),
    "conv2d": _layer("2b3n rb33", lambda x, w: F.conv2d(x, w, padding=1)),
    "conv2d, strided": _layer("m25r n233", lambda x, w: F.conv2d(x, w, stride=2, padding=1)),
    "conv2d, depthwise": _layer("br4n r133", lambda x, w: F.conv2d(x, w, padding=1, groups=len(w))),
    "conv2d, transposed": _layer("b23n 2r32", lambda x, w: F.conv_transpose2d(x, w, stride=2)),
    "max pool": _layer("b25n", lambda x: F.max_pool2d(x, 3, 2, 1)),
    "max pool of many channels": _layer("bn45", lambda x: F.max_pool2d(x, 2)),
    "average pool": _layer("brn", lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
    "integer max pool": Form("b4n", lambda x: [F.max_pool2d(x, 3, 2, 1)], NUMBERS[2:]),
    "gathered elements": Form("m @n", lambda x, index: [x[index]]),
    "gathered rows": Form("mn @r", lambda x, index: [x[index]]),
    "gathered columns": Form("rm @n", lambda x, index: [x[:, index]]),
    "scattered elements": Form("m @n n", _assigned),
    "scattered rows": Form("mn @r rn", _assigned),
    "added elements": Form("m @n n", lambda x, index, y: [scatter(x, index % len(x), y, add=True)]),
    "added rows": Form("mn @r rn", lambda x, index, y: [scatter(x, index % len(x), y, add=True)]),
    "running sum": Form("n", lambda x: [x.cumsum()]),
    "running sums": Form("mn", lambda x: [x.cumsum(0), x.cumsum(1)]),
    "scan": Form("n rn", _recurrence),
    "scan, reversed": Form("bn rbn", lambda *arrays: _recurrence(*arrays, reverse=True)),
    "recurrent layer": _layer("rn nn brn", _recurrent_layer),
}
