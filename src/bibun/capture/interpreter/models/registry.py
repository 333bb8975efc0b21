"""The table of models."""

from collections.abc import Callable
from typing import Any

Model = Callable[..., Any]


class Models(dict[int, Model]):
    """By the callee's id. Each takes the interpreter, and then the callee's arguments."""

    def __call__(self, *callees: Any) -> Callable[[Model], Model]:
        def register(model: Model) -> Model:
            self.update(dict.fromkeys(map(id, callees), model))
            return model

        return register


models = Models()
