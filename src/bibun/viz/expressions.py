"""Writes one operation, as text and as LaTeX, from the expressions of its operands."""

import re
import unicodedata
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bibun.ops.primitive import Value
from bibun.viz.notation import matrix_product, printable, settings, subscript
from bibun.viz.program import Step


class Binding(IntEnum):
    COMPARISON = 0
    SUM = 1
    PRODUCT = 2
    SIGN = 3
    POWER = 4
    ATOM = 5


class Term(NamedTuple):
    """An expression in one notation."""

    source: str
    binding: Binding = Binding.ATOM


class Expression(NamedTuple):
    text: Term
    latex: Term


_INFIX = {
    "add": ("+", "+", Binding.SUM),
    "subtract": ("-", "-", Binding.SUM),
    "multiply": ("*", r"\cdot", Binding.PRODUCT),
    "divide": ("/", "/", Binding.PRODUCT),
    "remainder": ("%", r"\;\mathrm{mod}\;", Binding.PRODUCT),
    "matmul": ("@", r"\,", Binding.PRODUCT),
    "less": ("<", "<", Binding.COMPARISON),
    "less_equal": ("<=", r"\leq", Binding.COMPARISON),
    "greater": (">", ">", Binding.COMPARISON),
    "greater_equal": (">=", r"\geq", Binding.COMPARISON),
    "equal": ("==", "=", Binding.COMPARISON),
    "not_equal": ("!=", r"\neq", Binding.COMPARISON),
}
_GREEK = re.compile(
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|kappa|lambda|mu|nu|xi|pi|rho|sigma|tau|phi|chi|psi|omega"
)


def _words(text: str) -> str:
    """LaTeX that shows the text as it is. MathJax reads no escapes inside \\text, so these signs stand between."""
    signs = {"\\": r"\backslash ", "^": r"\hat{\,}", "~": r"\sim ", "<": "{<}", ">": "{>}"}
    signs |= {sign: "\\" + sign for sign in "#$%&_{}"}
    parts = re.split(r"([\\^~<>#$%&_{}])", text)
    return "{" + "".join(signs.get(part) or rf"\text{{{part}}}" for part in parts if part) + "}"


def symbol(name: str) -> Expression:
    text = name if re.fullmatch(r"[^\W\d][\w.]*", name) else repr(name)
    stem, index = re.fullmatch(r"(.+?)(?:_?([0-9]+))?", name).groups()  # type: ignore[union-attr]
    if _GREEK.fullmatch(stem):
        stem = "\\" + stem
    elif len(stem) > 1 or not stem.isalpha() or not unicodedata.name(stem, "").startswith(("LATIN", "GREEK")):
        return Expression(Term(text), Term(_words(name)))
    return Expression(Term(text), Term(stem + f"_{{{index}}}" * bool(index)))


def number(value: Value) -> Expression:
    text = str(np.asarray(value)[()]).removesuffix(".0")
    binding = Binding.SIGN if text.startswith("-") else Binding.ATOM
    latex, powers = re.subn(r"e\+?(-?)0*(\d+)$", r" \\times 10^{\1\2}", text)
    latex = latex.replace("inf", r"\infty") if text[-1].isdigit() or "inf" in text else _words(text)
    return Expression(Term(text, binding), Term(latex, Binding.PRODUCT if powers else binding))


def _text(x: Expression, least: int = 0) -> str:
    return x.text.source if x.text.binding >= least else f"({x.text.source})"


def _latex(x: Expression, least: int = 0) -> str:
    return x.latex.source if x.latex.binding >= least else rf"\left({x.latex.source}\right)"


def _infix(name: str, a: Expression, b: Expression) -> Expression:
    sign, latex_sign, binding = _INFIX[name]
    # Floating-point arithmetic is not associative, so brackets on the right are always kept.
    left = binding + (binding == Binding.COMPARISON)
    text = Term(f"{_text(a, left)} {sign} {_text(b, binding + 1)}", binding)
    if name == "divide":
        return Expression(text, Term(rf"\frac{{{_latex(a)}}}{{{_latex(b)}}}", Binding.POWER))
    right = Binding.POWER if b.latex.binding == Binding.SIGN else binding + 1
    return Expression(text, Term(f"{_latex(a, left)} {latex_sign} {_latex(b, right)}", binding))


def _raised(base: Expression, exponent: str) -> Term:
    return Term(f"{_latex(base, Binding.ATOM)}^{{{exponent}}}", Binding.POWER)


def _transposed(x: Expression) -> Expression:
    return Expression(Term(f"{_text(x, Binding.ATOM)}.T"), _raised(x, r"\top"))


def _indexed(x: Expression, text: str, latex: str) -> Expression:
    return Expression(Term(f"{_text(x, Binding.ATOM)}[{text}]"), Term(f"{_latex(x, Binding.ATOM)}[{latex}]"))


def _call(name: str, operands: Sequence[Expression], options: Sequence[str]) -> Expression:
    text = Term(f"{name}({', '.join([*map(_text, operands), *options])})")
    inside = r",\, ".join([*map(_latex, operands), *map(_words, options)])
    if name == "square":
        return Expression(text, _raised(operands[0], "2"))
    if name == "sqrt":
        return Expression(text, Term(rf"\sqrt{{{inside}}}", Binding.POWER))
    if name == "absolute":
        return Expression(text, Term(rf"\left|{inside}\right|"))
    return Expression(text, Term(rf"{_words(name)}\left({inside}\right)"))


def apply(step: Step, operands: Sequence[Expression], shape: tuple[int, ...]) -> Expression:
    """`shape` is the first operand's."""
    name = printable(step.primitive.name)
    match name, operands:
        case _, [a, b] if name in _INFIX:
            return _infix(name, a, b)
        case "contract", [a, b] if flags := matrix_product(step):
            return _infix("matmul", _transposed(a) if flags[0] else a, _transposed(b) if flags[1] else b)
        case "power", [a, b]:
            text = Term(f"{_text(a, Binding.ATOM)} ** {_text(b, Binding.SIGN)}", Binding.POWER)
            return Expression(text, _raised(a, _latex(b)))
        case "negative", [a]:
            text = Term(f"-{_text(a, Binding.POWER)}", Binding.SIGN)
            return Expression(text, Term(f"-{_latex(a, Binding.POWER)}", Binding.SIGN))
        case "transpose", [a] if step.params["axes"] == (1, 0):
            return _transposed(a)
        case "window", [a] if index := subscript(step.params["region"], shape):
            return _indexed(a, index, _words(index))
        case "pick", [a]:
            return _indexed(a, str(step.params["index"]), str(step.params["index"]))
        case "gather", [a, b]:
            return _indexed(a, _text(b), _latex(b))
    return _call(name, operands, settings(step, shape))
