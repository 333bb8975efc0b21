"""The table of models."""

from collections.abc import Callable
from typing import Any

Model = Callable[..., Any]
MODELS: dict[int, Model] = {}
"""By the callee's id. Each takes the interpreter, and then the callee's arguments."""


def models(*callees: Any) -> Callable[[Model], Model]:
    def register(model: Model) -> Model:
        MODELS.update(dict.fromkeys(map(id, callees), model))
        return model

    return register
