"""Rules for products and reductions. Over a sliding window they become convolutions and pools, which never store it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.exporting.arrays import read, walks_along, write
from bibun.exporting.elementwise import select
from bibun.exporting.graph import SINGLE, Graph, Tensor, Unsupported, exports
from bibun.ops.contraction import contract
from bibun.ops.extrema import reduce_max, reduce_min
from bibun.ops.primitive import Shape
from bibun.ops.sequences import correlate, margins
from bibun.ops.shaping import reduce_sum
from bibun.ops.windows import Region, Walk, place, window
from bibun.tape.tape import Node

_MOST_SLIDING_AXES = 3


class _Sliding(NamedTuple):
    """A window in which a kernel slides. The lists hold positions among the window's axes."""

    region: Region
    others: list[int]
    kernel: list[int]
    positions: list[int]

    @classmethod
    def of(cls, region: Region | None, is_kernel: Sequence[bool], is_position: Sequence[bool]) -> "_Sliding | None":
        if region is None:
            return None
        found = cls(region, [], [], [])
        for axis in range(len(region.start)):
            own = sorted(walks_along(region, axis), key=is_position.__getitem__)
            if len(own) < 2:
                found.others.extend(own)
                continue
            steps = [region.walks[at].step for at in own]
            if len(own) > 2 or not (is_kernel[own[0]] and is_position[own[1]]):
                return None
            if any(type(step) is not int or step < 1 for step in steps):
                return None
            found.kernel.append(own[0])
            found.positions.append(own[1])
        return found if 0 < len(found.kernel) <= _MOST_SLIDING_AXES else None

    def covered(self, leading: list[int]) -> Region:
        """The part of the array that the window touches, with these of its other axes first."""
        walks = self.region.walks
        pairs = [(walks[a], walks[b]) for a, b in zip(self.kernel, self.positions, strict=True)]
        spans = [Walk(a.axis, 1, a.step * (a.length - 1) + b.step * (b.length - 1) + 1) for a, b in pairs]
        return self.region._replace(walks=(*(walks[at] for at in leading), *spans))

    def images(self, graph: Graph, x: Tensor, batch: list[int], channels: list[int]) -> Tensor:
        """That part of the array of which `x` is the window, with the axes that ONNX expects."""
        region = self.covered(batch + channels)
        covered = read(graph, None, x.operands[0], region=region).widened()
        if len(batch) == len(channels) == 1:
            return covered
        counts = [math.prod(x.shape[at] for at in each) for each in (batch, channels)]
        return graph.reshape(covered, (*counts, *region.shape[len(self.others) :]))

    def letters(self, term: str) -> list[str]:
        return ["".join(term[at] for at in each) for each in (self.others, self.kernel, self.positions)]

    @property
    def attributes(self) -> dict[str, Any]:
        places = {"strides": self.positions, "dilations": self.kernel}
        return {name: [self.region.walks[at].step for at in each] for name, each in places.items()}


def _is_narrow(x: Tensor) -> bool:
    """ONNX Runtime convolves and pools in no other dtypes."""
    return x.dtype.kind == "f" and x.dtype.itemsize <= SINGLE.itemsize


def _window_of(x: Tensor) -> Region | None:
    return x.node.params["region"] if x.node.primitive is window and _is_narrow(x) else None


def _merged(graph: Graph, x: Tensor, term: str, groups: Sequence[str]) -> Tensor:
    """With one axis for each group of letters."""
    moved = graph.transpose(x.widened(), [term.index(letter) for letter in "".join(groups)])
    if all(len(group) == 1 for group in groups):
        return moved
    return graph.reshape(moved, [math.prod(x.shape[term.index(letter)] for letter in group) for group in groups])


def _unmerged(graph: Graph, y: Tensor, groups: Sequence[str], result: str, shape: Shape) -> Tensor:
    term = "".join(groups)
    if any(len(group) != 1 for group in groups):
        y = graph.reshape(y, [shape[result.index(letter)] for letter in term])
    return graph.transpose(y, [term.index(letter) for letter in result])


def _without(term: str, *others: str) -> str:
    return "".join(letter for letter in term if letter not in "".join(others))


@exports(contract)
def _contract(graph: Graph, node: Node, a: Tensor, b: Tensor, labels: tuple[str, str, str]) -> Tensor:
    left, right, result = labels
    for operands in ((a, left, b, right), (b, right, a, left)):
        if (found := _convolution(graph, *operands, result, node.type.shape)) is not None:
            return found
    rows, columns, summed = _without(result, right), _without(result, left), _without(left, result)
    stack = list(_without(result, rows, columns))
    product = graph.add(
        "MatMul", _merged(graph, a, left, [*stack, rows, summed]), _merged(graph, b, right, [*stack, summed, columns])
    )
    return _unmerged(graph, product, [*stack, rows, columns], result, node.type.shape)


def _convolution(
    graph: Graph, weight: Tensor, of_weight: str, x: Tensor, term: str, result: str, shape: Shape
) -> Tensor | None:
    sliding = _Sliding.of(
        _window_of(x), [each not in result for each in term], [each not in of_weight for each in term]
    )
    if sliding is None:
        return None
    others, kernel, positions = sliding.letters(term)
    batch, channels = _without(others, of_weight), _without(others, result)
    groups, features = _without(others, batch, channels), _without(of_weight, term)
    if type(count := math.prod(x.shape[term.index(letter)] for letter in groups)) is not int:
        return None
    images = sliding.images(graph, x, *([term.index(letter) for letter in each] for each in (batch, groups + channels)))
    filters = _merged(graph, weight, of_weight, [groups + features, channels, *kernel])
    y = graph.add("Conv", images, filters, group=count, **sliding.attributes)
    return _unmerged(graph, y, [batch, groups + features, *positions], result, shape)


@exports(place)
def _place(graph: Graph, node: Node, base: Tensor, part: Tensor, region: Region, add: bool) -> Tensor:
    if add and part.node.primitive is contract and _is_narrow(part):
        *terms, result = part.node.params["labels"]
        # Either operand could be the kernel, but a runtime is made for a small one.
        pairs = sorted(zip(part.operands, terms, strict=True), key=lambda pair: _rough_size(pair[0].shape[-1]))
        if (found := _transposed_convolution(graph, *pairs[0], *pairs[1], result, region)) is not None:
            part, region = found
    return write(graph, node, base, part, region=region, add=add)


def _rough_size(length: Any) -> float:
    return length if type(length) is int else math.inf


def _transposed_convolution(
    graph: Graph, weight: Tensor, of_weight: str, x: Tensor, term: str, result: str, region: Region
) -> tuple[Tensor, Region] | None:
    """The sums of a product's overlapping parts, and where they go."""
    sliding = _Sliding.of(region, [each not in term for each in result], [each not in of_weight for each in result])
    if sliding is None:
        return None
    others, kernel, positions = sliding.letters(result)
    batch, features, channels = _without(others, of_weight), _without(others, term), _without(term, result)
    groups = _without(others, batch, features)
    if type(count := math.prod(x.shape[term.index(letter)] for letter in groups)) is not int:
        return None
    images = _merged(graph, x, term, [batch, groups + channels, *positions])
    filters = _merged(graph, weight, of_weight, [groups + channels, features, *kernel])
    covered = sliding.covered([result.index(letter) for letter in batch + groups + features])
    y = graph.add("ConvTranspose", images, filters, group=count, **sliding.attributes)
    return graph.reshape(y, covered.shape).astype(x.dtype), covered


@exports(correlate)
def _correlate(graph: Graph, node: Node, a: Tensor, kernel: Tensor, mode: str = "valid") -> Tensor:
    *stack, length = kernel.shape
    axis, count = len(stack), node.type.shape[-1]
    walks = (*Region.box(tuple(stack)).walks, Walk(axis, 1, count), Walk(axis, 1, length))
    windows = read(graph, None, a, region=Region((0,) * (axis + 1), walks)).widened()
    weights = graph.add("Unsqueeze", kernel.widened(), [-2])
    if mode != "valid":  # The padding takes no part, even against an infinity.
        before, after = margins(length, mode)
        places = graph.add("Unsqueeze", graph.count(count), [-1]) + graph.count(length)
        weights = select((places < before) | (places >= a.shape[-1] - after), 0, weights)
    pair = graph.add("Unsqueeze", windows, [-2]), graph.add("Unsqueeze", weights, [-1])
    return graph.reshape(graph.add("MatMul", *pair), node.type.shape)


@exports(reduce_max, reduce_min)
def _extremum(graph: Graph, node: Node, x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    """ONNX leaves open what becomes of NaN, and runtimes may pass over it."""
    if x.dtype == np.uint64:
        raise Unsupported("of uint64")
    if not axes:
        return x
    if node.primitive is reduce_max and (pooled := _pool(graph, node, x, axes, _peaks)) is not None:
        return pooled
    x, kept = x.widened(), int(keepdims)
    found = graph.add("ReduceMax" if node.primitive is reduce_max else "ReduceMin", x, axes, keepdims=kept)
    if x.dtype.kind != "f":
        return found
    return select(graph.add("ReduceMax", np.isnan(x).astype(SINGLE), axes, keepdims=kept) > 0, np.nan, found)


@exports(reduce_sum)
def _sum(graph: Graph, node: Node, x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    if not axes:
        return x
    if (pooled := _pool(graph, node, x, axes, _totals)) is not None:
        return pooled
    if x.dtype.kind in "fb":
        return graph.add("ReduceSum", x.widened(), axes, keepdims=int(keepdims))
    # ONNX Runtime sums integers in doubles, but multiplies matrices of them exactly.
    count = math.prod(x.shape[axis] for axis in axes)
    rows = graph.transpose(x.widened(), [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes])
    sums = graph.add("MatMul", graph.reshape(rows, (node.type.size, count)), graph.add("Expand", 1, (count, 1)))
    return graph.reshape(sums, node.type.shape)


def _pool(graph: Graph, node: Node, x: Tensor, axes: Shape, pool: Callable[..., Tensor | None]) -> Tensor | None:
    is_reduced = [axis in axes for axis in range(len(x.shape))]
    sliding = _Sliding.of(_window_of(x), is_reduced, [not flag for flag in is_reduced])
    if sliding is None or len(sliding.kernel) != len(axes) or any(type(x.shape[axis]) is not int for axis in axes):
        return None
    images = sliding.images(graph, x, sliding.others[:1], sliding.others[1:])
    pooled = pool(graph, images, kernel_shape=[x.shape[at] for at in sliding.kernel], **sliding.attributes)
    if pooled is None:
        return None
    order = sliding.others + sliding.positions
    pooled = graph.transpose(graph.reshape(pooled, [x.shape[at] for at in order]), np.argsort(order).tolist())
    return graph.reshape(pooled, node.type.shape) if node.params["keepdims"] else pooled


def _peaks(graph: Graph, images: Tensor, **attributes: Any) -> Tensor:
    """ONNX Runtime starts from the lowest finite number, so -inf would be lost as well as NaN."""
    ranks = graph.add("MaxPool", select(np.isnan(images), 2, (images > -np.inf).astype(SINGLE)), **attributes)
    return select(ranks == 2, np.nan, select(ranks == 0, -np.inf, graph.add("MaxPool", images, **attributes)))


def _totals(graph: Graph, images: Tensor, dilations: list[int], **attributes: Any) -> Tensor | None:
    if max(dilations) > 1:
        return None
    return graph.add("AveragePool", images, count_include_pad=1, **attributes) * math.prod(attributes["kernel_shape"])
