"""The terms of entropies and divergences, and the robust losses and transforms that SciPy keeps beside them."""

import numpy as np

from bibun.ops.elementwise import where
from bibun.ops.primitive import Value
from bibun.scipy.special.integrals import exprel
from bibun.scipy.special.ufuncs import formula_for


@formula_for("entr")
def entr(x: Value) -> Value:
    return where(x == 0, 0, where(x < 0, -np.inf, -x * np.log(x)))


@formula_for("rel_entr")
def rel_entr(x: Value, y: Value) -> Value:
    ratio = x / y
    is_close = (ratio > 0.5) & (ratio < 2)
    is_normal = (ratio > np.finfo(x.dtype).tiny) & (ratio < np.inf)
    logarithm = where(is_close, np.log1p((x - y) / y), where(is_normal, np.log(ratio), np.log(x) - np.log(y)))
    edge = where((x == 0) & (y >= 0), x.dtype.type(0), x.dtype.type(np.inf))
    return where(((x > 0) & (y > 0)) | np.isnan(x) | np.isnan(y), x * logarithm, edge)


@formula_for("kl_div")
def kl_div(x: Value, y: Value) -> Value:
    return rel_entr(x, y) + where((x >= 0) & (y >= 0), y - x, 0)


@formula_for("huber")
def huber(delta: Value, r: Value) -> Value:
    return where(delta < 0, np.inf, where(np.abs(r) <= delta, 0.5 * r * r, delta * (np.abs(r) - 0.5 * delta)))


@formula_for("pseudo_huber")
def pseudo_huber(delta: Value, r: Value) -> Value:
    loss = delta * delta * np.expm1(0.5 * np.log1p(np.square(r / delta)))
    return where(delta < 0, np.inf, where(delta == 0, 0, loss))


def _power_transform(logarithm: Value, power: Value) -> Value:
    is_infinite = np.isinf(logarithm) & (power != 0)
    product = where(power == 0, where(np.isinf(logarithm), 0, logarithm), logarithm) * power
    return where(is_infinite, np.expm1(product) / power, logarithm * exprel(product))


formula_for("boxcox")(lambda x, power: _power_transform(np.log(x), power))
formula_for("boxcox1p")(lambda x, power: _power_transform(np.log1p(x), power))
