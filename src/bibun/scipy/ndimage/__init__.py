"""`scipy.ndimage` for bibun's arrays."""

import scipy.ndimage

from bibun.scipy.ndimage.filters import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    laplace,
    sobel,
    uniform_filter,
    uniform_filter1d,
)
from bibun.scipy.ndimage.resampling import affine_transform, map_coordinates, shift
from bibun.scipy.rows import the_rest_of

__all__ = [
    "affine_transform",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "laplace",
    "map_coordinates",
    "shift",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]
__getattr__ = the_rest_of(scipy.ndimage)
