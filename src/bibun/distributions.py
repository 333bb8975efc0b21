"""Probability distributions with PyTorch's names, for policies and autoencoders. Draws come from `bb.random`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.nn import functional as F
from bibun.ops.elementwise import where
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand, float_operand, without_derivatives
from bibun.ops.primitive import Shape, Value
from bibun.ops.random import random
from bibun.ops.shaping import as_dtype
from bibun.scipy.stats import FAMILIES

__all__ = ["Bernoulli", "Categorical", "Distribution", "Independent", "Normal", "kl_divergence"]

# The standard forms, since SciPy's own methods would compute in float64.
_NORMAL, _BERNOULLI = FAMILIES["norm"].formulas, FAMILIES["bernoulli"].formulas


class Distribution:
    """A batch of independent distributions, each over values of `event_shape`."""

    has_rsample = False
    variance: Any

    def __init__(
        self, batch_shape: Sequence[int] = (), event_shape: Sequence[int] = (), validate_args: bool | None = None
    ) -> None:
        self.batch_shape, self.event_shape = tuple(batch_shape), tuple(event_shape)
        self._validates = validate_args is None or validate_args

    @property
    def stddev(self) -> Value:
        return np.sqrt(self.variance)

    def sample(self, sample_shape: Sequence[int] = ()) -> Value:
        """A draw of shape `sample_shape + batch_shape + event_shape`, which has no gradient."""
        return without_derivatives(self.rsample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Value:
        """A draw through which gradients reach the parameters."""
        raise NotImplementedError(f"{type(self).__name__} has no rsample; use sample with log_prob, or gumbel_softmax.")

    def log_prob(self, value: Any) -> Value:
        """The logarithm of the density or probability at `value`."""
        raise NotImplementedError

    def entropy(self) -> Value:
        """In nats, for each member of the batch."""
        raise NotImplementedError

    def _divergence(self, other: Any) -> Value:
        raise NotImplementedError(f"kl_divergence has no formula for {type(self).__name__}.")

    def _require(self, condition: Value, expected: str) -> None:
        if self._validates:
            require(condition, f"{type(self).__name__} expects {expected}.")

    def _shape(self, sample_shape: Sequence[int]) -> Shape:
        if not isinstance(sample_shape, tuple | list):
            raise TypeError(f"sample_shape is a tuple such as (10,), but got {sample_shape!r}.")
        return (*sample_shape, *self.batch_shape, *self.event_shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={self.batch_shape}, event_shape={self.event_shape})"


class Normal(Distribution):
    """The normal distribution of mean `loc` and standard deviation `scale`."""

    has_rsample = True

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self.loc, self.scale = _broadcast(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)
        self._require((self.scale > 0) & (self.loc == self.loc), "a positive scale, and a loc that is not NaN")

    @property
    def mean(self) -> Value:
        return self.loc

    mode = mean

    @property
    def stddev(self) -> Value:
        return self.scale

    @property
    def variance(self) -> Value:
        return np.square(self.scale)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Value:
        noise = random.standard_normal(self._shape(sample_shape), np.promote_types(self.loc.dtype, np.float32))
        return self.loc + as_dtype(noise, self.loc.dtype) * self.scale

    def log_prob(self, value: Any) -> Value:
        return _NORMAL["logpdf"](self._standardised(value)) - np.log(self.scale)

    def entropy(self) -> Value:
        return np.log(self.scale) + as_dtype(_NORMAL["entropy"](), self.scale.dtype)

    def cdf(self, value: Any) -> Value:
        """The probability of `value` or less."""
        return _NORMAL["cdf"](self._standardised(value))

    def icdf(self, value: Any) -> Value:
        """The inverse of `cdf`."""
        return self.loc + self.scale * _NORMAL["ppf"](_beside(value, self.loc))

    def _standardised(self, value: Any) -> Value:
        return (_beside(value, self.loc) - self.loc) / self.scale

    def _divergence(self, other: "Normal") -> Value:
        ratio = self.scale / other.scale
        return 0.5 * (np.square(ratio) + np.square(other._standardised(self.loc)) - 1) - np.log(ratio)


class _Discrete(Distribution):
    """Given by either `probs` or `logits`. The other is computed each time that it is read."""

    def __init__(self, probs: Any, logits: Any, validate_args: bool | None) -> None:
        if (probs is None) == (logits is None):
            raise ValueError(f"{type(self).__name__} needs either probs or logits, and not both.")
        self._has_logits = probs is None
        (self._given,) = _broadcast(logits if probs is None else probs)
        super().__init__(self._given.shape, (), validate_args)

    def _inside(self) -> Value:
        """The given probabilities, kept from 0 and 1 as PyTorch's are, so that their logits are finite."""
        p, eps = self._given, float(np.finfo(self._given.dtype).eps)
        return where(p < eps, eps, where(p > 1 - eps, 1 - eps, p))


class Categorical(_Discrete):
    """An index along the last axis of `probs`, which need not sum to 1, or of `logits`."""

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        super().__init__(probs, logits, validate_args)
        given = self._given
        if not given.ndim or not given.shape[-1]:
            raise ValueError(f"Categorical expects a last axis of classes, but got shape {given.shape}.")
        self.batch_shape = given.shape[:-1]
        if self._has_logits:
            self._require(np.isfinite(given.max(-1)), "logits below infinity and not NaN, and not all -inf")
            self._given = F.log_softmax(given, -1)
        else:
            total = given.sum(-1, keepdims=True)
            self._require((given >= 0) & (total > 0) & (total < np.inf), "finite probs of 0 or more, and not all 0")
            self._given = given / total

    @property
    def probs(self) -> Value:
        return np.exp(self._given) if self._has_logits else self._given

    @property
    def logits(self) -> Value:
        return self._given if self._has_logits else np.log(self._inside())

    @property
    def mode(self) -> Value:
        return np.argmax(without_derivatives(self._given), -1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Value:
        bounds = np.cumsum(as_dtype(without_derivatives(self.probs), np.dtype(np.float64)), -1)
        points = random.random(self._shape(sample_shape)) * bounds[..., -1]
        return np.sum(bounds[..., :-1] <= points[..., None], -1, dtype=np.int64)

    def log_prob(self, value: Any) -> Value:
        chosen = without_derivatives(array_operand(value))[..., None] == np.arange(self._given.shape[-1])
        # Even with no validation, since another value would pass for certain.
        require(np.any(chosen, -1), f"Categorical expects a whole number from 0 to {self._given.shape[-1] - 1}.")
        return np.sum(where(chosen, self.logits, 0), -1)

    def entropy(self) -> Value:
        return -np.sum(_expected(self.probs, self.logits), -1)

    def _divergence(self, other: "Categorical") -> Value:
        if self._given.shape[-1] != other._given.shape[-1]:
            raise ValueError(f"kl_divergence got {self._given.shape[-1]} classes and {other._given.shape[-1]}.")
        return np.sum(_relative(self.probs, self.logits, other.probs, other.logits, other._has_logits), -1)


class Bernoulli(_Discrete):
    """1 with the probability `probs`, or `sigmoid(logits)`, and otherwise 0.

    Its logarithms come from the logits. SciPy's, from the probability, are infinite once that rounds to 1.
    """

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        super().__init__(probs, logits, validate_args)
        given = self._given
        if self._has_logits:
            self._require(given == given, "logits that are not NaN")
        else:
            self._require((given >= 0) & (given <= 1), "probs from 0 to 1; for other numbers write logits=")

    @property
    def probs(self) -> Value:
        return F.sigmoid(self._given) if self._has_logits else self._given

    @property
    def logits(self) -> Value:
        return self._given if self._has_logits else np.log(self._inside()) - np.log1p(-self._inside())

    mean = probs

    @property
    def mode(self) -> Value:
        p = without_derivatives(self.probs)
        return where(p == 0.5, np.nan, as_dtype(p > 0.5, p.dtype))

    @property
    def variance(self) -> Value:
        return _BERNOULLI["var"](self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Value:
        return as_dtype(random.random(self._shape(sample_shape)) < without_derivatives(self.probs), self._given.dtype)

    def log_prob(self, value: Any) -> Value:
        value, logits = _beside(value, self._given), self.logits
        self._require((value == 0) | (value == 1), "a value of 0 or 1; for fractions pass validate_args=False")
        return _expected(value, F.logsigmoid(logits)) + _expected(1 - value, F.logsigmoid(-logits))

    def entropy(self) -> Value:
        return -sum([_expected(p, log) for p, log in self._outcomes()])

    def _outcomes(self) -> list[tuple[Value, Value]]:
        """The probability of 1 and its logarithm, then those of 0."""
        logits = self.logits
        against = F.sigmoid(-logits) if self._has_logits else 1 - self._given
        return [(self.probs, F.logsigmoid(logits)), (against, F.logsigmoid(-logits))]

    def _divergence(self, other: "Bernoulli") -> Value:
        pairs = zip(self._outcomes(), other._outcomes(), strict=True)
        return sum([_relative(*p, *q, other._has_logits) for p, q in pairs])


class Independent(Distribution):
    """Makes the last axes of a batch into one event, so that `log_prob` and `entropy` sum over them."""

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        base, kept = base_distribution, len(base_distribution.batch_shape) - reinterpreted_batch_ndims
        if kept < 0 or reinterpreted_batch_ndims < 0:
            raise ValueError(f"a batch of shape {base.batch_shape} has no last {reinterpreted_batch_ndims} axes.")
        super().__init__(base.batch_shape[:kept], base.batch_shape[kept:] + base.event_shape, validate_args)
        self.base_dist: Any = base
        self.reinterpreted_batch_ndims, self.has_rsample = reinterpreted_batch_ndims, base.has_rsample

    @property
    def mean(self) -> Value:
        return self.base_dist.mean

    @property
    def mode(self) -> Value:
        return self.base_dist.mode

    @property
    def variance(self) -> Value:
        return self.base_dist.variance

    def sample(self, sample_shape: Sequence[int] = ()) -> Value:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Value:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Any) -> Value:
        return self._summed(self.base_dist.log_prob(value))

    def entropy(self) -> Value:
        return self._summed(self.base_dist.entropy())

    def _divergence(self, other: "Independent") -> Value:
        if self.event_shape != other.event_shape:
            raise ValueError(f"kl_divergence got events of shape {self.event_shape} and {other.event_shape}.")
        return self._summed(kl_divergence(self.base_dist, other.base_dist))

    def _summed(self, terms: Value) -> Value:
        return np.sum(terms, tuple(range(-self.reinterpreted_batch_ndims, 0)))


def kl_divergence(p: Distribution, q: Distribution) -> Value:
    """The mean of `p.log_prob - q.log_prob` under `p`, for two distributions of one kind."""
    if type(p)._divergence is not getattr(type(q), "_divergence", None):
        raise NotImplementedError(f"kl_divergence has no formula for {type(p).__name__} and {type(q).__name__}.")
    return p._divergence(q)


def _broadcast(*parameters: Any) -> list[Value]:
    """Python's numbers take the dtype of the arrays. Alone they are float32, so as not to widen a network."""
    arrays = [None if _is_number(x) else float_operand(x) for x in parameters]
    dtype = np.result_type(*([x.dtype for x in arrays if x is not None] or [np.float32]))
    values = [as_dtype(array_operand(x), dtype) for x in parameters]
    return values if all(x.shape == values[0].shape for x in values) else list(np.broadcast_arrays(*values))


def _is_number(x: Any) -> bool:
    return type(x) in (int, float) or getattr(x, "weak", False)


def _beside(value: Any, parameter: Value) -> Value:
    """Integers and Python's numbers take the parameter's dtype."""
    array = array_operand(value)
    return as_dtype(array, parameter.dtype) if _is_number(value) or array.dtype.kind != "f" else array


def _expected(probability: Value, log: Value) -> Value:
    """The product, which is 0 for what never happens, even if its logarithm is infinite."""
    return probability * where((probability == 0) & np.isinf(log), 0, log)


def _relative(p: Value, log_p: Value, q: Value, log_q: Value, is_exact: bool) -> Value:
    """One outcome's part of a divergence. A `log_q` that came from clamped probabilities hides a true zero."""
    terms = _expected(p, log_p) - _expected(p, log_q)
    return terms if is_exact else where((q == 0) & (p > 0), np.inf, terms)
