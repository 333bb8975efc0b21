"""A group of parameters and the settings that they share."""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import MappingProxyType
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.ops.devices import to_device
from bibun.ops.primitive import Value, Wrapper

State = dict[Variable, dict[str, Any]]

# What schedules change. Each lives in a 0-d array that is written in place, so a compiled step takes it as an input.
_SCHEDULED = ("lr", "momentum", "weight_decay")
_LIMITS = {
    **dict.fromkeys((*_SCHEDULED, "eps", "lr_decay", "momentum_decay", "initial_accumulator_value"), math.inf),
    **dict.fromkeys(("alpha", "rho"), 1.0),
}


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of a parameter's state and arithmetic. In float16, epsilon and most squared gradients would be zero."""
    return np.promote_types(dtype, np.float32)


def checked(name: str, value: Any) -> Any:
    """The setting as it is stored, or an error if it is out of range."""
    if name == "betas":
        if not hasattr(value, "__len__") or len(value) != 2:
            raise ValueError(f"betas must be a pair such as (0.9, 0.999), but got {value!r}.")
        return tuple(_number("each of betas", beta, math.nextafter(1, 0)) for beta in value)
    return _number(name, value, _LIMITS[name]) if name in _LIMITS else value


def _number(name: str, value: Any, limit: float) -> Value:
    if isinstance(value, Variable):
        value = value.data
    if isinstance(value, Wrapper):
        return value
    if type(value) is not float and (np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "fiu"):
        raise TypeError(f"{name} must be one real number, but got {value!r}.")
    if not (0 <= value <= limit and math.isfinite(value)):
        allowed = "finite and at least 0" if limit == math.inf else f"in [0, 1{']' if limit == 1 else ')'}"
        raise ValueError(f"{name} must be {allowed}, but got {value}.")
    return float(value)


class ParameterGroup(MutableMapping[str, Any]):
    """Reads and writes like PyTorch's dict: `group["lr"] = 0.01`.

    `buffers` names, for some settings, the arrays that each parameter needs and the values that they start from.
    """

    scalars: Mapping[str, Value] = MappingProxyType({})
    """The optimizer's `scalars`, each with an entry for each parameter."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        state: State,
        buffers: Callable[[Mapping[str, Any]], dict[str, float]],
        scalars: Mapping[str, float],
    ) -> None:
        self.fixed: dict[str, Any] = {}
        """The settings that a compiled step treats as constants. For a scheduled one, whether it is in use."""
        self.numbers: dict[str, Value] = {}
        device = "cuda" if any(parameter.device == "cuda" for parameter in settings["params"]) else "cpu"
        self.steps = to_device(np.zeros(len(settings["params"])), device)
        """How many updates each parameter has had."""
        self.scalars = {name: to_device(np.full(len(self.steps), start), device) for name, start in scalars.items()}
        self._state, self._buffers = state, buffers
        for name, value in settings.items():
            self._store(name, checked(name, value))
        self._allocate()

    def __getitem__(self, name: str) -> Any:
        value = self.fixed[name]
        if name == "betas":
            return self.numbers["beta1"].item(), self.numbers["beta2"].item()
        return self.numbers[name].item() if name in _SCHEDULED else value

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "params":
            raise TypeError("a group's parameters cannot be replaced; use add_param_group, or make a new optimizer.")
        before = self.fixed.get(name)
        self._store(name, checked(name, value))
        if self.fixed[name] is not before:
            self._allocate()

    def __delitem__(self, name: str) -> None:
        del self.fixed[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.fixed)

    def __len__(self) -> int:
        return len(self.fixed)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _store(self, name: str, value: Any) -> None:
        if name == "betas":
            self._write("beta1", value[0])
            self._write("beta2", value[1])
            value = True
        elif name in _SCHEDULED:
            self._write(name, value)
            # A term that has once been in use stays in the step, so that a schedule may pass through zero.
            value = name == "lr" or self.fixed.get(name) or isinstance(value, Wrapper) or value != 0
        if name not in self.fixed or self.fixed[name] is not value:
            self.fixed[name] = value

    def _write(self, name: str, value: Value) -> None:
        if name not in self.numbers:
            self.numbers[name] = np.zeros(())
        self.numbers[name][...] = value

    def _allocate(self) -> None:
        for name, start in self._buffers(self.fixed).items():
            for parameter in self.fixed["params"]:
                if name not in self._state[parameter]:
                    # Fresh zeros take no memory until they are written, so frozen parameters cost nothing.
                    buffer = np.zeros(parameter.shape, working_dtype(parameter.dtype))
                    if start:
                        buffer += complex(start, start) if buffer.dtype.kind == "c" else start
                    self._state[parameter][name] = to_device(buffer, parameter.device)
