"""One module a framework, each imported only by the process that times it.

A module has `to_array` and `to_numpy`, and `step`, `loop`, `layer` and `example` where the framework takes part. Those
return a function whose results are ready when it returns.
"""

import importlib
from types import ModuleType
from typing import NamedTuple


class Contender(NamedTuple):
    framework: str
    compiled: bool = True
    bare: bool = False
    """The model is written over bare parameters, not with layers."""
    variant: int = 0
    """A peer may have two ordinary forms, either of which can be the faster. The rounds alternate between them."""

    def load(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.on_{self.framework}")


CONTENDERS = {
    "bibun": Contender("bibun"),
    "bibun-bare": Contender("bibun", bare=True),
    "bibun-eager": Contender("bibun", compiled=False),
    "bibun-bare-eager": Contender("bibun", compiled=False, bare=True),
    "torch": Contender("torch", compiled=False),
    "torch-compile": Contender("torch"),
    "jax": Contender("jax"),
    "numpy": Contender("numpy"),
    "steps-alone": Contender("bibun"),
}


def training_step(model, optimizer, criterion):
    """It reads the same in bibun and in PyTorch."""

    def step(x, y):
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step
