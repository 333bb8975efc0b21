"""The optimizers, with PyTorch's signatures, defaults and names of state."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from bibun.ops.primitive import Value
from bibun.optim import updates
from bibun.optim.groups import ParameterGroup
from bibun.optim.optimizer import Optimizer, Parameters

Settings = Mapping[str, Any]
Arrays = dict[str, Value]


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(f"nesterov needs momentum > 0 and dampening = 0, but got {momentum} and {dampening}.")
        shared = {"lr": lr, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, {**shared, "momentum": momentum, "dampening": dampening, "nesterov": nesterov})

    @staticmethod
    def buffers(settings: Settings) -> dict[str, float]:
        return {"momentum_buffer": 0} if settings["momentum"] else {}

    def counts_steps(self, settings: Settings) -> bool:
        return bool(settings["momentum"] and settings["dampening"])

    def coefficients(self, group: ParameterGroup, steps: Value) -> Arrays:
        coefficients = {"lr": group.numbers["lr"]}
        if group.fixed["momentum"]:
            coefficients["momentum"] = group.numbers["momentum"]
        if self.counts_steps(group.fixed):
            # The first gradient enters undamped.
            coefficients["take"] = 1 - group.fixed["dampening"] * np.minimum(steps - 1, 1)
        return coefficients

    def update(self, value: Value, gradient: Value, state: Arrays, settings: Settings, c: Arrays) -> None:
        if settings["momentum"]:
            velocity = state["momentum_buffer"]
            updates.accumulate(velocity, c["momentum"], gradient * c["take"] if "take" in c else gradient)
            gradient = gradient + velocity * c["momentum"] if settings["nesterov"] else velocity
        updates.descend(value, gradient, c["lr"])


class _Moments(Optimizer):
    """Keeps running averages of the gradient and of its square."""

    @staticmethod
    def buffers(settings: Settings) -> dict[str, float]:
        return {"exp_avg": 0, "exp_avg_sq": 0, **({"max_exp_avg_sq": 0} if settings.get("amsgrad") else {})}

    def counts_steps(self, settings: Settings) -> bool:
        return True

    def _averaging(self, group: ParameterGroup) -> Arrays:
        lr, beta1, beta2 = group.numbers["lr"], group.numbers["beta1"], group.numbers["beta2"]
        coefficients = {"keep1": beta1, "take1": 1 - beta1, "keep2": beta2, "take2": 1 - beta2}
        if group.fixed["decoupled_weight_decay"] and group.fixed["weight_decay"]:
            coefficients["shrink"] = 1 - lr * group.numbers["weight_decay"]
        return coefficients

    def _average(self, value: Value, gradient: Value, state: Arrays, c: Arrays) -> tuple[Value, Value]:
        """Update both averages and return them, and apply any decoupled weight decay."""
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        updates.blend(mean, gradient, c["keep1"], c["take1"])
        updates.blend_square(square, gradient, c["keep2"], c["take2"])
        if "shrink" in c:
            value *= c["shrink"]
        return mean, square


class Adam(_Moments):
    """Steps scaled by running averages of the gradient and of its square."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        shared = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        own = {"betas": betas, "amsgrad": amsgrad, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {**shared, **own})

    def coefficients(self, group: ParameterGroup, steps: Value) -> Arrays:
        lr, beta1, beta2 = group.numbers["lr"], group.numbers["beta1"], group.numbers["beta2"]
        rate, eps = updates.adam_corrections(lr, group.fixed["eps"], beta1, beta2, steps)
        return {"rate": rate, "eps": eps, **self._averaging(group)}

    def update(self, value: Value, gradient: Value, state: Arrays, settings: Settings, c: Arrays) -> None:
        mean, square = self._average(value, gradient, state, c)
        if settings["amsgrad"]:
            square = np.maximum(state["max_exp_avg_sq"], square, out=state["max_exp_avg_sq"])
        updates.descend_normalised(value, mean, square, c["rate"], c["eps"])


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly, without passing through the averages."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """It stays an AdamW even if the state is an Adam's."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class NAdam(_Moments):
    """Adam with Nesterov's momentum, which rises from half of the first beta."""

    scalars: ClassVar[dict[str, float]] = {"mu_product": 1.0}

    def __init__(
        self,
        params: Parameters,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        shared = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        own = {"betas": betas, "momentum_decay": momentum_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {**shared, **own})

    def coefficients(self, group: ParameterGroup, steps: Value) -> Arrays:
        lr, beta1, beta2 = group.numbers["lr"], group.numbers["beta1"], group.numbers["beta2"]
        now, coming = (beta1 * (1 - 0.5 * 0.96 ** (n * group.fixed["momentum_decay"])) for n in (steps, steps + 1))
        product, root = group.scalars["mu_product"] * now, np.sqrt(1 - beta2**steps)
        shares = {"of_gradient": (1 - now) / (1 - product), "of_mean": coming / (1 - product * coming)}
        scales = {"rate": lr * root, "eps": group.fixed["eps"] * root}
        return {"mu_product": product, **shares, **scales, **self._averaging(group)}

    def update(self, value: Value, gradient: Value, state: Arrays, settings: Settings, c: Arrays) -> None:
        mean, square = self._average(value, gradient, state, c)
        direction = gradient * c["of_gradient"] + mean * c["of_mean"]
        updates.descend_normalised(value, direction, square, c["rate"], c["eps"])


class RAdam(_Moments):
    """Adam with a built-in warm-up: it uses momentum alone until the average square can be trusted."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        shared = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, {**shared, "betas": betas, "decoupled_weight_decay": decoupled_weight_decay})

    def coefficients(self, group: ParameterGroup, steps: Value) -> Arrays:
        lr, beta1, beta2 = group.numbers["lr"], group.numbers["beta1"], group.numbers["beta2"]
        # The length of the plain moving average that the running one resembles: in the limit, and now.
        correction, limit = 1 - beta2**steps, 2 / (1 - beta2) - 1
        length = limit - 2 * steps * beta2**steps / correction
        trusted = length > 5
        length, limit = np.maximum(length, 5), np.maximum(limit, 5)
        variance = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        rate = lr / (1 - beta1**steps) * np.where(trusted, np.sqrt(variance * correction), 1.0)
        # Until then the divisor is sqrt(0) + 1.
        divisor = {"trust": np.where(trusted, 1.0, 0.0), "eps": np.where(trusted, group.fixed["eps"], 1.0)}
        return {"rate": rate, **divisor, **self._averaging(group)}

    def update(self, value: Value, gradient: Value, state: Arrays, settings: Settings, c: Arrays) -> None:
        mean, square = self._average(value, gradient, state, c)
        updates.descend_normalised(value, mean, square * c["trust"], c["rate"], c["eps"])


class RMSprop(Optimizer):
    """Steps divided by the gradient's running root mean square."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        shared = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, {**shared, "alpha": alpha, "momentum": momentum, "centered": centered})

    @staticmethod
    def buffers(settings: Settings) -> dict[str, float]:
        wanted = {"square_avg": True, "momentum_buffer": settings["momentum"], "grad_avg": settings["centered"]}
        return {name: 0 for name, needed in wanted.items() if needed}

    def counts_steps(self, settings: Settings) -> bool:
        return True

    def coefficients(self, group: ParameterGroup, steps: Value) -> Arrays:
        alpha, numbers = group.fixed["alpha"], group.numbers
        averaging = {"keep": alpha, "take": 1 - alpha, "eps": group.fixed["eps"]}
        return {"lr": numbers["lr"], "momentum": numbers["momentum"], **averaging}

    def update(self, value: Value, gradient: Value, state: Arrays, settings: Settings, c: Arrays) -> None:
        square = state["square_avg"]
        updates.blend_square(square, gradient, c["keep"], c["take"])
        if settings["centered"]:
            updates.blend(state["grad_avg"], gradient, c["keep"], c["take"])
            # Under a steady gradient, rounding can take this difference below zero.
            square = np.maximum(square - np.square(state["grad_avg"]), 0)
        if settings["momentum"]:
            velocity = state["momentum_buffer"]
            updates.accumulate(velocity, c["momentum"], updates.normalised(gradient, square, c["eps"]))
            updates.descend(value, velocity, c["lr"])
        else:
            updates.descend_normalised(value, gradient, square, c["lr"], c["eps"])


class Adagrad(Optimizer):
    """Steps divided by the root of the sum of all squared gradients so far."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        shared = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        own = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, {**shared, **own})

    @staticmethod
    def buffers(settings: Settings) -> dict[str, float]:
        return {"sum": settings["initial_accumulator_value"]}

    def counts_steps(self, settings: Settings) -> bool:
        return True

    def coefficients(self, group: ParameterGroup, steps: Value) -> Arrays:
        return {"rate": group.numbers["lr"] / (1 + (steps - 1) * group.fixed["lr_decay"]), "eps": group.fixed["eps"]}

    def update(self, value: Value, gradient: Value, state: Arrays, settings: Settings, c: Arrays) -> None:
        total = state["sum"]
        total += np.square(gradient)
        updates.descend_normalised(value, gradient, total, c["rate"], c["eps"])


class Adadelta(Optimizer):
    """Steps scaled by the ratio of the running sizes of earlier steps and of gradients."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize})

    @staticmethod
    def buffers(settings: Settings) -> dict[str, float]:
        return {"square_avg": 0, "acc_delta": 0}

    def counts_steps(self, settings: Settings) -> bool:
        return True

    def coefficients(self, group: ParameterGroup, steps: Value) -> Arrays:
        rho = group.fixed["rho"]
        return {"lr": group.numbers["lr"], "keep": rho, "take": 1 - rho, "eps": group.fixed["eps"]}

    def update(self, value: Value, gradient: Value, state: Arrays, settings: Settings, c: Arrays) -> None:
        averages = state["square_avg"], state["acc_delta"]
        direction = updates.adadelta_direction(gradient, *averages, c["keep"], c["take"], c["eps"])
        updates.descend(value, direction, c["lr"])
