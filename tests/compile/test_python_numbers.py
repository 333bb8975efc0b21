"""A number that comes from `item` is Python's, although a tape computes it."""

import numpy as np
import pytest

import bibun as bb

LARGE = np.array([2**62, 2**62 + 1])
OVERFLOWS = {
    "sum": lambda x: x[0].item() + x[1].item(),
    "difference": lambda x: -x[0].item() - x[1].item(),
    "negation": lambda x: -(-x[0].item() - x[0].item()),
    "builtin sum": lambda x: sum(each.item() for each in x),
    "product in a loop": lambda x: bb.scan(lambda c, y: (c * y.item(), None), 1, x)[0],
    "shift in a branch": lambda x: bb.cond(x[0] > 0, lambda: x[0].item() << 2, lambda: 0),
    "power in a loop": lambda x: bb.scan(lambda c, y: (c, y.item() ** 2), 1, x)[1],
}


@pytest.mark.parametrize("function", OVERFLOWS.values(), ids=OVERFLOWS)
def test_an_integer_never_wraps_round(function):
    compiled, small = bb.compile(function), LARGE % 2**31 + 2**30
    np.testing.assert_array_equal(compiled(small), function(small))
    with pytest.raises(OverflowError, match=r"test_python_numbers\.py, line.* 64 bits"):
        compiled(LARGE)


def test_the_largest_integer_is_no_overflow():
    assert bb.compile(OVERFLOWS["sum"])(LARGE - 1) == 2**63 - 1


def written(n):
    small = np.zeros(2, np.int8)
    small[0] = n
    return small


OPERATIONS = {
    "shift": lambda n: 64 >> n,
    "divmod": lambda n: divmod(7, n),
    "long": lambda n: (n & (2**64 - 1), n + 2**70),
    "narrow": lambda n: np.ones(2, np.uint8) + n,
    "fill": lambda n: np.full(2, n, np.int8),
    "write": written,
    "compare": lambda n: np.array([3, 44], np.uint8) == n,
    "sequence": lambda n: (n == [3], n != (3,)),
    "none": lambda n: np.equal(n, 3) * (np.arange(2) * n == None),  # noqa: E711
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_it_gives_and_raises_what_python_does(operation, as_eager):
    def scenario(compile):
        function = compile(lambda x: operation(x.item()))
        for n in (3, -7, 0, 300):
            try:
                yield function(np.array(n))
            except (ArithmeticError, ValueError) as error:
                yield type(error)

    as_eager(scenario)


def test_one_trace_serves_a_gradient_at_each_of_numpys_floats():
    slope = bb.compile(bb.grad(lambda x: x * x))
    assert [slope(x) for x in np.arange(12.0)] == list(range(0, 24, 2))
    assert len(slope.executables) == 1


def test_one_trace_serves_each_float_that_a_gradient_is_not_taken_in():
    slope = bb.compile(bb.grad(lambda x, rate: x * rate))
    assert [slope(1.0, rate) for rate in (0.5, 1.5, 2.5)] == [0.5, 1.5, 2.5]
    assert len(slope.executables) == 1


def test_a_gradient_is_taken_of_a_result_of_one_element():
    slope = bb.grad(lambda x: x[None] @ x)
    assert slope(np.arange(2.0)).tolist() == bb.compile(slope)(np.arange(2.0)).tolist() == [0, 2]


def test_a_counter_that_outgrows_the_type_it_is_given_raises():
    def weighted(x):
        return sum(x[i] * np.uint8(i) for i in range(len(x)))

    assert bb.compile(weighted)(np.ones(256)) == 255 * 128
    with pytest.raises(OverflowError, match="out of bounds for uint8"):
        bb.compile(weighted)(np.ones(257))
