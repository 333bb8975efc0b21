"""Curve fitting and peak separation."""

import importlib
from typing import Any

from bibun.fitting.joint_results import GlobalResult
from bibun.fitting.peaks.results import Peak, PeakResult
from bibun.fitting.results import FitError, FitResult

# Each other name is imported on first use, so that a fit does not wait for the file readers or the peak search.
_HOMES = {
    "fit": "curves",
    "DifferentiableResult": "implicit",
    "fit_peaks": "peaks.separation",
    "PeakMap": "peaks.maps",
    "read_spectra": "spectra",
    "Spectra": "spectra",
}

__all__ = ["FitError", "FitResult", "GlobalResult", "Peak", "PeakResult", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bibun.fitting' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"bibun.fitting.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
