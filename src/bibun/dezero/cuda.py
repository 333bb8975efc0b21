"""The book's GPU switches. bibun's own arrays on the card stand in for CuPy's."""

import functools
from typing import Any

import numpy as np

from bibun.dezero.core import as_array, data_of
from bibun.ops.devices import to_device

gpu_enable: bool
"""Whether a card can be used. That is found out when it is first read, since starting CUDA is slow."""


def __getattr__(name: str) -> bool:
    if name != "gpu_enable":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _has_card()


@functools.cache
def _has_card() -> bool:
    try:
        as_cupy(0)
    except (ImportError, OSError, RuntimeError):
        return False
    return True


def get_array_module(x: Any) -> Any:
    """NumPy, whose functions work on arrays on the card too."""
    return np


def as_numpy(x: Any) -> Any:
    """An array, a scalar or a variable's data, on the CPU."""
    return to_device(as_array(data_of(x)), "cpu")


def as_cupy(x: Any) -> Any:
    """An array, a scalar or a variable's data, on the card."""
    return to_device(as_array(data_of(x)), "cuda")
