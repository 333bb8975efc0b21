"""Fill a parameter or an array in place, with PyTorch's schemes. The numbers come from `bb.random`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.nn.checks import expect_choice
from bibun.ops.random import random
from bibun.ops.views import family

_GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4, "sigmoid": 1.0, "linear": 1.0}
_GAINS |= {f"conv{kind}{axes}d": 1.0 for kind in ("", "_transpose") for axes in (1, 2, 3)}
_skipping: ContextVar[bool] = ContextVar("skipping", default=False)


@contextmanager
def skipped() -> Iterator[None]:
    """Skip the uniform and normal fills, for layers whose weights are about to be overwritten. They stay zero."""
    token = _skipping.set(True)
    try:
        yield
    finally:
        _skipping.reset(token)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance of a layer's output when this nonlinearity follows it."""
    if expect_choice("calculate_gain", "a nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"]) == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    return _GAINS[nonlinearity]


def constant_(tensor: Any, val: Any) -> Any:
    """Fill with `val`."""
    if isinstance(tensor, Variable) and cast(Variable, family(tensor)[0])._computed:
        raise ValueError(
            "this is a result of a computation, so filling it would change no parameter. For a layer's normalized "
            "weight, initialise the layer before weight_norm, or fill weight_g and weight_v, or weight_orig."
        )
    (tensor.data if isinstance(tensor, Variable) else tensor)[...] = val
    return tensor


def zeros_(tensor: Any) -> Any:
    """Fill with 0."""
    return constant_(tensor, 0)


def ones_(tensor: Any) -> Any:
    """Fill with 1."""
    return constant_(tensor, 1)


def eye_(tensor: Any) -> Any:
    """Fill a matrix with 1 on its diagonal and 0 elsewhere."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_ fills a matrix, but got shape {tensor.shape}.")
    return constant_(tensor, np.eye(*tensor.shape))


def uniform_(tensor: Any, a: float = 0.0, b: float = 1.0) -> Any:
    """A uniform distribution from `a` to `b`."""
    return _fill(tensor, random.uniform, a, b)


def normal_(tensor: Any, mean: float = 0.0, std: float = 1.0) -> Any:
    """A normal distribution."""
    return _fill(tensor, random.normal, mean, std)


def trunc_normal_(tensor: Any, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Any:
    """A normal distribution cut off at the values `a` and `b`."""
    from scipy.special import ndtr, ndtri

    if not a < b or not std > 0:
        raise ValueError(f"trunc_normal_ needs a < b and std > 0, but got a={a}, b={b} and std={std}.")
    # The distribution function keeps its precision only in the lower tail, so mirror an interval that lies above.
    scale = -std if a > mean else std
    low, high = sorted(ndtr((edge - mean) / scale) for edge in (a, b))
    return constant_(tensor, np.clip(mean + scale * ndtri(random.uniform(low, high, tensor.shape)), a, b))


def xavier_uniform_(tensor: Any, gain: float = 1.0) -> Any:
    """Uniform, with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _centred_uniform(tensor, _xavier_deviation(tensor, gain))


def xavier_normal_(tensor: Any, gain: float = 1.0) -> Any:
    """Normal, with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(tensor, 0.0, _xavier_deviation(tensor, gain))


def kaiming_uniform_(tensor: Any, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Any:
    """Uniform, with a standard deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return _centred_uniform(tensor, _kaiming_deviation(tensor, a, mode, nonlinearity))


def kaiming_normal_(tensor: Any, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Any:
    """Normal, with a standard deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return normal_(tensor, 0.0, _kaiming_deviation(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Any, gain: float = 1.0) -> Any:
    """Orthonormal rows or columns, whichever are fewer. Axes after the first count as one."""
    rows, columns = tensor.shape[0], _fans(tensor)["fan_in"]
    q, r = np.linalg.qr(random.normal(0.0, 1.0, (max(rows, columns), min(rows, columns))))
    q = q * np.sign(np.diag(r))  # Without this the distribution is not uniform.
    return constant_(tensor, gain * (q.T if rows < columns else q).reshape(tensor.shape))


def fan_uniform_(fan: int, *tensors: Any) -> None:
    """The default of linear, convolutional and recurrent layers: uniform within ±1/√fan. None is skipped."""
    bound = 1 / math.sqrt(fan) if fan else 0.0
    for tensor in tensors:
        if tensor is not None:
            uniform_(tensor, -bound, bound)


def _fill(tensor: Any, draw: Callable[..., Any], *parameters: float) -> Any:
    if _skipping.get():
        return tensor
    return constant_(tensor, draw(*parameters, tensor.shape, np.float32 if tensor.dtype == np.float32 else np.float64))


def _centred_uniform(tensor: Any, deviation: float) -> Any:
    return uniform_(tensor, -math.sqrt(3) * deviation, math.sqrt(3) * deviation)


def _fans(tensor: Any) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ValueError(f"this initialisation needs a weight with at least two axes, but got shape {tensor.shape}.")
    area = math.prod(tensor.shape[2:])
    return {"fan_in": tensor.shape[1] * area, "fan_out": tensor.shape[0] * area}


def _xavier_deviation(tensor: Any, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_fans(tensor).values()), 1))


def _kaiming_deviation(tensor: Any, a: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(tensor)
    fan = fans[expect_choice("Kaiming initialisation", "a mode", mode, fans)]
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fan, 1))
