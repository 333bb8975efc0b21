"""Muon, which descends along the orthogonalized momentum of each weight matrix."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bibun.ops.primitive import Value
from bibun.optim import updates
from bibun.optim.groups import ParameterGroup
from bibun.optim.methods import Arrays, Settings
from bibun.optim.optimizer import Optimizer, Parameters

_ADJUSTMENTS = (None, "original", "match_rms_adamw")


class Muon(Optimizer):
    """For the matrices of hidden layers. Give biases, embeddings and the last layer to another optimizer."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        shared = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov, "eps": eps}
        own = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, {**shared, **own})

    def check_group(self, settings: Mapping[str, Any]) -> None:
        if settings["adjust_lr_fn"] not in _ADJUSTMENTS:
            raise ValueError(f"adjust_lr_fn must be one of {_ADJUSTMENTS}, but got {settings['adjust_lr_fn']!r}.")
        if len(settings["ns_coefficients"]) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, but got {settings['ns_coefficients']}.")
        for each in settings["params"]:
            if each.ndim != 2 or each.dtype.kind != "f":
                raise ValueError(
                    f"Muon updates real matrices, but got a {each.dtype} parameter of shape {each.shape}; "
                    "give that to another optimizer, such as AdamW."
                )

    @staticmethod
    def buffers(settings: Settings) -> dict[str, float]:
        return {"momentum_buffer": 0}

    def decouples_decay(self, settings: Settings) -> bool:
        return True

    def coefficients(self, group: ParameterGroup, steps: Value) -> Arrays:
        lr, momentum = group.numbers["lr"], group.numbers["momentum"]
        return {"lr": lr, "keep": momentum, "take": 1 - momentum, "shrink": 1 - lr * group.numbers["weight_decay"]}

    def update(self, value: Value, gradient: Value, state: Arrays, settings: Settings, c: Arrays) -> None:
        velocity = state["momentum_buffer"]
        updates.blend(velocity, gradient, c["keep"], c["take"])
        direction = gradient * c["take"] + velocity * c["keep"] if settings["nesterov"] else velocity
        direction = _orthogonalized(direction, settings["ns_coefficients"], settings["ns_steps"], settings["eps"])
        rows, columns = value.shape
        like_adamw = settings["adjust_lr_fn"] == "match_rms_adamw"
        scale = 0.2 * math.sqrt(max(rows, columns)) if like_adamw else math.sqrt(max(1, rows / columns))
        value *= c["shrink"]
        updates.descend(value, direction, c["lr"] * scale)


def _orthogonalized(matrix: Value, coefficients: Sequence[float], steps: int, eps: float) -> Value:
    """Newton and Schulz's iteration, which brings every singular value near to 1."""
    a, b, c = coefficients
    is_tall = matrix.shape[0] > matrix.shape[1]  # The Gram matrix of the shorter side is the cheaper.
    x = (matrix.T if is_tall else matrix) / np.maximum(np.linalg.norm(matrix), eps)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x.T if is_tall else x
