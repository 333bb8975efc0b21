"""Puts the variants of a function into one ONNX model, and writes that."""

import functools
import hashlib
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bibun.data.replacing import replacing
from bibun.exporting import arrays, linear_maps, products  # noqa: F401 - they register their rules.
from bibun.exporting.control import branch
from bibun.exporting.graph import Graph, Tensor, Unsupported, declare, element_type, needed
from bibun.exporting.signature import Signature, identifiers
from bibun.exporting.variants import Domain, Groups, Variant, intervals_of
from bibun.ops.gathering import INDEX
from bibun.ops.sizes import Size
from bibun.tape.tracing import CompileError

OPSET, IR_VERSION = 18, 8
LARGEST_FILE = 2**31 - 2**24
"""Protobuf reads no message over 2 GiB."""
_SMALLEST_EXTERNAL = 1024
"""Shape inference reads small constants, and cannot if they lie in another file."""
_ALIGNMENT = 64


def write_model(signature: Signature, groups: Groups, variants: list[Variant], path: str | os.PathLike[str]) -> None:
    try:
        model, constants = _model(signature, groups, variants)
    except Unsupported as error:
        raise CompileError(f"an array {error} cannot be exported to ONNX. Convert it with astype.") from None
    is_large = model.ByteSize() + sum(array.nbytes for array in constants.values()) > LARGEST_FILE
    external = {name: x for name, x in constants.items() if is_large and x.nbytes >= _SMALLEST_EXTERNAL}
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in constants.items() if n not in external)
    with replacing(path) as draft:
        if not external:
            draft.write_bytes(model.SerializeToString())
            return
        # Named by its contents, it cannot take the place of what an earlier file at this path still needs.
        digest = hashlib.sha256()
        for array in external.values():
            digest.update(_stored(array))
        beside = Path(path).expanduser().resolve()
        beside = beside.with_name(f"{beside.name}.{digest.hexdigest()[:16]}.data")
        with replacing(beside) as weights:
            model.graph.initializer.extend(_write_external(external, weights, beside.name))
            draft.write_bytes(model.SerializeToString())


def _stored(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data


def _write_external(constants: dict[str, np.ndarray], path: Path, location: str) -> list[onnx.TensorProto]:
    tensors = []
    with path.open("wb") as file:
        for name, array in constants.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", location), ("offset", file.tell()), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            file.write(_stored(array))
            tensors.append(tensor)
    return tensors


def _model(signature: Signature, groups: Groups, variants: list[Variant]) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """Without its constants, which come second."""
    graph, count = Graph(), len(signature.arrays)
    names = identifiers([*signature.names, *variants[0].names])
    inputs = [Tensor(graph, name, array.dtype) for name, array in zip(names, signature.arrays, strict=False)]
    labels = ["batch", *(f"{names[group[0]]}_length" for group in groups[1:])][: len(groups)]
    lengths = [_length(graph, inputs[group[0]]) for group in groups]
    for group, length in zip(groups, lengths, strict=True):
        for at in group[1:]:
            graph.check(_length(graph, inputs[at]) != length, f"{names[at]} and {names[group[0]]} differ in length")
    if groups:
        holds = _holds([domain for each in variants for domain in each.domains], lengths)
        zero = graph.check(~holds, f"{signature.name} was not exported for first axes of these lengths")
        lengths = [length + zero for length in lengths]
    outputs = _chosen(graph, variants, inputs, lengths)
    for name, x in zip(names[count:], outputs, strict=True):
        shape = graph.add("Shape", x, dtype=INDEX) + graph.checked()
        x = graph.add("Reshape", x, shape, allowzero=1) if graph.scopes[0].checks else x
        graph.scopes[0].nodes.append(helper.make_node("Identity", [x.name], [name]))

    first = {at: [label] for group, label in zip(groups, labels, strict=True) for at in group}
    shapes = [[*first[at], *x.shape[1:]] if at in first else x.shape for at, x in enumerate(signature.arrays)]
    shapes += [_declared_shape(variants, at, labels) for at in range(len(outputs))]
    declared = [declare(name, x.dtype, shape) for name, x, shape in zip(names, inputs + outputs, shapes, strict=True)]
    nodes, used = needed(graph.scopes[0].nodes, names[count:])
    model = helper.make_model(
        helper.make_graph(nodes, signature.name, declared[:count], declared[count:]),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="bibun",
    )
    return model, {name: array for name, array in graph.constants.items() if name in used}


def _length(graph: Graph, x: Tensor) -> Tensor:
    return graph.add("Gather", graph.add("Shape", x, dtype=INDEX), 0)


def _holds(domains: list[Domain], lengths: Sequence[Tensor]) -> Tensor:
    """Whether any does. Runtimes differ on empty arrays, so no free axis may be empty."""

    if (intervals := intervals_of(domains)) is not None:
        bounds = [(lengths[0] >= low) & (lengths[0] <= high) for low, high in intervals]
        return functools.reduce(operator.or_, bounds)

    def tests(domain: Domain) -> Iterator[Any]:
        yield from (n == domain.fixed[at] if at in domain.fixed else n > 0 for at, n in enumerate(lengths))
        unknowns = domain.lengths.unknowns(domain.free(lengths))
        for (terms, test), truth in domain.lengths.conditions.items():
            is_huge = any(abs(factor) >= 2**62 for _, factor in terms)  # Such as that a number fits in 64 bits.
            value = Size(domain.lengths, terms).at([x.astype(float) if is_huge else x for x in unknowns])
            yield test(value, 0) if truth else ~test(value, 0)

    return functools.reduce(operator.or_, [functools.reduce(operator.and_, tests(each)) for each in domains])


def _chosen(graph: Graph, variants: list[Variant], inputs: list[Tensor], lengths: list[Tensor]) -> list[Tensor]:
    """The outputs of the first variant that holds."""
    first, *others = variants

    def outputs() -> list[Tensor]:
        graph.unknowns = first.domains[0].lengths.unknowns(first.domains[0].free(lengths))
        return graph.inline(first.tape, [*inputs, *(_weight(graph, path, value) for path, value in first.state)])

    if not others:
        return outputs()
    return branch(graph, _holds(first.domains, lengths), outputs, lambda: _chosen(graph, others, inputs, lengths))


def _weight(graph: Graph, path: str, value: Any) -> Tensor:
    array = np.asarray(value)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    return graph.stored(array, id(value), f"{identifiers([path])[0]}_")


def _declared_shape(variants: list[Variant], output: int, labels: list[str]) -> list[Any]:
    """Each length is a number or an input's label if all variants agree on that, and otherwise None."""

    def declared(variant: Variant, length: Any) -> set[Any]:
        if type(length) is not Size:
            fixed = [{labels[at] for at, n in each.fixed.items() if n == length} for each in variant.domains]
            return {length, *set.intersection(*fixed)}
        free = variant.domains[0].free(labels)
        return {label for at, label in enumerate(free) if length.terms == (((at,), 1),)}

    shapes = [[declared(each, n) for n in each.tape.output_types[output].shape] for each in variants]
    return [min(set.intersection(*axis), key=str, default=None) for axis in zip(*shapes, strict=True)]
