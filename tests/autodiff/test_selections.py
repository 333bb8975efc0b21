"""Only the elements that a selection left out contribute nothing. A gradient that happens to be zero is not one."""

import numpy as np
import pytest

import bibun as bb

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FIRST = np.array([True, False, True])
POINT = np.array([0.0, 0.0, 4.0])
EXPECTED = [np.nan, 0, -np.sin(2) / 4]

SELECTIONS = {
    "slice": lambda y: y[::2],
    "items": lambda y: y[0] + y[2],
    "gather": lambda y: y[[0, 2]],
    "where": lambda y: np.where(FIRST, y, 0),
    "maximum": lambda y: np.maximum(y, np.array([-5.0, 5.0, -5.0])),
    "max": lambda y: np.stack([y, np.array([-5.0, 5.0, -5.0])]).max(0),
    "reshaped": lambda y: (y + np.zeros((2, 1))).T[::2, 0],
}
BODIES = {
    "checkpoint": bb.checkpoint,
    "cond": lambda f: lambda x: bb.cond(x.sum() > -9, f, lambda x: 2 * x, x),
    "carry": lambda f: lambda x: bb.scan(lambda c, _: (f(c), None), x, np.zeros(1))[0],
    "captured": lambda f: lambda x: bb.scan(lambda c, t: (c + f(x * t), None), np.zeros(x.shape), np.ones(1))[0],
    "rows": lambda f: lambda x: bb.scan(lambda c, row: (c, f(row)), 0.0, x[None])[1][0],
}
WAYS = {
    "eager": bb.grad,
    "compiled": lambda f: bb.compile(bb.grad(f)),
    "batched": lambda f: lambda x: bb.vmap(bb.grad(f))(np.stack([x, x]))[1],
}


def check(way, function):
    gradient = WAYS[way](lambda x: np.sum(function(x)))
    for _ in range(3 if way == "compiled" else 1):
        np.testing.assert_allclose(gradient(POINT), EXPECTED)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selected_zero_gradient_meets_its_infinite_slope(name, way):
    check(way, lambda x: SELECTIONS[name](np.cos(np.sqrt(x))))
    check(way, lambda x: np.cos(SELECTIONS[name](np.sqrt(x))) if name != "items" else np.cos(np.sqrt(x)[::2]))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", BODIES)
def test_usage_passes_into_and_out_of_bodies(name, way):
    body, select = BODIES[name], SELECTIONS["where"]
    check(way, lambda x: select(np.cos(body(np.sqrt)(x))))
    check(way, lambda x: select(body(np.cos)(np.sqrt(x))))
    check(way, lambda x: np.cos(body(select)(np.sqrt(x))))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", BODIES)
def test_marks_survive_a_gradient_that_is_a_constant_zero(name, way):
    body = BODIES[name]
    for function in (lambda x: body(np.sqrt)(x)[::2], lambda x: body(SELECTIONS["where"])(np.sqrt(x))):
        gradient = WAYS[way](lambda x, function=function: np.sum(0 * function(x)))
        np.testing.assert_array_equal([gradient(POINT) for _ in range(3)], [[np.nan, 0, 0]] * 3)


@pytest.mark.parametrize("inside", range(3))
def test_usage_passes_through_compiled_results(inside):
    steps = [np.sqrt, np.cos, SELECTIONS["where"]]
    steps[inside] = bb.compile(lambda x, step=steps[inside]: step(x))
    for _ in range(3):
        x = bb.Variable(POINT.copy())
        steps[2](steps[1](steps[0](x))).sum().backward()
        np.testing.assert_allclose(x.grad.data, EXPECTED)


@pytest.mark.parametrize("way", [lambda f: f, bb.compile])
def test_second_derivatives(way):
    curvature = way(bb.hessian(lambda x: (np.linalg.norm(x, axis=1) ** 2)[0]))(np.zeros((2, 2)))
    assert np.isnan(curvature[0, 0, 0, 0]) and not curvature[1].any()
    for body in [lambda f: f, *BODIES.values()]:
        curvature = way(bb.hessian(lambda x, body=body: body(np.sin)(x)[0] ** 2))(np.zeros(2))
        np.testing.assert_allclose(curvature, [[2, 0], [0, 0]])


@pytest.mark.parametrize("way", [lambda f: f, bb.compile])
@pytest.mark.parametrize("size", [abs, np.abs, np.fabs])
def test_a_penalty_on_sizes_adds_no_curvature_at_zero(size, way):
    curvature = way(bb.hessian(lambda x: np.sum(x**2 + size(x))))(np.array([0.0, -3.0]))
    np.testing.assert_array_equal(curvature, 2 * np.eye(2))


@pytest.mark.parametrize("transform", [bb.grad, bb.vmap, bb.jacobian, lambda f: lambda x: f(bb.Variable(x))])
def test_assigning_a_shape_names_the_remedy(transform):
    def flatten(x):
        x.shape = (-1,)

    with pytest.raises(AttributeError, match=r"x = x.reshape\(\(-1,\)\)"):
        transform(flatten)(np.ones((2, 2)))


def test_a_long_chain_of_masks():
    x = bb.Variable(np.array([0.0, 4.0]))
    y = np.sqrt(x)
    for _ in range(5000):
        y = y[::-1]
    y[1].backward()
    assert x.grad.data.tolist() == [0, 0.25]


@pytest.mark.parametrize("way", [lambda f: f, bb.compile])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.cbrt(np.array([1.0, 0.0]) * x**3), [np.nan, 0]),
        (lambda x: np.cbrt(np.maximum(x, np.array([-1.0, 0.5])) ** 3 - np.array([0, 0.125])), [np.nan, 0]),
        (lambda x: np.sqrt(np.where(np.array([True, False]), x**2, 0)[::-1]), [0, np.nan]),
        (lambda x: np.sqrt(np.maximum(x - 1, 0) @ np.maximum(x - 1, 0)), 0),
        (lambda x: (1 - np.exp(-((np.zeros(2) / (x + 1)) ** (x + 0.5)))) ** 0.5 * (x + 1), [0, 0]),
    ],
)
def test_forward_mode_tells_a_constant_from_a_zero_tangent(function, expected, way):
    slope = way(lambda x: bb.jvp(function, (x,), (np.ones(2),))[1])
    np.testing.assert_array_equal(slope(np.zeros(2)), expected)
