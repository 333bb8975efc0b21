"""Indexing, views and writes, against what NumPy does with the same code."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from ops.runners import EAGER_AND_COMPILED, EVERY_WAY, WRAPPED, assert_same, compiled, through_tape

import bibun as bb


def random_key(rng, shape, advanced):
    """An index of any kind. Its integer arrays broadcast together."""
    items, axis, skipped = [], 0, False
    while axis < len(shape) and rng.random() < 0.9:
        n, kind = shape[axis], rng.integers(7 if advanced else 4)
        if kind == 0 and n:
            items.append(int(rng.integers(-n, n)))
        elif kind == 2:
            items.append(None)
            continue
        elif kind == 3 and not skipped:
            items.append(...)
            skipped = True
            axis += rng.integers(len(shape) - axis)
            continue
        elif kind == 4:
            items.append(rng.integers(-n, n, [(2,), (3, 1), (1,), ()][rng.integers(4)]))
        elif kind == 5:
            items.append(rng.integers(n, size=2).tolist())
        elif kind == 6:
            under = shape[axis : axis + rng.integers(1, 3)]
            items.append(rng.permutation(np.prod(under)).reshape(under) < 2)
            axis += len(under) - 1
        else:
            start, stop = (None if rng.random() < 0.6 else int(rng.integers(-n - 1, n + 2)) for _ in range(2))
            items.append(slice(start, stop, [None, 2, -1, -2][rng.integers(4)]))
        axis += 1
    return (*items, *[slice(None)] * (len(shape) - axis) * skipped)


@WRAPPED
def test_random_indices_read_and_write_as_in_numpy(run):
    rng = np.random.default_rng(0)
    for _ in range(500):
        x = rng.normal(size=(3, 4, 2, 5))
        key = random_key(rng, x.shape, advanced=True)
        values = rng.normal(size=x[key].shape[rng.integers(2) :])

        def program(x, values, key=key):
            read, written, added = x[key] * 1, x.copy(), x.copy()
            written[key] = values
            np.add.at(added, key, values)
            x[key] *= 2
            return read, written, added, x

        assert_same(run(program, [x.copy(), values]), program(x, values))


VIEWS = [
    lambda x, rng: x[(*random_key(rng, x.shape, advanced=False),)] if x.ndim > 1 else x[::-1] if x.ndim else x[None],
    lambda x, rng: x.transpose(rng.permutation(x.ndim).tolist()),
    lambda x, rng: x.reshape(-1) if x.size else x,
    lambda x, rng: x.ravel(),
    lambda x, rng: x.flatten(),
    lambda x, rng: x.squeeze(),
]


@WRAPPED
@pytest.mark.parametrize("seed", range(10))
def test_random_writes_through_random_views(run, seed):
    def program(x, case):
        rng, arrays = np.random.default_rng([seed, case]), [x]
        for step in range(12):
            chosen = arrays[rng.integers(len(arrays))]
            if rng.random() < 0.6:
                made = VIEWS[rng.integers(len(VIEWS))](chosen, rng)
                arrays += [made] * bool(made.ndim)
            else:
                chosen += chosen.sum() / 7 + step
        return arrays

    for case in range(20):
        x = np.arange(24.0).reshape(2, 3, 4)
        assert_same(run(lambda x, case=case: program(x, case), [x.copy()]), program(x, case))


def shifted_sum(x, y):
    x[1:] += y[1:]
    x[:-1] += x[1:]
    return [x]


def through_pieces(x, y):
    top, bottom = np.split(x, [1])
    top *= y[0]
    for row in bottom:
        row[::2] -= 1
    np.flip(x.T)[0, 1] = y.sum()
    np.einsum("ii->i", x)[:] += y[0]
    return [x, top, bottom]


def into_out(x, y):
    column = x[:, 1]
    assert np.multiply(y[0], 3, out=column) is column
    np.exp(y, out=x, where=y > 0)
    np.dot(y, y[0], out=y[1] * 1)
    np.divmod(y, 0.3, out=(y[::-1] * 1, y))
    return [x, column, y]


def swapped(x, y):
    x[0], x[1] = x[1], x[0]
    y[0, 0], y[0, 1] = y[0, 1], y[0, 0]
    return [x, y]


def by_a_computed_row(x, y):
    at = np.argmax(y[0])
    row = x[at]
    row += 1
    x[at][1] = 5
    x *= 2
    return [x, row]


def into_a_new_array(x, y):
    z = np.zeros((2, 3), like=x)
    z[0], z[1, 1:] = x[0], y[0, :2]
    z += z[::-1]
    return [z]


@EVERY_WAY
@pytest.mark.parametrize(
    "program", [shifted_sum, through_pieces, into_out, swapped, by_a_computed_row, into_a_new_array]
)
def test_writes(program, run):
    x, y = np.random.default_rng(0).normal(size=(2, 3, 3))
    assert_same(run(program, [x.copy(), y.copy()]), program(x, y))


@pytest.mark.parametrize(
    "program", [shifted_sum, through_pieces, into_out, swapped, by_a_computed_row, into_a_new_array]
)
def test_gradients_pass_through_writes(program):
    def loss(z):
        return sum(np.sum(np.sin(result)) for result in program(z[0] * 1, z[1] * 1))

    z, direction = np.random.default_rng(0).normal(size=(2, 2, 3, 3))
    expected = (loss(z + 1e-6 * direction) - loss(z - 1e-6 * direction)) / 2e-6
    assert np.vdot(bb.grad(loss)(z), direction) == pytest.approx(expected, rel=1e-6)
    assert bb.jvp(loss, (z,), (direction,))[1] == pytest.approx(expected, rel=1e-6)
    assert np.vdot(compiled(bb.grad(loss), [z]), direction) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("spread", [lambda x: np.broadcast_to(x, (2, 3)), lambda x: sliding_window_view(x, 2)])
def test_views_that_repeat_elements_cannot_be_written(spread):
    with pytest.raises(ValueError, match="copy it first"):
        spread(bb.Variable(np.ones(3)) * 1)[0] = 2


@pytest.mark.parametrize("run", [through_tape, compiled])
@pytest.mark.parametrize(
    "make",
    [
        *("x[0]", "x.sum()", "x.prod()", "np.median(x)", "np.take(x, 1)", "x @ x", "x[np.argmax(x)]", "x[0].copy()"),
        *("x[0, ...]", "x[0, ...].copy()", "x[:1].reshape(())", "np.zeros((), like=x)", "np.zeros_like(x[0])"),
        *(
            "x[0].astype(int)",
            "x[0, ...].astype(int)",
            "np.copy(x[0])",
            "np.tensordot(x, x, 1)",
            "np.inner(x, x)",
            "np.asarray(x[0], like=x)",
            "np.where(x[0] > 0, x[1], 0)",
        ),
    ],
)
def test_scalars_are_replaced_and_0d_arrays_are_changed(make, run):
    code = compile(make, "<case>", "eval")

    def program(x):
        first = second = eval(code, {"np": np, "x": x})
        second += 1
        return first, second, x

    assert_same(run(program, [np.arange(1.0, 4)]), program(np.arange(1.0, 4)))


def test_an_array_made_like_a_transposed_one_is_transposed_too():
    made = np.zeros_like(bb.Variable(np.ones((2, 3))).T)
    made.reshape(-1)[0] = 1  # In NumPy this writes into a copy.
    assert not made.any()


def _chosen(x):
    return bb.cond(x[0, 1] > 0, lambda a: a * 2, lambda a: a * 3, x.T)


def _rewritten(x):
    y = x.T * 2
    y += np.ones(y.shape)
    y[0] = 7
    return y


def _cube(x):
    return np.copy(x[:, :, None] * x[:, None], "F")


MADE = [
    *(lambda x: x * 2, lambda x: np.sin(x.T), lambda x: x.T.copy(), lambda x: np.copy(x.T), lambda x: (x.T * 2).T),
    *(lambda x: np.zeros_like(x.T), lambda x: x.copy("F"), lambda x: np.concatenate([x.T, x.T]), _chosen, _rewritten),
    *(lambda x: np.cumsum(x.T, 0), lambda x: x.T @ x, lambda x: x.T * np.ones((3, 2)), lambda x: (x * x.T.T)[:, :2]),
    *(lambda x: x[0, 1] * np.arange(6.0).reshape(2, 3).T, lambda x: np.sum(x.T[:, :, None] * x.T[:, None], 1)),
    *(lambda x: np.take(x, [2, 0], 1), lambda x: np.sort(x.T), lambda x: x.T @ np.stack([x, x])),
    lambda x: bb.scan(lambda carry, _: (carry * 2, None), x, length=2)[0],
    *(lambda x: np.pad(x, 1), lambda x: np.pad(x, 1, "edge"), lambda x: np.pad(x.T[::-1], 1, "mean")),
    *(lambda x: np.insert(x, 1, 7.0, 1), lambda x: np.einsum("ij,jk", x, x.T @ x), lambda x: np.gradient(x, axis=0)),
    *(lambda x: np.select([x > 2], [x]), lambda x: np.dot(x[0, 1], x), lambda x: np.cross(x.T, x.T**2, axis=0)),
    *(lambda x: np.subtract.accumulate(x), lambda x: np.cumulative_sum(x, axis=1, include_initial=True)),
    *(lambda x: np.roll(_cube(x), (1, 2), (0, 2)), lambda x: np.diagonal(_cube(x), 0, 1, 2) * 2),
    *(lambda x: _cube(x)[[1]], lambda x: _cube(x)[:, [2, 0]], lambda x: np.vecdot(_cube(x), x[0])),
]


@pytest.mark.parametrize("make", MADE)
def test_a_compiled_write_through_a_reshape_follows_numpys_layout(make):
    def written(x):
        y, z = make(x), make(x)
        y.reshape(-1)[1] = 50
        z.ravel()[1] = 50
        return y, z

    native, x = bb.compile(written), np.arange(6.0).reshape(2, 3)
    for each in (x, np.asfortranarray(x), x):
        assert_same(native(each), written(each))
        assert_same([y.data if isinstance(y, bb.Variable) else y for y in written(bb.Variable(each))], written(each))


def test_a_write_is_refused_where_the_layout_depends_on_a_branch():
    def written(x, order):
        y = bb.cond(x[0, 1] > 0, lambda: x * 2, lambda: x.T * 2).copy(order)
        y.reshape(-1)[1] = 50
        return y

    x = np.arange(4.0).reshape(2, 2)
    with pytest.raises(bb.CompileError, match="lay this array out differently"):
        bb.compile(written)(x, "K")
    assert_same([bb.compile(written)(x, "C")], [written(x, "C")])


def test_a_loops_scalar_slice_of_a_variable_shares_no_memory():
    frozen = bb.Variable([1.0, 2.0], requires_grad=False)

    def step(carry, x):
        x[None][0] = 9
        return carry, x * 1

    assert bb.compile(lambda: bb.scan(step, None, frozen)[1])().tolist() == [1, 2]


def test_a_loop_turns_a_0d_array_into_a_scalar_as_python_does():
    def alias(start):
        total = kept = bb.scan(lambda carry, _: (carry * 2, None), start, length=2)[0]
        total += 1
        return total, kept

    assert_same(bb.compile(alias)(np.array(1.0)), [5.0, 4.0])


@EAGER_AND_COMPILED
def test_a_checkpoint_keeps_its_results_layout(run):
    def written(x):
        y = bb.checkpoint(lambda a: a.T * 2)(x)
        y.reshape(-1)[1] = 50  # A copy, since y is column-major.
        return [y]

    x = np.arange(6.0).reshape(2, 3)
    assert_same(run(written, [x]), [x.T * 2])
