"""A native loop's list holds copies. Where Python's would hold one array twice, a write must reach both places."""

import numpy as np
import pytest

import bibun as bb

N = 12
REPEATING, DISTINCT = [], []


def written_in_turn(result):
    """Its contents after a different write into each of its arrays, which shows those that share memory."""

    def arrays(tree):
        return [tree] if isinstance(tree, np.ndarray) else [x for each in tree for x in arrays(each)]

    for at, array in enumerate(found := arrays(result)):
        array += at + 1
    return np.concatenate([each.ravel() for each in found])


def check(function):
    compiled = bb.compile(function)
    for _ in range(2):
        np.testing.assert_allclose(*(written_in_turn(each(np.arange(1.0, 4))) for each in (compiled, function)))
    return compiled


@REPEATING.append
def in_two_lists(x):
    a, b = [], []
    for i in range(N):
        y = x * i
        a.append(y)
        b.append(y)
    return a, b


@REPEATING.append
def twice_in_one_list(x):
    a = []
    for i in range(N):
        y = x * i
        a.append(y)
        a.append(y)
    return a


@REPEATING.append
def the_same_in_each_step(x):
    a = []
    y = x * 2
    for _ in range(N):
        a.append(y)
    return a


@REPEATING.append
def the_best_so_far(x):
    a = []
    best = x * 2
    for i in range(N):
        y = x * np.sin(i)
        if y[0] > best[0]:
            best = y
        a.append(best)
    return a


@REPEATING.append
def before_and_after_each_step(x):
    a = []
    y = x * 2
    for _ in range(N):
        z = y + 1
        a.append((y, z))
        y = z
    return a


@REPEATING.append
def the_start_twice(x):
    y = x * 2
    a = [y]
    for _ in range(N):
        a.append(y)
        y = y + 1
    return a


@REPEATING.append
def overlapping_views(x):
    a, b = [], []
    for i in range(N):
        y = x * i
        a.append(y[:2])
        b.append(y[1:])
    return a, b


@REPEATING.append
def picked_twice(x):
    a = [x * i for i in range(N)]
    return [a[i // 2] for i in range(N)]


@REPEATING.append
def moved_along(x):
    a = [x * i for i in range(N)]
    for i in range(1, N):
        a[i] = a[i - 1]
    return a


@REPEATING.append
def in_a_second_list_sometimes(x):
    a, b = [], []
    for i in range(N):
        y = x * i
        a.append(y)
        if y[0] > 3:
            b.append(y)
    return a, b


@REPEATING.append
def beside_its_slice(x):
    a = [x * i for i in range(N)]
    return a, a[2:]


@REPEATING.append
def written_through_a_slice(x):
    a = [x * i for i in range(N)]
    b = a[2:]
    b[0] += 1
    return np.array(a)


@REPEATING.append
def the_argument_in_a_slice(x):
    a = [x]
    for _ in range(N):
        a.append(a[-1] + 0.1)
    return x, a[::3]


@REPEATING.append
def written_after_a_choice(x):
    a = []
    for i in range(N):
        y = x * i
        z = x + i
        w = y if y[0] > 3 else z
        a.append(w)
        del w
        y += 1
    return np.array(a)


@REPEATING.append
def some_of_one_array_replaced(x):
    a = [x * 0] * N
    for i in range(N - 3):
        a[i] = x * i
    return a


@REPEATING.append
def two_carries_from_one_start(x):
    a = []
    p = c = x * 2
    for _ in range(N):
        a.append(p)
        p, c = c, p + c
    return a


@REPEATING.append
def two_items_that_are_one(x):
    a = []
    for i in range(N):
        y = x * i
        a.append(y)
        a.append(y)
    return a[0], a[1]


@REPEATING.append
def returned_after_a_cut(x):
    a = []
    y = x * 2
    for _ in range(N):
        a.append(y)
    print(end="")
    return a


@DISTINCT.append
def listed_before_each_step(x):
    a = []
    y = x * 2
    for _ in range(N):
        a.append(y)
        y = y + 1
    return a


@DISTINCT.append
def in_one_list_or_the_other(x):
    a, b = [], []
    for i in range(N):
        y = x * i
        if y[0] > 3:
            a.append(y)
        else:
            b.append(y)
    return a, b


@DISTINCT.append
def views_that_lie_apart(x):
    a, b = [], []
    s = np.stack([x, x])
    for _ in range(N):
        s = s + 1
        q, p = s
        a.append(q)
        if p[0] > 3:
            b.append(p)
    return a, b


@DISTINCT.append
def the_second_list_is_stacked(x):
    a, b = [], []
    for i in range(N):
        y = x * i
        a.append(y)
        b.append(y)
    return np.array(a), b


@DISTINCT.append
def starts_with_one_array_twice(x):
    y = x * 2
    a = [y, y]
    for _ in range(N):
        a.append(2 * a[-1] - a[-2] + 0.1)
    return a


@DISTINCT.append
def without_its_start(x):
    a = [x]
    for _ in range(N):
        a.append(a[-1] + 0.1)
    return a[1:]


@DISTINCT.append
def two_carries_in_turn(x):
    a = []
    p, c = x * 1, x * 2
    for _ in range(N):
        a.append(p)
        p, c = c, p + c
    return a


@DISTINCT.append
def finished_after_a_while(x):
    a = []
    y = x * 2
    while y[0] < 30:
        a.append(y)
        y = y + 1
    a.append(y)
    return a


@pytest.mark.parametrize("function", REPEATING)
def test_arrays_share_memory_as_they_do_eagerly(function):
    check(function)


@pytest.mark.parametrize("function", DISTINCT)
def test_a_loop_that_lists_each_array_once_stays_native(function):
    first, *_ = check(function).last_path
    assert first.structure.is_native
    assert not first.structure.unrolled


@pytest.mark.parametrize("requires_grad", [True, False])
def test_a_returned_list_of_variables_holds_variables(requires_grad):
    w = bb.Variable(np.ones(3), requires_grad=requires_grad)
    found = bb.compile(lambda x: [w * x * i for i in range(N)])(np.ones(3))
    assert {(type(each), each.requires_grad) for each in found} == {(bb.Variable, requires_grad)}
    if requires_grad:
        found[2].sum().backward()
        assert w.grad.data.tolist() == [2, 2, 2]


@pytest.mark.parametrize("pick", [lambda found: found[-1], np.stack, lambda found: found[2:][0]])
def test_items_stay_variables_under_no_grad(pick):
    w = bb.Parameter(np.ones(3))

    def predict(x):
        with bb.no_grad():
            return pick([w * x * i for i in range(N)])

    found = (compiled := bb.compile(predict))(np.ones(3))
    assert type(found) is bb.Variable
    np.testing.assert_array_equal(found.data, predict(np.ones(3)).data)
    assert not compiled.last_path[0].structure.unrolled
