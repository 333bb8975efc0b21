"""Compares a program compiled with itself eager, and its derivatives with differences."""

import re
import traceback
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

import bibun as bb
from bibun.trees import flatten
from hunts.native import assert_native
from hunts.programs.rounding import Arrays, allowances, unexplained
from hunts.programs.running import Thorough, backward, bare, surroundings, total
from hunts.programs.writing import Program, write

_MEANT = (TypeError, ValueError, IndexError, ArithmeticError, bb.CompileError)
"""Any other error is an accident."""
_UNDISPATCHED = re.compile("lose its gradient|cannot become a number")
_REFUSED = re.compile("whether it should be None|has no residuals")
_STEP = 2.0**-17


class Verdict(NamedTuple):
    outcomes: list[str]
    fault: str = ""


class FaultError(Exception):
    pass


def examine(seed: int) -> Verdict:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        program = None
        try:
            program = write(seed)
            return Verdict([compare_compiled(program), *([compare_derivatives(program)] if program.smooth else [])])
        except Exception as error:
            told = str(error) if isinstance(error, FaultError) else traceback.format_exc(-6)
            return Verdict(["FAULT"], f"{told}\n{program.source if program else ''}")


def _gist(error: Exception | None) -> str:
    """The start of a message, without what varies."""
    words = re.sub(r"\S*\d\S*|\(.*?\)|'.*?'", "", re.sub(r"^.*, line \d+: ", "", str(error))).split()
    return f"{type(error).__name__}: {' '.join(words[:9])}"


def _state(scope: dict[str, Any]) -> dict[str, Any]:
    found = {name: x for name, x in scope.items() if re.fullmatch(r"[xwm]\d+", name)} | scope["table"]
    found |= vars(scope["box"])
    return found | {f"{name}.grad": x.grad for name, x in found.items() if isinstance(x, bb.Variable)}


def _calls(program: Program, scope: dict[str, Any], *, compiled: bool) -> tuple[Arrays, Exception | None]:
    """All that can be seen after each call, up to the first error. What is None is left out."""
    exec(program.source, scope)
    step, seen = bb.compile(scope["step"]) if compiled else scope["step"], {}
    for call, change in enumerate(["pass", *scope["CHANGES"]]):
        exec(change, scope)
        before = {name: np.array(bare(x)) for name, x in _state(scope).items() if x is not None}
        results = None
        try:
            results = step(*scope["arguments"]())
            if program.backward_outside:
                backward(total(*results))
        except Exception as error:
            if not isinstance(error, _MEANT) and "cannot be changed in place" not in str(error):
                raise
            if compiled and results is None and isinstance(error, bb.CompileError):
                after = _state(scope)
                if any(unexplained(np.array(bare(after[name])), x).any() for name, x in before.items()):
                    raise FaultError(f"The refusal changed state: {error}") from error
            return seen | {f"call {call} raised": np.array(True)}, error
        now = _state(scope) | {f"result {at}": x for at, x in enumerate(flatten(results)[0])}
        seen |= {f"call {call}, {name}": np.array(bare(x)) for name, x in now.items() if x is not None}
    if compiled and any(segment.plan for segment in step.last_path):  # Views of the arguments need no code.
        assert_native(*step.executables)
    return seen, None


def compare_compiled(program: Program) -> str:
    def eagerly(source: str, scope: dict[str, Any]) -> Arrays:
        return _calls(program._replace(source=source), scope, compiled=False)[0]

    expected, eager_error = _calls(program, surroundings(), compiled=False)
    got, error = _calls(program, surroundings(), compiled=True)
    outcome = "compiled: equal to the last bits" if error is None else f"both raise {_gist(error)}"
    if refusal := _refusal(program, error, eager_error, len(_finished(got)) < len(_finished(expected))):
        outcome, calls = refusal, _finished(got) & _finished(expected)
        got, expected = ({key: x for key, x in each.items() if _finished([key]) & calls} for each in (got, expected))
    elif type(error) is not type(eager_error):
        raise FaultError(f"Eagerly: {eager_error!r}\nCompiled: {''.join(traceback.format_exception(error, limit=-4))}")
    if blank := {name for name in got.keys() - expected.keys() if name.endswith(".grad") and not got[name].size}:
        outcome = "compiled: equal, but that an empty parameter has an empty gradient for None"
        got = {name: x for name, x in got.items() if name not in blank}
    if got.keys() != expected.keys():
        raise FaultError(f"Only eager has {expected.keys() - got.keys()}; only compiled {got.keys() - expected.keys()}")
    for name, x in expected.items():
        if (got[name].shape, got[name].dtype) != (x.shape, x.dtype):
            raise FaultError(f"{name} is {got[name].dtype}{got[name].shape}, but eagerly {x.dtype}{x.shape}")
    if not (wrong := {name: x for name, x in expected.items() if unexplained(got[name], x).any()}):
        return outcome
    if re.search(r"bb\.scan|np\.einsum|la\.qr", program.source):
        # Loops and einsum may multiply a sum, not sum the products, and inf * (a - b) is not inf * a - inf * b.
        odd = {name: ~np.isfinite(got[name]) & ~np.isfinite(x) & unexplained(got[name], x) for name, x in wrong.items()}
        if "la.qr" in program.source:  # How far an infinity spreads in a factor depends on LAPACK's order too.
            odd |= {
                name: ~np.isfinite(got[name]) & unexplained(got[name], x)
                for name, x in wrong.items()
                if not np.isfinite(x).all()
            }
        got |= {name: np.where(odd[name], x, got[name]) for name, x in wrong.items()}
        if any(map(np.any, odd.values())):
            # Where that reaches state, the later calls start from different values.
            stored = _finished(name for name in odd if odd[name].any() and "result" not in name)
            wrong = {name: x for name, x in wrong.items() if not stored or name.partition(",")[0] <= min(stored)}
            _explain(got, wrong, allowances(program.source, eagerly, wrong))
            return "compiled: equal, but for an inf or nan that turns on the order within a loop, einsum or qr"
    return f"compiled: {_explain(got, wrong, allowances(program.source, eagerly, wrong))}"


def _refusal(program: Program, error: Exception | None, eager_error: Exception | None, is_early: bool) -> str:
    """The errors that the docs allow one side alone. The calls before them are still compared."""
    if isinstance(error, bb.CompileError) or _REFUSED.search(str(error)):
        return f"refused, {_gist(error)}"
    if "np.broadcast_arrays" in program.source and "cannot write into a broadcast" in str(error):
        return "refused, as a write into np.broadcast_arrays, which NumPy deprecates"
    if (
        not is_early
        and type(error) is not type(eager_error)
        and _UNDISPATCHED.search(f"{eager_error} {getattr(eager_error, '__cause__', '')}")
    ):
        return "refused eagerly, as a form that NumPy does not dispatch"
    unreached = _calls(program, surroundings() | {"bb": Thorough()}, compiled=False)[1] if is_early else None
    # NumPy words a failed cast in its own way.
    is_same_cast = "Cannot cast ufunc" in str(unreached) and "convert it with astype" in str(error)
    if is_early and (str(unreached) == str(error) or is_same_cast):
        return "refused, for an error in code that the eager calls do not reach"
    return ""


def _finished(seen: Iterable[str]) -> set[str]:
    return {name.partition(",")[0] for name in seen if not name.endswith("raised")}


def _explain(got: Arrays, expected: Arrays, trials: Any) -> str:
    for kind, allowed in trials:
        if not (left := [name for name, x in expected.items() if unexplained(got[name], x, allowed[name]).any()]):
            if kind == "zeros":
                return "skipped, as it turns on the sign of a zero"
            # Rounding can move a result far, at a jump or after cancellation. Then the comparison has shown little.
            is_far = any(unexplained(got[name], x, 1e-3 * (1 + abs(x))).any() for name, x in expected.items())
            return "skipped, as rounding alone changes the result" if is_far else "within its measured rounding"
    name = left[0]
    wrong = unexplained(got[name], expected[name], allowed[name])
    where, ours, theirs = np.argwhere(wrong)[:4].tolist(), got[name][wrong][:4], expected[name][wrong][:4]
    raise FaultError(f"{name} at {where} is {ours.tolist()}, but should be {theirs.tolist()}")


def _loss(program: Program, shift: float, mode: str = "plain", scale: float = 1.0) -> tuple[float, float]:
    """The model's total, with its arguments and parameters moved along one line, and the slope that `mode` finds."""
    scope = surroundings(plain=mode == "plain")
    exec(program.source, scope)
    arguments, parameters = scope["arguments"](), scope["parameters"]()
    floats = [x for x in arguments if x.dtype.kind == "f"]
    rng = np.random.default_rng(0)
    directions = [rng.uniform(-1, 1, x.shape) for x in (*floats, *parameters)]
    for x, direction in zip((*floats, *parameters), directions, strict=True):
        bare(x)[...] += shift * direction

    def loss(*given: Any) -> Any:
        rest = iter(given)
        return total(*scope["model"](*(np.copy(next(rest)) if x.dtype.kind == "f" else x for x in arguments)))

    if mode == "plain":
        return loss(*floats), 0.0
    if mode == "reverse":
        leaves = [*map(bb.Variable, floats), *parameters]
        value, slope = loss(*leaves[: len(floats)]), 0.0
    else:
        (value, slope), leaves = bb.jvp(loss, floats, [scale * each for each in directions[: len(floats)]]), parameters
    backward(value * scale)
    pairs = zip(leaves, directions[len(directions) - len(leaves) :], strict=True)
    slope = bare(slope) + sum(np.vdot(x.grad.data, direction) for x, direction in pairs if x.grad is not None)
    return float(bare(value)), float(slope) / scale


def compare_derivatives(program: Program) -> str:
    try:
        far_left, left, middle, right, far_right = (_loss(program, _STEP * k)[0] for k in (-3, -1, 0, 1, 3))
        found = {mode: _loss(program, 0.0, mode) for mode in ("reverse", "forward")}
    except _MEANT as error:
        return f"derivatives: skipped, {_gist(error)}"
    slope = (right - left) / (2 * _STEP)
    # Truncation shows between two step sizes, and a kink or noise between the two sides.
    error = abs(slope - (far_right - far_left) / (6 * _STEP)) + abs(right - 2 * middle + left) / _STEP
    error += 64 * np.finfo(float).eps * (1 + abs(middle)) / _STEP
    if not error < 1e-3 * (1e-2 + abs(slope)):
        return "derivatives: skipped, as differences do not settle (a jump, a kink or no finite value)"
    outcome = "derivatives: equal to differences" if slope else "derivatives: zero, as differences are"
    for mode, (value, derivative) in found.items():
        if not np.isfinite(derivative):
            return "derivatives: skipped, as a slope on the way is not finite"
        if not abs(value - middle) <= 4 * error * _STEP:
            raise FaultError(f"In {mode} mode the total is {value!r}, but on plain arrays {middle!r}")
        if abs(derivative - slope) > 4 * error:
            # A backward pass can cancel large terms. It is linear, so what a scale changes in its result is rounding.
            moved = [_loss(program, 0.0, mode, scale)[1] for scale in np.linspace(1, 1.9, 8)]
            if abs(derivative - slope) <= 4 * (error + np.ptp(moved)):
                outcome = "derivatives: within their measured rounding"
                continue
            if _other_steps_agree(program, derivative, abs(derivative - slope) / 8):
                outcome = "derivatives: equal to differences, though only at other step sizes"
                continue
            raise FaultError(
                f"In {mode} mode the slope is {derivative!r}, but differences give {slope!r} ± {error:.1g}"
            )
    return outcome


def _other_steps_agree(program: Program, derivative: float, limit: float) -> bool:
    """One step size can miss a fast wave or hide noise. Two neighbouring ones must then both find the derivative."""

    def agree(source: str, steps: np.ndarray) -> bool:
        right, left = ([_loss(program._replace(source=source), sign * h)[0] for h in steps] for sign in (1, -1))
        near = abs(np.subtract(right, left) / (2 * steps) - derivative) < limit
        return bool(np.any(near[1:] & near[:-1]))

    if agree(program.source, 2.0 ** -np.arange(9, 46, 2)):
        return True
    with suppress(TypeError):  # The fastest waves need steps that float64 cannot take, and some functions have no more.
        return agree(program.source.replace("'float64'", "'longdouble'"), 2.0 ** -np.arange(41, 60, 2))
    return False
