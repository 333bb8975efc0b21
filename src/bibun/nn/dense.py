"""Fully connected layers, lookup tables, and the layers that only rearrange."""

import math
import string
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from bibun.autodiff.variable import Parameter
from bibun.eager.fused import LARGE, fused
from bibun.nn import init
from bibun.nn.checks import expect_count, expect_shape, float_dtype, integers, on_input
from bibun.nn.module import Module
from bibun.ops.contraction import contract
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.gathering import INDEX, check_index, gather
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Shape, Value
from bibun.ops.shaping import as_dtype


def new_parameter(shape: Shape, dtype: Any, present: bool = True) -> Any:
    """A parameter of zeros for a layer to initialise, or None where the layer goes without it."""
    return Parameter(np.zeros(shape, float_dtype(dtype))) if present else None


@fused(LARGE / 2)
def linear(input: Any, weight: Any, bias: Any = None) -> Value:
    """`input @ weight.T + bias`, for a weight of shape (out, in)."""
    weight = expect_shape("Linear", "a weight", weight, ("out_features", "in_features"))
    x = expect_shape("Linear", "input", input, (..., weight.shape[1]))
    leading = string.ascii_uppercase[: x.ndim - 1]
    y = contract(x, weight, labels=(leading + "i", "oi", leading + "o"))
    return y if bias is None else y + expect_shape("Linear", "a bias", bias, weight.shape[:1])


@fused(LARGE / 2)
def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Value:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output `k`."""
    weight = expect_shape("Bilinear", "a weight", weight, ("out_features", "in1_features", "in2_features"))
    first = expect_shape("Bilinear", "input1", input1, (..., weight.shape[1]))
    second = expect_shape("Bilinear", "input2", input2, (*first.shape[:-1], weight.shape[2]))
    leading = string.ascii_uppercase[: first.ndim - 1]
    half = contract(first, weight, labels=(leading + "i", "oij", leading + "oj"))
    y = contract(half, second, labels=(leading + "oj", leading + "j", leading + "o"))
    return y if bias is None else y + expect_shape("Bilinear", "a bias", bias, weight.shape[:1])


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Value:
    """The rows of `weight` that `input` names. The row at `padding_idx` gets no gradient."""
    weight = expect_shape("Embedding", "a weight", weight, ("num_embeddings", "embedding_dim"))
    message = "Embedding got the index {index}, but it has {size} rows, numbered from 0."
    index = check_index(integers("Embedding", "indices", input), size=len(weight), wrap=False, message=message)
    rows = gather(weight, index)
    if padding_idx is None:
        return rows
    return where(index[..., None] == _padding_row(padding_idx, len(weight)), stop_gradient(rows), rows)


def one_hot(tensor: Any, num_classes: int = -1) -> Value:
    """A new last axis with 1 at each label and 0 elsewhere. Compiled code must give `num_classes`."""
    labels = integers("one_hot", "labels", tensor)
    count = int(labels.max()) + 1 if num_classes == -1 else expect_count("one_hot", "num_classes", num_classes)
    message = "one_hot got the label {index}, but there are {size} classes, numbered from 0."
    return as_dtype(check_index(labels, size=count, wrap=False, message=message)[..., None] == np.arange(count), INDEX)


def _padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise ValueError(f"Embedding has {rows} rows, so padding_idx cannot be {padding_idx}.")
    return padding_idx % rows


class Linear(Module):
    """`x @ weight.T + bias` over the last axis."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = None) -> None:
        super().__init__()
        self.in_features = expect_count("Linear", "in_features", in_features, 0)
        self.out_features = expect_count("Linear", "out_features", out_features, 0)
        self.weight = new_parameter((out_features, in_features), dtype)
        self.bias = new_parameter((out_features,), dtype, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.fan_uniform_(self.in_features, self.weight, self.bias)

    def forward(self, input: Any) -> Value:
        return linear(input, self.weight, self.bias)


class Bilinear(Module):
    """Applies `functional.bilinear` to the last axes of two inputs."""

    def __init__(
        self, in1_features: int, in2_features: int, out_features: int, bias: bool = True, *, dtype: Any = None
    ) -> None:
        super().__init__()
        self.in1_features = expect_count("Bilinear", "in1_features", in1_features)
        self.in2_features = expect_count("Bilinear", "in2_features", in2_features)
        self.out_features = expect_count("Bilinear", "out_features", out_features)
        self.weight = new_parameter((out_features, in1_features, in2_features), dtype)
        self.bias = new_parameter((out_features,), dtype, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.fan_uniform_(self.in1_features, self.weight, self.bias)

    def forward(self, input1: Any, input2: Any) -> Value:
        return bilinear(input1, input2, self.weight, self.bias)


class Embedding(Module):
    """A table with a vector for each index."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, dtype: Any = None
    ) -> None:
        super().__init__()
        self.num_embeddings = expect_count("Embedding", "num_embeddings", num_embeddings)
        self.embedding_dim = expect_count("Embedding", "embedding_dim", embedding_dim, 0)
        self.padding_idx = None if padding_idx is None else _padding_row(padding_idx, num_embeddings)
        self.weight = new_parameter((num_embeddings, embedding_dim), dtype)
        self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None) -> "Embedding":
        table = expect_shape("Embedding", "a table", embeddings, ("num_embeddings", "embedding_dim"))
        layer = cls(table.shape[0], table.shape[1], padding_idx, dtype=table.dtype)
        layer.load_state_dict({"weight": table})
        return layer.requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.data[self.padding_idx] = 0

    def forward(self, input: Any) -> Value:
        return embedding(input, self.weight, self.padding_idx)


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim` into one."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Any) -> Value:
        x = array_operand(input)
        name = on_input("Flatten", x)
        start, end = (normalize_axis_index(axis, x.ndim, name) for axis in (self.start_dim, self.end_dim))
        if start > end:
            raise ValueError(f"{name}: start_dim {self.start_dim} comes after end_dim {self.end_dim}.")
        return x.reshape((*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]))


class Unflatten(Module):
    """Splits the axis `dim` into several."""

    def __init__(self, dim: int, unflattened_size: Shape) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: Any) -> Value:
        x = array_operand(input)
        axis = normalize_axis_index(self.dim, x.ndim, on_input("Unflatten", x))
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if -1 not in self.unflattened_size:
            expect_shape("Unflatten", "input", x, (*before, math.prod(self.unflattened_size), *after))
        return x.reshape((*before, *self.unflattened_size, *after))


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer's class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input
