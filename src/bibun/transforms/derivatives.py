"""Transforms of functions over trees of arrays, with JAX's signatures."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from bibun import dialect
from bibun.autodiff.batched import map_examples, repeated
from bibun.autodiff.boundaries import entering, fresh_derivative, is_numeric
from bibun.autodiff.dual import push_forward
from bibun.autodiff.reverse import linearize
from bibun.ops.complex_parts import conj
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value
from bibun.ops.shaping import transpose
from bibun.transforms.arguments import FlatFunction, described, function_transform, of_floats, select
from bibun.transforms.jacobians import hessian, jacobian
from bibun.trees import Structure, flatten, flatten_like, paths, spread_prefix, unflatten

__all__ = ["grad", "hessian", "jacobian", "jvp", "value_and_grad", "vjp", "vmap"]


@function_transform
def grad(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of `fun`, which returns a scalar, in the arguments at `argnums`.

    With `has_aux`, `fun` returns `(value, aux)` and the new function returns `(gradient, aux)`.
    """

    def gradient(*args: Any, **kwargs: Any) -> Any:
        flat, results, gradients = _differentiate(fun, argnums, args, kwargs, has_aux, "grad")
        return (gradients, flat.aux_of(results)) if has_aux else gradients

    return gradient


@function_transform
def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `grad`, but the new function returns `(value, gradient)`, or `((value, aux), gradient)`."""

    def both(*args: Any, **kwargs: Any) -> Any:
        flat, results, gradients = _differentiate(fun, argnums, args, kwargs, has_aux, "value_and_grad")
        value = flat.output_of(results)
        return ((value, flat.aux_of(results)) if has_aux else value), gradients

    return both


def jvp(fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple:
    """`fun(*primals)` and its derivative along `tangents`, in forward mode; then the aux, if it `has_aux`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes a tuple of arguments and a tuple of their tangents: write jvp(f, (x,), (dx,)).")
    flat, leaves = of_floats(lambda arguments: dialect.call(fun, *arguments), tuple(primals), has_aux, "jvp")
    results, pushed = push_forward(flat, leaves, _derivatives(tangents, flat.argument, leaves, "tangents"))
    tangent = unflatten(flat.output, map(fresh_derivative, pushed, results[: flat.output.size]))
    return (flat.output_of(results), tangent, *([flat.aux_of(results)] if has_aux else []))


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple:
    """`fun(*primals)`, and a function from its gradient to a tuple of the primals'; then the aux, if it `has_aux`."""
    flat, leaves = of_floats(lambda arguments: dialect.call(fun, *arguments), primals, has_aux, "vjp")
    results, pull = linearize(flat, leaves)

    def pull_back(cotangent: Any) -> tuple:
        seeds = _derivatives(cotangent, flat.output, results[: flat.output.size], "cotangent")
        pulled = pull([*map(conj, seeds), *[None] * len(flat.aux.chosen)])
        return unflatten(flat.argument, map(fresh_derivative, map(conj, pulled), leaves))

    return (flat.output_of(results), pull_back, *([flat.aux_of(results)] if has_aux else []))


@function_transform
def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None
) -> Callable[..., Any]:
    """A function that applies `fun` to each example along `in_axes`, and stacks the results along `out_axes`.

    Each is an axis, None for "the same for all examples", or a tree of these that is a prefix of the arguments' or the
    result's tree. Keyword arguments are mapped along axis 0.
    """

    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs), hold_integers=True)
        axes = spread_prefix(in_axes, structure.children[0], "in_axes") + [0] * structure.children[1].size
        size, operands = _move_batches_first(leaves, axes, structure, axis_size)
        flat = FlatFunction(lambda both: dialect.call(fun, *both[0], **both[1]), structure, False, "vmap")
        results, flags = map_examples(flat, [axis is not None for axis in axes], operands, size)
        for index, axis in enumerate(spread_prefix(out_axes, flat.output, "out_axes")):
            if axis is not None:
                y = results[index] if flags[index] else repeated(results[index], size)
                results[index] = _move_axis(y, 0, normalize_axis_index(axis, len(y.shape), "out_axes"))
            elif flags[index]:
                name = paths(flat.output, "the result")[index]
                raise ValueError(f"out_axes is None for {name}, but it depends on a mapped argument; give it an axis.")
        return flat.output_of(results)

    return mapped


def _differentiate(
    fun: Callable[..., Any], argnums: Any, args: tuple, kwargs: dict[str, Any], has_aux: bool, transform: str
) -> tuple[FlatFunction, list[Value], Any]:
    flat, leaves = select(fun, argnums, args, kwargs, has_aux, transform)
    results, pull = linearize(flat, leaves)
    if flat.output.kind is not None:
        problem = f"the structure {flat.output}. To return more than the loss, use has_aux=True."
    elif results[0].size != 1:
        problem = f"an array of shape {results[0].shape}. Sum it, or use bb.jacobian or bb.vmap."
    elif results[0].dtype.kind == "c":
        problem = "a complex number. Take its .real or its abs; bb.jvp gives a holomorphic function's derivative."
    elif results[0].dtype.kind != "f":
        problem = f"a value {described(results[0])}. Write 0.0 for 0, or convert it with astype(float)."
    else:
        pulled = pull([np.ones(results[0].shape, results[0].dtype), *[None] * len(flat.aux.chosen)])
        return flat, results, unflatten(flat.argument, map(fresh_derivative, map(conj, pulled), leaves))
    raise TypeError(f"{transform} needs a function that returns one float, but it returned {problem}")


def _derivatives(tree: Any, structure: Structure, values: Sequence[Value], name: str) -> list[Value]:
    """The leaves of a tree of derivatives, checked against the values that they belong to. None stands for zero."""
    leaves = [None if x is None else entering(x) for x in flatten_like(structure, tree, name)]
    for index, (x, value) in enumerate(zip(leaves, values, strict=True)):
        if x is not None and x.shape != value.shape:
            raise ValueError(
                f"{paths(structure, name)[index]} has shape {x.shape}, but belongs to a value of shape {value.shape}; "
                "the two must match."
            )
        if x is not None and x.dtype.kind == "c" and value.dtype.kind != "c":
            raise TypeError(f"{paths(structure, name)[index]} is complex, but belongs to a value that is real.")
    return leaves


def _move_batches_first(
    leaves: list[Any], axes: list[int | None], structure: Structure, size: int | None
) -> tuple[int, list[Any]]:
    def name(index: int) -> str:
        return [*paths(structure.children[0], "args"), *paths(structure.children[1], "kwargs")][index]

    operands, sizes = list(leaves), {}
    for index, (x, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis is None:
            continue
        if not is_numeric(x) and not hasattr(x, "__array__"):
            raise TypeError(f"vmap cannot map {name(index)}, which is {described(x)}; give None for it in in_axes.")
        x = array_operand(x)
        if not -x.ndim <= axis < x.ndim:
            raise ValueError(
                f"vmap cannot map axis {axis} of {name(index)}, which has shape {x.shape}. Give None for it in in_axes "
                "to share it between examples; to map a list of numbers, make it an array."
            )
        operands[index], sizes[index] = _move_axis(x, axis % x.ndim, 0), x.shape[axis]
    counts = [*sizes.values(), *([] if size is None else [size])]
    if not counts:
        raise ValueError("vmap has nothing to map: give at least one argument an axis in in_axes, or give axis_size.")
    if any(count != counts[0] for count in counts):
        listed = [f"{name(index)} has {n}" for index, n in sizes.items()] + [f"axis_size is {size}"] * (
            size is not None
        )
        raise ValueError(f"vmap needs the same number of examples in each mapped argument, but {', '.join(listed)}.")
    return counts[0], operands


def _move_axis(x: Value, source: int, destination: int) -> Value:
    axes = [axis for axis in range(len(x.shape)) if axis != source]
    axes.insert(destination, source)
    return x if source == destination else transpose(x, axes=tuple(axes))
