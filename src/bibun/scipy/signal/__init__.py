"""`scipy.signal` for bibun's arrays."""

import scipy.signal

from bibun.scipy.rows import the_rest_of
from bibun.scipy.signal.convolution import (
    convolve,
    convolve2d,
    correlate,
    correlate2d,
    fftconvolve,
    oaconvolve,
    savgol_filter,
)
from bibun.scipy.signal.recursion import filtfilt, lfilter, lfilter_zi, sosfilt

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "filtfilt",
    "lfilter",
    "lfilter_zi",
    "oaconvolve",
    "savgol_filter",
    "sosfilt",
]
__getattr__ = the_rest_of(scipy.signal)
