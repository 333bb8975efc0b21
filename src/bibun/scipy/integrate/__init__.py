"""`scipy.integrate` for bibun's arrays."""

import scipy.integrate

from bibun.scipy.integrate.ivp import odeint, solve_ivp
from bibun.scipy.integrate.quadrature import quad
from bibun.scipy.integrate.samples import cumulative_trapezoid, simpson, trapezoid
from bibun.scipy.rows import the_rest_of

__all__ = ["cumulative_trapezoid", "odeint", "quad", "simpson", "solve_ivp", "trapezoid"]
__getattr__ = the_rest_of(scipy.integrate)
