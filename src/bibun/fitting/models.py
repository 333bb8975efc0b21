"""A user's model with its named parameters, and the compiled code that fits it."""

import copy
import functools
import gc
import math
import types
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from bibun import dialect
from bibun.compilation import compile as compiled
from bibun.fitting import solver
from bibun.fitting.calling import call
from bibun.fitting.derivatives import derivatives, mended_derivatives
from bibun.fitting.losses import LOSSES
from bibun.fitting.parameters import Function, ordered_ties, read_parameters, taking
from bibun.ops.primitive import ArrayType, Shape, Value
from bibun.ops.slopes import Elementwise
from bibun.tape.tracing import record
from bibun.transforms.control import only_natively, scan
from bibun.transforms.derivatives import vmap

_MOST_METHODS = 256
_MOST_BYTES = 2**28
"""The working memory that the code of earlier fits may keep, over all models."""
_with_code: "weakref.WeakValueDictionary[int, Model]" = weakref.WeakValueDictionary()
"""By id. Unlike a weak set, it can be listed while another thread adds to it."""


class Model:
    """Its `values` are one number for each name, and its `point` is those of them that are free."""

    def __init__(
        self,
        function: Function,
        given: int | tuple[str, ...],
        fixed: Sequence[str],
        tied: Mapping[str, Function],
        loss: str,
    ) -> None:
        self.names, self.defaults = read_parameters(function, given)
        self.function, self.tied, self.loss = taking(function, self.names), dict(tied), LOSSES[loss]
        self.held = {name: value for name, value in self.defaults.items() if name not in self.names}
        self.fixed = list(fixed)
        self.check_names("fixed", fixed)
        self.check_names("tied", tied)
        if both := set(fixed) & set(tied):
            raise ValueError(f"{', '.join(sorted(both))} cannot be both fixed and tied.")
        self.ties = ordered_ties(self.tied, self.names)
        self.free = [at for at, name in enumerate(self.names) if name not in fixed and name not in tied]
        if not self.free:
            raise ValueError("every parameter is fixed or tied, so there is nothing to fit; free one.")
        self.unbounded = np.repeat([[-np.inf], [np.inf]], len(self.free), axis=1)
        self._compiled: dict[Hashable, Any] = {}
        self.shapes: set[Shape] = set()
        """The shapes of x for which `solve` has been compiled."""
        self.pointwise: bool | None = None
        self.compiles = True
        self.mends = False

    @functools.cached_property
    def mended(self) -> "Model":
        """A twin that uses `mended_derivatives`. It has code of its own, so that other fits do not pay for that."""
        if self.mends:
            return self
        twin = copy.copy(self)
        twin.mends, twin._compiled, twin.shapes = True, {}, set()
        return twin

    @property
    def branches(self) -> bool:
        """Whether it takes different ways for different values, and so may jump."""
        return not self.compiles or any(method.has_choices for method in tuple(self._compiled.values()))

    def check_names(self, option: str, names: Any) -> None:
        if unknown := [name for name in names if name not in self.names]:
            raise ValueError(f"{option} names {unknown[0]!r}, but the model's parameters are {', '.join(self.names)}.")

    def complete(self, point: Sequence[Value], values: Value) -> list[Value]:
        """Every parameter, given the free ones and an array in which the fixed ones are right."""
        free = dict(zip(self.free, point, strict=True))
        named = {name: free[at] if at in free else values[at] for at, name in enumerate(self.names)}
        for name, sources in self.ties:
            named[name] = dialect.call(self.tied[name], *(named[source] for source in sources))
        return list(named.values())

    def curve(self, x: Value, values: Sequence[Value], count: int | None = None) -> Value:
        curve = call(self.function, x, values)
        if curve is None or np.iscomplexobj(curve):
            raise TypeError("the model must return real numbers; join real and imaginary parts into one long array.")
        if count is not None and np.shape(curve) not in ((), (1,), (count,)):
            raise ValueError(f"the model returns shape {np.shape(curve)}, but y has {count} points; they must match.")
        return curve if count is None else np.broadcast_to(curve, (count,)) * np.float64(1)

    def linearize(self, point: Value, x: Value, y: Value, weight: Value, values: Value, scale: Value) -> tuple:
        """The cost, and the weighted derivatives with the residual as the last row. A NaN weight leaves a point out."""
        differentiate = mended_derivatives if self.mends else derivatives
        curve, slopes = differentiate(lambda free: self.curve(x, self.complete(free, values), len(y)), list(point))
        used = weight == weight
        if self.loss is None:
            rows = np.stack([np.where(used, row * weight, 0) for row in (*slopes, y - curve)])
            return None, rows
        squares = np.where(used, np.square((y - curve) * weight / scale), 0)
        weight = weight * np.sqrt(self.loss.weight(squares))
        rows = np.stack([np.where(used, row * weight, 0) for row in (*slopes, y - curve)])
        return scale * scale * np.sum(self.loss.cost(squares)), rows

    def solve(self, x: Value, bounds: Value, y: Value, weight: Value, settings: Value) -> tuple[Value, Value, Value]:
        """One whole fit. `settings` are the starting values, the limit of steps and the loss's scale.

        Returns the free parameters followed by the cost, the steps, the status and the worst loss of digits; then
        the inverse of JᵀJ; then the fitted curve.
        """
        weight = np.where(np.isfinite(y), weight, np.nan)

        def evaluate(point: Value) -> tuple[Value, Value]:
            cost, rows = self.linearize(point, x, y, weight, settings, settings[-1])
            gram = rows @ rows.T
            return gram[-1, -1] if cost is None else cost, gram

        size = np.sum(np.where(weight == weight, np.square(y * weight), 0))
        start = settings[:-2] if len(self.free) == len(self.names) else settings[self.free]
        state = solver.minimize(solver.Problem(evaluate, bounds[0], bounds[1], size, settings[-2]), start)
        with np.errstate(all="ignore"):
            inverse, factor = solver.unit_inverse(state.matrix), 1 / np.sqrt(solver.diagonal(state.matrix))
            covariance = inverse * factor[:, None] * factor
            curve = self.curve(x, self.complete(list(state.point), settings), len(y))
        outcome = np.stack([state.cost, state.steps, state.status, np.max(np.abs(inverse))])
        return np.concatenate([state.point, outcome]), covariance, curve

    def solve_rows(self, x: Value, bounds: Value, *rows: Value) -> Any:
        with only_natively():
            return scan(lambda _, row: (None, self.solve(x, bounds, *row)), None, rows)[1]

    def solve_abreast(self, x: Value, bounds: Value, y: Value, weight: Value, settings: Value) -> Any:
        """The same for a GPU, which gives each row a thread. They may share their weights."""
        return vmap(self.solve, (None, None, 0, 0 if weight.ndim == 2 else None, 0))(x, bounds, y, weight, settings)

    def padded_length(self, shape: Shape) -> int:
        """The first length is compiled as it is. Others share it or a power of two, if the model is pointwise."""
        if not self.shapes:
            return shape[-1]
        if self.pointwise is None:
            self.pointwise = self._is_pointwise(shape)
        known = [each[-1] for each in tuple(self.shapes) if each[:-1] == shape[:-1] and each[-1] > shape[-1]]
        length = min(known, default=math.inf)
        if length > 4 * shape[-1] + 256:
            length = max(256, 1 << (shape[-1] - 1).bit_length())
        return int(length) if self.pointwise else shape[-1]

    def _is_pointwise(self, shape: Shape) -> bool:
        """Whether its tape has only elementwise work on x, and no other array."""
        types = [ArrayType(each, np.dtype(float)) for each in [shape, *[()] * len(self.names)]]
        try:
            tape, _ = record(lambda x, *values: [dialect.call(self.function, x, *values)], types)
        except (TypeError, ValueError, IndexError):
            return False
        others = [node for node in tape.nodes[1:] if not isinstance(node.primitive, Elementwise)]
        whole = {at for at, node in enumerate(tape.nodes) if getattr(node.type, "size", 2) > 1}
        return all(getattr(node.type, "size", 2) == 1 and whole.isdisjoint(node.operands) for node in others)

    def native(self, method: str, *key: Hashable) -> Function:
        """A method, compiled. Each key has its own copy, since one copy runs one call at a time."""
        try:
            return self._compiled[method, key]
        except KeyError:
            pass
        _make_room()
        if len(self._compiled) >= _MOST_METHODS:
            self.forget_code()
        _with_code[id(self)] = self
        return self._compiled.setdefault((method, key), compiled(getattr(self, method)))

    def kept_bytes(self) -> int:
        """The working memory of its code. A GPU's code takes that anew for each call."""
        executables = [each for method in tuple(self._compiled.values()) for each in method.executables]
        return sum(each.kept_bytes for each in executables)

    def forget_code(self) -> None:
        self._compiled.clear()
        self.shapes.clear()


def _make_room() -> bool:
    """Drop all models' code if it keeps too much memory, and say whether it did."""
    models = [model for reference in _with_code.valuerefs() if (model := reference())]
    if sum(model.kept_bytes() for model in models) <= _MOST_BYTES:
        return False
    for model in models:
        model.forget_code()
    gc.collect()  # The collector counts objects and not bytes, so by itself it would come late.
    return True


class _Same:
    """A function as a key. A lambda that is written in a loop is a new object each time, but the same function."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.key: Hashable = id(function)
        if isinstance(function, types.MethodType):
            self.key = (id(function.__self__), id(function.__func__))
        elif isinstance(function, types.FunctionType) and not (function.__dict__ or function.__kwdefaults__):
            held = (*(function.__closure__ or ()), *(function.__defaults__ or ()))
            self.key = (id(function.__code__), id(function.__globals__), *map(id, held))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: Any) -> bool:
        return bool(self.key == other.key)


def model_for(
    function: Function, given: int | tuple[str, ...], fixed: tuple[str, ...], tied: Mapping[str, Function], loss: str
) -> Model:
    """`given` is how many starting values there are, or their names. Recent models are kept, with their code."""
    return _recent(_Same(function), given, fixed, tuple([(name, _Same(tie)) for name, tie in tied.items()]), loss)


@functools.lru_cache(maxsize=64)
def _recent(same: _Same, given: Any, fixed: tuple[str, ...], tied: tuple[tuple[str, _Same], ...], loss: str) -> Model:
    if loss not in LOSSES:
        raise ValueError(f"loss is {loss!r}; choose one of {', '.join(LOSSES)}.")
    if _make_room():
        _recent.cache_clear()  # The models of large fits may have captured arrays as large.
    return Model(same.function, given, fixed, {name: tie.function for name, tie in tied}, loss)
