"""Counter-based random numbers.

The state is two plain arrays and the rest is elementwise NumPy code, so a compiled step draws the same stream as an
eager one without the compiler knowing anything of it.
"""

import functools
import math
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from bibun.ops.counting import count_to
from bibun.ops.elementwise import stop_gradient
from bibun.ops.functions.taking import take
from bibun.ops.gathering import require
from bibun.ops.modes import Setting, mode
from bibun.ops.operands import array_operand, operand
from bibun.ops.primitive import ArrayType, Shape, Value, Wrapper, type_of
from bibun.ops.shaping import as_dtype
from bibun.ops.sizes import as_length, broadcast_shapes
from bibun.ops.slopes import Elementwise

_LOW_HALF = 0xFFFFFFFF
_refusal: ContextVar[str | None] = mode("refusal", None)
_batches: ContextVar[tuple[tuple[Value, list["Generator"]], ...]] = mode("batches", ())
"""For each running `vmap`, the example's position, and the generators that the example itself has seeded."""


def refusing_draws(message: str | None) -> Setting[Any]:
    """Make each draw raise `message`, in code that runs once but stands for many runs. None allows draws again."""
    return Setting(_refusal, message)


def drawing_for(example: Value) -> Setting[Any]:
    """Give each example of a batch draws of its own. `example` is its position, as a batched integer."""
    return Setting(_batches, (*_batches.get(), (example, [])))


class Generator:
    """A stream of random numbers, with the methods of `numpy.random.Generator`. Each also takes a `dtype`.

    A distribution's location and scale may be `Variable`s, and gradients reach them.
    """

    def __init__(self, seed: Any = None) -> None:
        self.key = np.zeros(1, np.uint64)
        self.counter = np.zeros(1, np.uint64)
        self.seed(seed)

    def seed(self, seed: Any = None) -> None:
        """Start the stream that a non-negative integer names or, given None, one from the system's entropy."""
        self.key[...] = np.random.SeedSequence(seed).generate_state(1, np.uint64)
        self.counter[...] = 0
        for _, seeded in _batches.get():  # As in a loop, examples that start from one seed draw the same numbers.
            seeded[:] = [each for each in seeded if each is not self] + [self] * (seed is not None)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"key": self.key.copy(), "counter": self.counter.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the stream from where `state_dict` was called."""
        found = {name: type_of(np.asarray(value)) for name, value in state.items()}
        if found != dict.fromkeys(("key", "counter"), type_of(self.key)):
            listed = ", ".join(f"{name}: {kind}" for name, kind in found.items())
            raise ValueError(f"a random state has 'key' and 'counter', each a uint64[1], but got {{{listed}}}.")
        self.key[...], self.counter[...] = state["key"], state["counter"]

    def random(self, size: Any = None, dtype: Any = np.float64) -> Any:
        """Uniform on [0, 1)."""
        shape, dtype = _shape(size), _float_dtype(dtype)
        if dtype == np.float32:
            return _top(self._bits(shape), 24, dtype) * 2.0**-24
        return _top(self._bits(shape), 27, dtype) * 2.0**-27 + _top(self._bits(shape), 26, dtype) * 2.0**-53

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None, dtype: Any = np.float64) -> Any:
        shape, low, high = _parameters(size, dtype, low, high)
        return low + (high - low) * self.random(shape, dtype)

    def standard_exponential(self, size: Any = None, dtype: Any = np.float64) -> Any:
        return -np.log(self._open_unit(size, dtype))

    def exponential(self, scale: Any = 1.0, size: Any = None, dtype: Any = np.float64) -> Any:
        shape, scale = _parameters(size, dtype, _not_negative("scale", scale))
        return scale * self.standard_exponential(shape, dtype)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64) -> Any:
        # Box and Muller's method: it has no rejection step, so it vectorises.
        return np.sqrt(-2 * np.log(self._open_unit(size, dtype))) * np.cos(2 * math.pi * self.random(size, dtype))

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = np.float64) -> Any:
        shape, loc, scale = _parameters(size, dtype, loc, _not_negative("scale", scale))
        return loc + scale * self.standard_normal(shape, dtype)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None, dtype: Any = np.float64) -> Any:
        return np.exp(self.normal(mean, _not_negative("sigma", sigma), size, dtype))

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None, dtype: Any = np.float64) -> Any:
        """`cov` must be positive definite."""
        mean, cov = (as_dtype(array_operand(x), _float_dtype(dtype)) for x in (mean, cov))
        if mean.ndim != 1 or cov.shape != mean.shape * 2:
            raise ValueError(f"mean must have shape (n,) and cov (n, n), but they have {mean.shape} and {cov.shape}.")
        return mean + self.standard_normal(_shape(size) + mean.shape, dtype) @ np.linalg.cholesky(cov).T

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = np.float64) -> Any:
        shape, loc, scale = _parameters(size, dtype, loc, _not_negative("scale", scale))
        return loc + scale * (self.standard_exponential(shape, dtype) - self.standard_exponential(shape, dtype))

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = np.float64) -> Any:
        shape, loc, scale = _parameters(size, dtype, loc, _not_negative("scale", scale))
        unit = self._open_unit(shape, dtype)
        return loc + scale * np.log(unit / (1 - unit))

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = np.float64) -> Any:
        shape, loc, scale = _parameters(size, dtype, loc, _not_negative("scale", scale))
        return loc - scale * np.log(self.standard_exponential(shape, dtype))

    def standard_cauchy(self, size: Any = None, dtype: Any = np.float64) -> Any:
        return np.tan(math.pi * (self._open_unit(size, dtype) - 0.5))

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None, dtype: Any = np.float64) -> Any:
        size, scale, _ = _parameters(size, dtype, _not_negative("scale", scale), shape)
        return scale * self._by_quantile("gamma", size, dtype, shape)

    def beta(self, a: Any, b: Any, size: Any = None, dtype: Any = np.float64) -> Any:
        return self._by_quantile("beta", size, dtype, a, b)

    def standard_t(self, df: Any, size: Any = None, dtype: Any = np.float64) -> Any:
        return self._by_quantile("t", size, dtype, df)

    def poisson(self, lam: Any = 1.0, size: Any = None, dtype: Any = np.int64) -> Any:
        return self._by_quantile("poisson", size, dtype, lam)

    def binomial(self, n: Any, p: Any, size: Any = None, dtype: Any = np.int64) -> Any:
        if isinstance(n, int) and n == 1 and (isinstance(p, float) or _is_python(p, float)):  # It needs no SciPy.
            require((p >= 0) & (p <= 1), "binomial needs a probability p from 0 to 1.")
            return (self.random(size) < p).astype(dtype)
        return self._by_quantile("binom", size, dtype, n, p)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Any:
        """Uniform on [low, high), or on [0, low) if there is no `high`. `endpoint` includes the upper bound."""
        low, high = (0, operand(low)) if high is None else (operand(low), operand(high))
        shape, dtype = _shape(size, low, high), np.dtype(dtype)
        if dtype.kind not in "iub" or any(type_of(x).dtype.kind == "f" for x in (low, high)):
            raise TypeError(f"integers needs integer bounds and dtype, but got {low!r}, {high!r} and {dtype}.")
        last = high if endpoint else high - 1
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        valid = (least <= low) & (low <= last) & (last <= most)
        require(valid, f"integers needs low < high, both within the range of {dtype}.")
        # Unsigned arithmetic wraps, which gives the right span and sum for bounds of either sign.
        start, end = _unsigned(low), _unsigned(last)
        span = end - start + 1
        narrow = _is_python(low, int) and _is_python(last, int) and last - low < 2**32
        words = [self._bits(shape or (1,)).astype(np.uint64) for _ in range(2 if narrow is True else 3)]
        offset = None if narrow is False else (words[0] * span + ((words[1] * span) >> 32)) >> 32
        if narrow is not True:
            wide = np.where(span == 0, (words[0] << 32) | words[1], _scale(words, span))
            if narrow is not False:  # The bounds are traced, and the third draw is taken back if eager code makes none.
                narrow = end - start < 2**32
                self.counter -= narrow.astype(np.uint64)
                wide = np.where(narrow, offset, wide)
            offset = wide
        return (start + offset).astype(dtype).reshape(shape)[()]

    def permutation(self, x: Any, axis: int = 0) -> Any:
        """`x` shuffled along an axis or, for an integer, `np.arange(x)` shuffled."""
        if isinstance(x, int | np.integer):
            return np.argsort(self.random(max(x, 0)), kind="stable")
        x = x if isinstance(x, Wrapper) else np.asarray(x)
        return _take(x, self.permutation(np.moveaxis(x, axis, 0).shape[0]), axis)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Shuffle an array or a list in place."""
        x[:] = [x[index] for index in self.permutation(len(x))] if isinstance(x, list) else self.permutation(x, axis)

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0) -> Any:
        """Elements of `a` or, for an integer, of `np.arange(a)`, with probabilities `p`."""
        if isinstance(a, int | np.integer):
            return self._positions(int(a), _shape(size), replace, p)
        a = a if isinstance(a, Wrapper) else np.asarray(a)
        return _take(a, self._positions(np.moveaxis(a, axis, 0).shape[0], _shape(size), replace, p), axis)

    def _positions(self, count: int, shape: Shape, replace: bool, p: Any) -> Value:
        needed = math.prod(shape)
        if count < (min(needed, 1) if replace else needed):
            raise ValueError(f"cannot choose {needed} from {count} elements{'' if replace else ' with replace=False'}.")
        if p is None:
            if replace:
                return self.integers(max(count, 1), size=shape)
            return self.permutation(count)[:needed].reshape(shape)[()]
        p = array_operand(p)
        if p.shape != (count,):
            raise ValueError(f"p has shape {p.shape} but there are {count} elements; give one probability for each.")
        p = as_dtype(stop_gradient(p), np.dtype(np.float64))
        require((p >= 0) & (abs(p.sum() - 1) < 1e-4), "p must not be negative, and must sum to 1.")
        if replace:
            bounds = np.cumsum(p)
            return np.searchsorted(bounds / bounds[-1], self.random(shape), side="right")
        require((p > 0).sum() >= needed, f"p has fewer than the {needed} non-zero entries that replace=False needs.")
        # The first arrivals in a race of exponential clocks are a weighted sample without replacement.
        return np.argsort(-p / self.standard_exponential(count), kind="stable")[:needed].reshape(shape)[()]

    def _by_quantile(self, distribution: str, size: Any, dtype: Any, *parameters: Any) -> Value:
        shape, *parameters = _parameters(size, np.float64, *parameters)  # type: ignore[assignment]
        drawn = _quantile(distribution, len(parameters))(self._open_unit(shape, np.float64), *parameters)
        return (drawn if np.dtype(dtype).kind == "f" else stop_gradient(drawn)).astype(dtype)[()]

    def _open_unit(self, size: Any, dtype: Any) -> Value:
        """Uniform on (0, 1), and finer near 0 than `random` is, so that its logarithm has a long tail."""
        shape, dtype = _shape(size), _float_dtype(dtype)
        coarse = _top(self._bits(shape), 31, dtype)
        fine = 0.5 if dtype == np.float32 else (_top(self._bits(shape), 31, dtype) + 0.5) * 2.0**-31
        return np.minimum((coarse + fine) * 2.0**-31, 1 - 2.0 ** (-24 if dtype == np.float32 else -53))

    def random_in_stream(self, shape: Shape, stream: int) -> Value:
        """`random` in float32, from one of many independent streams that share this state. Stream 0 is the usual."""
        return _top(self._bits(shape, stream), 24, np.dtype(np.float32)) * 2.0**-24

    def _bits(self, shape: Shape, stream: int = 0) -> Value:
        """32 bits for each element: a hash of its position, keyed by a hash of the state."""
        if (message := _refusal.get()) is not None:
            raise RuntimeError(message)
        if math.prod(shape) > 2**32:
            raise ValueError(f"one draw has at most 2**32 elements, but shape {shape} has more; draw it in parts.")
        self.counter += 1
        mixed: Value = self.key + self.counter * 0x9E3779B97F4A7C15  # SplitMix64.
        if stream:
            mixed = mixed ^ (stream * 0xD1342543DE82EF95 % 2**64)
        mixed = _mix_wide(mixed)
        for example, seeded in _batches.get():  # The state moves alike for all examples, so it needs no batch axis.
            if self not in seeded:
                mixed = _mix_wide(mixed + _unsigned(example) * 0x9E3779B97F4A7C15)
        # Positions as rows plus columns, so that a tape holds two short constants rather than a long one.
        width = shape[-1] if shape else 1
        rows = (count_to(math.prod(shape[:-1])) * width).reshape(*shape[:-1], 1).astype(np.uint32) * 0x9E3779B9
        first = _mix(rows + mixed.astype(np.uint32) + count_to(width).astype(np.uint32) * 0x9E3779B9)
        bits = _mix(first ^ (mixed >> 32).astype(np.uint32))
        bits += first  # Each round is one-to-one, and alone would never repeat a value within a draw.
        return bits.reshape(shape)

    def __repr__(self) -> str:
        return f"Generator(key={self.key[0]}, counter={self.counter[0]})"


def _mix_wide(x: Value) -> Value:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _mix(x: Value) -> Value:
    """Scramble uint32s in place. The constants are Chris Wellons's public-domain "lowbias32"."""
    x ^= x >> 16
    x *= 0x7FEB352D
    x ^= x >> 15
    x *= 0x846CA68B
    x ^= x >> 16
    return x


def _top(bits: Value, count: int, dtype: np.dtype) -> Value:
    # By way of int32, as processors convert signed integers to floats much faster.
    return (bits >> (32 - count)).astype(np.int32).astype(dtype)


def _unsigned(x: Value) -> Value:
    # With an axis, as NumPy warns when scalars wrap but not when arrays do.
    if type(x) is int:
        return np.array([x % 2**64], np.uint64)
    x = as_dtype(x, np.dtype(np.int64)) if _is_python(x, int) else x  # A negative Python integer would not convert.
    return np.atleast_1d(as_dtype(x, np.dtype(np.uint64)))


def _scale(words: list[Value], span: Value) -> Value:
    """The integer part of `span` times the fraction whose base 2**32 digits are `words`, by long multiplication."""
    low, high, carried = span & _LOW_HALF, span >> 32, 0
    for word in reversed(words):
        carried = word * high + (carried >> 32) + ((word * low + (carried & _LOW_HALF)) >> 32)
    return carried


def _shape(size: Any, *parameters: Value) -> Shape:
    shapes = [type_of(x).shape for x in parameters]
    if size is None:
        return broadcast_shapes(*shapes) if any(shapes) else ()
    shape = tuple(map(as_length, [size] if isinstance(size, int) or not np.iterable(size) else size))
    if any(n < 0 for n in shape):
        raise ValueError(f"size must not be negative, but is {size}.")
    if any(shapes) and broadcast_shapes(shape, *shapes) != shape:
        raise ValueError(f"parameters of shapes {shapes} do not fit size {shape}; leave size out, or enlarge it.")
    return shape


def _is_python(x: Any, kind: type) -> bool:
    """Whether it is that kind of Python number, or stands for one. The draws must not depend on which."""
    return type(x) is kind or (isinstance(x, Wrapper) and x.weak and x.dtype == kind)


def _float_dtype(dtype: Any) -> np.dtype:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"random floats are float32 or float64, not {np.dtype(dtype)}; convert them with astype.")
    return np.dtype(dtype)


def _parameters(size: Any, dtype: Any, *parameters: Any) -> tuple[Any, ...]:
    """The draw's shape, then the parameters in its dtype."""
    values = [as_dtype(operand(x), _float_dtype(dtype)) for x in parameters]
    return (_shape(size, *values), *values)


def _not_negative(name: str, x: Any) -> Any:
    if not isinstance(x := operand(x), Wrapper) and np.any(x < 0):
        raise ValueError(f"{name} must not be negative, but got {np.min(x)}.")
    return x


def _take(x: Any, index: Value, axis: int) -> Value:
    # NumPy's takes labels of any dtype too, but does not dispatch on a traced index.
    return (take if isinstance(index, Wrapper) else np.take)(x, index, axis)


class _Quantile(Elementwise):
    effectful = True  # It rejects parameters outside the distribution's domain.

    def dtypes(self, *types: ArrayType) -> list[np.dtype]:
        return [np.dtype(np.float64)] * (len(types) + 1)


@functools.cache
def _quantile(distribution: str, count: int) -> Elementwise:
    """SciPy's inverse of a distribution function, for what has no sampler without a rejection loop."""

    def evaluate(unit: Any, *parameters: Any) -> Any:
        import scipy.stats

        drawn = getattr(scipy.stats, distribution).ppf(unit, *parameters)
        if np.isnan(drawn).any():
            raise ValueError(f"the {distribution} distribution is not defined for {', '.join(map(str, parameters))}.")
        return drawn

    def no_slope(*arguments: Any) -> Any:
        raise TypeError(f"a draw from the {distribution} distribution has no gradient in its shape; detach that.")

    return _Quantile(evaluate, [None, *[no_slope] * count], f"{distribution}_quantile")


random = Generator()


def seed(seed: Any = None) -> None:
    """Restart `bb.random`, and with it dropout and weight initialisation, from a non-negative integer."""
    random.seed(seed)
