"""The book's optimizers and hooks, on the arithmetic of `bibun.optim`."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.dezero.modes import before_making_state, is_tracing
from bibun.nn.clipping import clip_grad_norm_
from bibun.ops.devices import to_device
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype
from bibun.optim import updates

State = dict[Variable, np.ndarray]


class Optimizer:
    """A subclass overrides `update_one`."""

    def __init__(self) -> None:
        self.target: Any = None
        self.hooks: list[Callable[[list[Any]], Any]] = []

    def setup(self, target: Any) -> Self:
        self.target = target
        return self

    def add_hook(self, f: Callable[[list[Any]], Any]) -> None:
        """`f` gets the list of parameters that have a gradient, before each update."""
        self.hooks.append(f)

    def update(self) -> None:
        if self.target is None:
            raise RuntimeError(f"this {type(self).__name__} has nothing to update; call setup(model) first.")
        params = _with_gradients(self.target.params())
        for hook in self.hooks:
            hook(params)
            params = _with_gradients(params)
        for param in params:
            self.update_one(param)

    def update_one(self, param: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no update_one method; write one that changes param.data.")


class SGD(Optimizer):
    def __init__(self, lr: float = 0.01) -> None:
        super().__init__()
        self.lr = lr

    def update_one(self, param: Any) -> None:
        updates.descend(param.data, param.grad.data, self.lr)


class MomentumSGD(Optimizer):
    def __init__(self, lr: float = 0.01, momentum: float = 0.9) -> None:
        super().__init__()
        self.lr, self.momentum = lr, momentum
        self.vs: State = {}

    def update_one(self, param: Any) -> None:
        velocity, value = _buffer(self.vs, param), param.data
        updates.blend(velocity, param.grad.data, self.momentum, -self.lr)
        value += velocity


class AdaGrad(Optimizer):
    def __init__(self, lr: float = 0.001, eps: float = 1e-8) -> None:
        super().__init__()
        self.lr, self.eps = lr, eps
        self.hs: State = {}

    def update_one(self, param: Any) -> None:
        squares, gradient = _buffer(self.hs, param), param.grad.data
        squares += gradient * gradient
        updates.descend_normalised(param.data, gradient, squares, self.lr, self.eps)


class AdaDelta(Optimizer):
    def __init__(self, rho: float = 0.95, eps: float = 1e-6) -> None:
        super().__init__()
        self.rho, self.eps = rho, eps
        self.msg: State = {}
        self.msdx: State = {}

    def update_one(self, param: Any) -> None:
        squares, changes, value = _buffer(self.msg, param), _buffer(self.msdx, param), param.data
        value -= updates.adadelta_direction(param.grad.data, squares, changes, self.rho, 1 - self.rho, self.eps)


class Adam(Optimizer):
    """As in the book, `eps` is added to the root of the uncorrected second moment."""

    def __init__(self, alpha: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8) -> None:
        super().__init__()
        self.alpha, self.beta1, self.beta2, self.eps = alpha, beta1, beta2, eps
        self.t = np.array(0)  # An array, so that a compiled step can count.
        self.ms: State = {}
        self.vs: State = {}

    @property
    def lr(self) -> Value:
        """The rate of the latest step, with both bias corrections."""
        return updates.adam_corrections(self.alpha, self.eps, self.beta1, self.beta2, self.t)[0]

    def update(self) -> None:
        self.t += 1
        super().update()

    def update_one(self, param: Any) -> None:
        mean, squares, gradient = _buffer(self.ms, param), _buffer(self.vs, param), param.grad.data
        updates.blend(mean, gradient, self.beta1, 1 - self.beta1)
        updates.blend_square(squares, gradient, self.beta2, 1 - self.beta2)
        updates.descend_normalised(param.data, mean, squares, as_dtype(self.lr, mean.dtype), self.eps)


class WeightDecay:
    """A hook that adds `rate` times each parameter to its gradient."""

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def __call__(self, params: list[Any]) -> None:
        for param in params:
            param.grad.data += self.rate * param.data


class ClipGrad:
    """A hook that scales the gradients so that their joint norm is at most `max_norm`."""

    def __init__(self, max_norm: float) -> None:
        self.max_norm = max_norm

    def __call__(self, params: list[Any]) -> None:
        if params:
            clip_grad_norm_(params, self.max_norm)


class FreezeParam:
    """A hook that keeps these layers or parameters as they are."""

    def __init__(self, *layers: Any) -> None:
        self.freeze_params = [p for each in layers for p in ([each] if isinstance(each, Variable) else each.params())]

    def __call__(self, params: list[Any]) -> None:
        for param in self.freeze_params:
            param.grad = None


def _with_gradients(params: Any) -> list[Any]:
    return [param for param in params if param.grad is not None]


def _buffer(state: State, param: Variable) -> np.ndarray:
    # The key is the parameter and not its id, so that a deep copy of the optimizer and its model carries on.
    if param not in state:
        before_making_state("the optimizer's state")
        state[param] = np.zeros_like(param.data)
    if not is_tracing():
        state[param] = to_device(state[param], param.device)
    return state[param]
