"""Makes the manual's images, beside this file, by running the examples of the pages that show them."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import bibun as bb

FOLDER = Path(__file__).resolve().parent


def run(page: Path) -> dict[str, Any]:
    """Runs a page's examples, keeps the images that they write, and returns the names that they define."""
    text, names = page.read_text(encoding="utf-8"), {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
        for image in re.findall(r"\]\(pictures/(.*?)\)", text):
            shutil.copy(image, FOLDER)
    return names


def draw_tangents(reach: Callable[[float], float], path: Path) -> None:
    """The README's function, with tangents whose slopes are its derivatives."""
    value_and_slope = bb.compile(bb.value_and_grad(reach))
    angles = np.linspace(0.05, 1.5, 60)
    figure = Figure(figsize=(5.6, 2.4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "angle, radians", "ylabel": "reach, m"})
    axes.plot(angles, [value_and_slope(angle)[0] for angle in angles], color="grey", label="reach(angle)")
    offsets = np.array([-0.11, 0, 0.11])
    for angle in (0.2, 0.5, 0.9, 1.3):
        value, slope = value_and_slope(angle)
        (tangent,) = axes.plot(angle + offsets, value + slope * offsets, "C1o-", markevery=[1], markersize=4)
    tangent.set_label("its slope, from bibun")
    axes.legend(loc="lower center", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


if __name__ == "__main__":
    run(FOLDER.parent / "pictures.md")
    run(FOLDER.parent / "tutorial.md")
    draw_tangents(run(FOLDER.parents[1] / "README.md")["reach"], FOLDER / "reach.png")
