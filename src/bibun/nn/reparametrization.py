"""Weight and spectral normalization: a layer's weight becomes a function of other parameters, computed when read."""

import functools
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from bibun.autodiff.variable import Parameter
from bibun.nn import init
from bibun.nn.checks import expect_count
from bibun.nn.module import Module
from bibun.nn.normalization import normalize
from bibun.ops.devices import to_device
from bibun.ops.operands import without_derivatives
from bibun.ops.primitive import Value

Layer = TypeVar("Layer", bound=Module)


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Replace a parameter by a length `weight_g` and a direction `weight_v`, for each index along `dim`.

    As in PyTorch, a `dim` of None or -1 means one length for the whole.
    """
    weight = _parameter("weight_norm", module, name)
    rule = _WeightNorm(None if dim is None or dim == -1 else normalize_axis_index(dim, weight.ndim, "weight_norm"))
    module.register_parameter(f"{name}_g", _like(weight, rule.length(weight.data)))
    module.register_parameter(f"{name}_v", weight)
    return _attach(module, name, rule)


def spectral_norm(
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """Divide a parameter, now `weight_orig`, by its largest singular value. Each call in training refines that."""
    weight = _parameter("spectral_norm", module, name)
    outputs = int(getattr(module, "transposed", False)) if dim is None else dim
    outputs = normalize_axis_index(outputs, weight.ndim, "spectral_norm")
    rule = _SpectralNorm(outputs, expect_count("spectral_norm", "n_power_iterations", n_power_iterations), eps)
    module.register_parameter(f"{name}_orig", weight)
    for suffix, length in zip("uv", rule.matrix(weight.data).shape, strict=True):
        start = normalize(init.normal_(np.ones(length, weight.dtype)), dim=0, eps=eps)
        module.register_buffer(f"{name}_{suffix}", to_device(start, weight.device))
    return _attach(module, name, rule)


def remove_weight_norm(module: Layer, name: str = "weight") -> Layer:
    """Make the present value of the weight a plain parameter again."""
    return _detach(module, name, _WeightNorm, "weight_norm")


def remove_spectral_norm(module: Layer, name: str = "weight") -> Layer:
    """Make the present value of the weight a plain parameter again."""
    return _detach(module, name, _SpectralNorm, "spectral_norm")


class _Rule:
    suffixes: tuple[str, ...]
    """Of the members that stand for the weight, in the order in which the methods take them."""

    def weight(self, *members: Any) -> Value:
        raise NotImplementedError


@dataclass(frozen=True)
class _WeightNorm(_Rule):
    dim: int | None
    suffixes = ("g", "v")

    def length(self, direction: Value) -> Value:
        others = tuple([axis for axis in range(direction.ndim) if axis != self.dim])
        return np.sqrt(np.sum(np.square(direction), others, keepdims=self.dim is not None))

    def weight(self, *members: Any) -> Value:
        length, direction = members
        return direction * (length / self.length(direction))


@dataclass(frozen=True)
class _SpectralNorm(_Rule):
    dim: int
    iterations: int
    eps: float
    suffixes = ("orig", "u", "v")

    def matrix(self, weight: Value) -> Value:
        return np.moveaxis(weight, self.dim, 0).reshape(weight.shape[self.dim], -1)

    def weight(self, *members: Any) -> Value:
        original, u, v = members
        return original / (u @ (self.matrix(original) @ v))

    def refine(self, *members: Any) -> None:
        original, u, v = members
        matrix = self.matrix(without_derivatives(original))
        for _ in range(self.iterations):
            v[...] = normalize(u @ matrix, dim=0, eps=self.eps)
            u[...] = normalize(matrix @ v, dim=0, eps=self.eps)


class _Reparametrized(Module):
    """Mixed into the class of such a layer. No weight is stored, so none is stale or outlives a transform."""

    _plain: type[Module]
    _rules: dict[str, _Rule]
    _was_refined = False

    def __getattr__(self, name: str) -> Any:
        if name == "_rules" or name not in self._rules:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        rule, members = self._rules[name], self._behind(name)
        if isinstance(rule, _SpectralNorm) and self.training and not self._was_refined:
            return members[0]  # As in PyTorch, where programs count on it to initialise `weight` after wrapping.
        return rule.weight(*members)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._rules:
            members = ", ".join(f"{name}_{suffix}" for suffix in self._rules[name].suffixes)
            raise TypeError(f"{type(self).__name__}.{name} is computed from {members}; assign to those.")
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name, rule in self._rules.items():
            if isinstance(rule, _SpectralNorm) and self.training:
                rule.refine(*self._behind(name))
                self._was_refined = True
        return super().__call__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._plain,), vars(self)

    def _behind(self, name: str) -> list[Any]:
        return [getattr(self, f"{name}_{suffix}") for suffix in self._rules[name].suffixes]


@functools.cache
def _mixed(plain: type[Module]) -> type:
    members = {"_plain": plain, "__init__": plain.__init__, "__module__": plain.__module__}
    return type(plain.__name__, (_Reparametrized, plain), members)


def _blank(plain: Any) -> Any:
    return object.__new__(_mixed(plain))


def _parameter(function: str, module: Module, name: str) -> Parameter:
    if not isinstance(weight := vars(module).get(name), Parameter):
        names = [key for key, _ in module.named_parameters(recurse=False)]
        raise ValueError(f"{function} needs a parameter {name!r}, but those of {type(module).__name__} are {names}.")
    return weight


def _like(weight: Any, values: Value) -> Parameter:
    parameter = Parameter(values)
    parameter.requires_grad = weight.requires_grad
    return parameter


def _attach(module: Any, name: str, rule: _Rule) -> Any:
    delattr(module, name)
    module._rules = {**getattr(module, "_rules", {}), name: rule}
    if not isinstance(module, _Reparametrized):
        plain: Any = type(module)
        module.__class__ = _mixed(plain)
    return module


def _detach(module: Any, name: str, kind: type[_Rule], function: str) -> Any:
    if not isinstance(module, _Reparametrized) or not isinstance(module._rules.get(name), kind):
        raise ValueError(f"{type(module).__name__}.{name} has no {function} to remove.")
    members = module._behind(name)
    weight = _like(members[0], module._rules[name].weight(*members).data)
    for suffix in kind.suffixes:
        delattr(module, f"{name}_{suffix}")
    module._rules = {key: rule for key, rule in module._rules.items() if key != name}
    module.register_parameter(name, weight)
    if not module._rules:
        module.__class__ = module._plain  # type: ignore[assignment]
        del module._rules
    return module
