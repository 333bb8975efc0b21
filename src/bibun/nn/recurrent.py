"""Recurrent layers and their cells. A layer projects all of its inputs at once, then scans the cell's step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bibun.control.scan import SHORTEST_SUM
from bibun.eager.fused import LARGE, fused
from bibun.nn import init
from bibun.nn.checks import expect_choice, expect_count, expect_fraction, expect_shape, on_input
from bibun.nn.dense import linear, new_parameter
from bibun.nn.dropping import dropout
from bibun.nn.module import Module
from bibun.ops.elementwise import relu, sigmoid, tanh
from bibun.ops.primitive import Shape, Value
from bibun.ops.shaping import as_dtype
from bibun.ops.windows import Region, window
from bibun.transforms.control import scan

State = tuple[Value, ...]
"""The hidden state and, for an LSTM, the cell state."""


class _Weights(NamedTuple):
    """One layer's parameters for one direction, under PyTorch's names and in its order."""

    weight_ih: Any
    weight_hh: Any
    bias_ih: Any
    bias_hh: Any
    weight_hr: Any


def _gates(x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [window(x, region=Region.along(x.shape, x.ndim - 1, gate * size, size)) for gate in range(count)]


def _tanh_step(projected: Value, state: State, weights: _Weights) -> State:
    return (tanh(linear(state[0], weights.weight_hh) + projected),)


def _relu_step(projected: Value, state: State, weights: _Weights) -> State:
    return (relu(linear(state[0], weights.weight_hh) + projected),)


def _lstm_step(projected: Value, state: State, weights: _Weights) -> State:
    hidden, cell = state
    admit, forget, candidate, emit = _gates(linear(hidden, weights.weight_hh) + projected, 4)
    cell = sigmoid(forget) * cell + sigmoid(admit) * tanh(candidate)
    hidden = sigmoid(emit) * tanh(cell)
    return hidden if weights.weight_hr is None else linear(hidden, weights.weight_hr), cell


def _gru_step(projected: Value, state: State, weights: _Weights) -> State:
    from_input, from_state = _gates(projected, 3), _gates(linear(state[0], weights.weight_hh, weights.bias_hh), 3)
    reset, update = sigmoid(from_input[0] + from_state[0]), sigmoid(from_input[1] + from_state[1])
    candidate = tanh(from_input[2] + reset * from_state[2])
    return (candidate + update * (state[0] - candidate),)


class _Kind(NamedTuple):
    step: Callable[[Value, State, _Weights], State]
    gates: int


_KINDS = {
    "tanh": _Kind(_tanh_step, 1),
    "relu": _Kind(_relu_step, 1),
    "lstm": _Kind(_lstm_step, 4),
    "gru": _Kind(_gru_step, 3),
}


def _project(mode: str, x: Value, weights: _Weights) -> Value:
    # A GRU's reset gate scales the state's bias. In the others, the two biases simply add.
    merged = mode != "gru" and weights.bias_hh is not None
    return linear(x, weights.weight_ih, weights.bias_ih + weights.bias_hh if merged else weights.bias_ih)


@fused(LARGE / 64)
def _unrolled(mode: str, reverse: bool, x: Value, *arrays: Value) -> tuple[Value, ...]:
    """Given the weights and the first state: the last state, then the output at each step."""
    weights, start = _Weights(*arrays[: len(_Weights._fields)]), arrays[len(_Weights._fields) :]

    # One product for all steps is quicker than many, unless the input is so narrow that storing it costs more.
    is_wide = x.shape[-1] >= SHORTEST_SUM

    def advance(state: State, row: Value) -> tuple[State, Value]:
        state = _KINDS[mode].step(row if is_wide else _project(mode, row, weights), state, weights)
        return state, state[0]

    end, output = scan(advance, start, _project(mode, x, weights) if is_wide else x, reverse=reverse)
    return *end, output


class _Recurrence(Module):
    """What layers and cells share."""

    mode: str

    def __init__(self, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0) -> None:
        super().__init__()
        layer = type(self).__name__
        self.input_size = expect_count(layer, "input_size", input_size)
        self.hidden_size = expect_count(layer, "hidden_size", hidden_size)
        self.bias, self.proj_size = bias, expect_count(layer, "proj_size", proj_size, 0)
        if proj_size and (self.mode != "lstm" or proj_size >= hidden_size):
            raise ValueError(f"proj_size is for an LSTM, and less than its hidden_size, but {layer} got {proj_size}.")

    def reset_parameters(self) -> None:
        init.fan_uniform_(self.hidden_size, *self.parameters(recurse=False))

    def _add_weights(self, suffix: str, inputs: int, dtype: Any) -> None:
        rows = _KINDS[self.mode].gates * self.hidden_size
        shapes = [(rows, inputs), (rows, self.proj_size or self.hidden_size), (rows,), (rows,)]
        present = [True, True, self.bias, self.bias, self.proj_size > 0]
        for name, shape, wanted in zip(
            _Weights._fields, [*shapes, (self.proj_size, self.hidden_size)], present, strict=True
        ):
            setattr(self, name + suffix, new_parameter(shape, dtype, wanted))

    def _weights(self, suffix: str) -> _Weights:
        return _Weights(*[getattr(self, name + suffix) for name in _Weights._fields])

    def _start(self, hx: Any, leading: Shape, x: Value, weights: _Weights) -> State:
        """The first state, in the dtype that all later ones will have."""
        layer = on_input(type(self).__name__, x)
        shapes = {"a hidden state": (*leading, self.proj_size or self.hidden_size)}
        if self.mode == "lstm":
            shapes["a cell state"] = (*leading, self.hidden_size)
            if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
                raise TypeError(f"{layer} expects its state as a pair (h, c), but got a {type(hx).__name__}.")
        dtype = np.result_type(x.dtype, weights.weight_hh.dtype)
        if hx is None:
            return tuple(np.zeros(shape, dtype) for shape in shapes.values())
        given = zip(shapes.items(), hx if self.mode == "lstm" else [hx], strict=True)
        parts = [expect_shape(layer, what, part, shape) for (what, shape), part in given]
        dtype = np.result_type(dtype, *(part.dtype for part in parts))
        return tuple(as_dtype(part, dtype) for part in parts)


class _Cell(_Recurrence):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = None) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, dtype)
        self.reset_parameters()

    def forward(self, input: Any, hx: Any = None) -> Any:
        x = expect_shape(type(self).__name__, "input", input, ("batch", self.input_size), (self.input_size,))
        weights = self._weights("")
        state = _KINDS[self.mode].step(
            _project(self.mode, x, weights), self._start(hx, x.shape[:-1], x, weights), weights
        )
        return state if self.mode == "lstm" else state[0]


class _Layer(_Recurrence):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, proj_size)
        self.num_layers = expect_count(type(self).__name__, "num_layers", num_layers)
        self.dropout = expect_fraction(type(self).__name__, "dropout", dropout)
        self.batch_first, self.bidirectional = batch_first, bidirectional
        for depth in range(num_layers):
            for suffix in self._suffixes(depth):
                inputs = (proj_size or hidden_size) * (1 + bidirectional) if depth else input_size
                self._add_weights(suffix, inputs, dtype)
        self.reset_parameters()

    def forward(self, input: Any, hx: Any = None) -> tuple[Value, Any]:
        """The last layer's output at each step, and the final state of each layer and direction."""
        layer = type(self).__name__
        order = ("batch", "steps") if self.batch_first else ("steps", "batch")
        given = expect_shape(layer, "input", input, (*order, self.input_size), ("steps", self.input_size))
        swap = self.batch_first and given.ndim == 3
        x = given.transpose(1, 0, 2) if swap else given
        if not len(x):
            raise ValueError(f"{layer} expects at least one step, but got input of shape {given.shape}.")
        stacked = (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1])
        starts = self._start(hx, stacked, given, self._weights("_l0"))
        ends: list[State] = []
        for depth in range(self.num_layers):
            x = dropout(x, self.dropout, self.training and depth > 0)
            outputs = []
            for suffix in self._suffixes(depth):
                end, output = self._run(x, tuple(part[len(ends)] for part in starts), suffix)
                ends.append(end)
                outputs.append(output)
            x = np.concatenate(outputs, -1) if self.bidirectional else outputs[0]
        state = tuple(np.stack(parts) for parts in zip(*ends, strict=True))
        return x.transpose(1, 0, 2) if swap else x, state if self.mode == "lstm" else state[0]

    def flatten_parameters(self) -> None:
        """Nothing needs doing: in PyTorch this only rearranges memory for cuDNN."""

    def _suffixes(self, depth: int) -> list[str]:
        return [f"_l{depth}", f"_l{depth}_reverse"][: 1 + self.bidirectional]

    def _run(self, x: Value, start: State, suffix: str) -> tuple[State, Value]:
        *end, output = _unrolled(self.mode, suffix.endswith("reverse"), x, *self._weights(suffix), *start)
        return tuple(end), output


class RNN(_Layer):
    """An Elman network: `h = tanh(x @ w_ih.T + b_ih + h @ w_hh.T + b_hh)`, or the same with a ReLU."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        self.mode = self.nonlinearity = expect_choice("RNN", "a nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype)


class LSTM(_Layer):
    """Long short-term memory. It returns `output, (h, c)`."""

    mode = "lstm"


class GRU(_Layer):
    """Gated recurrent units. It returns `output, h`."""

    mode = "gru"


class RNNCell(_Cell):
    """One step of an `RNN`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh", *, dtype: Any = None
    ) -> None:
        self.mode = self.nonlinearity = expect_choice("RNNCell", "a nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, bias, dtype=dtype)


class LSTMCell(_Cell):
    """One step of an `LSTM`. It returns `(h, c)`."""

    mode = "lstm"


class GRUCell(_Cell):
    """One step of a `GRU`."""

    mode = "gru"
