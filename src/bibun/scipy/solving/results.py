"""The records that solvers return."""

import types
from typing import Any

import numpy as np

from bibun.ops.primitive import Value, Wrapper


class Result(types.SimpleNamespace):
    """SciPy's fields, as attributes and as items."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def number(x: Value) -> Value:
    """A count or a flag as SciPy gives it, where its value is known."""
    return x if isinstance(x, Wrapper) else np.asarray(x).item()


def message(is_good: Value, good: str, bad: str) -> str:
    if isinstance(is_good, Wrapper):
        return "Whether the solver succeeded is known only at run time, and the other fields say."
    return good if is_good else bad
