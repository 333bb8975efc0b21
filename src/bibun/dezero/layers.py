"""The book's layers. They draw their weights from NumPy's global generator, most of them at their first call."""

import math
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bibun.autodiff import variable as engine
from bibun.dezero import functions as F
from bibun.dezero import weights
from bibun.dezero.core import Parameter, data_of, move
from bibun.dezero.modes import Config, before_making_state
from bibun.dezero.utils import pair
from bibun.nn.checks import expect_shape
from bibun.nn.module import Module
from bibun.ops import levels
from bibun.ops.devices import device_of, to_device

_SETTINGS = {int, float, bool, str, type, list, tuple, type(None)}


class _OfLastCall:
    """Not a property, so that a subclass may give the name to something of its own."""

    def __init__(self, position: int) -> None:
        self.position = position

    def __get__(self, layer: Any, kind: type) -> Any:
        if layer is None:
            return self
        if layer._last_call is None:
            raise AttributeError(f"this {kind.__name__} has no inputs or outputs; call it first, and not compiled.")
        return layer._last_call[self.position]


def _reference(value: Any) -> Callable[[], Any]:
    return weakref.ref(value) if isinstance(value, engine.Variable | np.ndarray) else lambda: value


class Layer:
    """Holds parameters and other layers as attributes. A subclass overrides `forward` or `__call__`."""

    inputs, outputs = _OfLastCall(0), _OfLastCall(1)
    """Weak references to what the last call took and gave: `layer.outputs[0]()`."""
    _last_call: tuple[Any, ...] | None = None

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if levels.innermost():  # The values of a trace or a transform must not outlive it.
            self._last_call = None
            result = self.forward(*inputs, **options)
        else:
            self._forget()
            result = self.forward(*inputs, **options)
            outputs = result if type(result) is tuple else (result,)
            # The book's graph keeps these variables alive. The engine's does not, so the layer must.
            kept = (inputs, outputs) if Config.enable_backprop else None
            self._last_call = list(map(_reference, inputs)), list(map(_reference, outputs)), kept
        return result[0] if type(result) is tuple and len(result) == 1 else result

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_call": None}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method; write one.")

    def params(self) -> Iterator[Any]:
        """Each parameter once, even if it is shared."""
        found: dict[int, Any] = {}
        self._collect(found, [self])
        return iter(found.values())

    def cleargrads(self) -> None:
        for parameter in self.params():
            parameter.grad = None

    def to_cpu(self) -> None:
        self._move("cpu")

    def to_gpu(self) -> None:
        self._move("cuda")

    def save_weights(self, path: str | os.PathLike[str]) -> None:
        weights.save(path, {key: parameter for key, parameter, _ in self._paths("", ())})

    def load_weights(self, path: str | os.PathLike[str]) -> None:
        """If the file lacks a parameter or has one in another shape, nothing is changed."""
        found = list(self._paths("", ()))
        weights.load(path, {key: each for key, each, _ in found}, {key: pattern for key, _, pattern in found})

    def _forget(self) -> None:
        """Let the last call's graph go, before another is built."""
        if self._last_call is not None:
            self._last_call = None
            for value in vars(self).values():
                if isinstance(value, Layer):
                    value._forget()

    def _move(self, device: str) -> None:
        move(self.params(), device)
        for parameter in self.params():
            if parameter.data is None:
                parameter.destination = device

    def _collect(self, found: dict[int, Any], visited: list["Layer"]) -> None:
        for value in vars(self).values():
            if type(value) in _SETTINGS:
                continue
            if isinstance(value, engine.Parameter):
                found[id(value)] = value
            elif isinstance(value, Layer) and value not in visited:
                visited.append(value)
                value._collect(found, visited)
            elif isinstance(value, Module):
                found.update((id(each), each) for each in value.parameters())

    def _paths(self, prefix: str, above: tuple["Layer", ...]) -> Iterator[tuple[str, Any, weights.Pattern | None]]:
        """Each parameter under each of its paths, with what is known of its shape."""
        for name, value in vars(self).items():
            if isinstance(value, engine.Parameter):
                yield prefix + name, value, self._pattern(name) if value.data is None else value.shape
            elif isinstance(value, Layer) and value not in (*above, self):
                yield from value._paths(f"{prefix}{name}/", (*above, self))
            elif isinstance(value, Module):
                raise TypeError(f"{prefix}{name} is a bibun.nn module, which these files cannot hold; use bb.save.")

    def _pattern(self, name: str) -> weights.Pattern | None:
        """What is known of the shape of a parameter that has no data yet."""
        return None


class _Weighted(Layer):
    """A weight `W`, one of whose lengths may wait for the first input, and a bias `b`."""

    def __init__(self, outputs: int, nobias: bool, dtype: Any) -> None:
        self.dtype = dtype
        self.W = Parameter(None, name="W")
        self.b = None if nobias else Parameter(np.zeros(outputs, dtype), name="b")

    def _shape(self, inputs: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def _pattern(self, name: str) -> weights.Pattern | None:
        return self._shape(None) if name == "W" else None

    def _draw(self, inputs: int, x: Any = None) -> None:
        before_making_state(f"the weight of {type(self).__name__}")
        shape = self._shape(inputs)
        drawn = np.random.randn(*shape).astype(self.dtype) * math.sqrt(1 / (inputs * math.prod(shape[2:])))
        _fill(self.W, drawn, x)


class Linear(_Weighted):
    """`x @ W + b`, with `W` of shape (in, out)."""

    def __init__(self, out_size: int, nobias: bool = False, dtype: Any = np.float32, in_size: int | None = None):
        super().__init__(out_size, nobias, dtype)
        self.in_size, self.out_size = in_size, out_size
        if in_size is not None:
            self._draw(in_size)

    def _shape(self, inputs: Any) -> tuple[Any, ...]:
        return inputs, self.out_size

    def forward(self, x: Any) -> Any:
        if self.W.data is None:
            self._draw(in_size := expect_shape("Linear", "input", x, (..., "features")).shape[-1], x)
            self.in_size = in_size
        return F.linear(x, self.W, self.b)


class _Convolution(_Weighted):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad: Any = 0,
        nobias: bool = False,
        dtype: Any = np.float32,
        in_channels: int | None = None,
    ) -> None:
        super().__init__(out_channels, nobias, dtype)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.pad = kernel_size, stride, pad
        if in_channels is not None:
            self._draw(in_channels)

    def _weight_for(self, x: Any) -> Parameter:
        if self.W.data is None:
            x = expect_shape(type(self).__name__, "input", x, ("batch", "channels", "height", "width"))
            self._draw(x.shape[1], x)
            self.in_channels = x.shape[1]
        return self.W


class Conv2d(_Convolution):
    def _shape(self, inputs: Any) -> tuple[Any, ...]:
        return self.out_channels, inputs, *pair(self.kernel_size)

    def forward(self, x: Any) -> Any:
        return F.conv2d(x, self._weight_for(x), self.b, self.stride, self.pad)


class Deconv2d(_Convolution):
    def _shape(self, inputs: Any) -> tuple[Any, ...]:
        return inputs, self.out_channels, *pair(self.kernel_size)

    def forward(self, x: Any) -> Any:
        return F.deconv2d(x, self._weight_for(x), self.b, self.stride, self.pad)


class RNN(Layer):
    """One time step a call. The state is `h`."""

    def __init__(self, hidden_size: int, in_size: int | None = None) -> None:
        self.x2h = Linear(hidden_size, in_size=in_size)
        self.h2h = Linear(hidden_size, nobias=True)
        self.reset_state()

    def reset_state(self) -> None:
        self.h: Any = None

    def forward(self, x: Any) -> Any:
        self.h = F.tanh(_drive(self.x2h, x, self.h2h, self.h))
        return self.h


class LSTM(Layer):
    """One time step a call. The state is `h` and `c`."""

    def __init__(self, hidden_size: int, in_size: int | None = None) -> None:
        self.x2f, self.x2i, self.x2o, self.x2u = (Linear(hidden_size, in_size=in_size) for _ in range(4))
        self.h2f, self.h2i, self.h2o, self.h2u = (Linear(hidden_size, True, in_size=hidden_size) for _ in range(4))
        self.reset_state()

    def reset_state(self) -> None:
        self.h: Any = None
        self.c: Any = None

    def forward(self, x: Any) -> Any:
        forget = F.sigmoid(_drive(self.x2f, x, self.h2f, self.h))
        admit = F.sigmoid(_drive(self.x2i, x, self.h2i, self.h))
        emit = F.sigmoid(_drive(self.x2o, x, self.h2o, self.h))
        news = admit * F.tanh(_drive(self.x2u, x, self.h2u, self.h))
        self.c = news if self.c is None else forget * self.c + news
        self.h = emit * F.tanh(self.c)
        return self.h


def _fill(parameter: Parameter, array: np.ndarray, x: Any) -> None:
    """Give a parameter its first data, on the card if its layer was sent there or the input is there."""
    parameter.data = to_device(array, "cuda" if device_of(data_of(x)) == "cuda" else parameter.destination)


def _drive(from_input: Layer, x: Any, from_state: Layer, h: Any) -> Any:
    return from_input(x) if h is None else from_input(x) + from_state(h)


class EmbedID(Layer):
    """A table with a row of `out_size` numbers for each of `in_size` integers."""

    def __init__(self, in_size: int, out_size: int) -> None:
        self.W = Parameter(np.random.randn(in_size, out_size), name="W")

    def forward(self, x: Any) -> Any:
        return F.embed_id(x, self.W)


class BatchNorm(Layer):
    """The running statistics are parameters so that they are saved. They get no gradient."""

    def __init__(self) -> None:
        self.avg_mean, self.avg_var = Parameter(None, name="avg_mean"), Parameter(None, name="avg_var")
        self.gamma, self.beta = Parameter(None, name="gamma"), Parameter(None, name="beta")

    def _pattern(self, name: str) -> weights.Pattern:
        return (None,)

    def forward(self, x: Any) -> Any:
        for parameter, start in ((self.avg_mean, 0), (self.avg_var, 1), (self.gamma, 1), (self.beta, 0)):
            if parameter.data is None:
                before_making_state("the state of BatchNorm")
                dtype = x.dtype if x.dtype.kind == "f" else np.float64
                _fill(parameter, np.full(x.shape[1], start, dtype), x)
        return F.batch_norm(x, self.gamma, self.beta, self.avg_mean.data, self.avg_var.data)
