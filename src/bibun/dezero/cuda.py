"""The book's GPU switches. There is no GPU, so programs that test `gpu_enable` take their CPU path."""

from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.dezero.core import as_array, refuse_gpu

gpu_enable = False


def get_array_module(x: Any) -> Any:
    return np


def as_numpy(x: Any) -> Any:
    """A variable's data, a scalar as a 0-d array, or an array as it is."""
    return as_array(x.data if isinstance(x, Variable) else x)


def as_cupy(x: Any) -> Any:
    refuse_gpu()
