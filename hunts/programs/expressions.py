"""The expressions that programs are made of. Each registered function must have a sample, so all are here."""

import ast
import re

import numpy as np
import scipy.special

import bibun  # noqa: F401 - it fills the registry.
from bibun.ops.registry import UFUNCS
from tests.ops.samples import INTEGERS, SAMPLES, SHAPES

OPERAND = re.compile(rf'"[^"]*"|(?<![.\w])({"|".join([*SHAPES, *INTEGERS])})(?![\w=])')
"""Its group is the name of one of the samples' arrays. Strings match too, so that their letters are passed over."""

PARTIAL = "voigt_profile"
"""For a negative width bibun gives NaN, and SciPy a number with no meaning."""


def _split(line: str) -> list[str]:
    tree = ast.parse(line, mode="eval").body
    return [ast.get_source_segment(line, each) for each in (tree.elts if isinstance(tree, ast.Tuple) else [tree])]


def _calls(name: str) -> list[str]:
    home = np if hasattr(np, name) else scipy.special
    if not isinstance(ufunc := getattr(home, name, None), np.ufunc) or name == PARTIAL:
        return []
    operands = [["A", "P", "c"], ["s", "v", "p"]]
    return [f"{'np' if home is np else 'special'}.{name}({', '.join(each[: ufunc.nin])})" for each in operands]


REGISTERED = sorted({*(x for line in SAMPLES for x in _split(line)), *(x for name in UFUNCS for x in _calls(name))})

# Faults of fusion and of the rules for unused elements need these to meet each other often.
COMMON = _split(
    "A + c, A * P, A - v, A / P, A * s, np.tanh(A), np.sin(v), np.exp(-A * A), np.sqrt(P), np.log(vp), A @ B, A @ v, "
    "np.sum(A, 0), np.mean(A), np.max(A, 1), np.where(A > 0, A, c), np.maximum(v, w), np.cumsum(v), v[i], v * w"
)
VIEWS = ["{}.T", "{}[::-1]", "{}[..., ::2]", "{}[1:]", "{}[0]", "{}[..., -1]", "{}[None]", "{}[...]", "{}.reshape(-1)"]
KEYS = ["...", "0", "-1", "1:", "::2", "::-1", "..., 0", "..., :-1", "[0, 0]", "[-1, 0]"]
