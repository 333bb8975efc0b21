"""The walk over the parameters that have a gradient, which hands each to its optimizer's `update`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.ops import levels, path_conditions
from bibun.ops.complex_parts import real_counterpart
from bibun.ops.devices import DeviceArray
from bibun.ops.primitive import Value, Wrapper
from bibun.optim.groups import ParameterGroup, working_dtype
from bibun.optim.rule import UpdateRule

_TOGETHER = 32
"""The parameters in one native call, which checks each of its arrays against all the others."""
_SWITCH = (int, np.bool_)
_NO_STATE: dict[str, Value] = {}


def kept_on_device(optimizer: UpdateRule) -> list[tuple[Value, Value]]:
    """On a GPU each eager write takes new memory, which can run out halfway. A snapshot there copies nothing."""
    first = optimizer.param_groups[0].fixed["params"]
    if not first or not isinstance(first[0]._value, DeviceArray):
        return []
    arrays = [each for group in optimizer.param_groups for each in (group.steps, *group.scalars.values())]
    for parameter in (each for group in optimizer.param_groups for each in group.fixed["params"]):
        arrays += [parameter.data, *optimizer.state.get(parameter, {}).values()]
    return [(array, array.snapshot()) for array in arrays if isinstance(array, DeviceArray)]


def step_group(optimizer: UpdateRule, group: ParameterGroup) -> None:
    """Update the parameters of a group that have a gradient."""
    settings = group.fixed
    parameters = settings["params"]
    gradients = [parameter.grad for parameter in parameters]
    is_eager = not levels.innermost()
    present = [each is not None for each in gradients] if is_eager else list(map(path_conditions.of, gradients))
    if not is_eager and all(flag is False for flag in present):
        return
    steps = None
    if optimizer.counts_steps(settings):
        steps = group.steps
        if all(flag is True for flag in present):
            steps += 1
        else:
            steps += np.stack(present).astype(float)
            steps = np.maximum(steps, 1)  # The skipped entries are not used, but must not divide by zero.
    coefficients = optimizer.coefficients(group, steps)
    for name, numbers in group.scalars.items():
        numbers[...] = np.where(np.stack(present), coefficients.pop(name), numbers)
    if settings.get("weight_decay") and not optimizer.decouples_decay(settings):
        coefficients["penalty"] = group.numbers["weight_decay"]
    indices = [index for index, flag in enumerate(present) if flag is not False]
    if is_eager and type(optimizer).update.__module__ == "bibun.optim.methods":
        for start in range(0, len(indices), _TOGETHER):
            _update_together(optimizer, settings, coefficients, indices[start : start + _TOGETHER])
    else:
        arrays = [(parameters[at].data, gradients[at].data, _state_of(optimizer, parameters[at])) for at in indices]
        _update_each(optimizer, settings, coefficients, indices, arrays, present)


def _update_each(
    optimizer: UpdateRule,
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
            own = by_dtype[dtype] = {name: _cast(each, real_counterpart(dtype)) for name, each in coefficients.items()}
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
        if dtype.kind == "c":  # Each part is a parameter of its own, as in PyTorch.
            for part in (np.real, np.imag):
                buffers = {name: part(buffer) for name, buffer in state.items()}
                optimizer.update(part(value), part(gradient), buffers, settings, own)
        else:
            optimizer.update(value, gradient, state, settings, own)
        for array, earlier in kept:
            array[...] = np.where(present[index], array, earlier)


def _update_together(
    optimizer: UpdateRule, settings: Mapping[str, Any], coefficients: dict[str, Value], indices: list[int]
) -> None:
    """`_update_each` as one native call, where NumPy would make a dozen passes over each parameter."""
    parameters = [settings["params"][index] for index in indices]
    states = [optimizer.state.get(parameter, _NO_STATE) for parameter in parameters]
    switches = [isinstance(each, _SWITCH) and bool(each) for each in settings.values()]
    # The shape tells apart groups of like settings, such as weights and biases, which would evict each other.
    key = (parameters[0]._value.shape, *indices, *settings, *switches, *coefficients, *chain(*states))
    if optimizer._updates.repeat(key, _flattened(coefficients, parameters, states)):
        return

    def update(*arrays: Value) -> None:
        rest = iter(arrays)
        numbers = dict(zip(coefficients, rest, strict=False))
        parts = [(next(rest), next(rest), dict(zip(state, rest, strict=False))) for state in states]
        _update_each(optimizer, settings, numbers, indices, parts)

    checked_states = [_state_of(optimizer, parameter) for parameter in parameters]
    optimizer._updates.run(update, key, _flattened(coefficients, parameters, checked_states))


def _state_of(optimizer: UpdateRule, parameter: Variable) -> dict[str, Value]:
    state, dtype = optimizer.state.get(parameter, {}), working_dtype(parameter.dtype)
    for name, buffer in state.items():
        if buffer.shape != parameter.shape:
            raise ValueError(
                f"a parameter has gone from shape {buffer.shape} to {parameter.shape}; make a new optimizer."
            )
        if buffer.dtype != dtype:  # The model was converted after this optimizer was made.
            state[name] = buffer.astype(dtype)
    return state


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
