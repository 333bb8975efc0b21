"""All of a model's parameters as one vector, which is what SciPy's optimizers work on."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.nn.checks import expect_shape, refuse_differentiated
from bibun.ops.operands import without_derivatives
from bibun.ops.primitive import Value


def parameters_to_vector(parameters: Iterable[Any]) -> Value:
    """The arrays end to end. Gradients flow back through it."""
    return np.concatenate([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Any, parameters: Iterable[Variable]) -> None:
    """Copy the vector's values into the parameters."""
    listed, start = list(parameters), 0
    vector = expect_shape("vector_to_parameters", "a vector", vec, (sum(each.size for each in listed),))
    refuse_differentiated("vector_to_parameters", [vector])
    vector = without_derivatives(vector)
    for parameter in listed:
        parameter.data[...] = vector[start : start + parameter.size].reshape(parameter.shape)
        start += parameter.size
