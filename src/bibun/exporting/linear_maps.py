"""Rules for Fourier transforms and small factorings."""

from typing import Any

import numpy as np

from bibun.exporting.elementwise import select
from bibun.exporting.graph import DOUBLE, Graph, Tensor, Unsupported, exports
from bibun.lowering.complex_pairs import OnPairs
from bibun.ops.factorings import Lapack
from bibun.ops.fourier import fft, irfft, rfft
from bibun.tape.tape import Node, Tape


@exports(Lapack)
def _factoring(graph: Graph, node: Node, *operands: Tensor, parts: Tape | None, **params: Any) -> Any:
    """ONNX has none. `parts` is the factoring written out, if it is small enough for that."""
    if parts is None:
        raise Unsupported
    results = graph.inline(parts, operands)
    return results if node.primitive.multiple else results[0]


@exports(OnPairs)
def _fourier(graph: Graph, node: Any, *parts: Tensor, **params: Any) -> list[Tensor]:
    """All are the forward transform of complex numbers. With the two parts exchanged, that is the inverse."""
    if (whole := node.primitive.whole) not in (fft, rfft, irfft):
        raise Unsupported("of complex numbers")
    axis, shape = params["axis"], parts[0].shape
    length, order = params.get("length", shape[axis]), [at for at in range(len(shape)) if at != axis] + [axis]
    # In float32, ONNX Runtime loses two digits where the length is no power of two.
    rows = [graph.add("Flatten", graph.transpose(x.astype(DOUBLE), order), axis=len(shape) - 1) for x in parts]
    if whole is irfft:  # The negative frequencies are the conjugates, and the real ones' imaginary parts are ignored.
        ups = graph.count(length)
        downs = graph.lift(length) - ups
        real, imaginary = (graph.add("Gather", x, select(ups < downs, ups, downs), axis=1) for x in rows)
        rows = [real, select((ups == 0) | (ups == downs), 0, select(ups < downs, imaginary, -imaginary))]
    step = -1 if whole is irfft or params.get("inverse") else 1
    joined = graph.add("Concat", *(graph.add("Unsqueeze", x, [2]) for x in rows[::step]), axis=2)
    sums = graph.add("DFT", joined, axis=1) / graph.lift(length).astype(joined.dtype) ** params["power"]
    results = []
    for part, kind in zip((0, 1)[::step], node.type, strict=False):
        found = graph.add("Slice", graph.add("Gather", sums, part, axis=2), [0], [kind.shape[axis]], [1])
        found = graph.reshape(found, [kind.shape[at] for at in order])
        results.append(graph.transpose(found, np.argsort(order).tolist()).astype(kind.dtype))
    return results
