"""An array that a native loop or branch only hands on is the same array afterwards, and not a copy of it."""

import itertools
import queue
from types import SimpleNamespace

import numpy as np
import pytest

import bibun as bb
from bibun.trees import flatten

NATIVE, OTHERS, QUEUE = {}, {}, queue.Queue()


def native(function):
    return NATIVE.setdefault(function.__name__, function)


def cautious(function):
    return OTHERS.setdefault(function.__name__, function)


@native
def no_step(x, limit):
    while x[0] < limit:
        x = x + 1
    return x


@native
def view_of_the_result(x, limit):
    while x[0] < limit:
        x = x + 1
    return x[::2]


@native
def never_replaced(x, limit):
    best = x
    for i in range(20):
        if i < limit - 1:
            best = x * i
    return best


@native
def best_is_the_last(x, limit):
    best = x
    for i in range(20):
        x = x + 1
        if i < limit - 1:
            best = x
    return x, best


@native
def one_step_behind(x, limit):
    old = new = x * 2
    while new[0] < limit:
        old, new = new, new + 1
    return old, new


@native
def made_in_an_inner_loop(x, limit):
    old = new = x
    for i in range(12):
        old = new
        while new[0] < min(i, limit - 5):
            new = new + 0.5
    return old, new


@native
def through_two_loops(x, limit):
    first = x
    while first[0] < limit - 20:
        first = first + 1
    second = first
    while second[0] < min(limit, 8):
        second = second + 1
    return first, second


@native
def in_an_attribute(x, limit):
    box = SimpleNamespace(value=x)
    for i in range(20):
        if i < limit - 1:
            box.value = box.value + 1
    return box.value


@native
def by_while_loop(x, limit):
    box = SimpleNamespace(value=x)

    def step(count):
        box.value = box.value + 1
        return count + 1

    bb.while_loop(lambda count: count < limit, step, x[0])
    return box.value


@native
def by_cond_in_scan(x, limit):
    box = SimpleNamespace(value=x)

    def grow():
        box.value = box.value + 1

    bb.scan(lambda _, i: (bb.cond(i < limit, grow, lambda: None), None), None, np.arange(1.0, 20))
    return box.value


@native
def data_of_a_variable(x, limit):
    return never_replaced(bb.Variable(x, requires_grad=False), limit).data


@native
def data_of_two_results(x, limit):
    first = bb.Variable(x) * 2
    return first.data, never_replaced(first, limit).data


@cautious
def written_through_data(x, limit):
    first = bb.Variable(x) * 2
    never_replaced(first, limit).data[0] = 7
    return first.data.copy()


@native
def disjoint_views(x, limit):
    state = np.stack([x, x])
    for _ in range(20):
        state = state + limit
        position, speed = state
    return position, speed


@cautious
def a_row(x, limit):
    table = np.outer(np.arange(12.0), x)
    best = x * 2
    for row in table:
        if row[0] < limit - 1:
            best = row
    return table, best


@cautious
def starts_as_a_view(x, limit):
    part = x[1:]
    while part[0] < limit:
        part = part + 1
    return part


@cautious
def an_item_of_a_list(x, limit):
    items = [x * 1, x, *(x * k for k in (2, 3, 4, 5, 6, 7, 8)), x * 9]
    best = x * 2
    for item in items:
        if item[0] < limit:
            best = item
    return items, best


@cautious
def across_a_cut(x, limit):
    y = x
    while y[0] < limit:
        y = y + 1
    print(end="")
    return y


@cautious
def kept_by_an_unknown_call(x, limit):
    y = x
    while y[0] < limit:
        y = y + 1
    QUEUE.put(y)
    return QUEUE.get()


def outcome(function, limit):
    """The values, and for each pair of arrays whether they are one and whether they overlap."""
    arrays = [x := np.array([1.0, 2.0, 3.0]), *flatten(function(x, limit))[0]]
    pairs = itertools.combinations(arrays, 2)
    return [each.tolist() for each in arrays], [(a is b, np.shares_memory(a, b)) for a, b in pairs]


@pytest.mark.parametrize("name", NATIVE | OTHERS)
def test_the_same_arrays_are_one(name):
    compiled = bb.compile(function := (NATIVE | OTHERS)[name])
    for limit in (10.0, 0.0, 30.0, 2.0, 10.0):
        assert outcome(compiled, limit) == outcome(function, limit)
    if name in NATIVE:
        (segment,) = compiled.last_path
        assert not segment.structure.unrolled
        assert len(compiled.executables) == 1


def test_a_count_of_steps_that_varies_stays_native():
    @bb.compile
    def halved(u, count):
        for _ in range(count):
            u = u / 2
        return u

    x = np.ones(3)
    assert [halved(x, count) is x for count in (10, 11, 12, 0, 13)] == [False, False, False, True, False]
    assert len(halved.executables) == 2


def test_a_parameter_keeps_its_array_if_no_step_runs(as_eager):
    def scenario(compiled):
        w = bb.Parameter(np.ones(2))

        def step(count):
            w.data = w.data * 2
            return count - 1

        train = compiled(lambda count: bb.while_loop(lambda count: count > 0, step, count))
        for count in (0.0, 2.0, 0.0):
            old = w.data
            train(np.float64(count))
            yield w.data is old, old, w.data

    as_eager(scenario)


def test_a_write_after_cond_reaches_both_names():
    def function(x):
        box = SimpleNamespace(value=x * 1)
        old = box.value
        bb.cond(x[0] > 0, lambda: setattr(box, "value", box.value + 1), lambda: None)
        old += 5
        return box.value.copy()

    with pytest.warns(RuntimeWarning, match="another name"):
        assert bb.compile(function)(np.zeros(2)).tolist() == [5, 5]


def test_a_view_is_refused_once_the_loop_has_drawn():
    rng = np.random.default_rng(0)

    @bb.compile
    def any_row(table):
        for _ in range(20):
            row = table[rng.integers(3)]
        return row

    with pytest.raises(bb.CompileError, match=r"\.copy\(\)"):
        any_row(np.eye(3))


def squares(w):
    hidden = w * 1
    for _ in range(20):
        hidden = hidden * 1.01
        square = hidden * hidden
    return hidden, square


def test_retain_grad_between_results_of_a_loop(as_eager):
    def scenario(compiled):
        w = bb.Parameter(np.ones(2))

        @compiled
        def slope():
            hidden, square = squares(w)
            square.sum().backward(retain_grad=True)
            return hidden.grad

        yield slope()

    as_eager(scenario)


def test_retain_grad_after_the_call_raises_only_where_it_would_miss():
    w = bb.Parameter(np.ones(2))
    hidden, square = bb.compile(squares)(w)
    hidden.sum().backward(retain_grad=True)
    assert hidden.grad.data.tolist() == [1, 1]
    square.sum().backward(retain_grad=True)
    assert w.grad.data == pytest.approx(1.01**20 + 2 * 1.01**40)
    with pytest.raises(RuntimeError, match="retain_grad cannot"):
        _ = hidden.grad
