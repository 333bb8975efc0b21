"""NIST's 27 certified problems, from both starts, with default settings."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy import arctan, cos, exp, pi, sin

import bibun as bb


def gauss(x, b1, b2, b3, b4, b5, b6, b7, b8):
    return b1 * exp(-b2 * x) + b3 * exp(-((x - b4) ** 2) / b5**2) + b6 * exp(-((x - b7) ** 2) / b8**2)


def lanczos(x, b1, b2, b3, b4, b5, b6):
    return b1 * exp(-b2 * x) + b3 * exp(-b4 * x) + b5 * exp(-b6 * x)


def cubics(x, b1, b2, b3, b4, b5, b6, b7):
    return (b1 + b2 * x + b3 * x**2 + b4 * x**3) / (1 + b5 * x + b6 * x**2 + b7 * x**3)


def enso(x, b1, b2, b3, b4, b5, b6, b7, b8, b9):
    cycles = [(b2, b3, 12), (b5, b6, b4), (b8, b9, b7)]
    return b1 + sum(a * cos(2 * pi * x / period) + b * sin(2 * pi * x / period) for a, b, period in cycles)


MODELS = {
    "Bennett5": lambda x, b1, b2, b3: b1 * (b2 + x) ** (-1 / b3),
    **dict.fromkeys(["BoxBOD", "Misra1a"], lambda x, b1, b2: b1 * (1 - exp(-b2 * x))),
    **dict.fromkeys(["Chwirut1", "Chwirut2"], lambda x, b1, b2, b3: exp(-b1 * x) / (b2 + b3 * x)),
    "DanWood": lambda x, b1, b2: b1 * x**b2,
    "ENSO": enso,
    "Eckerle4": lambda x, b1, b2, b3: b1 / b2 * exp(-0.5 * ((x - b3) / b2) ** 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], gauss),
    **dict.fromkeys(["Hahn1", "Thurber"], cubics),
    "Kirby2": lambda x, b1, b2, b3, b4, b5: (b1 + b2 * x + b3 * x**2) / (1 + b4 * x + b5 * x**2),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], lanczos),
    "MGH09": lambda x, b1, b2, b3, b4: b1 * (x**2 + x * b2) / (x**2 + x * b3 + b4),
    "MGH10": lambda x, b1, b2, b3: b1 * exp(b2 / (x + b3)),
    "MGH17": lambda x, b1, b2, b3, b4, b5: b1 + b2 * exp(-x * b4) + b3 * exp(-x * b5),
    "Misra1b": lambda x, b1, b2: b1 * (1 - (1 + b2 * x / 2) ** -2),
    "Misra1c": lambda x, b1, b2: b1 * (1 - (1 + 2 * b2 * x) ** -0.5),
    "Misra1d": lambda x, b1, b2: b1 * b2 * x / (1 + b2 * x),
    "Nelson": lambda x, b1, b2, b3: b1 - b2 * x[0] * exp(-b3 * x[1]),
    "Rat42": lambda x, b1, b2, b3: b1 / (1 + exp(b2 - b3 * x)),
    "Rat43": lambda x, b1, b2, b3, b4: b1 / (1 + exp(b2 - b3 * x)) ** (1 / b4),
    "Roszman1": lambda x, b1, b2, b3, b4: b1 - b2 * x - arctan(b3 / (x - b4)) / pi,
}


def load(folder, name):
    lines = Path(folder, "nist", f"{name}.dat").read_text().splitlines()
    table = np.array([line.split()[2:] for line in lines[40:60] if re.match(r"\s*b\d+ =", line)], dtype=float)
    y, *x = np.loadtxt(lines[60:]).T
    return np.squeeze(x), np.log(y) if name == "Nelson" else y, table.T


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", MODELS)
def test_certified_values_and_errors(name, start, public_data):
    x, y, (*starts, values, errors) = load(public_data, name)
    result = bb.fit(MODELS[name], x, y, starts[start])
    np.testing.assert_allclose(list(result.values.values()), values, rtol=1e-6)
    if name != "Lanczos1":  # Its residuals are rounding errors.
        np.testing.assert_allclose(list(result.stderr.values()), errors, rtol=1e-4)
