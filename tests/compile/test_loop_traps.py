"""Programs in which a native loop or branch could lose something that Python keeps. Each must do as it does eagerly."""

import math
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import bibun as bb
from bibun.trees import flatten

MIXED = np.random.default_rng(1).normal(size=12)
TRAPS, NATIVE = {}, {}
KEY, POSITION, STORE = "level", 1, {}


def trap(function):
    return TRAPS.setdefault(function.__name__, function)


def native(function):
    return NATIVE.setdefault(function.__name__, trap(function))


def outcome(function, x):
    random.seed(0)
    leaves, structure = flatten(function(x.copy()))
    return structure, [each.data if isinstance(each, bb.Variable) else each for each in leaves]


@pytest.mark.parametrize("name", TRAPS)
def test_compiled_equals_eager(name):
    compiled = bb.compile(TRAPS[name])
    for x in (MIXED, -abs(MIXED)):
        (structure, found), (expected, wanted) = outcome(compiled, x), outcome(TRAPS[name], x)
        assert structure == expected
        for ours, theirs in zip(found, wanted, strict=True):
            assert (type(ours), np.shape(ours)) == (type(theirs), np.shape(theirs))
            assert np.asarray(ours).dtype == np.asarray(theirs).dtype
            assert ours == (theirs if isinstance(theirs, int) else pytest.approx(theirs, rel=1e-12))
        if name in NATIVE:
            (segment,) = compiled.last_path
            assert not segment.structure.unrolled


# Identity.


@trap
def chosen_array_is_itself(x):
    a, b, count = x + 1, x + 2, 0
    for value in x:
        count += (a if value > 0 else b) is a
    return count, (a if x[0] > 0 else b) is a


@native
def returned_early(x):
    for value in x:
        if value > 0:
            return x * value
    return x * 2


@trap
def attribute_given_one_list_or_another(x):
    state = SimpleNamespace(first=[1.0, 2.0], second=[3.0, 4.0])
    state.active = state.first
    if x[0] > 0:
        state.active = state.second
    state.active[0] = 9.0
    return vars(state)


@trap
def list_in_an_attribute_and_a_variable(x):
    state = SimpleNamespace(pair=[0.0, 0.0])
    for value in x:
        state.pair = pair = [value, value]
    pair[0] = 9.0
    return state.pair


@trap
def list_changed_and_then_replaced(x):
    state = SimpleNamespace(pair=[0.0, 0.0])
    first = state.pair
    for value in x:
        state.pair[0] += 1
        state.pair = [value, state.pair[0]]
    return state.pair, first


@trap
def lists_that_change_places(x):
    state = SimpleNamespace(old=[1.0, 2.0], new=[3.0, 4.0])
    first = state.old
    for value in x:
        state.old[0] = state.new[1] + value
        state.old, state.new = state.new, state.old
    return first, state.old


@trap
def first_list_changed_by_its_other_name(x):
    pair = other = [1.0, 2.0]
    total = 0.0
    for value in x:
        other[0] = 5.0
        total += pair[0]
        pair = [value, value]
    return total


@native
def attribute_given_a_new_list_each_step(x):
    state = SimpleNamespace(pair=[0.0, 1.0])
    for value in x:
        state.pair = [state.pair[1] + value, state.pair[0]]
    return state.pair


@trap
def one_row_or_another(x):
    table = [[0.0] * 12 for _ in range(12)]
    for at in range(12):
        table[at][at] = 1.0
        row = table[at] if x[at] > 0 else table[at - 1]
        row[0] = x[at]
    return table


@trap
def row_is_itself(x):
    table = [[0.0] * 2 for _ in range(12)]
    row = table[3]
    for at in range(12):
        table[at][1] = x[at]
    return table[3] is row


@trap
def array_with_no_axes_that_becomes_a_number(x):
    total = first = np.array(0.0)
    for value in x:
        total += value
        total = total * 2
    return first, total


def test_a_write_by_an_unknown_call_cannot_miss_another_name():
    def shuffle_the_chosen(x):
        chosen, a, b = x, x + 1, x + 2
        for value in x:
            chosen = a if value > 0 else b
        np.random.default_rng(0).shuffle(a)
        return chosen

    with pytest.raises(bb.CompileError, match="shuffle writes into an array"):
        bb.compile(shuffle_the_chosen)(MIXED)


# One place by two keys.


@native
def last_item_by_two_indices(x):
    pair, total = [0.0, 0.0], 0.0
    for value in x:
        total += pair[-1] + pair[POSITION]
        pair[1] = value
    return total


@native
def entry_by_a_global_key(x):
    STORE["level"], total = 0.0, 0.0
    for value in x:
        total += STORE[KEY]
        STORE["level"] = value
    return total


@native
def default_for_a_global_key(x):
    weights = {"level": 2.0}
    return sum(value * weights.get(KEY, 1.0) for value in x)


def test_a_slice_sees_what_earlier_steps_wrote_when_lengths_vary():
    @bb.compile
    def bubble_sort(items):
        for _ in range(len(items)):
            for at, following in enumerate(items[1:]):
                if items[at] > following:
                    items[at], items[at + 1] = following, items[at]
        return items

    for length in (6, 9):
        assert bubble_sort(list(range(length, 0, -1))) == list(range(1, length + 1))


# Numbers.


@native
def count_in_an_array_with_no_axes(x):
    count, total = np.array((x[0] > -9) * np.ones((), int)), 0.0
    for value in x:
        if count < 3:
            total += value
        count += 1
    return total


@trap
def integer_that_no_float_holds(x):
    last, total = 2**53 + 1, 0.0
    for value in x:
        total += last % 2
        last = float(value)
    return total


@trap
def largest_integer_for_infinity(x):
    distances, count = [0, *[sys.maxsize] * 11], 0
    for at in range(12):
        if distances[at] + 1 < 5:
            count += 1 + int(x[at])
    return count


@trap
def sum_of_long_integers(x):
    return sum([2**62 + int(value) for value in x])


@native
def negative_powers(x):
    return sum(x[at] * 2**-at for at in range(12))


@trap
def powers_of_either_sign(x):
    return sum(x[at] * 2 ** (3 - at) for at in range(12))


@trap
def range_from_an_unsigned_integer(x):
    return sum(at for at in range((x > 0).sum().astype(np.uint8), 20))


def test_a_second_trace_finds_overlapping_arrays_for_itself():
    def step(x, views):
        product = 1
        for value in x:
            if value > -9:
                product *= 1000
        views[0][0] += 1
        return product, views[1][0]

    memory = np.zeros(3)
    assert bb.compile(step)(MIXED, [memory[1:], memory[1:2]]) == (1000**12, 1.0)


# Lists and iterators.


@trap
def queue_that_grows_while_it_is_read(x):
    queue, total = list(x), 0.0
    for value in queue:
        total += value
        if value < -0.8:
            queue.append(value / 2)
    return total


@trap
def array_of_no_rows(x):
    return np.array([x * value for value in x if value > 0])


@trap
def sum_of_no_rows(x):
    return sum([x * value for value in x if value > 0])


@native
def both_sides_append(x):
    table = []
    for level in x:
        row = []
        for value in x:
            if value > level:
                row.append(1)
            else:
                row.append(0)
        table.append(row)
    return table


@native
def draws_beside_a_short_list(x):
    total = 0.0
    for value in x:
        moves = [0.0]
        if value > 0:
            moves.append(value)
        if value < 0.5:
            moves.append(-value)
        total += moves[random.randrange(len(moves))]
    return total


@trap
@np.errstate(over="ignore")
def sum_of_bytes_wraps_round(x):
    return sum([value + 1 for value in (abs(x) * 100).astype(np.uint8)])


def test_a_loop_over_many_objects_is_reported_as_unrolled():
    @bb.compile
    def total(samples):
        found = 0.0
        for each in samples:
            found += each.x.sum()
        return found

    assert total([SimpleNamespace(x=MIXED * at) for at in range(10)]) == pytest.approx(45 * MIXED.sum())
    (reason,) = total.last_path[0].structure.unrolled.values()
    assert "list or tuple" in reason


@trap
def types_of_iterators(x):
    return isinstance(zip(x, x, strict=True), zip), isinstance(enumerate(x), enumerate)


@trap
def generator_closed_by_a_break(x):
    closed = []

    def values():
        try:
            for value in x:
                yield 2 * value
        finally:
            closed.append(1)

    for value in values():
        if value < 0:
            break
    return closed


# Lengths that vary.


@native
def inner_loop_writes_into_a_computed_array(x):
    total = 0.0
    for count in range(1, 12):
        running, weights = x[:count] * 2, np.zeros(count)
        for at in range(1, count):
            running[at] += running[at - 1]
            weights[at] = x[at]
        total += running @ np.flip(weights)
    return total


@native
def gradient_through_a_bare_ndarray(x):
    def total(y):
        squares = np.ndarray(12, dtype=float)
        for at in range(12):
            squares[at] = y[at] ** 2
        return squares.sum()

    return bb.grad(total)(x)


def test_an_argument_is_sliced_by_a_varying_bound_and_written():
    @bb.compile
    def add_head(x, count):
        x[4] += x[:count].sum()

    for count in (1, 2, 3, 6, 7, 6):
        add_head(x := np.ones(9), count)
        assert x[4] == 1 + count


def test_a_masked_array_does_not_slip_past_errstate():
    def logarithms(x):
        with np.errstate(all="raise"):
            found = np.log(x[x < 5])
        return found.sum()

    with pytest.raises((FloatingPointError, bb.CompileError)):
        bb.compile(logarithms)(MIXED)


# Draws and prints.


@trap
def choice_among_integers_and_floats(x):
    return sum(value * random.choice([0.5, 1]) for value in x)


@trap
def chosen_array_is_written_into(x):
    arrays = [x * 1, x * 2]
    for _ in x:
        random.choice(arrays)[0] += 1
    return arrays


def test_a_loop_that_has_printed_is_not_run_again(capsys):
    def overflow(x):
        product = 1
        for at in range(len(x)):
            product *= 1000
            print(at)
        return product

    with pytest.raises(OverflowError, match="64 bits"):
        bb.compile(overflow)(MIXED)
    assert capsys.readouterr().out.split().count("0") == 1


# Gradients of Variables.


@trap
def parameter_of_a_side_never_taken(x):
    used, rare = bb.Parameter(np.ones(2)), bb.Parameter(np.ones(2))
    loss = used.sum()
    for value in x:
        if value > 0:
            loss = loss + (rare * value).sum()
    loss.backward()
    return used.grad, rare.grad


@trap
def leaf_made_by_the_last_step(x):
    weights = bb.Variable(np.ones(2))
    for value in x:
        weights = bb.Variable(weights.data * value)
    (weights * weights).sum().backward()
    return weights.grad


@trap
def passed_on_under_no_grad(x):
    weights = bb.Parameter(np.ones(2))
    state = weights * 2
    with bb.no_grad():
        for value in x:
            if value > 0:
                state = state * value
    (state.sum() + weights.sum()).backward()
    return weights.grad


@trap
def listed_before_no_grad(x):
    weights = bb.Parameter(np.ones(2))
    states = [weights * 2]
    with bb.no_grad():
        for value in x:
            states.append(weights * value)
    (states[0].sum() + weights.sum()).backward()
    return weights.grad


@trap
def appended_under_no_grad(x):
    weights, states = bb.Parameter(np.ones(2)), []
    for value in x:
        state = weights * value
        with bb.no_grad():
            states.append(state)
    (states[-1].sum() + weights.sum()).backward()
    return weights.grad


@trap
def masked_and_first_read_under_no_grad(x):
    weights = bb.Parameter(x)
    kept = weights[x > -1] * 2
    with bb.no_grad():
        np.sort(kept.data)
    (kept.sum() + weights.sum()).backward()
    return weights.grad


@native
def graph_that_only_a_skipped_loop_keeps(x):
    weights = bb.Parameter(np.ones(2))
    state = weights * 2
    for at in range((x > 0).sum()):
        state = np.full(2, x[at])
    (state.sum() + weights.sum()).backward()
    return weights.grad


def test_code_that_may_raise_is_native_until_it_does():
    def roots(x, log):
        log.append(len(x))
        if x[0] > 9:
            raise ValueError("too large")
        for at in range(len(x)):
            try:
                x[at] = math.sqrt(x[at])
            except ValueError:
                x[at] = -1
        return x

    compiled, log = bb.compile(roots), []
    np.testing.assert_array_equal(compiled(abs(MIXED), log), np.sqrt(abs(MIXED)))
    (segment,) = compiled.last_path
    assert not segment.structure.unrolled
    with pytest.raises(ValueError, match="too large"):
        compiled(MIXED + 20, log)
    np.testing.assert_array_equal(compiled(MIXED.copy(), log), roots(MIXED.copy(), []))
    assert log == [12] * 3
