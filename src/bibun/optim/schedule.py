"""What all learning-rate schedules share: the step count, and saving and loading."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bibun.ops.primitive import Value
from bibun.optim.optimizer import Optimizer


class LRScheduler:
    """The base of all schedules. A subclass overrides `get_lr`, which gives each group's rate at `last_epoch`."""

    _chained = False
    """Each rate follows from the one before, so that two schedules on one optimizer multiply, as in PyTorch."""
    _closed_form = False
    """Each rate follows from the step count alone. A user's subclass may be of either kind."""
    _saves_rates = False
    """Its constructor changes the rates of an optimizer that was loaded before it, and they cannot be recomputed."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        check_optimizer(optimizer)
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise ValueError("last_epoch resumes a schedule, so load the optimizer's saved state first.")
            group.setdefault("initial_lr", group["lr"])
        self.optimizer = optimizer
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self._epoch = np.array(last_epoch + 1, np.int64)
        if not self._chained:
            self._apply()

    @property
    def last_epoch(self) -> Any:
        """How many times `step` has been called."""
        return self._epoch.item()

    def step(self) -> None:
        """Move on by one. Call it after the optimizer's step."""
        if len(self.optimizer.param_groups) != len(self.base_lrs):
            raise ValueError("the optimizer has gained a parameter group since this schedule was made; make a new one.")
        self._epoch += 1
        self._apply()

    def get_lr(self) -> Sequence[Value]:
        raise NotImplementedError(f"{type(self).__name__} needs a get_lr method, which returns each group's rate.")

    def get_last_lr(self) -> list[Any]:
        """Each group's present rate."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The position and the settings. The present rates are part of the optimizer's state."""
        left_out = ("optimizer", "_epoch", "lr_lambdas", "_schedulers")
        state = {"last_epoch": self.last_epoch} | {key: item for key, item in vars(self).items() if key not in left_out}
        return state | ({"rates": self.get_last_lr()} if self._saves_rates else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state. If any of it does not fit, list all that does not, and change nothing."""
        own = self.state_dict()
        problems = [f"missing: {name}" for name in own if name not in state_dict]
        for name, value in state_dict.items():
            if name not in own:
                problems.append(f"extra: {name}")
            elif np.shape(value) != np.shape(own[name]):
                problems.append(f"misshapen: {name} is {np.shape(value)}, expected {np.shape(own[name])}")
            elif _is_numeric(value) != _is_numeric(own[name]):
                problems.append(f"invalid: {name} is {value!r}, expected something like {own[name]!r}")
        if problems:
            raise ValueError(f"the state does not fit this {type(self).__name__}:\n  " + "\n  ".join(problems))
        self._epoch[...] = state_dict["last_epoch"]
        vars(self).update({name: value for name, value in state_dict.items() if name != "last_epoch"})
        if self._saves_rates:
            self._set(vars(self).pop("rates"))
        elif self._closed_form:  # Its constructor has set the rates back to the start.
            self._apply()

    def _apply(self) -> None:
        self._set(self.get_lr())

    def _set(self, rates: Sequence[Value]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate


def _is_numeric(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "bfiu"


def check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"a schedule's first argument is the optimizer, but got a {type(optimizer).__name__}.")
