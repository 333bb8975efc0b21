"""What all optimizers share: their groups, their state, and the walk over the parameters that have a gradient."""

import copy
import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from bibun.autodiff import presence
from bibun.autodiff.clearing import clear_gradients
from bibun.autodiff.variable import Variable
from bibun.compiler.eager.updates import Updates
from bibun.ops import levels
from bibun.ops.devices import DeviceArray
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.views import assign
from bibun.optim.groups import ParameterGroup, State, checked, readable, working_dtype

Parameters = Iterable[Variable] | Iterable[tuple[str, Variable]] | Iterable[dict[str, Any]]
_SETTINGS_ELSEWHERE = ("learning_rate", "momentum", "betas", "nesterov", "amsgrad", "centered", "eps", "epsilon")
_TOGETHER = 32
"""The parameters in one native call, which checks each of its arrays against all the others."""
_SWITCH = (int, np.bool_)
_NO_STATE: dict[str, Value] = {}


class Optimizer:
    """The base of all optimizers. A subclass overrides either `step`, as in PyTorch, or the hooks below it."""

    def __init__(self, params: Parameters, defaults: dict[str, Any]) -> None:
        self.defaults = {name: checked(name, value) for name, value in defaults.items()}
        self.state: State = defaultdict(dict)
        self.param_groups: list[ParameterGroup] = []
        self._updates = Updates()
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
        self.param_groups.append(ParameterGroup(settings, self.state, self.buffers))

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
        kept = self._kept_on_card()
        try:
            for group in self.param_groups:
                self._step_group(group)
        except MemoryError:
            for array, earlier in kept:
                assign(array, earlier)
            raise
        return loss

    @staticmethod
    def buffers(settings: Mapping[str, Any]) -> dict[str, float]:
        """The arrays that each parameter needs, and the value that each starts from."""
        return {}

    def counts_steps(self, settings: Mapping[str, Any]) -> bool:
        return False

    def coefficients(self, group: ParameterGroup, steps: Value) -> dict[str, Value]:
        """This step's numbers, in float64. Those that depend on `steps` have an entry for each parameter."""
        raise NotImplementedError

    def update(
        self, value: Value, gradient: Value, state: dict[str, Value], settings: Mapping[str, Any], c: dict[str, Value]
    ) -> None:
        """Change one parameter's `value` and `state` in place, using the coefficients `c`."""
        raise NotImplementedError

    def _kept_on_card(self) -> list[tuple[Value, Value]]:
        """On a GPU each eager write takes new memory, which can run out halfway. A snapshot there copies nothing."""
        first = self.param_groups[0].fixed["params"]
        if not first or not isinstance(first[0]._value, DeviceArray):
            return []
        arrays = [group.steps for group in self.param_groups]
        for parameter in (each for group in self.param_groups for each in group.fixed["params"]):
            arrays += [parameter.data, *self.state.get(parameter, {}).values()]
        return [(array, array.snapshot()) for array in arrays if isinstance(array, DeviceArray)]

    def _step_group(self, group: ParameterGroup) -> None:
        settings = group.fixed
        parameters = settings["params"]
        gradients = [parameter.grad for parameter in parameters]
        is_eager = not levels.innermost()
        present = [each is not None for each in gradients] if is_eager else list(map(presence.of, gradients))
        if not is_eager and all(flag is False for flag in present):
            return
        steps = group.steps
        if self.counts_steps(settings):
            if all(flag is True for flag in present):
                steps += 1
            else:
                steps += np.stack(present).astype(float)
                steps = np.maximum(steps, 1)  # The skipped entries are not used, but must not divide by zero.
        coefficients = self.coefficients(group, steps)
        if settings.get("weight_decay") and not settings.get("decoupled_weight_decay"):
            coefficients["penalty"] = group.numbers["weight_decay"]
        indices = [index for index, flag in enumerate(present) if flag is not False]
        if is_eager and type(self).update.__module__ == "bibun.optim.methods":
            for start in range(0, len(indices), _TOGETHER):
                self._update_together(settings, coefficients, indices[start : start + _TOGETHER])
        else:
            arrays = [(parameters[at].data, gradients[at].data, self._state_of(parameters[at])) for at in indices]
            self._update_each(settings, coefficients, indices, arrays, present)

    def _update_each(
        self,
        settings: Mapping[str, Any],
        coefficients: dict[str, Value],
        indices: Sequence[int],
        arrays: Sequence[tuple[Value, Value, dict[str, Value]]],
        present: Sequence[Value] = (),
    ) -> None:
        """Update the parameters at `indices`, whose `arrays` are the value, the gradient and the state."""
        counted = [name for name, each in coefficients.items() if getattr(each, "shape", ())]
        by_dtype: dict[np.dtype, dict[str, Value]] = {}
        for index, (value, gradient, state) in zip(indices, arrays, strict=True):
            dtype = working_dtype(value.dtype)
            if (own := by_dtype.get(dtype)) is None:
                own = by_dtype[dtype] = {name: _cast(each, dtype) for name, each in coefficients.items()}
            if counted:
                own = own | {name: own[name][index] for name in counted}
            if gradient.dtype != dtype:
                gradient = gradient.astype(dtype)
            if settings.get("maximize"):
                gradient = -gradient
            if "penalty" in own:
                gradient = gradient + value * own["penalty"]
            is_certain = not present or present[index] is True
            kept = [] if is_certain else [(array, array.copy()) for array in (value, *state.values())]
            self.update(value, gradient, state, settings, own)
            for array, earlier in kept:
                array[...] = np.where(present[index], array, earlier)

    def _update_together(self, settings: Mapping[str, Any], coefficients: dict[str, Value], indices: list[int]) -> None:
        """`_update_each` as one native call, where NumPy would make a dozen passes over each parameter."""
        parameters = [settings["params"][index] for index in indices]
        states = [self.state.get(parameter, _NO_STATE) for parameter in parameters]
        switches = [isinstance(each, _SWITCH) and bool(each) for each in settings.values()]
        key = (*indices, *settings, *switches, *coefficients, *chain(*states))
        if self._updates.repeat(key, _flattened(coefficients, parameters, states)):
            return

        def update(*arrays: Value) -> None:
            rest = iter(arrays)
            numbers = dict(zip(coefficients, rest, strict=False))
            parts = [(next(rest), next(rest), dict(zip(state, rest, strict=False))) for state in states]
            self._update_each(settings, numbers, indices, parts)

        self._updates.run(update, key, _flattened(coefficients, parameters, map(self._state_of, parameters)))

    def _state_of(self, parameter: Variable) -> dict[str, Value]:
        state, dtype = self.state.get(parameter, {}), working_dtype(parameter.dtype)
        for name, buffer in state.items():
            if buffer.shape != parameter.shape:
                raise ValueError(
                    f"a parameter has gone from shape {buffer.shape} to {parameter.shape}; make a new optimizer."
                )
            if buffer.dtype != dtype:  # The model was converted after this optimizer was made.
                state[name] = buffer.astype(dtype)
        return state

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and of each parameter's state, in PyTorch's layout."""
        state, groups, start = {}, [], 0
        for group in self.param_groups:
            for index, parameter in enumerate(group["params"]):
                entry = copy.deepcopy(self.state.get(parameter, {}))
                if self.counts_steps(group.fixed):
                    entry["step"] = readable(group.steps[index])
                if entry:
                    state[start + index] = entry
            groups.append({**group, "params": list(range(start, start := start + len(group["params"])))})
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state. If any of it does not fit, list all that does not, and change nothing."""
        if problems := self._misfits(state_dict):
            raise ValueError(f"the state does not fit this {type(self).__name__}:\n  " + "\n  ".join(problems))
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({name: value for name, value in saved.items() if name != "params"})
            group.steps[...] = 0
            for index, (parameter, key) in enumerate(zip(group["params"], saved["params"], strict=True)):
                entry, own = dict(state_dict["state"].get(key, {})), self.state[parameter]
                if self._declares_state():
                    group.steps[index] = entry.pop("step", 0)
                starts = self.buffers(group.fixed)
                for name in own.keys() - entry.keys() - starts.keys():
                    del own[name]
                for name, value in {**starts, **entry}.items():
                    if name in starts:
                        own[name][...] = value
                    else:
                        own[name] = copy.deepcopy(value)

    def _misfits(self, saved: Mapping[str, Any]) -> list[str]:
        if not isinstance(saved, Mapping) or set(saved) != {"state", "param_groups"}:
            found = list(saved) if isinstance(saved, Mapping) else type(saved).__name__
            return [f"expected the keys 'state' and 'param_groups', but got {found}"]
        entries = saved["state"].values() if isinstance(saved["state"], Mapping) else [None]
        groups = saved["param_groups"] if isinstance(saved["param_groups"], list | tuple) else [None]
        if not all(isinstance(each, Mapping) for each in (*entries, *groups)):
            return ["expected 'state' to be a dict of dicts, and 'param_groups' a list of dicts"]
        sizes = [len(group["params"]) for group in self.param_groups]
        if sizes != (held := [len(group.get("params", ())) for group in saved["param_groups"]]):
            return [f"its groups hold {held} parameters, but the optimizer's hold {sizes}"]
        problems = []
        for number, (group, settings) in enumerate(zip(self.param_groups, saved["param_groups"], strict=True)):
            problems += [f"missing: param_groups[{number}][{name!r}]" for name in self.defaults if name not in settings]
            for name, value in settings.items():
                try:
                    checked(name, value)
                except (TypeError, ValueError) as error:
                    problems.append(f"invalid: param_groups[{number}]: {error}")
            if not self._declares_state():
                continue
            settings = {**group.fixed, **settings}
            for parameter, key in zip(group["params"], settings["params"], strict=True):
                shapes = dict.fromkeys(self.buffers(settings), parameter.shape)
                if self.counts_steps(settings):
                    shapes["step"] = ()
                # Momentum that has been turned off leaves its state behind.
                allowed = {"step": (), **dict.fromkeys(self.buffers({**settings, "momentum": True}), parameter.shape)}
                problems += _entry_misfits(f"state[{key}]", saved["state"].get(key, {}), shapes, allowed)
        keys = {key for group in saved["param_groups"] for key in group["params"]}
        return problems + [f"extra: state[{key!r}]" for key in saved["state"] if key not in keys]

    def _declares_state(self) -> bool:
        """False for a subclass that only has a `step` of its own, and may keep anything in `state`."""
        return type(self).update is not Optimizer.update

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


def _flattened(
    coefficients: dict[str, Value], parameters: list[Any], states: Iterable[dict[str, Value]]
) -> list[Value]:
    arrays = [each if isinstance(each, Wrapper) else np.asarray(each) for each in coefficients.values()]
    for parameter, state in zip(parameters, states):  # noqa: B905 - any keyword takes this hot call off its fast path.
        gradient = parameter._grad._value
        arrays += parameter.data, gradient if isinstance(gradient, Wrapper) else np.asarray(gradient, None, "C")
        arrays += state.values()
    return arrays


def _cast(number: Value, dtype: np.dtype) -> Value:
    return np.array(number, dtype) if isinstance(number, float | int) else number.astype(dtype)


def _entry_misfits(where: str, entry: Mapping[str, Any], needed: Mapping, allowed: Mapping) -> list[str]:
    problems = [f"missing: {where}[{name!r}]" for name in needed if name not in entry]
    for name, value in entry.items():
        if name not in allowed:
            problems.append(f"extra: {where}[{name!r}]")
        elif np.asarray(value).dtype.kind not in "fiu":
            problems.append(f"not numbers: {where}[{name!r}]")
        elif np.shape(value) != allowed[name]:
            problems.append(f"misshapen: {where}[{name!r}] is {np.shape(value)}, expected {allowed[name]}")
    return problems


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
    if item.dtype.kind != "f":
        raise TypeError(f"an optimizer updates float parameters, but got one of dtype {item.dtype}.")
    return item
