"""A user's model with its named parameters, and the compiled code that fits it."""

import copy
import functools
import gc
import math
import types
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun import dialect
from bibun.compilation import compile as compiled
from bibun.eager.algorithms import run_algorithm
from bibun.fitting import solver
from bibun.fitting.calling import call, call_plainly
from bibun.fitting.derivatives import Differentiate, derivatives, derivatives_abreast
from bibun.fitting.likelihoods import NORMAL, POISSON, Normal
from bibun.fitting.losses import LOSSES
from bibun.fitting.parameters import Function, gathered, ordered_ties, places_of, read_parameters, taking
from bibun.fitting.probing import autocorrelation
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


class Form(NamedTuple):
    """All that a model's code depends on, but for the user's functions."""

    given: int | tuple[str, ...]
    """How many starting values there are, or their names."""
    vectors: tuple[tuple[int | str, int], ...]
    """The position or the name of each argument that is a vector, with its length."""
    fixed: tuple[str, ...]
    loss: str
    likelihood: Normal
    is_complex: bool
    """Then y holds the real parts, and after them the imaginary parts."""


class Model:
    """Its `values` are one number for each name, and its `point` is those of them that are free."""

    def __init__(self, function: Function, tied: Mapping[str, Function], form: Form) -> None:
        arguments, self.defaults = read_parameters(function, form.given)
        lengths = {arguments[key] if isinstance(key, int) else key: length for key, length in form.vectors}
        self.names = [
            each
            for name in arguments
            for each in ([f"{name}[{at}]" for at in range(lengths[name])] if name in lengths else [name])
        ]
        self.places = places_of(self.names)
        self.formula: str | None = getattr(function, "formula", None)
        self.function, self.tied, self.loss = taking(function, self.names), dict(tied), LOSSES[form.loss]
        self.likelihood, self.is_complex = form.likelihood, form.is_complex
        self.held = {name: value for name, value in self.defaults.items() if name not in self.places}
        self.fixed = [self.names[at] for name in form.fixed for at in self.positions("fixed", name)]
        for name in tied:
            if self.positions("tied", name) != [self.places.get(name)]:
                raise ValueError(f"{name} is a vector or part of one, so it cannot be tied; compute it in the model.")
        if both := set(self.fixed) & set(tied):
            raise ValueError(f"{', '.join(sorted(both))} cannot be both fixed and tied.")
        self.ties = ordered_ties(self.tied, arguments)
        self.free = [at for at, name in enumerate(self.names) if name not in self.fixed and name not in tied]
        if not self.free:
            raise ValueError("every parameter is fixed or tied, so there is nothing to fit; free one.")
        self.unbounded = np.repeat([[-np.inf], [np.inf]], len(self.free), axis=1)
        self._compiled: dict[Hashable, Any] = {}
        self._twins: dict[Hashable, Model] = {}
        self.shapes: set[Shape] = set()
        """The shapes of x for which `solve` has been compiled."""
        self.pointwise: bool | None = None if self.likelihood in (NORMAL, POISSON) and not self.is_complex else False
        self.compiles = True
        self.differentiate: Differentiate = derivatives
        self.obstacle: str | None = None
        """Why it cannot be differentiated, if it takes difference quotients."""
        self.has_solver: bool | None = None
        """Whether it solves an equation or an integral, once that is known."""
        self.is_checked = False
        """Whether its derivatives have been compared with its changes."""
        self.gives_gram = False
        """Whether a solution holds `rows @ rows.T` in place of the inverse, as a part of a global fit does."""

    def twin(self, **changes: Any) -> "Model":
        """A variant with code of its own, so that other fits do not pay for it."""
        if all(getattr(self, name) == value for name, value in changes.items()):
            return self
        if (key := tuple(changes.items())) not in self._twins:
            twin = copy.copy(self)
            vars(twin).update(changes, _compiled={}, _twins={}, shapes=set())
            self._twins[key] = twin
        return self._twins[key]

    def tolerance(self, points: int) -> float:
        """The least share of the cost that is worth a step.

        Difference quotients cannot lead to the last digits, and a solver's choices of steps roughen the cost.
        """
        return max(1e-5 / points, 2e-8) if self.has_solver else 2e-8 if self.obstacle else 1e-16

    def look_for_solver(self, x: Any) -> None:
        types = [ArrayType((), np.dtype(float))] * len(self.names)
        try:
            with np.errstate(all="ignore"):
                tape, _ = record(lambda *values: [call(self.function, x, values)], types)
            self.has_solver = any(node.primitive is run_algorithm for node in tape.nodes)
        except Exception:  # The fit itself will meet the same error, and deal with it.
            self.has_solver = False

    @property
    def branches(self) -> bool:
        """Whether it takes different ways for different values, and so may jump."""
        return not self.compiles or any(method.has_choices for method in tuple(self._compiled.values()))

    def positions(self, option: str, name: str) -> list[int]:
        """Those of a parameter, or of all the elements of a vector."""
        place = self.places.get(name, self.names.index(name) if name in self.names else None)
        if place is None:
            raise ValueError(f"{option} names {name!r}, but the model's parameters are {', '.join(self.places)}.")
        return [place] if isinstance(place, int) else list(range(place.start, place.stop))

    def complete(self, point: Sequence[Value], values: Value) -> list[Value]:
        """Every parameter, given the free ones and an array in which the fixed ones are right."""
        free = dict(zip(self.free, point, strict=True))
        whole = [free[at] if at in free else values[at] for at in range(len(self.names))]
        for name, sources in self.ties:
            arguments = [gathered(whole, self.places[source]) for source in sources]
            tie = self.tied[name]
            whole[self.names.index(name)] = tie(*arguments) if self.obstacle else dialect.call(tie, *arguments)
        return whole

    def curve(self, x: Value, values: Sequence[Value], count: int | None = None) -> Value:
        """Given `count`, it is laid out as y is."""
        curve = (call_plainly if self.obstacle else call)(self.function, x, values)
        if curve is None or (np.iscomplexobj(curve) and not self.is_complex):
            raise TypeError("y is real, so the model must return real numbers; take a part of it, or give a complex y.")
        if self.is_complex and not np.iscomplexobj(curve):
            raise ValueError("y is complex, but the model returns real numbers; fit y.real or np.abs(y).")
        if count is None:
            return curve
        count //= 1 + self.is_complex
        if np.shape(curve) not in ((), (1,), (count,)):
            raise ValueError(f"the model returns shape {np.shape(curve)}, but y has {count} points; they must match.")
        curve = np.broadcast_to(curve, (count,)) * np.float64(1)
        return np.concatenate([np.real(curve), np.imag(curve)]) if self.is_complex else curve

    def whiten(self, point: Value, x: Value, y: Value, weight: Value, settings: Value, spread: Value = None) -> tuple:
        """What `linearize` gives, before any robust loss."""

        def curve(x: Value, free: Sequence[Value]) -> Value:
            return self.curve(x, self.complete(free, settings), len(y))

        differentiate = (
            derivatives_abreast if self.has_solver and self.differentiate is derivatives else self.differentiate
        )
        return self.likelihood.linearize(differentiate, curve, list(point), x, y, weight, spread)

    def linearize(self, point: Value, x: Value, y: Value, weight: Value, settings: Value, spread: Value = None) -> Any:
        """The cost, and the weighted derivatives with the residual as the last row. A NaN weight leaves a point out."""
        cost, rows = self.whiten(point, x, y, weight, settings, spread)
        if self.loss is None:
            return cost, rows
        scale = settings[-1]
        squares = np.square(rows[-1] / scale)
        return scale * scale * np.sum(self.loss.cost(squares)), rows * np.sqrt(self.loss.weight(squares))

    def likeness(self, curve: Value, y: Value, weight: Value) -> Value:
        """That of neighbouring residuals."""
        return autocorrelation((y - curve) * (1 / np.sqrt(np.abs(curve) + 1) if self.likelihood is POISSON else weight))

    def solve(
        self,
        x: Value,
        bounds: Value,
        y: Value,
        weight: Value,
        settings: Value,
        spread: Value = None,
        damping: Value = solver.DAMPING,
    ) -> tuple:
        """One whole fit. `settings` are the starting values, the limit of steps and the loss's scale.

        Returns the free parameters followed by the cost, the steps, the status, the worst loss of digits, the
        gradient's pull and the residuals' likeness; then the inverse of JᵀJ; then the fitted curve.
        """
        weight = np.where(np.isfinite(y), weight, np.nan)

        def evaluate(point: Value) -> tuple[Value, Value]:
            cost, rows = self.linearize(point, x, y, weight, settings, spread)
            gram = rows @ rows.T
            return gram[-1, -1] if cost is None else cost, gram

        size = np.sum(np.where(weight == weight, np.square(y * weight), 0))
        start = settings[:-2] if len(self.free) == len(self.names) else settings[self.free]
        problem = solver.Problem(evaluate, bounds[0], bounds[1], size, settings[-2], self.tolerance(len(y)))
        state = solver.minimize(problem, start, damping)
        with np.errstate(all="ignore"):
            matrix, lost = state.matrix, np.float64(1)
            if not self.gives_gram:
                inverse, factor = solver.unit_inverse(matrix), 1 / np.sqrt(solver.diagonal(matrix))
                matrix, lost = inverse * factor[:, None] * factor, np.max(np.abs(inverse))
            curve = self.curve(x, self.complete(list(state.point), settings), len(y))
            signs = lost, solver.pull(state, problem, solver.NORMAL), self.likeness(curve, y, weight)
            outcome = np.stack([state.cost, state.steps, state.status, *signs])
        return np.concatenate([state.point, outcome]), matrix, curve

    def solve_rows(self, x: Value, bounds: Value, spread: Value, y: Value, weight: Value, settings: Value) -> Any:
        def solve(_: None, row: tuple) -> tuple:
            return None, self.solve(x, bounds, row[0], row[1], row[2], spread)

        with only_natively():
            return scan(solve, None, (y, weight, settings))[1]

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


def model_for(function: Function, tied: Mapping[str, Function], form: Form) -> Model:
    """Recent models are kept, with their code."""
    return _recent(_Same(function), tuple([(name, _Same(tie)) for name, tie in tied.items()]), form)


@functools.lru_cache(maxsize=64)
def _recent(same: _Same, tied: tuple[tuple[str, _Same], ...], form: Form) -> Model:
    if form.loss not in LOSSES:
        raise ValueError(f"loss is {form.loss!r}; choose one of {', '.join(LOSSES)}.")
    if _make_room():
        _recent.cache_clear()  # The models of large fits may have captured arrays as large.
    return Model(same.function, {name: tie.function for name, tie in tied}, form)
