"""A result's JSON form, which docs/fitting.md describes.

Every later release must open it. To change what a key means, raise `VERSION` and convert older results as they load.
"""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np

from bibun.fitting import formulas
from bibun.fitting.calling import call, call_plainly, is_array
from bibun.fitting.covariance import Uncertainty
from bibun.fitting.parameters import taking
from bibun.fitting.peaks.baselines import Baseline
from bibun.fitting.peaks.model import PeakModel
from bibun.fitting.peaks.shapes import shape_for

FORMAT, VERSION = "bibun.fit", 2
_OUTCOME = ("converged", "message", "iterations")
_SUMMARY = (
    *_OUTCOME,
    "values",
    "stderr",
    "points",
    "omitted",
    "rss",
    "reduced_chi_squared",
    "aic",
    "bic",
    "r_squared",
    "undetermined",
)
_ARRAYS = ("parameters", "x", "y", "weight", "fitted", "bounds")
_OTHERS = ("names", "free", "variance", "without_x", "fixed", "tied")
_ADDED = {"likelihood": "normal", "scores": None, "obstacle": None, "formula": None, "pooled_freedom": None}
"""The fields that version 2 added, with their values in version 1."""
_COMPLEX = ("y", "weight", "fitted")
_GLOBAL = ("shared", "free", "message", "iterations")
_PEAK_MODEL = ("middle", "span", "limited", "noise", "spikes", "threshold", "chose_shapes")
_CLASSES: dict[str, Any] = {}

Result = Any
_Class = TypeVar("_Class", bound=type)


def loaded_as(kind: str) -> Callable[[_Class], _Class]:
    """Registers the class of a kind of result. The classes call this module, and so it cannot import them."""
    return lambda result_class: _CLASSES.setdefault(kind, result_class)


def summary(result: Result) -> dict[str, Any]:
    """What people read of a result, without its data."""
    found = {name: getattr(result, name) for name in _SUMMARY}
    if isinstance(getattr(result, "origin", None), PeakModel):
        found["peaks"] = [asdict(peak) for peak in result.peaks]
        found["chosen"] = result.chosen
    return plain(found)


def to_dict(result: Result) -> dict[str, Any]:
    state = {name: getattr(result, name) for name in _ARRAYS + _OTHERS} | result.unscaled._asdict()
    added = {
        name: each
        for name, usual in _ADDED.items()
        if (each := getattr(result, name)) is not None and not (usual and each == usual)
    }
    if np.iscomplexobj(result.y):
        parts = {name: state[name] for name in _COMPLEX if state[name] is not None}
        state |= {name: each.real for name, each in parts.items()}
        added["imaginary"] = {name: each.imag for name, each in parts.items()}
    if not (is_array(result.x) and result.x.shape[-1] == result.y.shape[-1]):
        added |= {"x": result.x if is_array(result.x) else None, "x_is_free": True}
    if isinstance(model := result.origin, PeakModel):
        added["model"] = {name: getattr(model, name) for name in _PEAK_MODEL}
        added["model"] |= {"shapes": [shape.name for shape in model.shapes], "baseline": model.baseline._asdict()}
    # Earlier releases may go on reading the results that they would not mistake.
    is_new = added.keys() - {"formula", "obstacle"} or list(result.values) != result.names
    return {"format": FORMAT, "version": VERSION if is_new else 1, **summary(result), "state": plain(state | added)}


def global_to_dict(result: Result) -> dict[str, Any]:
    state = {name: getattr(result, name) for name in _GLOBAL} | {"parts": [to_dict(part) for part in result.parts]}
    return {"format": FORMAT, "version": VERSION, **summary(result), "state": state}


def from_json(text: str | bytes, function: Callable[..., Any] | None) -> Result:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"from_json takes text, not a {type(text).__name__}; for a file, give Path(name).read_text().")
    try:
        saved = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"the text that begins {text[:30]!r} is not whole JSON ({error}); give what to_json() returned, or for a"
            " file Path(name).read_text()."
        ) from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError("this JSON is not the result of a fit; give what result.to_json() returned.")
    if (version := saved.get("version")) not in range(1, VERSION + 1):
        raise ValueError(f"the result has version {version}, but this bibun reads up to {VERSION}; upgrade bibun.")
    try:
        if "parts" in (state := saved["state"]):
            parts = [_loaded(part, function) for part in state["parts"]]
            result = _CLASSES["global"](parts, *(state[name] for name in _GLOBAL))
            result.report()
        else:
            parts = [result := _loaded(saved, function)]
    except _NeedsShape:
        raise ValueError("these peaks have a shape of your own; use FitResult.from_json(text, shape).") from None
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise ValueError(
            f"the saved result is incomplete or damaged ({error!r}); save it again with to_json()."
        ) from None
    for part in parts:
        _check_model(part)
    return result


def _loaded(saved: dict[str, Any], function: Callable[..., Any] | None) -> Result:
    state = saved["state"]
    fields = {name: _array(state[name]) for name in _ARRAYS} | {name: state[name] for name in _OTHERS}
    fields |= {name: saved[name] for name in _OUTCOME} | {
        name: state.get(name, usual) for name, usual in _ADDED.items()
    }
    fields |= {name: fields[name] + 1j * _array(each) for name, each in state.get("imaginary", {}).items()}
    count, rows = len(state["names"]), fields["y"].shape[:-1]
    fields["unscaled"] = Uncertainty(_array(state["finite"]).reshape(*rows, count, count), _array(state["blind"]))
    fields["scores"] = _array(fields["scores"])
    if rows:
        fields |= {"converged": np.array(saved["converged"], bool), "iterations": np.array(saved["iterations"], int)}
    if isinstance(fields["variance"], list):
        fields["variance"] = _array(fields["variance"]).reshape(rows)
    if "model" in state:
        result = _CLASSES["peaks"](**fields, origin=_peak_model(state["model"], function, count))
    else:
        model: Any = function or fields["formula"]
        model = formulas.parse(model) if isinstance(model, str) else model
        origin = model and _Given(taking(model, state["names"]), call_plainly if fields["obstacle"] else call)
        result = _CLASSES["curve"](**fields, origin=origin)
    with np.errstate(all="ignore"):
        _check_state(result, saved)
    return result


class _NeedsShape(Exception):
    pass


def _peak_model(saved: dict[str, Any], function: Callable[..., Any] | None, parameters: int) -> PeakModel:
    under = saved["baseline"]
    if not (0 <= saved.get("count", 0) <= parameters and -1 <= under["degree"] <= parameters):
        raise ValueError("its model has more parts than parameters")
    if "shapes" not in saved:  # Version 1 had one shape for all the peaks.
        added: dict[str, Any] = {"noise": "", "spikes": [], "threshold": 0, "chose_shapes": False}
        saved = saved | added | {"shapes": [saved["shape"]] * saved["count"]}
    if "custom" in saved["shapes"] and function is None:
        raise _NeedsShape
    baseline = Baseline(under["name"], under["degree"], _array(under["step"]))
    shapes = [shape_for(function if name == "custom" else name) for name in saved["shapes"]]  # type: ignore[arg-type]
    model = PeakModel(shapes, baseline, **{name: saved[name] for name in _PEAK_MODEL})
    if len(model.names) != parameters:
        raise ValueError(f"its peaks have {parameters} parameters, where this shape gives {len(model.names)}")
    return model


def _check_state(result: Result, saved: dict[str, Any]) -> None:
    """The parts must fit together, and give the numbers that were written beside them."""
    rows, points = result.y.shape[:-1], result.y.shape[-1:]
    blind, weight, table = result.unscaled.blind, result.weight, (*rows, len(result.names))
    if (
        (result.parameters.shape, result.fitted.shape) != (table, result.y.shape)
        or not (saved["state"].get("x_is_free") or result.x.shape[-1:] == points)
        or (blind is not None and blind.shape[:-2] + blind.shape[-1:] != table)
        or (weight is not None and weight.shape not in (points, result.y.shape))
    ):
        raise ValueError("its arrays have shapes that do not match")
    if result.is_batch and {np.shape(each) for each in (result.converged, result.message, result.iterations)} != {rows}:
        raise ValueError("it does not have one outcome a spectrum")
    # Whatever else is amiss must show now, and not at some later use.
    summary(result)
    result.report()
    if result.is_batch and len(result.y):
        result[-1].report()
    for key in ("values", "stderr", "rss", "points"):
        found, written = plain(getattr(result, key)), saved[key]
        if isinstance(found, dict):
            found, written = ([x for name in result.values for x in np.ravel(each[name])] for each in (found, written))
        readings = [found, _rss_of_all_points(result)] if key == "rss" and saved["version"] == 1 else [found]
        if not any(
            np.allclose(np.array(each, float), np.array(written, float), rtol=1e-6, atol=0, equal_nan=True)
            for each in readings
        ):
            raise ValueError(f"its state does not give the {key} saved with it")


def _rss_of_all_points(result: Result) -> Any:
    """Release 0.2.0 counted the points that a fit left out too, such as a saturated top."""
    squares = np.square(np.abs(result.residuals))
    return np.where(result.converged | (not result.is_batch), np.sum(squares, -1, where=np.isfinite(squares)), np.nan)


def _check_model(result: Result) -> None:
    """Code is not saved, so only the fitted curve can show that another model was given."""
    if result.is_batch and result.converged.any():
        result = result[int(result.converged.argmax())]
    if result.origin is None or result.x is None or result.is_batch or not result.converged:
        return
    problem = f"the model does not give the saved curve from {', '.join(result.names[:12])}"
    try:
        with np.errstate(all="ignore"):
            error = np.abs(result.predict(result.x) - result.fitted)[result.used]
    except (TypeError, ValueError) as cause:
        raise ValueError(f"{problem} ({cause}); give the model that was fitted, or none.") from cause
    size = max(np.abs(each[result.used]).max(initial=0) for each in (result.fitted, result.y))
    if not np.all(error <= 1e-4 * size):
        raise ValueError(f"{problem}; give the model that was fitted, or none.")


class _Given:
    """The origin of a loaded result, of which only the model is known."""

    def __init__(self, function: Callable[..., Any], call: Callable[..., Any]) -> None:
        self.function, self.call = function, call

    def curve(self, x: np.ndarray, values: Any) -> Any:
        return self.call(self.function, x, values)

    def row(self, at: int) -> "_Given":
        return self

    def path(self) -> Any:
        raise ValueError("a result that was loaded does not have the steps of its fit; fit again to animate it.")

    def interval(self, *_: Any) -> Any:
        raise ValueError("a result that was loaded cannot be fitted anew; fit again for a profile interval.")


def _array(values: Any) -> Any:
    return None if values is None else np.array(values, dtype=float)


def plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, np.ndarray | np.generic):
        return np.where(np.isfinite(value), np.asarray(value).astype(object), None).tolist()  # type: ignore[call-overload]
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
