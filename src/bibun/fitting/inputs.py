"""Checks the data of a fit, and brings them to float64."""

import sys
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.ops.devices import DeviceArray


def is_on_card(given: Any) -> bool:
    if type(given) is np.ndarray:
        return False
    if isinstance(given, Variable):
        return given.device == "cuda"
    return isinstance(given, (DeviceArray, getattr(sys.modules.get("cupy"), "ndarray", ())))


def as_floats(name: str, given: Any) -> np.ndarray:
    """A float64 copy, with NaN where a masked array is masked."""
    if type(given) is np.ndarray and given.dtype.kind in "fiu":
        return given.astype(np.float64, order="C")
    if is_on_card(given):
        given = given.data if isinstance(given, Variable) else given
        if not isinstance(given, DeviceArray):
            return as_floats(name, given.get())
        array: Any = np.empty(given.shape, given.dtype)
        given.fetch_into(array)
        return array if array.dtype == np.float64 else as_floats(name, array)
    try:
        array = np.ma.asarray(given)
        if array.dtype.kind not in "cmM":
            return np.array(array.astype(np.float64).filled(np.nan), order="C")
        problem = f"it holds {array.dtype}"
    except (TypeError, ValueError) as error:
        problem = str(error)
    raise ValueError(f"{name} must be an array of real numbers, but {problem}.")


def checked_data(x: Any, y: Any, sigma: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """x, y and 1 / sigma without the points that have no x, and how many those were."""
    x, y = as_floats("x", x), as_floats("y", y)
    if y.ndim == 2 and y.shape[1] == 1 and x.shape in (y.shape, y.shape[:1]):  # Columns of a table.
        x, y, sigma = x.ravel(), y.ravel(), sigma if np.ndim(sigma) < 2 else np.ravel(sigma)
    if x.ndim == 0 or y.ndim not in (1, 2) or y.size == 0:
        raise ValueError(f"x has shape {x.shape} and y {y.shape}; give y as one spectrum, or one spectrum a row.")
    if x.shape[-1] != y.shape[-1]:
        turned = x.shape[0] == y.shape[-1] or x.shape[-1] == y.shape[0]
        remedy = "put each predictor and each spectrum in a row (use .T)" if turned else "give one y for each x"
        raise ValueError(f"x has {x.shape[-1]} points (shape {x.shape}) but y has {y.shape[-1]} ({y.shape}); {remedy}.")
    weight = np.ones(y.shape[-1]) if sigma is None else _weights(as_floats("sigma", sigma), y)
    known = np.isfinite(x)
    if np.count_nonzero(known) == known.size:
        return x, y, weight, 0
    known = known.reshape(-1, x.shape[-1]).all(axis=0)
    if not known.any():
        raise ValueError("x has no finite values, so there is nothing to fit.")
    x, y, weight = (np.ascontiguousarray(each[..., known]) for each in (x, y, weight))
    return x, y, weight, int(np.sum(~known))


def within(x: np.ndarray, x_range: Any) -> np.ndarray:
    ends = np.array(x_range, dtype=float)
    if ends.shape != (2,):
        raise ValueError(f"x_range is {x_range}; give (low, high), with None for an open end.")
    low, high = np.sort(np.where(np.isnan(ends), [-np.inf, np.inf], ends))
    if not (inside := (x >= low) & (x <= high)).any():
        raise ValueError(f"no points lie between {low:g} and {high:g}; x runs from {x.min():g} to {x.max():g}.")
    return inside


def _weights(sigma: np.ndarray, y: np.ndarray) -> np.ndarray:
    if sigma.shape not in ((), y.shape[-1:], y.shape, (*y.shape[:-1], 1)):
        raise ValueError(f"sigma has shape {sigma.shape} but y has {y.shape}; give one per point, or a scalar.")
    wrong = np.argwhere((sigma <= 0) & np.isfinite(y))
    if len(wrong):
        value = np.broadcast_to(sigma, y.shape)[tuple(wrong[0])]
        raise ValueError(f"sigma is {value:g} at point {wrong[0][-1]}, but must be positive; NaN leaves a point out.")
    weight = 1 / np.where((sigma > 0) & np.isfinite(sigma), sigma, np.nan)
    return np.ascontiguousarray(np.broadcast_to(weight, y.shape if sigma.ndim == 2 else y.shape[-1:]))
