"""The optimizers, with PyTorch's signatures, defaults and names of state."""

from collections.abc import Mapping
from typing import Any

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


class Adam(Optimizer):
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

    @staticmethod
    def buffers(settings: Settings) -> dict[str, float]:
        return {"exp_avg": 0, "exp_avg_sq": 0, **({"max_exp_avg_sq": 0} if settings["amsgrad"] else {})}

    def counts_steps(self, settings: Settings) -> bool:
        return True

    def coefficients(self, group: ParameterGroup, steps: Value) -> Arrays:
        lr, beta1, beta2 = group.numbers["lr"], group.numbers["beta1"], group.numbers["beta2"]
        rate, eps = updates.adam_corrections(lr, group.fixed["eps"], beta1, beta2, steps)
        coefficients = {
            "rate": rate,
            "eps": eps,
            "keep1": beta1,
            "take1": 1 - beta1,
            "keep2": beta2,
            "take2": 1 - beta2,
        }
        if group.fixed["decoupled_weight_decay"] and group.fixed["weight_decay"]:
            coefficients["shrink"] = 1 - lr * group.numbers["weight_decay"]
        return coefficients

    def update(self, value: Value, gradient: Value, state: Arrays, settings: Settings, c: Arrays) -> None:
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        updates.blend(mean, gradient, c["keep1"], c["take1"])
        updates.blend_square(square, gradient, c["keep2"], c["take2"])
        if settings["amsgrad"]:
            square = np.maximum(state["max_exp_avg_sq"], square, out=state["max_exp_avg_sq"])
        if "shrink" in c:
            value *= c["shrink"]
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
