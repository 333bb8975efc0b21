"""Batches of sequences that differ in length."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bibun.nn.checks import expect_choice, expect_shape
from bibun.nn.sliding import with_margins
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value


def pad_sequence(
    sequences: Iterable[Any], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Value:
    """Pad the sequences to the longest one's length, and stack them as (steps, batch, ...) or (batch, steps, ...)."""
    name = "pad_sequence"
    expect_choice(name, "a padding_side", padding_side, ("right", "left"))
    arrays = [array_operand(each) for each in sequences]
    if not arrays:
        raise ValueError(f"{name} needs at least one sequence.")
    step = arrays[0].shape[1:]
    longest = max([expect_shape(name, "sequences", x, ("steps", *step)).shape[0] for x in arrays])
    padded = []
    for x in arrays:
        margin = (0, longest - len(x)) if padding_side == "right" else (longest - len(x), 0)
        padded.append(with_margins(x, [margin, *[(0, 0)] * len(step)], padding_value))
    return np.stack(padded, 0 if batch_first else 1)
