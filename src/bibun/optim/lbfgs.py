"""Limited-memory BFGS over all the parameters as one vector, with PyTorch's rules for stopping and names of state."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bibun.ops.primitive import Value
from bibun.optim.groups import working_dtype
from bibun.optim.line_search import Trial, strong_wolfe
from bibun.optim.optimizer import Optimizer, Parameters


class LBFGS(Optimizer):
    """A quasi-Newton method, for a loss that is the same at each evaluation. Its `step` needs a closure."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        limits = {"max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        own = {"history_size": history_size, "line_search_fn": line_search_fn}
        super().__init__(params, {"lr": lr, **limits, **tolerances, **own})

    def check_group(self, settings: Mapping[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("LBFGS treats all parameters as one vector, so it takes one group.")
        if settings["line_search_fn"] not in (None, "strong_wolfe"):
            raise ValueError(f"line_search_fn must be None or 'strong_wolfe', but got {settings['line_search_fn']!r}.")
        if settings["history_size"] < 1:
            raise ValueError(f"history_size must be at least 1, but got {settings['history_size']}.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Up to `max_iter` iterations. `closure` clears the gradients, calls `backward` and returns the loss.

        The result is the loss before the step.
        """
        if closure is None:
            raise TypeError("LBFGS evaluates the loss many times in a step, so call it as step(closure).")
        settings, state = self.param_groups[0], self.state[self._parameters()[0]]
        tolerance, first = settings["tolerance_change"], closure()
        loss, gradient = self._observe(first, state)
        budget = state["func_evals"] - 1 + settings["max_eval"]
        for iteration in range(1, settings["max_iter"] + 1):
            if _largest(gradient) <= settings["tolerance_grad"]:
                break
            direction, step = _direction(state, gradient, settings["history_size"]), settings["lr"]
            if state["n_iter"] == 1:
                step *= min(1.0, 1 / abs(gradient).sum().item())
            state.update(d=direction, t=step, prev_flat_grad=gradient, prev_loss=loss)
            start = Trial(0.0, loss, (gradient @ direction).item(), gradient)
            if start.slope > -tolerance:
                break
            if settings["line_search_fn"] is None:
                self._place(self._position() + step * direction)
                if iteration < settings["max_iter"]:  # The next step begins with an evaluation anyway.
                    loss, gradient = self._observe(closure(), state)
            else:
                state["t"], loss, _, gradient = self._search(closure, state, start, budget, tolerance)
            has_stalled = _largest(direction) * state["t"] <= tolerance or abs(loss - start.loss) < tolerance
            if has_stalled or state["func_evals"] >= budget:
                break
        return first

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state, which must be for as many numbers as the parameters hold."""
        states = state_dict.get("state") if isinstance(state_dict, Mapping) else None
        for entry in states.values() if isinstance(states, Mapping) else ():
            shape = self._position().shape
            if isinstance(entry, Mapping) and "d" in entry and np.shape(entry["d"]) != shape:
                raise ValueError(f"the state is for {np.size(entry['d'])} numbers, but this LBFGS has {shape[0]}.")
        super().load_state_dict(state_dict)

    def _search(
        self, closure: Callable[[], Any], state: dict[str, Any], start: Trial, budget: int, tolerance: float
    ) -> Trial:
        origin, direction, best = self._position(), state["d"], start

        def attempt(step: float) -> Trial:
            self._place(origin + step * direction)
            loss, gradient = self._observe(closure(), state)
            return Trial(step, loss, (gradient @ direction).item(), gradient)

        try:
            best = strong_wolfe(
                attempt, start, state["t"], budget - state["func_evals"], tolerance / _largest(direction)
            )
        finally:  # An interrupted search does not leave the parameters at a mere trial.
            self._place(origin + best.step * direction if best.step else origin)
        return best

    def _observe(self, loss: Any, state: dict[str, Any]) -> tuple[float, Value]:
        """The closure's loss as a number, and the gradient that it left."""
        if loss is None:
            raise TypeError("the closure that LBFGS is given must return the loss, but it returned None.")
        parameters = self._parameters()
        if all(each.grad is None for each in parameters):
            raise ValueError("the closure left no gradient for LBFGS; it must call loss.backward().")
        state["func_evals"] = state.get("func_evals", 0) + 1
        gradients = [np.zeros_like(each.data) if each.grad is None else each.grad.data for each in parameters]
        return loss if isinstance(loss, float) else loss.item(), _vector(gradients)

    def _position(self) -> Value:
        return _vector([each.data for each in self._parameters()])

    def _place(self, position: Value) -> None:
        start = 0
        for parameter in self._parameters():
            width = 2 if parameter.dtype.kind == "c" else 1
            part = position[start : start + width * parameter.size]
            parameter.data[...] = (part if width == 1 else part[::2] + 1j * part[1::2]).reshape(parameter.shape)
            start += width * parameter.size


def _direction(state: dict[str, Any], gradient: Value, history_size: int) -> Value:
    """Add the last step to the history, and apply the inverse Hessian that it implies, by the two-loop recursion."""
    state["n_iter"] = state.get("n_iter", 0) + 1
    if state["n_iter"] == 1:
        state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1.0)
        return -gradient
    change, moved = gradient - state["prev_flat_grad"], state["d"] * state["t"]
    if (curvature := change @ moved) > 1e-10:
        for name, newest in (("old_dirs", change), ("old_stps", moved), ("ro", 1 / curvature)):
            state[name] = [*state[name], newest][-history_size:]
        state["H_diag"] = curvature / (change @ change)
    history = list(zip(state["old_dirs"], state["old_stps"], state["ro"], strict=True))
    direction, shares = -gradient, []
    for change, moved, scale in reversed(history):
        shares.append(moved @ direction * scale)
        direction -= shares[-1] * change
    direction *= state["H_diag"]
    for change, moved, scale in history:
        direction += (shares.pop() - change @ direction * scale) * moved
    return direction


def _vector(arrays: list[Value]) -> Value:
    """A complex number is two real ones."""
    parts = [np.stack([each.real, each.imag], -1) if each.dtype.kind == "c" else each for each in arrays]
    vector = np.concatenate([part.reshape(-1) for part in parts])
    return vector.astype(working_dtype(vector.dtype), copy=False)


def _largest(vector: Value) -> float:
    return abs(vector).max().item()
