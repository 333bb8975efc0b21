"""`scipy.stats` for bibun's arrays."""

import scipy.stats

from bibun.scipy.rows import the_rest_of
from bibun.scipy.stats import continuous, discrete  # noqa: F401
from bibun.scipy.stats.distributions import Distribution
from bibun.scipy.stats.families import FAMILIES
from bibun.scipy.stats.multivariate import METHODS, Multivariate

_DISTRIBUTIONS = {name: Distribution(getattr(scipy.stats, name)) for name in FAMILIES}
globals().update(_DISTRIBUTIONS | {name: Multivariate(name) for name in METHODS})

__all__ = [*FAMILIES, *METHODS]
__getattr__ = the_rest_of(scipy.stats)
