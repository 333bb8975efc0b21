"""`scipy.special` for bibun's arrays. Its ufuncs are SciPy's own, which hand such arrays to the rules here."""

import scipy.special

from bibun.scipy.rows import the_rest_of
from bibun.scipy.special import entropy, integrals  # noqa: F401
from bibun.scipy.special.bessel import ivp, jvp, kvp, spherical_jn, spherical_yn, yvp
from bibun.scipy.special.exponentials import lambertw, log_softmax, logsumexp, softmax
from bibun.scipy.special.gamma import factorial, multigammaln, polygamma

__all__ = [
    "factorial",
    "ivp",
    "jvp",
    "kvp",
    "lambertw",
    "log_softmax",
    "logsumexp",
    "multigammaln",
    "polygamma",
    "softmax",
    "spherical_jn",
    "spherical_yn",
    "yvp",
]
__getattr__ = the_rest_of(scipy.special)
