"""Random formulas. Python's own reading of the same text is the oracle."""

import inspect
import random
import re

import numpy as np
from numpy.testing import assert_allclose
from scipy import special

from bibun.fitting.formulas import FUNCTIONS, parse

_KNOWN = {name: getattr(np, name, None) or getattr(special, name, np.log) for name in FUNCTIONS} | {"pi": np.pi}
_PIECES = [*"()+-*/^,.=e_ 019x²π−'[\\\0\n", "**", "exp(", "1e999", "lambda", "é", "٣", "((((" * 40]


def random_formula(rng, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice(["x", "x", "a", "b", "tau_1", "pi", "2", "0.5", ".25", "3.", "1e-2", "1.5E+1"])
    left, right = random_formula(rng, depth - 1), random_formula(rng, depth - 1)
    name, sign = rng.choice(list(FUNCTIONS)), rng.choice(["+", "-", "*", "/", " - ", " / ", "^", "**"])
    call = f"{name}({', '.join([left, right][: FUNCTIONS[name][1]])})"
    return rng.choice([call, f"-{left}", f"({left}{sign}{right})", *[f"{left}{sign}{right}"] * 3])


def _outcome(text):
    try:
        model = parse(text)
    except ValueError as error:
        assert str(error).endswith("."), error
        return str(error)
    names = list(inspect.signature(model).parameters)
    values = [np.linspace(0.1, 2, 5), *np.linspace(0.3, 1.7, len(names) - 1)]
    known = _KNOWN | {"π": np.pi} | {f"v{at}": value for at, value in enumerate(values)}

    def in_python(match):
        if match[1]:
            return f" number('{match[1]}') "
        return f" v{names.index(match[0])} " if match[0] in names else match[0]

    python = " ".join(re.sub(r"^\s*(y|f\(x\))\s*=", "", text).replace("^", "**").replace("−", "-").split())
    python = re.sub(r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|\w+", in_python, python)
    with np.errstate(all="ignore"):
        assert_allclose(model(*values), eval(python, known | {"number": np.float64}), rtol=1e-12, err_msg=text)
    return "read"


def whole_formula(seed, folder):
    outcome = _outcome(f"a*x + {random_formula(random.Random(seed), 4)}")
    assert outcome == "read" or "constant part" in outcome, outcome
    return "read" if outcome == "read" else "refused"


def damaged_formula(seed, folder):
    rng = random.Random(seed)
    text = f"a*x + {random_formula(rng, 3)}"
    for _ in range(rng.choice([1, 1, 4])):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", *_PIECES]) + text[at + rng.randint(0, 1) :]
    return "read" if _outcome(text) == "read" else "refused"
