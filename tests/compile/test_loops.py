"""Python's own loops and branches become native ones, and do what they do eagerly."""

import copy
import itertools
import math
import random

import numpy as np
import pytest

import bibun as bb
from bibun import nn, optim
from bibun.capture.bodies import tracer
from bibun.tape.tape import subtapes
from bibun.trees import flatten

X = np.random.default_rng(0).normal(size=24)
COEFFICIENTS = [0.1 * at for at in range(20)]
EDGES = [(at % 7, 3 * at % 7) for at in range(20)]
NATIVE, FALLING_BACK = {}, {}


def case(table):
    return lambda function: table.setdefault(function.__name__, function)


def size(compiled):
    def nodes(tape):
        return len(tape.nodes) + sum(nodes(inner) for node in tape.nodes for inner in subtapes(node))

    return sum(nodes(each.tape) for each in compiled.executables)


def is_native(compiled):
    return len(compiled.last_path) == 1 and not compiled.last_path[0].structure.unrolled


def assert_as_eager(function, compiled, *arguments):
    """In its results, their kinds, and what it writes."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    (found, structure), (wanted, expected) = flatten([compiled(*ours), ours]), flatten([function(*theirs), theirs])
    assert structure == expected
    for x, y in zip(found, wanted, strict=True):
        assert (np.shape(x), np.asarray(x).dtype) == (np.shape(y), np.asarray(y).dtype)
        np.testing.assert_allclose(x, y, 1e-11, 1e-13)


class Particle:
    def __init__(self):
        self.place, self.speed, self.resets, self.has_escaped = 1.0, np.zeros(2), 0, False

    def push(self, force):
        self.speed = 0.9 * self.speed + force
        self.place += self.speed[0]
        if self.place > 3 and force > 0:
            self.place, self.has_escaped = 0.0, True
            self.resets += 1


def first_above(values, level):
    for at, value in enumerate(values):
        if value > level:
            return at
    return -1


@case(NATIVE)
def branches(x):
    total = 0
    for value in x:
        if value > 0:
            total += value
        elif value < -1 or not -0.2 < value < -0.1:
            total -= 2 * min(value, -0.3, abs(total))
        else:
            continue
        total *= 0.9 if total > 1 else 1.1
    return total


@case(NATIVE)
def iterators(x):
    total = 0.0
    for at, (a, b) in enumerate(zip(x, reversed(x[1:]), strict=False), 2):
        total += at * a * b
    for i, j in itertools.product(range(3), range(1, 20, 3)):
        total += x[i] * x[j]
    for index in np.ndindex(4, 6):
        total += x.reshape(4, 6)[index] * index[0]
    for at in range(first_above(x, 0.5), len(x), 2 + first_above(x, 1)):
        total *= x[at]
    return total


@case(NATIVE)
def breaks_and_else(x):
    for at in range(len(x)):
        if x[at] > 1.2:
            found = x[at] * 2
            break
    else:
        found = x[0]
    return found, at, first_above(x, 9)


@case(NATIVE)
def neighbours(x):
    grid, out = np.outer(x[:10], x[10:21]), np.zeros((10, 11))
    for i in range(10):
        for j in range(11):
            for down, across in ((0, 1), (1, 0), (-1, 0), (0, -1)):
                if not (0 <= i + down < 10 and j + across in range(11)):
                    continue
                if grid[i + down, j + across] > 1:
                    break
                out[i, j] += grid[i + down][j + across]
    return out


@case(NATIVE)
def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key
    return x * np.arange(len(x))


@case(NATIVE)
def a_read_that_a_branch_guards(x):
    total = 0.0
    for i in range(len(x)):
        if i + 1 < len(x):
            total += x[i + 1]
        twice = 2 * total
    return twice, i


@case(NATIVE)
def only_the_first_step_writes_the_argument(x):
    first = x
    for _ in range(20):
        x[0] += 1
        x = x * 0.9
    return first, x


@case(NATIVE)
def buffers_that_swap_with_the_argument(x):
    other, steps = x.copy(), 0
    while True:
        other[1:-1] = (x[2:] + x[:-2]) / 2
        change, steps = np.abs(other - x).max(), steps + 1
        x, other = other, x
        if change < 0.02:
            return x + 0, steps


@case(NATIVE)
def buffers_that_rotate_in_attributes(x):
    state = Particle()
    state.old, state.now, state.new = x, x * 0.9, np.zeros_like(x)
    for _ in range(22):
        state.new[:] = state.now - 0.5 * state.old
        state.old, state.now, state.new = state.now, state.new, state.old
    return state.now


@case(NATIVE)
def state_in_attributes(x):
    particle = Particle()
    for force in x:
        particle.push(force)
    return particle.place, particle.speed, particle.resets, particle.has_escaped


@case(NATIVE)
def a_view_and_its_base(x):
    table = np.outer(x[:10], x[10:])
    for i in range(1, len(table)):
        row = table[i]
        for j in range(len(row)):
            row[j] += 0.5 * table[i - 1, j]
    return table


@case(NATIVE)
def generator_expressions(x):
    total = sum(x[i] * x[i + 1] for i in range(len(x) - 1) if x[i] > 0)
    return total + sum(x) * max(x), any(each > 1.2 for each in x), all(each > -1 for each in x)


@case(NATIVE)
def numbers_as_indices(x):
    grid = np.zeros(9)
    for each in x:
        grid[int(each) + 4] += math.exp(each)
        grid[round(each)] -= each * math.floor(each)
    return grid


@case(NATIVE)
def comprehensions(x):
    positive = [2 * each for each in x if each > 0]
    return np.array([[a * b + at for b in x] for at, a in enumerate(x)]), sum(positive) / len(positive)


@case(NATIVE)
def a_list_that_is_read_as_it_grows(x):
    path, times = [x], [0]
    for at in range(30):
        path.append(path[-1] + 0.1 * np.sin(path[at]))
        times.append(times[-1] + 0.1)
    return np.stack(path, axis=1), np.concatenate(path), np.mean(path, axis=0) * times[-1]


@case(NATIVE)
def a_list_with_no_bound(x):
    time, pairs = 0.0, []
    while time < 50:
        time += 0.01 / (1 + x[0] ** 2)
        pairs.append((time, math.sin(time * x[1])))
    return np.array(pairs)[:, 1].mean(), len(pairs), pairs[-1][0]


@case(NATIVE)
def lists_as_tables(x):
    best = [[0.0] * (len(x) + 1) for _ in range(len(x) + 1)]
    for i in range(1, len(x) + 1):
        for j in range(1, len(x) + 1):
            best[i][j] = max(best[i - 1][j], 0.9 * best[i][j - 1]) + x[i - 1] * x[j - 1] * COEFFICIENTS[j % 20]
    return best[-1][-1] + sum(x[a] * x[b] for a, b in EDGES)


@case(NATIVE)
def masks(x):
    chosen = x > 0
    x[chosen] = np.sqrt(x[chosen])
    x[~chosen] *= 2
    table = x.reshape(4, 6)
    return x[chosen].mean(), x[x < 0.5].std(), np.max(table[table[:, 0] < 1, 1:], axis=0), len(x[chosen])


@case(NATIVE)
def positions(x):
    total = 0.0
    for at in np.nonzero(x > 0)[0]:
        total = 0.5 * total + x[at]
    for i, j in np.argwhere(np.outer(x, x) > 1):
        total += x[i] - 0.3 * x[j]
    return total


@case(NATIVE)
def windows_and_clipped_slices(x):
    out = np.zeros(len(x))
    for i in range(2, len(x) - 2):
        out[i] = np.median(x[i - 2 : i + 3]) + x[i + 2 : i - 2 : -1][0] + x[max(0, i - 5) : i + 9].mean()
        out[:i] += 0.1 * x[i - 40 : i - 5 : 2].sum() * out[:i][::-1] + np.arange(i)
        x[i - 1 : i + 1] *= 1.01
    return out


@case(NATIVE)
def householder(x):
    a = np.sin(np.outer(x[:13], x[13:])) + np.eye(13, 11)
    for k in range(11):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        a[[k, pivot]] = a[[pivot, k]]
        v = a[k:, k].copy()
        v[0] += np.sign(v[0]) * np.linalg.norm(v)
        if np.linalg.norm(v) > 0:
            v /= np.linalg.norm(v)
        a[k:, k:] -= 2 * np.outer(v, v @ a[k:, k:])
    return a


@case(FALLING_BACK)
def an_integer_that_outgrows_64_bits(x):
    factorial, total = 1, 0.0
    for k in range(1, 30):
        factorial *= k
        total += x[0] ** k / factorial
    return total


@case(FALLING_BACK)
def one_array_appended_again_and_again(x):
    path = []
    for _ in range(12):
        x += 1
        path.append(x)
    return np.array(path)


@case(FALLING_BACK)
def a_write_into_the_last_item_of_a_list(x):
    path = []
    for _ in range(12):
        x = x + 1
        path.append(x)
    x *= 2
    return np.array(path)


@case(FALLING_BACK)
def a_write_into_an_array_that_a_branch_chose(x):
    other = np.ones(len(x))
    for each in x[:12]:
        chosen = x if each > 0 else other
        chosen[-1] += 1
    return other


@case(FALLING_BACK)
def a_shape_that_changes(x):
    while len(x) > 3:
        x = x[1:] * x[0]
    return x


@case(FALLING_BACK)
def an_iterator_that_is_used_after_its_loop(x):
    pairs = zip(x, -x, strict=False)
    for a, _ in pairs:
        if a > 1:
            break
    return next(pairs)


@case(FALLING_BACK)
def a_handler_in_the_loop(x):
    total = 0.0
    for at in range(len(x)):
        try:
            total += x[2 * at]
        except IndexError:
            total -= 1
    return total


@case(FALLING_BACK)
def a_function_with_no_rule_for_varying_lengths(x):
    return np.cumsum(np.sort(x[x > 0]))


@pytest.mark.parametrize("function", NATIVE.values(), ids=NATIVE)
def test_one_trace_serves_all_data(function):
    compiled = bb.compile(function)
    for x in (X, X[::-1] * 0.7):
        assert_as_eager(function, compiled, x)
    assert is_native(compiled) and len(compiled.executables) == 1


@pytest.mark.parametrize("function", FALLING_BACK.values(), ids=FALLING_BACK)
def test_what_cannot_be_native_is_still_right(function):
    compiled = bb.compile(function)
    for x in (X, X[::-1] * 0.9):
        assert_as_eager(function, compiled, x)
    assert not is_native(compiled)


def loss_of(function):
    return lambda x: sum(np.sum(np.sin(1.0 * each)) for each in flatten(function(x * 1))[0])


@pytest.mark.parametrize("function", NATIVE.values(), ids=NATIVE)
def test_gradients_agree_with_differences(function):
    loss, step = loss_of(function), 1e-7 * np.cos(np.arange(len(X)))
    slope = bb.compile(bb.grad(loss))
    assert np.vdot(slope(X), step) == pytest.approx((loss(X + step) - loss(X - step)) / 2, rel=1e-5, abs=1e-13)
    assert is_native(slope)


@pytest.mark.parametrize("function", [branches, insertion_sort, comprehensions, masks, windows_and_clipped_slices])
def test_forward_mode_second_order_and_batches(function):
    loss, direction = loss_of(function), np.cos(np.arange(len(X)))
    slope = bb.compile(bb.grad(loss))
    assert bb.compile(lambda x: bb.jvp(loss, (x,), (direction,))[1])(X) == pytest.approx(slope(X) @ direction)
    curvature = bb.compile(bb.grad(lambda x: bb.grad(loss)(x) @ direction))(X)
    np.testing.assert_allclose(
        curvature, (slope(X + 1e-6 * direction) - slope(X - 1e-6 * direction)) / 2e-6, 1e-4, 1e-5
    )
    batch = np.stack([X, -X, X[::-1]])
    np.testing.assert_allclose(bb.compile(bb.vmap(loss))(batch), list(map(loss, batch)), 1e-11)


@pytest.mark.parametrize("function", [branches, insertion_sort, state_in_attributes, comprehensions, householder])
def test_backward_through_a_loop(function):
    w = bb.Parameter(X.copy())
    step = bb.compile(lambda: loss_of(function)(w).backward())
    step()
    np.testing.assert_allclose(w.grad.data, bb.compile(bb.grad(loss_of(function)))(X), 1e-9, 1e-12)
    assert is_native(step)


def test_the_code_does_not_grow_with_the_steps():
    def decay(x, steps):
        for _ in range(steps):
            x = x - 0.001 * np.sin(x)
        return x

    few, many = bb.compile(decay), bb.compile(decay)
    few(X, 10), many(X, 10_000)
    assert size(few) == size(many)
    for steps in (0, 3, 50, 7):
        np.testing.assert_allclose(many(X, steps), decay(X, steps))
    assert len(many.executables) == 2  # Once the count is seen to vary, it is an input.


def test_a_recurrent_cell_trains_as_it_does_eagerly(as_eager):
    def scenario(compiled):
        cell, head = nn.LSTMCell(3, 8), nn.Linear(8, 1)
        optimizer = optim.Adam([*cell.parameters(), *head.parameters()], lr=0.01)

        @compiled
        def step(x):
            optimizer.zero_grad()
            state, outputs = None, []
            for t in range(len(x)):
                state = cell(x[t], state)
                outputs.append(head(state[0]))
            loss = np.mean((np.stack(outputs) - x[..., :1]) ** 2)
            loss.backward()
            optimizer.step()
            return loss.item()

        x = np.random.default_rng(0).normal(size=(40, 2, 3)).astype(np.float32)
        return [step(x) for _ in range(4)]

    assert is_native(*as_eager(scenario))


def test_a_training_loop_is_one_call(as_eager):
    def scenario(compiled):
        w, history = bb.Parameter(np.zeros(3)), []
        optimizer = optim.SGD([w], 0.1, momentum=0.5)

        @compiled
        def train(target):
            for _ in range(50):
                optimizer.zero_grad()
                loss = np.sum((w - target) ** 2)
                loss.backward()
                optimizer.step()
                history.append(loss.item())

        for target in (X[:3], X[3:6], X[6:9]):
            train(target)
        return [w, history]

    assert is_native(*as_eager(scenario))


class SingularError(ValueError):
    def __init__(self, row, value):
        super().__init__(f"row {row} has the pivot {value:.2f}")
        self.row = row


def test_a_raise_is_a_check_that_writes_nothing():
    names = {}  # pytest would rewrite an assert of this file.
    exec("def check(x, row): assert x[row] < 5, 'too large: %d' % row", names)

    @bb.compile
    def scale(x):
        for row in range(len(x)):
            names["check"](x, row)
            if x[row] < -5:
                raise SingularError(row, x[row])
            x[row] *= 2

    x = X.copy()
    scale(x)
    assert is_native(scale)
    x[7] = 6
    before = x.copy()
    with pytest.raises(AssertionError, match="too large: 7"):
        scale(x)
    np.testing.assert_array_equal(x, before)
    x[3] = -6.125
    with pytest.raises(SingularError, match=r"row 3 has the pivot -6\.12") as caught:
        scale(x)
    assert caught.value.row == 3


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (lambda x, at: x[at + 1], IndexError),
        (lambda x, at: 1 / (at - 9), ZeroDivisionError),
        (lambda x, at: math.sqrt(x[at]), ValueError),
        (lambda x, at: int(x[at] * np.nan), ValueError),
        (lambda x, at: x[:at].max(), ValueError),
        (lambda x, at: x[:at] @ x[at:], ValueError),
        (lambda x, at: COEFFICIENTS[at], IndexError),
    ],
)
def test_a_step_that_fails_raises_as_it_does_eagerly(line, error):
    def run(x, out):
        for at in range(len(x)):
            out[at] = line(x, at)

    out = np.zeros(len(X))
    with pytest.raises(error):
        run(X, out.copy())
    with pytest.raises(error):
        bb.compile(run)(X, out)
    assert not out.any()


def test_a_variable_that_no_step_binds():
    @bb.compile
    def last_large(x):
        for at in range(len(x)):
            if x[at] > 1:
                found = at
        return found

    assert last_large(X) == np.flatnonzero(X > 1)[-1]
    with pytest.raises(UnboundLocalError, match="found"):
        last_large(0 * X)


def test_a_length_of_one_is_broadcast():
    def shifted(x):
        total = 0.0
        for at in range(1, len(x) - 1):
            total += np.sum(x[:at] * x[at : at + 1 + (x[at] > 9)])
        return total

    assert_as_eager(shifted, bb.compile(shifted), X)


def test_arrays_and_lists_of_varying_length_are_returned():
    def chosen(x):
        return x[x > 0], np.nonzero(x > 1), [(float(each), at) for at, each in enumerate(x) if each < 0]

    compiled = bb.compile(chosen)
    for x in (X, X + 1, -np.abs(X), np.abs(X)):
        assert_as_eager(chosen, compiled, x)
    assert len(compiled.executables) == 1


def test_a_list_that_outgrows_its_room_in_a_later_call():
    def times(end):
        time, found = 0.0, []
        while time < end:
            time += 1
            found.append(time)
        return found

    compiled = bb.compile(times)
    for end in (20.0, 100_000.0, 3.0):
        assert compiled(end) == times(end)


def test_prints_happen_in_their_steps(capsys):
    def report(x):
        total = 0.0
        for at in range(len(x)):
            total += x[at]
            if at % 10 == 0:
                print("step {}:".format(at), f"{total:.3f}", total > 0, [at], end=";")  # noqa: UP032

    report(X)
    wanted, compiled = capsys.readouterr().out, bb.compile(report)
    compiled(X)
    assert capsys.readouterr().out == wanted and is_native(compiled)


def test_draws_come_in_their_order():
    def walk(x, numpys, pythons):
        for at in range(2000):
            if numpys.random() < 0.5:
                x[numpys.integers(0, at % 3 + 1)] += pythons.gauss(0, 1) * numpys.normal(x[5], 1, 2).sum()
        return x

    compiled = bb.compile(walk)
    for seed in range(3):
        found, wanted = (each(X.copy(), np.random.default_rng(seed), random.Random(seed)) for each in (compiled, walk))
        np.testing.assert_allclose(found, wanted)
    assert is_native(compiled) and len(compiled.executables) == 1


def test_a_profile_says_which_loop_is_unrolled_and_why():
    def names(x):
        found = {}
        for at in range(len(x)):
            found[f"x{at}"] = 2 * x[at]
        return found

    profile = bb.profile(bb.compile(names), X)
    assert f"The loop at test_loops.py:{names.__code__.co_firstlineno + 2} is unrolled" in repr(profile)
    assert "string" in repr(profile)


def test_a_profile_says_that_a_varying_length_unrolled_a_loop():
    def areas(x):
        total = 0.0
        for i in range(len(x)):
            total += np.sum(np.cumsum(x[:i]))
        return total

    compiled, x = bb.compile(areas), np.arange(12.0)
    assert compiled(x) == areas(x)
    assert "needs the length of an array, which varies" in str(bb.profile(compiled, x))


def test_items_of_a_loops_list_that_leave_after_a_cut(capsys):
    def doubled(xs):
        return [x for each in xs for x in (each, each)]

    def run(a):
        results = []
        results += doubled([a * k for k in range(8)] + [a + 1, a + 2])
        print("between")
        return results

    found = bb.compile(run)(a := np.arange(3.0))
    np.testing.assert_array_equal(found, run(a))
    assert found[0] is found[1]


def count_passes(monkeypatch):
    passes, attempt = [], tracer._Tracer._attempt
    monkeypatch.setattr(tracer._Tracer, "_attempt", lambda *given: passes.append(1) or attempt(*given))
    return passes


def test_passes_do_not_multiply_with_nesting(monkeypatch):
    def nested(x):
        found = []
        for i in range(10):
            a = 0
            for j in range(10):
                b = 0
                for k in range(10):
                    c = 0
                    for value in x:
                        c = c + value * k
                        found.append(c)
                    b = b + c * j
                a = a + b * i
            found.append(a)
        return np.array(found)

    passes, x = count_passes(monkeypatch), np.arange(10.0)
    assert bb.compile(nested)(x).tolist() == nested(x).tolist()
    assert len(passes) < 100


def test_a_result_that_widens_after_the_first_pass_settles(monkeypatch):
    def search(x, k):
        at = 0
        for i in range(len(x)):
            if x[i] > 8:
                return at * 1
            at = k[i]
        return -1.0

    passes, x, k = count_passes(monkeypatch), np.arange(12.0), np.arange(12)
    assert bb.compile(search)(x, k) == search(x, k)
    assert len(passes) < 30


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_trapezoid_rule_serves_every_length(as_eager, dtype):
    def area(y, x):
        kept = y > 0
        return np.trapezoid(y[kept] ** 2, x[kept]) + np.trapezoid(y[kept])

    def scenario(decorator):
        both, x = decorator(bb.value_and_grad(area)), np.linspace(0, 1, 12, dtype=dtype) ** 2
        for count in (5, 0, 1, 12):
            yield both((count - np.arange(12, dtype=dtype)) / 4, x)

    (compiled,) = as_eager(scenario)
    assert len(compiled.executables) == 1
