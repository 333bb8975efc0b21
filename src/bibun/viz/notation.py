"""How operations, their parameters and their values are put into words."""

import re
from typing import Any

import numpy as np

from bibun.ops.primitive import Value
from bibun.ops.windows import Region
from bibun.tape.tape import Tape
from bibun.viz.program import Step

_MOST_ELEMENTS = 6


def printable(text: Any) -> str:
    """The text on one line, with no character that XML or a terminal would act on."""
    return "".join(each if each.isprintable() else " " for each in str(text))


def numbers(value: Value) -> str:
    """A few numbers in full, and many as their range."""
    array = np.asarray(value)
    if array.size > _MOST_ELEMENTS:
        least, most = numbers(array.min()), numbers(array.max())
        return f"all {least}" if least == most != "nan" else f"{least} … {most}"
    text = np.array2string(array, separator=", ", formatter={"all": str, "float_kind": "{:.5g}".format})
    return " ".join(text.split())


def matrix_product(step: Step) -> tuple[bool, bool] | None:
    """If a contraction is `a @ b`, with either side perhaps a transposed matrix, which sides are."""
    left, right, out = step.params["labels"]
    for first, second in ((False, False), (False, True), (True, False)):
        a, b = left[::-1] if first else left, right[::-1] if second else right
        if not a or not b or (first and len(a) != 2) or (second and len(b) != 2):
            continue
        stack = max(a[:-2], b[:-2], key=len)
        inner, column = (b[-2], b[-1]) if len(b) > 1 else (b, "")
        fits = a[-1] == inner and inner not in out and stack.endswith(a[:-2]) and stack.endswith(b[:-2])
        if fits and out == stack + a[-2:-1] + column:
            return first, second
    return None


def subscript(region: Region, shape: tuple[int, ...]) -> str | None:
    """The index that picks this region from an array of this shape, if one does."""
    walks = {walk.axis: walk for walk in region.walks}
    if [walk.axis for walk in region.walks] != sorted(walks):
        return None
    items = []
    for axis, (start, size) in enumerate(zip(region.start, shape, strict=True)):
        if axis not in walks:
            items.append(str(start))
            continue
        _, step, length = walks[axis]
        stop = start + step * length
        first = "" if start == (0 if step > 0 else size - 1) else start
        items.append(f"{first}:{stop if 0 <= stop < size else ''}" + f":{step}" * (step != 1) if length else ":0")
    return re.sub(r"(, :)+$", "", ", ".join(items)) or "()"


def settings(step: Step, operand_shape: tuple[int, ...]) -> list[str]:
    """The parameters that a reader needs, as `name=value`. `operand_shape` is the first operand's."""
    shown = []
    for name, value in step.params.items():
        whole = name == "axes" and value == tuple(range(len(operand_shape)))
        if whole or value is False or value is None or name in ("message", "saved"):
            continue
        if isinstance(value, Tape):
            shown.append(f"{name}=<{len(value.nodes)} nodes>")
        elif isinstance(value, Region):
            index = subscript(value, operand_shape)
            shown.append(f"at=[{index}]" if index else f"sliding={value.shape}")
        elif name == "labels":
            shown.append('labels="{},{}->{}"'.format(*value))
        elif isinstance(value, int | float | str | tuple | np.dtype):
            shown.append(printable(f"{name}={value}"))
    return shown
