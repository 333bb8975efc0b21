"""`scipy.interpolate` for bibun's arrays."""

import scipy.interpolate

from bibun.scipy.interpolate.interpolants import MAKERS, interpn, splev
from bibun.scipy.rows import the_rest_of

globals().update(MAKERS)

__all__ = ["interpn", "splev", *MAKERS]
__getattr__ = the_rest_of(scipy.interpolate)
