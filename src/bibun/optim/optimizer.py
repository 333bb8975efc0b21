"""What all optimizers share: their public interface, their groups and their state."""

import copy
import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable, clear_gradients
from bibun.ops.views import assign
from bibun.optim.groups import ParameterGroup
from bibun.optim.rule import UpdateRule
from bibun.optim.saved_states import misfits
from bibun.optim.stepping import kept_on_device, step_group

Parameters = Iterable[Variable] | Iterable[tuple[str, Variable]] | Iterable[dict[str, Any]]
_SETTINGS_ELSEWHERE = ("learning_rate", "momentum", "betas", "nesterov", "amsgrad", "centered", "eps", "epsilon")


class Optimizer(UpdateRule):
    """The base of all optimizers. A subclass overrides either `step`, as in PyTorch, or `UpdateRule`'s hooks."""

    def __init__(self, params: Parameters, defaults: dict[str, Any]) -> None:
        super().__init__(defaults)
        groups = _listed(params)
        if not groups:
            raise ValueError("the optimizer got no parameters; pass model.parameters(), freshly called.")
        for group in groups if isinstance(groups[0], Mapping) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add `{"params": [...], "lr": ...}`. The settings that it leaves out are the constructor's."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(f'a parameter group is a dict with the key "params", but got {param_group!r}.')
        if self._declares_state():
            self._check_names(param_group)
        given = param_group["params"]
        parameters = [given] if isinstance(given, Variable) else _listed(given)
        # A parameter that two layers share is updated once.
        unique = {id(parameter): parameter for parameter in map(_leaf, parameters)}
        if any(id(parameter) in unique for parameter in self._parameters()):
            raise ValueError("a parameter is in more than one group; put each in exactly one.")
        settings = {**self.defaults, **param_group, "params": tuple(unique.values())}
        self.check_group(settings)
        self.param_groups.append(ParameterGroup(settings, self.state, self.buffers, self.scalars))

    @property
    def lr(self) -> Any:
        """The learning rate. Setting it sets every group's."""
        rates = [group["lr"] for group in self.param_groups]
        if len(rates) > 1 and any(rate != rates[0] for rate in rates):
            raise ValueError(f'the groups have different rates, {rates}; read param_groups[i]["lr"].')
        return rates[0]

    @lr.setter
    def lr(self, rate: Any) -> None:
        for group in self.param_groups:
            group["lr"] = rate

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each gradient to None, or else to zeros."""
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. A `closure` is called first, and its result is returned."""
        loss = None if closure is None else closure()
        kept = kept_on_device(self)
        try:
            for group in self.param_groups:
                step_group(self, group)
        except MemoryError:
            for array, earlier in kept:
                assign(array, earlier)
            raise
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and of each parameter's state, in PyTorch's layout."""
        state, groups, start = {}, [], 0
        for group in self.param_groups:
            for index, parameter in enumerate(group["params"]):
                entry = copy.deepcopy(self.state.get(parameter, {}))
                if self.counts_steps(group.fixed):
                    entry["step"] = group.steps[index].item()
                entry |= {name: numbers[index].item() for name, numbers in group.scalars.items()}
                if entry:
                    state[start + index] = entry
            groups.append({**group, "params": list(range(start, start := start + len(group["params"])))})
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state. If any of it does not fit, list all that does not, and change nothing."""
        if problems := misfits(self, state_dict):
            raise ValueError(f"the state does not fit this {type(self).__name__}:\n  " + "\n  ".join(problems))
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({name: value for name, value in saved.items() if name != "params"})
            group.steps[...] = 0
            for index, (parameter, key) in enumerate(zip(group["params"], saved["params"], strict=True)):
                entry, own = dict(state_dict["state"].get(key, {})), self.state[parameter]
                if self._declares_state():
                    group.steps[index] = entry.pop("step", 0)
                for name, numbers in group.scalars.items():
                    numbers[index] = entry.pop(name)
                starts = self.buffers(group.fixed)
                for name in own.keys() - entry.keys() - starts.keys():
                    del own[name]
                for name, value in {**starts, **entry}.items():
                    if name in starts:
                        own[name][...] = value
                    else:
                        own[name] = copy.deepcopy(value)

    def _check_names(self, group: Mapping[str, Any]) -> None:
        """A group may carry notes of the user's own, but not what looks like a setting and would be ignored."""
        for name in group.keys() - self.defaults.keys():
            spelling = str(name).lower()
            if spelling in _SETTINGS_ELSEWHERE or difflib.get_close_matches(spelling, list(self.defaults), cutoff=0.85):
                raise ValueError(f"{type(self).__name__} has no setting {name!r}; it has {', '.join(self.defaults)}.")

    def _parameters(self) -> list[Variable]:
        return [parameter for group in self.param_groups for parameter in group.fixed["params"]]

    def __repr__(self) -> str:
        lines = [
            ", ".join([f"{len(group['params'])} parameters", *(f"{name}={group[name]}" for name in self.defaults)])
            for group in self.param_groups
        ]
        return f"{type(self).__name__}(" + "".join(f"\n  {line}" for line in lines) + "\n)"


def _listed(params: Any) -> list[Any]:
    # A set has no order that lasts between runs, so a saved state would go to the wrong parameters.
    if isinstance(params, Variable | np.ndarray | set | frozenset | Mapping) or not isinstance(params, Iterable):
        raise TypeError(
            f"expected a list of parameters, such as model.parameters(), but got a {type(params).__name__}."
        )
    return list(params)


def _leaf(item: Any) -> Variable:
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
        item = item[1]
    if hasattr(item, "parameters"):
        raise TypeError(f"an optimizer updates Parameters, but got a {type(item).__name__}; pass model.parameters().")
    if not isinstance(item, Variable):
        raise TypeError(f"an optimizer updates Parameters, but got a {type(item).__name__}; wrap it in bb.Parameter.")
    if item.creator is not None:
        raise ValueError("a computed Variable gets no .grad, so it cannot be optimized; use bb.Parameter(value.data).")
    if item.dtype.kind not in "fc":
        raise TypeError(f"an optimizer updates float parameters, but got one of dtype {item.dtype}.")
    return item
