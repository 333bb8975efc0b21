import numpy as np
import pytest
from matplotlib.mathtext import MathTextParser

import bibun as bb

RNG = np.random.default_rng(0)
VALUES = {"a": np.array(1.5), "b": np.array(0.7), "c": np.array(2.5), "m": RNG.random((3, 3)), "v": RNG.random(3)}


def variables():
    return {name: bb.Variable(value, name=name) for name, value in VALUES.items()}


def evaluate(text, names):
    """Python itself reads the formula."""
    *definitions, last = text.split("\n")
    scope = {**vars(np), **names}
    exec("\n".join(definitions), scope)
    return eval(last, scope)


@pytest.mark.parametrize(
    "source",
    [
        "(a + b) * c",
        "a + b * c",
        "a - (b - c)",
        "a - b - c",
        "a / (b * c)",
        "-(a + b)",
        "-a**b",
        "(-a) ** 3",
        "(a**b) ** c",
        "a ** (b + 1)",
        "2.5 * a - 1e-07",
        "square(exp(square(a)))",
        "sqrt(a) / absolute(b)",
        "maximum(a, 0)",
        "m @ v",
        "v @ m",
        "m @ (m @ m)",
        "m.T @ v",
        "m[1:, ::2]",
        "v[::-1]",
        "m[0]",
        "v[1] * sum(m)",
    ],
)
def test_an_expression_comes_back_as_it_was_written(source):
    formula = bb.formula(evaluate(source, variables()))
    assert formula.replace(" ", "") == source.replace(" ", "")
    MathTextParser("path").parse(f"${formula.latex}$")


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_evaluate_to_their_value(seed):
    rng = np.random.default_rng(seed)
    values = list(variables().values())[:3]
    operations = [np.add, np.subtract, np.multiply, np.divide, lambda a, b: -a, lambda a, b: np.square(np.sin(a)) * -2]
    for _ in range(40):
        values.append(operations[rng.integers(len(operations))](values[-1], values[rng.integers(len(values))] + 0.1))
    assert evaluate(bb.formula(values[-1]), VALUES) == values[-1].item()


def test_shared_parts_are_named_so_that_the_length_is_linear():
    y = bb.Variable(1.0, name="x")
    for _ in range(200):
        y = y * y
    lines = bb.formula(y).split("\n")
    assert lines[:2] == ["t1 = x * x", "t2 = t1 * t1"]
    assert len(lines) == 200


def test_a_long_chain_needs_no_recursion_and_keeps_its_lines_short():
    y = bb.Variable(1.0, name="x")
    for _ in range(5000):
        y = np.sin(y)
    formula = bb.formula(y)
    assert max(map(len, formula.split("\n"))) < 120
    assert evaluate(formula, {"x": 1.0}) == y.item()


def test_different_values_never_share_a_name():
    first, second, third = (bb.Variable(1.0, name=name) for name in ("w", "w", "x1"))
    assert bb.formula(first + second + third + bb.Variable(2.0) + np.ones(2)) == "w + w_1 + x1 + x2 + c1"


def test_latex():
    sigma, x = bb.Variable(1.0, name="sigma"), bb.Variable(2.0, name="x_1")
    assert bb.formula(np.sqrt(x) / sigma**3)._repr_latex_() == r"$\displaystyle \frac{\sqrt{x_{1}}}{\sigma^{3}}$"


def test_names_stay_text():
    formula = bb.formula(bb.Variable(1.0, name="a + b") * bb.Variable(1.0, name=r"$\input{微分}"))
    assert formula == r"'a + b' * '$\\input{微分}'"
    assert formula.latex == r"{\text{a + b}} \cdot {\$\backslash \text{input}\{\text{微分}\}}"


def test_users_own_functions_appear_by_name():
    class Cube(bb.Function):
        def forward(self, x):
            return x**3

        def backward(self, gradient):
            return gradient

    softplus = bb.elementwise(lambda x: np.logaddexp(0, x), lambda x: 1 / (1 + np.exp(-x)), name="softplus")
    assert bb.formula(softplus(Cube()(bb.Variable(1.0, name="x")))) == "softplus(Cube(x))"


def test_a_tape():
    def f(x, y):
        return np.sin(x) * y + 2, x

    assert bb.formula(bb.trace(f, 1.0, np.ones(3))) == "sin(x) * y + 2, x"


def test_a_plain_array_is_refused():
    with pytest.raises(TypeError, match=r"ndarray.*bb\.Variable"):
        bb.formula(np.ones(3))
