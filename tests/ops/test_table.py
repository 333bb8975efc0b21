"""The table in docs/numpy.md lists what the registry holds. Run this file to write it anew."""

import re
from pathlib import Path

import numpy as np
import pytest

import bibun  # noqa: F401
from bibun.ops.registry import FUNCTIONS, UFUNCS

PAGE = Path(__file__).parents[2] / "docs" / "numpy.md"
TABLE = re.compile(r"(?<=\| Family \| Functions \|\n\|---\|---\|\n)(\|.*\n)*")
FAMILIES = {
    "Ufuncs": ["slopes", "cones", "elementwise", "complex_parts", "ufuncs"],
    "Other elementwise": ["selection", "emath"],
    "`scipy.special`": ["special"],
    "Reductions and scans": ["reductions", "statistics"],
    "Order": ["ordering"],
    "Picking elements": ["taking"],
    "Shapes": ["shapes"],
    "Joining and splitting": ["joining"],
    "Repeating": ["repeating"],
    "Making": ["makers"],
    "Products": ["products", "einsum"],
    "Linear algebra": ["linalg"],
    "Fourier transforms": ["fft"],
    "Signals": ["signals"],
    "Polynomials": ["polynomials"],
    "Sets and histograms": ["sets"],
    "Questions": ["queries"],
}


def name_of(function):
    return (
        "".join(f"{name}." for name in ("linalg", "fft", "emath") if name in function.__module__.replace("scim", "em"))
        + function.__name__
    )


def table():
    family_of = {module: family for family, modules in FAMILIES.items() for module in modules}
    functions = [(name_of(key), value) for key, value in FUNCTIONS.items()]
    rows = {family: [] for family in FAMILIES}
    for name, implementation in [*UFUNCS.items(), *functions]:
        rows[family_of[implementation.__module__.rpartition(".")[2]]].append(f"`{name}`")
    return "".join(f"| {family} | {', '.join(sorted(names))} |\n" for family, names in rows.items())


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="the table has functions that came with NumPy 2.2")
def test_the_table_is_current():
    assert TABLE.search(PAGE.read_text("utf-8"))[0] == table(), "run python tests/ops/test_table.py"


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text("utf-8")), "utf-8")
