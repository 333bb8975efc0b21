"""Indexing by integers that are known only at run time."""

import numpy as np
import pytest

import bibun as bb
from bibun.ops.primitive import type_of
from bibun.tape.simplify import simplify
from bibun.tape.tracing import record

SHAPE = (5, 6, 7)
KEYS = {
    "element": lambda i, j: (i, j, i),
    "row": lambda i, j: (i, j),
    "plane": lambda i, j: i,
    "column": lambda i, j: (slice(None), j),
    "apart": lambda i, j: (i, slice(4, 0, -2), j),
    "last": lambda i, j: (..., None, j),
    "mixed": lambda i, j: (2, i, slice(1, -1)),
}
PAIRS = np.array([[1, 4], [-1, 0], [4, -6], [1, 4]])


def changed(x, key):
    y = x * 2
    y[key] = np.sin(x[key]) * y[key]
    return np.sum(y * np.arange(7)) + np.sum(y[key] ** 2)


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=SHAPE)


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_values_and_derivatives_are_those_of_a_python_integer(key, x):
    def everything(x, i, j):
        def function(x):
            return changed(x, key(i, j))

        return function(x), bb.grad(function)(x), bb.jvp(bb.grad(function), (x,), (np.cos(x),))[1]

    compiled = bb.compile(lambda x, pair: everything(x, pair[0], pair[1]))
    for pair in PAIRS:
        for got, wanted in zip(compiled(x, pair), everything(x, *pair.tolist()), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-12, atol=1e-12)
    assert not {node.primitive.name for node in compiled.executables[0].tape.nodes} & {"gather", "scatter"}


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, 0), (0, None, 0), (0, None, None)], ids=str)
def test_batches(key, axes, x):
    slope = bb.grad(lambda x, i, j: changed(x, key(i, j)))
    batches = [np.stack([x, x + 1, -x, x * x]), *PAIRS.T]
    arguments = [batch if axis == 0 else batch[0, ...] for batch, axis in zip(batches, axes, strict=True)]
    examples = [[batch[0 if axis is None else n] for batch, axis in zip(batches, axes, strict=True)] for n in range(4)]
    got = bb.compile(bb.vmap(slope, in_axes=axes))(*arguments)
    np.testing.assert_allclose(got, [slope(*each) for each in examples], rtol=1e-12, atol=1e-12)


def chained(a, i, j):
    a[i][j][i] = 1.0


def added_through_a_view(a, i, j):
    row = a[i, j]
    row[i] += 2.0
    row[1] = row[j]


def through_reversed_slices(a, i, j):
    a[::-1][i][1:, ::-2][j, 2] *= 3.0


@pytest.mark.parametrize("write", [chained, added_through_a_view, through_reversed_slices])
def test_a_write_through_views_moves_single_elements(write, x):
    def function(a, pair):
        a = a.copy()
        write(a, pair[0], pair[1])
        return [a]

    tape = simplify(record(function, [type_of(x), type_of(PAIRS[0])])[0])
    assert {node.type.size for node in tape.nodes} == {1, 2, x.size}
    np.testing.assert_array_equal(bb.compile(function)(x, PAIRS[0])[0], function(x, PAIRS[0])[0])


def test_an_index_out_of_range_raises(x):
    read = bb.compile(lambda x, pair: x[pair[0], :, pair[1]])
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        read(x, np.array([0, 7]))
