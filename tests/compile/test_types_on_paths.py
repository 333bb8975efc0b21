"""A native loop or branch gives each value the type, graph and order in memory that its path gives in Python."""

import numpy as np
import pytest

import bibun as bb
from tests.compile.conftest import assert_alike, plain

MIXED = np.random.default_rng(1).normal(size=12)
INPUTS = (MIXED, -abs(MIXED), abs(MIXED))
PROGRAMS, NATIVE = {}, set()


def program(function):
    return PROGRAMS.setdefault(function.__name__, function)


def native(function):
    NATIVE.add(function.__name__)
    return program(function)


def outcome(function, *args):
    try:
        return plain(function(*args))
    except (ArithmeticError, AttributeError, ValueError) as error:
        return [type(error).__name__]


def is_native(compiled):
    return len(compiled.last_path) == 1 and not compiled.last_path[0].structure.unrolled


@pytest.mark.parametrize("name", PROGRAMS)
def test_compiled_equals_eager(name):
    compiled = bb.compile(PROGRAMS[name])
    for x in INPUTS:
        assert_alike(outcome(compiled, x.copy()), outcome(PROGRAMS[name], x.copy()))
    assert is_native(compiled) or name not in NATIVE


def positive_sum(x, total=0):
    for value in x:
        if value > 0:
            total += value
    return total


@native
def sum_that_may_stay_an_integer(x):
    total = positive_sum(x)
    return (
        total,
        total + 1,
        -total,
        total / 2,
        total * np.int64(2),
        np.abs(total),
        total > 1,
        sum(x[: np.argmax(x > 0)]),
    )


@native
def python_float_divides_by_zero(x):
    return 1.0 / positive_sum(x, 0.0)


@native
def numpy_float_does_not(x):
    with np.errstate(all="ignore"):
        return x[0] / positive_sum(x, 0.0)


@native
def extremum_is_one_of_its_arguments(x):
    best = 0
    for value in x:
        best = max(best, value)
    return best, min(0.5, x[0]), x[1] if x[1] > 0 else 0


@native
def attribute_and_inner_loop(x):
    state = {"total": 0, "last": False}
    for _ in range(9):
        state["total"] = 0
        for value in x:
            if value > 1:
                state["total"] += value
        state["last"] = state["total"] * 2
    return state


@program
def type_is_asked(x):
    total = positive_sum(x)
    return type(total).__name__, isinstance(total, float), f"{total:.3}" if total else str(total)


@program
def type_decides_a_dtype(x):
    total, found = positive_sum(x, 0.0), []
    for value in x:
        found.append(np.ones(2, np.float32) * total)
        total = total + value
    return found[0], found[-1], np.array([positive_sum(x), 1])


@program
def integer_outgrows_a_float(x):
    total = positive_sum(x) + 1
    for _ in range(40):
        total = total * 3 % 2**60
    return total if x.max() < 0 else 0


@native
def list_of_integers_and_floats(x):
    items, table = [0] * 12, [[0] * 2 for _ in range(12)]
    for at, value in enumerate(x):
        if value > 0:
            items[at] = table[at][1] = value
    return items, table, items[3], sum(items), max(items), min(items)


@program
def array_of_such_a_list(x):
    items = [0] * 12
    for at, value in enumerate(x):
        if value > 0:
            items[at] = value
    return np.array(items), np.array([at for at in range(12) if x[at] > 0])


@native
def large_integer_against_a_float(x):
    count = 2**53
    for value in x:
        count += 1 if value > 0 else 0
    edge = float(count)
    return count == edge, count > edge, edge <= count, count + 1 > 2.0**53, edge == 2**53 + 1, edge < 2**53 + 1


@program
def transposed_in_each_step(x):
    a, b = x.reshape(3, 4)[:, :3] + 1, x.reshape(3, 4)[:, :3] + 2
    for _ in range(10):
        a = (a + 1).T
    for value in x:
        b = b.T * 2 if value > -9 else b.T + 1
    a.reshape(-1)[0] = b.reshape(-1)[0] = 0
    return a, b


@program
def write_into_a_broadcast_number(x):
    np.broadcast_to(x.sum(), (3,))[0] = 1


@program
def row_held_across_a_cut(x):
    table = [[0.0] * 2 for _ in range(12)]
    first = table[3]
    for at, value in enumerate(x):
        table[at][1] = value
    second = table[4]
    sorted_again = repr(table) and table
    first[0], second[0], table[3][1] = 1.0, 2.0, 3.0
    return sorted_again, first[1], table[4] is second


def first_above(x, level):
    for at, value in enumerate(x):
        if value > level:
            return at
    return None


@native
def index_or_none(x):
    return first_above(x, 0.5)


@native
def none_until_one_is_found(x):
    best = pair = None
    for at, value in enumerate(x):
        if value > 0 and (best is None or value < best):
            best, pair = value, (at, x * value)
    if pair is None:
        return x + 1
    return pair[1] + pair[0]


@native
def none_from_a_call_in_a_loop(x):
    total = 0
    for level in x:
        found = first_above(x, level)
        if found:
            total += found
        total += 100 if found is None else 0
    return total


def bracket(x, level):
    for at in range(1, len(x)):
        if x[at - 1] < level < x[at]:
            return at, x[at]
    return None, None


@native
def pair_or_nones(x):
    total = 0.0
    for level in x:
        at, value = bracket(x, level)
        if at is not None:
            total += at * value
    return bracket(x, total / 99)


@program
def none_is_passed_on(x):
    found, count = None, 0
    for value in x:
        count += (lambda other: other is None)(found)
        if value > 0:
            found = value
    return count, found, locals()["found"], [first_above(x, 0)]


def test_a_varying_integer_near_the_largest():
    def count_on(start, x):
        for value in x:
            start += 1 if value > 0 else 0
        return start

    compiled = bb.compile(count_on)
    for start in (1, 2, 2**63 - 3, 3):
        assert compiled(start, abs(MIXED)) == start + 12


def test_ties_share_the_gradient_of_a_maximum():
    def peaks(x):
        return sum(x[at:].max() - 2 * x[:at].min() for at in range(1, len(x)))

    x = np.array([1.0, 3, 3, 1, 3, 1, 3, 2, 2, 2, 1])
    compiled = bb.compile(bb.grad(peaks))
    np.testing.assert_allclose(compiled(x), bb.grad(peaks)(x))
    assert is_native(compiled)


def test_print_shows_the_type_of_each_step(capsys):
    def show(x):
        total = 0
        for value in x:
            print(total, f"{total!r}")
            total = total + value if value > 0 else 1

    show(MIXED)
    wanted, compiled = capsys.readouterr().out, bb.compile(show)
    compiled(MIXED)
    assert capsys.readouterr().out == wanted
    assert is_native(compiled)


# Variables.


def accumulated(w, v, x):
    total = 0
    for value in x:
        if value > 0:
            total = total + w * value
    return total


def asked(w, v, x):
    total, count = np.zeros(2), 0
    for value in x:
        count += isinstance(total, bb.Variable)
        total = total + w * value
    return count, accumulated(w, v, x + 9).requires_grad


def renamed(w, v, x):
    other = w
    for value in x:
        if value > 0:
            other = other * value
    other.backward()
    return other.grad if other.creator is None else None


def last_of_a_list(w, v, x):
    items = []
    for value in x:
        items.append(w * value if value > 0 else v * value)
    items[-1].backward()


def uneven_list(w, v, x):
    items = [x[0]]
    for value in x:
        items.append(w * value)
    return items


@pytest.mark.parametrize("function", [accumulated, asked, renamed, last_of_a_list, uneven_list])
def test_a_value_has_a_graph_only_where_its_path_gives_one(function):
    compiled = bb.compile(function)
    for x in INPUTS:
        found = []
        for each in (compiled, function):
            w, v = bb.Parameter(2.0), bb.Parameter(3.0)
            found.append([outcome(each, w, v, x), plain(w.grad), plain(v.grad)])
        assert_alike(*found)


def test_no_grad_in_a_loop_inside_a_transform_gives_a_variable(as_eager):
    def scenario(compiled):
        w = bb.Parameter(np.ones(3))

        def loss(v, x):
            for i in range(12):
                v = v * 1.1
                with bb.no_grad():
                    last = w * x * i
            kept.append(last)
            return v.sum()

        kept = []
        yield compiled(lambda x: bb.grad(loss)(x, x))(np.ones(3)), kept

    as_eager(scenario)
