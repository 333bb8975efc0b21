"""A result's JSON form, which docs/fitting.md describes.

Every later release must open it. To change what a key means, raise `VERSION` and convert older results as they load.
"""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from bibun.fitting.calling import call
from bibun.fitting.covariance import Uncertainty
from bibun.fitting.peaks.baselines import Baseline
from bibun.fitting.peaks.results import PeakModel, PeakResult
from bibun.fitting.peaks.shapes import shape_for
from bibun.fitting.results import FitResult

FORMAT, VERSION = "bibun.fit", 1
_SUMMARY = ("converged", "message", "iterations", "values", "stderr", "points", "omitted", "rss")
_SUMMARY += ("reduced_chi_squared", "aic", "bic", "undetermined")  # type: ignore[assignment]
_ARRAYS = ("parameters", "x", "y", "weight", "fitted", "bounds")
_OTHERS = ("names", "free", "variance", "without_x", "fixed", "tied")
_PEAK_MODEL = ("count", "middle", "span", "limited")


def summary(result: FitResult) -> dict[str, Any]:
    """What people read of a result, without its data."""
    found = {name: getattr(result, name) for name in _SUMMARY}
    if isinstance(result, PeakResult):
        found["peaks"] = [asdict(peak) for peak in result.peaks]
    return _plain(found)


def to_dict(result: FitResult) -> dict[str, Any]:
    state = {name: getattr(result, name) for name in _ARRAYS + _OTHERS} | result.unscaled._asdict()
    if isinstance(model := result.origin, PeakModel):
        state["model"] = {name: getattr(model, name) for name in _PEAK_MODEL}
        state["model"] |= {"shape": model.shape.name, "baseline": model.baseline._asdict()}
    return {"format": FORMAT, "version": VERSION, **summary(result), "state": _plain(state)}


def from_dict(saved: Any, function: Callable[..., Any] | None) -> FitResult:
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError("this JSON is not the result of a fit; give what result.to_json() returned.")
    if (version := saved.get("version")) not in range(1, VERSION + 1):
        raise ValueError(f"the result has version {version}, but this bibun reads up to {VERSION}; upgrade bibun.")
    try:
        state = saved["state"]
        fields = {name: _array(state[name]) for name in _ARRAYS} | {name: state[name] for name in _OTHERS}
        fields |= {name: saved[name] for name in ("converged", "message", "iterations")}
        count = len(state["names"])
        finite = _array(state["finite"]).reshape(*fields["y"].shape[:-1], count, count)
        fields["unscaled"] = Uncertainty(finite, _array(state["blind"]))
        if fields["y"].ndim == 2:
            fields |= {name: np.array(fields[name]) for name in ("converged", "iterations")}
        if isinstance(fields["variance"], list):
            fields["variance"] = _array(fields["variance"])
        if "model" not in state:
            return FitResult(**fields, origin=function and _Given(function))
        shape, under = state["model"]["shape"], state["model"]["baseline"]
        baseline = Baseline(under["name"], under["degree"], _array(under["step"]))
        layout = {name: state["model"][name] for name in _PEAK_MODEL}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"the saved result is incomplete ({error!r}); save it again with to_json().") from None
    if shape == "custom" and function is None:
        raise ValueError("these peaks have a shape of your own; use FitResult.from_json(text, shape).")
    line = shape_for(function if shape == "custom" else shape)  # type: ignore[arg-type]
    return PeakResult(**fields, origin=PeakModel(line, baseline, **layout))


class _Given:
    """The origin of a loaded result, of which only the model is known."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def curve(self, x: np.ndarray, values: Any) -> Any:
        return call(self.function, x, values)

    def row(self, at: int) -> "_Given":
        return self

    def path(self) -> Any:
        raise ValueError("a result that was loaded does not have the steps of its fit; fit again to animate it.")


def _array(values: Any) -> Any:
    return None if values is None else np.array(values, dtype=float)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, np.ndarray | np.generic):
        return np.where(np.isfinite(value), np.asarray(value).astype(object), None).tolist()  # type: ignore[call-overload]
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
