"""What the book keeps under this name: gradient checks, downloads, and a little arithmetic on arrays and sizes."""

import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bibun.data import downloads
from bibun.dezero.core import as_variable
from bibun.dezero.cuda import as_numpy
from bibun.dezero.drawing import get_dot_graph as get_dot_graph
from bibun.dezero.drawing import plot_dot_graph as plot_dot_graph
from bibun.ops import shaping
from bibun.ops.operands import array_operand, without_derivatives

cache_dir = os.path.join(os.path.expanduser("~"), ".dezero")
"""Where DeZero keeps its downloads, so that those a reader already has are used."""
_STEP = 1e-4


def gradient_check(
    f: Callable[..., Any], x: Any, *args: Any, rtol: float = 1e-4, atol: float = 1e-5, **kwargs: Any
) -> bool:
    """Whether `backward` agrees with central differences on the gradient of `f(x).sum()`. `x` becomes float64."""
    x = as_variable(x)
    x.data = x.data.astype(np.float64)
    x.grad, x.requires_grad = None, True
    expected = numerical_grad(f, x, *args, **kwargs)
    f(x, *args, **kwargs).backward()
    found = np.zeros(x.shape) if x.grad is None else x.grad.data
    if not (agrees := array_allclose(expected, found, rtol, atol)):
        worst = tuple(map(int, np.unravel_index(np.argmax(abs(expected - found)), x.shape)))
        print(f"The gradient check failed: at {worst}, backward gives {found[worst]}, differences {expected[worst]}.")
    return agrees


def numerical_grad(f: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> np.ndarray:
    """The gradient of `f(x).sum()` by central differences.

    Float data is varied in place and put back, so `f` may also reach it another way, as a layer does its weight.
    """
    x = as_variable(x)
    if x.dtype.kind != "f":
        x = as_variable(x.data.astype(np.float64))
    data = x.data
    gradient = np.zeros_like(data)

    def moved(index: tuple[int, ...], step: float) -> np.ndarray:
        original = data[index]
        data[index] = original + step
        try:
            return np.array(as_numpy(f(x, *args, **kwargs)))
        finally:
            data[index] = original

    for index in np.ndindex(data.shape):
        gradient[index] = (moved(index, _STEP) - moved(index, -_STEP)).sum() / (2 * _STEP)
    return gradient


def array_equal(a: Any, b: Any) -> bool:
    return np.array_equal(as_numpy(a), as_numpy(b))


def array_allclose(a: Any, b: Any, rtol: float = 1e-4, atol: float = 1e-5) -> bool:
    return np.allclose(as_numpy(a), as_numpy(b), rtol, atol)


def sum_to(x: Any, shape: Any) -> Any:
    """Add up the leading axes that `shape` lacks, and those where it has 1. As in the book, the others are kept."""
    x, shape = array_operand(x), tuple(shape)
    if len(shape) > x.ndim:
        raise ValueError(f"cannot sum an array of shape {x.shape} to {shape}, which has more axes.")
    last = x.shape[x.ndim - len(shape) :]
    return shaping.sum_to(x, tuple(1 if n == 1 else m for n, m in zip(shape, last, strict=True)))


def logsumexp(x: Any, axis: int = 1) -> Any:
    """`log(sum(exp(x)))` without overflow. The axis is kept, with length 1."""
    peak = np.max(without_derivatives(x), axis, keepdims=True)
    return peak + np.log(np.sum(np.exp(x - peak), axis, keepdims=True))


def get_file(url: str, file_name: str | None = None) -> str:
    """The path of a file in `cache_dir`, which is downloaded unless it is there."""
    name = url.rpartition("/")[2] if file_name is None else file_name
    if name in ("", "..") or Path(name).name != name:
        raise ValueError(f"{name!r} cannot name a file in {cache_dir}; pass a plain file_name, with no folder.")
    path = Path(cache_dir, name)
    return str(path if path.is_file() else downloads.download(url, None, path))


def get_conv_outsize(input_size: int, kernel_size: int, stride: int, pad: int) -> int:
    return (input_size + 2 * pad - kernel_size) // stride + 1


def get_deconv_outsize(size: int, k: int, s: int, p: int) -> int:
    return (size - 1) * s + k - 2 * p


def pair(x: Any) -> tuple[int, int]:
    """A height and a width, from both or from one number."""
    both = x if isinstance(x, tuple | list) else (x, x)
    if len(both) != 2 or not all(hasattr(n, "__index__") for n in both):
        raise ValueError(f"expected an integer or a pair of them, but got {x!r}.")
    return operator.index(both[0]), operator.index(both[1])
