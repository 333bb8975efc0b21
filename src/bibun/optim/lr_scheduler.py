"""Learning-rate schedules. Those that only count have no Python branch, so their `step` can be compiled too."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.ops.gathering import require
from bibun.ops.primitive import Value
from bibun.optim.groups import checked
from bibun.optim.optimizer import Optimizer
from bibun.optim.schedule import LRScheduler, check_optimizer

__all__ = [
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class StepLR(LRScheduler):
    """Multiply the rate by `gamma` once in every `step_size` steps."""

    _chained = True

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size, self.gamma = _count("step_size", step_size), _positive("gamma", gamma)
        super().__init__(optimizer, last_epoch)
        if last_epoch != -1:
            self._apply()

    def get_lr(self) -> Sequence[Value]:
        epoch = self.last_epoch
        factor = np.where((epoch > 0) & (epoch % self.step_size == 0), self.gamma, 1.0)
        return [rate * factor for rate in self.get_last_lr()]


class MultiStepLR(LRScheduler):
    """Multiply the rate by `gamma` at each of the `milestones`."""

    _chained = True

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones = [_count("each milestone", each, least=0) for each in milestones]
        self.gamma = _positive("gamma", gamma)
        super().__init__(optimizer, last_epoch)
        self._apply()

    def get_lr(self) -> Sequence[Value]:
        factor = math.prod(np.where(self.last_epoch == each, self.gamma, 1.0) for each in self.milestones)
        return [rate * factor for rate in self.get_last_lr()]


class LinearLR(LRScheduler):
    """Multiply the rate by a factor that goes from `start_factor` to `end_factor` in `total_iters` steps."""

    _chained = _saves_rates = True

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                f"start_factor must be in (0, 1] and end_factor in [0, 1], but got {start_factor} and {end_factor}."
            )
        self.start_factor, self.end_factor = start_factor, end_factor
        self.total_iters = _count("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)
        if last_epoch == -1:
            self._apply()

    def get_lr(self) -> Sequence[Value]:
        epoch, start, total = self.last_epoch, self.start_factor, self.total_iters
        moving, rise = (epoch > 0) & (epoch <= total), self.end_factor - start
        before = total * start + np.where(moving, epoch - 1, 0) * rise
        factor = np.where(moving, 1 + rise / before, np.where(epoch == 0, start, 1.0))
        return [rate * factor for rate in self.get_last_lr()]


class ExponentialLR(LRScheduler):
    """Multiply the rate by `gamma` at every step."""

    _chained = True

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = _positive("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> Sequence[Value]:
        return [rate * np.where(self.last_epoch > 0, self.gamma, 1.0) for rate in self.get_last_lr()]


class CosineAnnealingLR(LRScheduler):
    """Lower the rate to `eta_min` along half a cosine of `T_max` steps. After that the cosine goes on."""

    _chained = True

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = _count("T_max", T_max), checked("lr", eta_min)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> Sequence[Value]:
        epoch, floor = self.last_epoch, self.eta_min
        # As a sine of the distance to the trough, the height there is exactly zero.
        distances = (self.T_max - epoch, self.T_max - np.maximum(epoch - 1, 0))
        now, before = (np.square(np.sin(each * (math.pi / 2 / self.T_max))) for each in distances)
        # At the trough the height is zero, so the next one cannot be a multiple of it.
        rising = distances[1] % (2 * self.T_max) == 0
        ratio = now / np.where(rising, 1.0, before)
        return [
            np.where(rising, rate + (base - floor) * now, floor + (rate - floor) * ratio)
            for rate, base in zip(self.get_last_lr(), self.base_lrs, strict=True)
        ]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Lower the rate along half a cosine of `T_0` steps and start again, each time with `T_mult` times as many."""

    _closed_form = True

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_0, self.T_mult, self.eta_min = _count("T_0", T_0), _count("T_mult", T_mult), checked("lr", eta_min)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> Sequence[Value]:
        epoch = self.last_epoch
        if self.T_mult == 1:
            start = epoch - epoch % self.T_0
        else:  # Comparing with every restart in reach is exact, where a logarithm could round across one.
            lengths = self.T_0 * float(self.T_mult) ** np.arange(math.ceil(math.log(2**53, self.T_mult)))
            start = np.sum(np.where(epoch >= np.cumsum(lengths), lengths, 0))
        height = (1 + np.cos(math.pi * (epoch - start) / (self.T_0 + (self.T_mult - 1) * start))) / 2
        return [self.eta_min + (base - self.eta_min) * height for base in self.base_lrs]


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(step)`. There may be one function for each group."""

    _closed_form = True

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable | Sequence[Callable], last_epoch: int = -1) -> None:
        self.lr_lambdas = _for_each_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> Sequence[Value]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class OneCycleLR(LRScheduler):
    """Raise the rate to `max_lr` and then lower it to almost nothing, while momentum does the opposite."""

    _closed_form = True

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self.max_lrs = [checked("lr", rate) for rate in _for_each_group("max_lr", max_lr, optimizer)]
        self.base_momenta = _for_each_group("base_momentum", base_momentum, optimizer)
        self.max_momenta = _for_each_group("max_momentum", max_momentum, optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs its length: give total_steps, or both epochs and steps_per_epoch.")
            total_steps = _count("epochs", epochs) * _count("steps_per_epoch", steps_per_epoch)
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start is a fraction from 0 to 1, but got {pct_start}.")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', but got {anneal_strategy!r}.")
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError(f"{type(optimizer).__name__} has no momentum to cycle; pass cycle_momentum=False.")
        self.total_steps = _count("total_steps", total_steps)
        self.pct_start, self.three_phase = pct_start, three_phase
        self.anneal_strategy, self.cycle_momentum = anneal_strategy, cycle_momentum
        self.div_factor = _positive("div_factor", div_factor)
        self.final_div_factor = _positive("final_div_factor", final_div_factor)
        if last_epoch == -1:
            for group, peak in zip(optimizer.param_groups, self.max_lrs, strict=True):
                group["initial_lr"] = peak / div_factor
        super().__init__(optimizer, last_epoch)

    def step(self) -> None:
        message = f"OneCycleLR has had all of its {self.total_steps} steps; give it a larger total_steps."
        require(self._epoch < self.total_steps, message)
        super().step()

    def get_lr(self) -> Sequence[Value]:
        # The step after the last one is never used, but a straight line would cross zero there.
        return [
            np.maximum(self._between(start, peak, start / self.final_div_factor), 0)
            for start, peak in zip(self.base_lrs, self.max_lrs, strict=True)
        ]

    def _apply(self) -> None:
        super()._apply()
        if self.cycle_momentum:
            for group, low, high in zip(self.optimizer.param_groups, self.base_momenta, self.max_momenta, strict=True):
                momentum = np.minimum(np.maximum(self._between(high, low, high), min(low, high)), max(low, high))
                if "betas" in group:
                    group["betas"] = momentum, group["betas"][1]
                else:
                    group["momentum"] = momentum

    def _between(self, first: float, turning: float, last: float) -> Value:
        """The present value of what goes from `first` to `turning`, back if there are three phases, then to `last`."""
        epoch, turn = self.last_epoch, self.pct_start * self.total_steps - 1
        knots = [(0.0, first), (turn, turning), (2 * turn, first), (self.total_steps - 1, last)]
        if not self.three_phase:
            del knots[2]
        value: Value = None
        for (start, begin), (stop, end) in reversed(list(itertools.pairwise(knots))):
            done = (epoch - start) / (stop - start) if stop != start else 1.0
            if self.anneal_strategy == "cos":
                done = (1 - np.cos(math.pi * done)) / 2
            here = begin * (1 - done) + end * done
            value = here if value is None else np.where(epoch <= stop, here, value)
        return value


class ReduceLROnPlateau(LRScheduler):
    """Multiply the rate by `factor` once a metric has not improved for more than `patience` steps."""

    _chained = True

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise ValueError(
                f"mode is 'min' or 'max' and threshold_mode 'rel' or 'abs', but got {mode!r} and {threshold_mode!r}."
            )
        if not 0 <= factor < 1:
            raise ValueError(f"factor must be at least 0 and below 1, but got {factor}.")
        self.mode, self.factor, self.eps = mode, factor, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.patience, self.cooldown = _count("patience", patience, least=0), _count("cooldown", cooldown, least=0)
        self.min_lrs = [checked("lr", rate) for rate in _for_each_group("min_lr", min_lr, optimizer)]
        self.best, self.num_bad_epochs, self.cooldown_counter = math.inf if mode == "min" else -math.inf, 0, 0
        super().__init__(optimizer)

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Take the latest value of the metric, such as a validation loss. Call it outside compiled code."""
        value, sign = float(metrics.data if isinstance(metrics, Variable) else metrics), -1 if self.mode == "min" else 1
        margin = sign * self.threshold
        if sign * value > sign * (self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        super().step()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0

    def get_lr(self) -> Sequence[Value]:
        rates, factor = self.get_last_lr(), self.factor if self.num_bad_epochs > self.patience else 1
        lowered = [max(rate * factor, floor) for rate, floor in zip(rates, self.min_lrs, strict=True)]
        return [new if old - new > self.eps else old for old, new in zip(rates, lowered, strict=True)]


class SequentialLR(LRScheduler):
    """Follow `schedulers` in turn, as for a warm-up and a decay. At each milestone the next begins from its start."""

    _saves_rates = True

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Iterable[int], last_epoch: int = -1
    ) -> None:
        self._schedulers, self.milestones = list(schedulers), [_count("each milestone", n, 0) for n in milestones]
        if len(self.milestones) != len(self._schedulers) - 1 or self.milestones != sorted(self.milestones):
            raise ValueError(
                f"{len(self._schedulers)} schedules need one milestone fewer, in order, but got {self.milestones}."
            )
        for each in self._schedulers:
            if isinstance(each, OneCycleLR | ReduceLROnPlateau | SequentialLR):
                raise ValueError(f"{type(each).__name__} cannot be part of a SequentialLR; step it by itself.")
            if each.optimizer is not optimizer:
                raise ValueError(f"the {type(each).__name__} in this SequentialLR belongs to another optimizer.")
        super().__init__(optimizer)
        # Making the schedules has changed the rates, so they are found again from the start.
        for _ in range(last_epoch + 1):
            self.step()

    def get_lr(self) -> Sequence[Value]:
        epoch, starts = self.last_epoch, [0, *self.milestones]
        # A chained schedule goes on from the present rates, so those are set back where one begins.
        self._set(_chosen(np.any(epoch == np.array(starts)), self.base_lrs, self.get_last_lr()))
        rates: Sequence[Value] = self.base_lrs
        for schedule, start, stop in zip(self._schedulers, starts, [*self.milestones, 2**62], strict=True):
            schedule._epoch[...] = np.maximum(np.minimum(epoch, stop - 1) - start, 0)
            rates = _chosen(epoch >= start, schedule.get_lr(), rates)
        return rates


def _chosen(condition: Value, these: Sequence[Value], those: Sequence[Value]) -> list[Value]:
    return [np.where(condition, this, that) for this, that in zip(these, those, strict=True)]


def _for_each_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    check_optimizer(optimizer)
    count = len(optimizer.param_groups)
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries for {count} parameter groups; give one, or one for each.")
    return list(value)


def _count(name: str, value: Any, least: int = 1) -> int:
    if not (value >= least and value % 1 == 0):
        raise ValueError(f"{name} must be a whole number of at least {least}, but got {value}.")
    return int(value)


def _positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, but got {value}.")
    return float(value)
