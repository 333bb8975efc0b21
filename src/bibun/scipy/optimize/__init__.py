"""`scipy.optimize` for bibun's arrays."""

import scipy.optimize

from bibun.scipy.optimize.roots import bisect, brenth, brentq, fixed_point, fsolve, newton, ridder, root, root_scalar
from bibun.scipy.rows import the_rest_of

__all__ = ["bisect", "brenth", "brentq", "fixed_point", "fsolve", "newton", "ridder", "root", "root_scalar"]
__getattr__ = the_rest_of(scipy.optimize)
