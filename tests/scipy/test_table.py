"""The tables in docs/scipy.md list what `bibun.scipy` holds. Run this file to write them anew."""

import importlib
import re
from pathlib import Path

import scipy.special

from bibun.ops.registry import SCIPY_UFUNCS, UFUNCS
from bibun.scipy.stats.families import FAMILIES
from bibun.scipy.stats.multivariate import METHODS

PAGE = Path(__file__).parents[2] / "docs" / "scipy.md"
MODULES = ["special", "stats", "linalg", "sparse", "sparse.linalg", "interpolate", "signal", "ndimage"]


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names, key=str.lower))


def functions():
    for module in MODULES:
        names = set(importlib.import_module(f"bibun.scipy.{module}").__all__) - {"SparseArray", "linalg"}
        if module == "special":
            names |= {name for name in UFUNCS if UFUNCS[name].__module__ == "bibun.ops.special"} | SCIPY_UFUNCS.keys()
            assert all(hasattr(scipy.special, name) for name in names)
        yield f"| `{module}` | {listed(names)} |\n"


def methods():
    groups = {}
    for name, family in FAMILIES.items():
        groups.setdefault(
            listed(x for x in family.formulas if not x.endswith(("df", "mf", "logsf")) and x != "sf"), []
        ).append(name)
    groups |= {listed(own): [name] for name, own in METHODS.items()}
    return [f"| {listed(names)} | {others} |\n" for others, names in groups.items() if others]


def current(text):
    for heading, rows in (("Functions", functions()), ("Other methods", methods())):
        text = re.sub(rf"(?<=\| {heading} \|\n\|---\|---\|\n)(\|.*\n)*", "".join(rows), text)
    return text


def test_the_tables_are_current():
    assert PAGE.read_text("utf-8") == current(PAGE.read_text("utf-8")), "run python tests/scipy/test_table.py"


if __name__ == "__main__":
    PAGE.write_text(current(PAGE.read_text("utf-8")), "utf-8")
