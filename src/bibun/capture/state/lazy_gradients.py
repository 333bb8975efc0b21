"""What `compile` puts in a Variable's `_grad` in place of a gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bibun.autodiff.variable import LazyGradient
from bibun.ops.primitive import Shape


@dataclass(frozen=True, eq=False)
class Unread(LazyGradient):
    """Stands there while a step is traced, to learn whether the step reads its earlier gradient."""

    read: Callable[[], Any]

    def resolve(self) -> Any:
        return self.read()


@dataclass(frozen=True, eq=False)
class Deferred(LazyGradient):
    """A gradient that a compiled step has left to be computed if it is read."""

    compute: Callable[[], np.ndarray]
    shape: Shape

    def resolve(self) -> np.ndarray:
        return self.compute()
