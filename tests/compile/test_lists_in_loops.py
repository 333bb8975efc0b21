"""Loops over lists of arrays, and loops that write into the lists that they are given."""

import copy

import numpy as np
import pytest

import bibun as bb
from tests.compile.conftest import assert_alike, plain

CASES = {}


def case(make, *, is_native=True):
    return lambda function: CASES.setdefault(function.__name__, (function, make, is_native))[0]


def numbers(random):
    return [random.integers(0, 99, 14).tolist()]


def matrix(random):
    return [(random.normal(size=(10, 10)) + 9 * np.eye(10)).tolist(), [1, *random.normal(size=9).tolist()]]


def vectors(random):
    return [list(map(np.array, each)) for each in random.normal(size=(2, 10, 3))]


@pytest.mark.parametrize("name", CASES)
def test_compiled_equals_eager(name):
    function, make, is_native = CASES[name]
    compiled = bb.compile(function)
    for seed in range(3):
        found = []
        for each in (compiled, function):
            given = make(np.random.default_rng(seed))
            items = list(map(copy.copy, given))  # These hold the very rows, which must see the writes.
            found.append(plain([each(*given), given, items]))
        assert_alike(*found)
    if is_native:
        (segment,) = compiled.last_path
        assert not segment.structure.unrolled
        assert len(compiled.executables) == 1


@case(numbers)
def bubble_sort(items):
    for end in range(len(items) - 1, 0, -1):
        for at in range(end):
            if items[at] > items[at + 1]:
                items[at], items[at + 1] = items[at + 1], items[at]
    return items, items[0]


@case(numbers)
def running_mean(items):
    for at in range(1, len(items)):
        items[at] = (items[at] + items[at - 1]) / 2
    items[-1] = True


@case(matrix)
def eliminate(a, b):
    for k in range(len(a)):
        for i in range(k + 1, len(a)):
            factor = a[i][k] / a[k][k]
            for j in range(k, len(a)):
                a[i][j] -= factor * a[k][j]
            b[i] -= factor * b[k]
    return a[2]


@case(matrix)
def rows_change_places(a, b):
    own, third = [[2 * x for x in row] for row in a], a[3]
    for at in range(1, len(a)):
        a[0][at] += a[0][at - 1]
    for k in range(len(a)):
        for i in range(k + 1, len(a)):
            if a[i][0] > a[k][0]:
                a[i], a[k] = a[k], a[i]
                own[k], own[i] = own[i], own[k]
        own[k][1] += b[k]
    third[1] = 7.0
    return own, own[2], a[2], np.array(own)


@case(matrix, is_native=False)
def written_before_and_after(a, b):
    first = a[1]
    first[0] = 5.0
    for at in range(len(a)):
        a[at][at] += a[at][0]
    text = repr(a[3])
    first[2] = first[1]
    b.append(len(text) > 0)
    a.reverse()
    return a[-2] is first


@case(lambda random: [[[0.0] * 10] * 10], is_native=False)
def one_row_many_times(a):
    for at in range(len(a)):
        a[at][at] = a[at][at - 1] + 1


@case(vectors)
def nearest(points, centres):
    total = 0.0
    for point in points:
        total += min(np.sum((point - centres[0]) ** 2), 2.0)
        for at in range(1, len(centres)):
            total += centres[at] @ point
    return total


@case(vectors)
def moved_in_place(positions, speeds):
    for _ in range(9):
        for i, speed in enumerate(speeds):
            for j in range(len(positions)):
                speed += 0.01 * (positions[j] - positions[i])
        for i in range(len(positions)):
            positions[i] += 0.1 * speeds[i]
    return positions[0]


@case(vectors)
def bound_anew(positions, speeds):
    moved = [each * 1 for each in (*positions,)]
    for at in range(len(moved)):
        old = moved[at]
        moved[at] = old + speeds[at]
        moved[at - 1] = moved[at - 1] * old
    return moved


@case(vectors, is_native=False)
def written_by_another_name(positions, _):
    first, total = positions[0], 0.0
    for at in range(len(positions)):
        first += 1
        total += positions[at // 2][0]
    return total


@case(vectors, is_native=False)
def last_item_is_the_array_itself(positions, _):
    for each in positions:
        each *= 2
    each += 1


@case(vectors, is_native=False)
def one_array_many_times(positions, _):
    for each in [positions[0], positions[1]] * 5:
        each += 1


@case(vectors)
def made_by_a_loop_and_written(positions, speeds):
    forces, moved = [np.zeros(3) for _ in positions], [each + 1 for each in positions]
    for i in range(len(forces)):
        for j in range(i):
            forces[i] += moved[j]
            forces[j][0] -= speeds[i][1]
    moved[0] *= 2
    return forces, moved


@case(vectors, is_native=False)
def appended_twice_and_written(positions, _):
    found = []
    for each in positions:
        found.append(twice := each * 2)
        found.append(twice)
    found[0] += 1
    return found


@case(vectors, is_native=False)
def written_through_the_list_while_carried(positions, _):
    found, last, total = [np.zeros(3) for _ in positions], np.ones(3), 0.0
    for each in positions:
        found[-1] += 1
        total += last[0]
        last = each * 2
        found.append(last)
    return total


@case(vectors, is_native=False)
def arguments_stay_themselves(positions, _):
    return [each for each in positions if each[0] > -9]


def test_a_returned_list_holds_the_arrays_that_it_was_given():
    def path(start):
        found = [start]
        for _ in range(20):
            found.append(found[-1] * 2)
        return found

    compiled, (positions, _) = bb.compile(path), vectors(np.random.default_rng(0))
    assert compiled(positions[0])[0] is positions[0]
    assert not compiled.last_path[0].structure.unrolled
    assert bb.compile(arguments_stay_themselves)(positions, None)[3] is positions[3]


def test_the_last_item_of_a_returned_list_is_the_array_returned_beside_it():
    def path(state):
        found = []
        for _ in range(20):
            found.append(state := state * 2)
        return state, found

    state, found = bb.compile(path)(np.ones(2))
    assert state is found[-1]


def test_a_gradient_reaches_each_array_of_a_list():
    given = vectors(np.random.default_rng(0))
    compiled = bb.compile(bb.grad(nearest, (0, 1)))
    np.testing.assert_allclose(compiled(*given), bb.grad(nearest, (0, 1))(*given))
    assert not compiled.last_path[0].structure.unrolled


def test_a_variable_is_taken_from_a_list_after_a_cut(as_eager):
    def scenario(compiled):
        w, unused = bb.Parameter(np.ones(2)), bb.Parameter(np.ones(2))

        @compiled
        def step(x):
            found = [w * value for value in x]
            print(end="")
            (found[3].sum() + 0 * unused.sum()).backward()

        step(np.arange(12.0))
        yield w.grad, unused.grad

    as_eager(scenario)
