"""Compiled gradients of loops that keep their residuals on a stack. The oracle is the same Python code, run eagerly."""

import numpy as np
import pytest

import bibun as bb
from bibun.backends.cpu import executable
from bibun.control import scan
from bibun.control.sweeps import nested
from bibun.tape.tape import subtapes
from hunts.kernels.loop_gradients import MODES, check_loop_gradients

RNG = np.random.default_rng(0)


def compiled_gradient(function, *arguments, tolerance=1e-10):
    """Its executable, once it has agreed with the eager gradient."""
    gradient = bb.grad(lambda *xs: np.sum(function(*xs) ** 2))
    compiled = bb.compile(gradient)
    np.testing.assert_allclose(compiled(*arguments), gradient(*arguments), tolerance, tolerance, strict=True)
    (found,) = compiled.executables
    return found


def repeat(count, step, state):
    return bb.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, step(c[0], c[1])), (0, state))[1]


@pytest.mark.parametrize("seed", range(40, 55))
def test_random_loops(seed):
    check_loop_gradients(seed)


@pytest.mark.parametrize("mode", list(MODES)[1:])
@pytest.mark.parametrize("seed", [43, 47])
def test_random_loops_under_other_transforms(seed, mode):
    check_loop_gradients(seed, mode)


def recurrence(x):
    y = x.copy()
    for i in range(1, len(y)):
        y[i] = np.tanh(y[i - 1] + y[i])
    return y


def test_a_step_that_writes_one_element_stores_one():
    x = RNG.normal(size=2000)
    assert compiled_gradient(recurrence, x).kept_bytes < 8 * x.nbytes


def relaxed(x, count):
    y = x.copy()
    for i in range(count):
        y[i] = np.sin(y @ x)
        y[int(abs(y[i]) * 50)] += np.cos(y).mean()
        y[:2] = 0.5 * y[1:3]
    return y


def test_a_step_that_reads_all_and_writes_little_stores_what_it_overwrites(monkeypatch):
    x = RNG.normal(size=400) / 20
    assert compiled_gradient(relaxed, x, 400).kept_bytes < 30 * x.nbytes
    compiled_gradient(lambda x: repeat(2, lambda _, y: relaxed(y / 9, 100), x), x)
    monkeypatch.setattr(nested, "BUDGET", 8)
    compiled_gradient(relaxed, x, 400)
    compiled_gradient(relaxed, x, np.array(400))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 0.02)])
def test_short_floats(dtype, tolerance):
    compiled_gradient(recurrence, RNG.normal(size=100).astype(dtype), tolerance=tolerance)


def reacting(u, steps):
    u = u.copy()
    for _ in range(steps):
        inner = u[1:-1, 1:-1]
        inner += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner) + 0.01 * np.sin(inner)
    return u[3:9]


def test_checkpoints_take_the_root_of_the_residuals_memory(monkeypatch):
    monkeypatch.setattr(nested, "BUDGET", 1 << 16)
    monkeypatch.setattr(executable, "reservable_bytes", lambda: 60 * u.nbytes)
    u = RNG.random((24, 24))
    compiled_gradient(reacting, u, 400)
    compiled_gradient(reacting, u, np.array(400))
    compiled_gradient(lambda u, steps: repeat(3, lambda _, u: np.tile(reacting(u, steps), (4, 1)), u), u, 200)


def test_segments_are_shorter_where_little_memory_can_be_reserved(monkeypatch):
    monkeypatch.setattr(executable, "reservable_bytes", lambda: 60 * u.nbytes)
    u = RNG.random((24, 24))
    compiled_gradient(reacting, u, np.array(400))


def test_a_dense_scan_that_would_stack_too_much_takes_checkpoints(monkeypatch):
    monkeypatch.setattr(scan, "MOST_STACKED_BYTES", 1 << 16)
    monkeypatch.setattr(nested, "BUDGET", 1 << 16)
    xs = RNG.normal(size=(500, 1))

    def cell(w):
        return bb.scan(lambda h, x: (h := np.tanh(h @ w + x), h[0, 0]), np.ones((8, 16)), xs, reverse=True)[1]

    assert compiled_gradient(cell, RNG.normal(size=(16, 16)) / 8).kept_bytes < 100_000


def test_a_step_that_outgrows_the_stack_raises_and_the_next_call_works(monkeypatch):
    monkeypatch.setattr(executable, "reservable_bytes", lambda: 1 << 14)
    gradient = bb.grad(lambda x, count: repeat(2, lambda _, y: repeat(count, lambda _, z: np.sin(z), y), x))
    compiled, x = bb.compile(gradient), np.array(0.5)
    with pytest.raises(MemoryError, match="gradient of a loop"):
        compiled(x, np.array(10_000))
    assert compiled(x, np.array(100)) == pytest.approx(gradient(x, 100))


def test_of_writes_to_one_row_only_the_last_has_a_gradient():
    places = RNG.integers(0, 9, (20, 6))

    def mix(x):
        def step(i, y):
            y[bb.stop_gradient(table)[i]] = np.sin(y[:6] + x[i % 9])
            return y

        table = np.zeros_like(x, int, shape=places.shape) + places
        return repeat(20, step, x.copy())

    compiled_gradient(mix, RNG.normal(size=(9, 2)))


def test_a_loop_prints_once_although_it_runs_again(monkeypatch, capsys):
    monkeypatch.setattr(nested, "BUDGET", 8)

    def step(i, x):
        bb.debug_print("{}", i)
        return np.sin(x)

    bb.compile(bb.grad(lambda x: repeat(20, step, x)))(np.array(0.5))
    assert capsys.readouterr().out.split() == list(map(str, range(20)))


def test_an_index_out_of_range_raises_as_it_does_eagerly():
    compiled = bb.compile(bb.grad(lambda x, count: repeat(count, lambda i, y: y * x[i], x[0])))
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        compiled(np.ones(5), np.array(6))
    assert compiled(np.ones(5), np.array(0)).tolist() == [1, 0, 0, 0, 0]


def test_a_batch_whose_branches_write_goes_example_by_example():
    def clipped(x):
        y = x.copy()
        for i in range(1, len(y)):
            if y[i] > y[i - 1]:
                y[i] = np.sin(y[i - 1])
        return np.sum(y**2)

    xs = RNG.normal(size=(3, 200))
    compiled = bb.compile(bb.vmap(bb.grad(clipped)))
    np.testing.assert_allclose(compiled(xs), list(map(bb.grad(clipped), xs)), 1e-12)
    for node in compiled.executables[0].tape.nodes:
        assert not any(each.ndim > 1 for tape in subtapes(node) for each in tape.input_types)


def test_a_descent_within_a_loop():
    def descend(x):
        inner = bb.grad(lambda y: repeat(3, lambda _, z: np.sin(z * x), y))
        return repeat(4, lambda _, y: y - 0.1 * inner(y), x)

    assert not compiled_gradient(descend, np.array(0.7)).callbacks


@pytest.mark.parametrize("steps", [range(60), range(59, -1, -1), range(1, 30, 2)])
def test_a_recurrent_cell_that_indexes_by_its_counter_has_one_product_in_each_loop(steps):
    def cell(w, xs):
        h, hs = np.zeros(16), np.ones((61, 16))
        for t in steps:
            h = np.tanh(xs[t] @ w[:16] + h @ w[16:])
            hs[t + 1] = h
        return hs

    tape = compiled_gradient(cell, RNG.normal(size=(32, 16)) / 4, RNG.normal(size=(60, 16))).tape
    bodies = [node.params["body"] for node in tape.nodes if node.primitive is scan.scan]
    assert [sum(node.primitive.name == "contract" for node in body.nodes) for body in bodies] == [1, 1]
