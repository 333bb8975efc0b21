"""Turns text such as "a*exp(-x/tau)" into a model. The text is parsed as arithmetic, and never run as Python."""

import functools
import inspect
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from bibun.fitting.peaks.shapes import SHAPES, Shape
from bibun.ops import special

MAX_LENGTH, MAX_DEPTH, MAX_PARAMETERS, MAX_NUMBER = 10_000, 100, 200, 1e300


def _line(shape: Shape) -> tuple[Callable[..., Any], int]:
    """It takes x, and then the parameters that `fit_peaks` gives a peak of this shape."""
    return lambda x, *peak: shape.curve(x, peak), 1 + len(shape.fields)


FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    name: (getattr(np, name), getattr(np, name).nin)
    for names in (
        ("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "cbrt", "abs", "sign", "hypot", "minimum", "maximum"),
        ("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh"),
    )
    for name in names
}
FUNCTIONS |= {"erf": (special.erf, 1), "erfc": (special.erfc, 1), "ln": (np.log, 1), "pow": (np.power, 2)}
FUNCTIONS |= {"asin": (np.arcsin, 1), "acos": (np.arccos, 1), "atan": (np.arctan, 1)}
LINES = {name: _line(shape) for name, shape in SHAPES.items()}
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_TOKEN = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[^\W\d_]\w*|\*\*|\S")


class _Parser:
    """Recursive descent, which writes the steps of a stack machine: a name, a number, or a function and its arity."""

    def __init__(self, text: str) -> None:
        # A formula pasted from a document has typographic signs.
        text = text.translate(str.maketrans("−–×·", "--**"))
        self.tokens = [(match[0], match.start()) for match in _TOKEN.finditer(text)] + [("", len(text))]
        self.at = 0
        self.steps: list[Any] = []

    def refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"the formula cannot be read at character {self.tokens[self.at][1] + 1}: {problem}.")

    def take(self, *choices: str) -> str | None:
        token = self.tokens[self.at][0]
        self.at += token in choices
        return token if token in choices else None

    def expect(self, closing: str) -> None:
        if self.take(closing) is None:
            token = self.tokens[self.at][0]
            if token[:1].isalnum() or token == "(":
                self.refuse(f"an operator is missing before {token[:20]!r}; write a product with *")
            self.refuse(
                f"{token[:20]!r} is out of place; use numbers, names, + - * / ^ and ( )" if token else "a ) is missing"
            )

    def sum(self, depth: int) -> None:
        self.product(depth)
        while sign := self.take("+", "-"):
            self.product(depth)
            self.steps.append((_OPERATORS[sign], 2))

    def product(self, depth: int) -> None:
        self.power(depth)
        while sign := self.take("*", "/"):
            self.power(depth)
            self.steps.append((_OPERATORS[sign], 2))

    def power(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.refuse(f"it is nested more than {MAX_DEPTH} deep")
        if sign := self.take("+", "-"):
            self.power(depth + 1)
            self.steps += [(operator.neg, 1)] * (sign == "-")
            return
        self.atom(depth)
        if self.take("^", "**"):
            self.power(depth + 1)
            self.steps.append((operator.pow, 2))

    def atom(self, depth: int) -> None:
        token = self.tokens[self.at][0]
        if self.take("("):
            self.sum(depth + 1)
            self.expect(")")
        elif re.match(r"\.?[0-9]", token):
            if float(token) > MAX_NUMBER:
                self.refuse(f"{token[:20]} is larger than the limit of {MAX_NUMBER:g}")
            self.steps.append(np.float64(token))
            self.at += 1
        elif re.search("[⁰¹²³⁴-⁹]", token):
            self.refuse(f"write the power in {token[:20]!r} with ^, as in x^2")
        elif not (token.isidentifier() and token[0] != "_"):
            self.refuse(f"a number or a name is missing before {token[:20]!r}" if token else "it ends too soon")
        elif self.tokens[self.at + 1][0] == "(":
            self.call(token, depth)
        elif token in FUNCTIONS:
            self.refuse(f"{token} is a function; write {token}(...)")
        elif self.tokens[self.at + 1][0] == ".":
            self.refuse(f"write functions without {token[:20]}. before them, as in exp(x)")
        elif token == "e" and self.is_exponential():
            self.refuse("write e^(...) as exp(...), or give the parameter e another name")
        else:
            self.steps.append(np.float64(math.pi) if token in ("pi", "π") else token)
            self.at += 1

    def is_exponential(self) -> bool:
        """Whether the next name is raised to a power that is not a plain number."""
        return self.tokens[self.at + 1][0] in ("^", "**") and not self.tokens[self.at + 2][0][:1].isdigit()

    def call(self, name: str, depth: int) -> None:
        if name not in (known := FUNCTIONS | LINES):
            self.refuse(f"{name[:20]} is not a function; write a product with *, or use {', '.join(known)}")
        self.at += 2
        given = 0
        while not given or self.take(","):
            self.sum(depth + 1)
            given += 1
        if given != known[name][1]:
            wanted = f": x, {', '.join(SHAPES[name].fields)}" if name in LINES else ""
            self.refuse(f"{name} takes {known[name][1]} argument(s), not {given}{wanted}")
        self.expect(")")
        self.steps.append(known[name])


@functools.lru_cache(maxsize=64)  # The same function then finds its compiled code.
def parse(text: str) -> Callable[..., Any]:
    """A model of `x`. Every other name but `pi` is a parameter, in order of appearance."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"the formula has {len(text)} characters, more than the limit of {MAX_LENGTH}.")
    parser = _Parser(re.sub(r"^\s*(y|f\(x\)|y\(x\))\s*=", lambda match: " " * len(match[0]), text))
    parser.sum(0)
    parser.expect("")
    steps = tuple(parser.steps)
    names = tuple(dict.fromkeys(["x", *(step for step in steps if isinstance(step, str))]))
    if "x" not in [step for step in steps if isinstance(step, str)] and len(names) > 2:
        raise ValueError(f"the formula has no x, only {', '.join(names[1:])}; call the independent variable x.")
    if not 1 <= len(names) - 1 <= MAX_PARAMETERS:
        raise ValueError(f"the formula has {len(names) - 1} parameters; it needs from 1 to {MAX_PARAMETERS}.")
    if any(isinstance(step, np.float64) and not np.isfinite(step) for step in _constants(steps)):
        raise ValueError("the formula has a constant part that is infinite or undefined, such as 1/0 or 9^9^9.")

    def model(*arguments: Any) -> Any:
        return _run(steps, dict(zip(names, arguments, strict=True)))

    kind = inspect.Parameter.POSITIONAL_ONLY  # These may be named `lambda`, as a wavelength often is.
    model.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])  # type: ignore[attr-defined]
    model.formula = text  # type: ignore[attr-defined]
    return model


def _run(steps: tuple[Any, ...], values: dict[str, Any]) -> Any:
    stack: list[Any] = []
    for step in steps:
        if isinstance(step, tuple):
            stack[-step[1] :] = [step[0](*stack[-step[1] :])]
        else:
            stack.append(values[step] if isinstance(step, str) else step)
    return stack[0]


def _constants(steps: tuple[Any, ...]) -> list[Any]:
    """The value of each part of the formula that has no name in it."""
    found: list[Any] = []

    def folding(function: Callable[..., Any]) -> Callable[..., Any]:
        def fold(*operands: Any) -> Any:
            found.append(None if any(each is None for each in operands) else function(*operands))
            return found[-1]

        return fold

    with np.errstate(all="ignore"):
        folded = tuple((folding(step[0]), step[1]) if isinstance(step, tuple) else step for step in steps)
        _run(folded, {step: None for step in steps if isinstance(step, str)})
    return found
