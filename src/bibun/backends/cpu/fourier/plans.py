"""Writes the tables by which the native routines transform given arrays, and adds the step that runs them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.backends.cpu.fourier import routines
from bibun.backends.cpu.fourier.composites import composite, radices_of
from bibun.backends.cpu.fourier.routines import STAGE_WORDS, lanes_of, roots
from bibun.lowering.blocks import Block, Materialized, constant_view
from bibun.lowering.complex_pairs import OnPairs, without_complex
from bibun.lowering.memory import Foreign, View, allocate, dense_strides
from bibun.lowering.program import lower_anew
from bibun.lowering.sharding import FORK_CYCLES
from bibun.ops import fourier
from bibun.ops.primitive import Shape
from bibun.tape.tape import Node

TRANSFORMS = [OnPairs(each) for each in (fourier.fft, fourier.rfft, fourier.irfft)]

_CYCLES = 0.6
"""For each point and each halving of the length, in double precision."""
_ZEROS = -1
"""The slot in front of the scratch buffer."""
_MARGIN = 64


def call_fourier(node: Node, operands: Sequence[Materialized], block: Block) -> list[View]:
    assert isinstance(node.primitive, OnPairs)
    primitive, params = node.primitive.whole, dict(node.params)
    (kind,), _ = params.pop("types"), params.pop("results")
    results = [_padded(shape, dtype) for shape, dtype, _ in node.type]
    if not kind.size:
        return results
    if tape := composite(primitive, kind, params, node.site):
        return lower_anew(without_complex(tape, interleaved=False), operands, block)

    sources = [value.view for value in operands]
    if sources[0].strides != sources[-1].strides:
        sources = [value.laid_out(dense_strides(kind.shape), node.site) for value in operands]
    axis, dtype = params["axis"], results[0].dtype
    length = params.get("length", kind.shape[axis])
    lines = _lines(sources[0], results[0], axis)
    plan = _Plan(dtype, lines, (sources[0].strides[axis], results[0].strides[axis]))
    scale = length ** -params["power"]
    if primitive is fourier.fft:
        plan.complex_to_complex(length, scale, params["inverse"])
    else:
        (plan.real_to_complex if primitive is fourier.rfft else plan.complex_to_real)(length // 2, scale)

    cycles = int(_CYCLES * sum(math.prod(view.shape) for view in results) * math.log2(length) * dtype.itemsize / 16)
    shards = max(1, min(block.threads, len(lines), int(math.sqrt(cycles / (8 * FORK_CYCLES)))))
    blocks = -(-len(lines) // shards)
    lines = lines[np.minimum(np.arange(shards * blocks), len(lines) - 1)]
    for view in results:  # What reads them is then sharded alike.
        view.buffer.shard_stride = int(lines[blocks % len(lines), 1, 0] - lines[0, 1, 0])
    room = -(-(2 * (length + 1) * plan.vector + 4096) // _MARGIN) * _MARGIN
    scratch = allocate((shards * room,), np.dtype(np.uint8))._replace(offset=_MARGIN)
    tables = [plan.words(blocks), lines, np.concatenate(plan.numbers).astype(dtype)]
    parts = [sources[0], sources[-1], results[0], results[-1]]
    views = [*map(constant_view, tables), scratch, *parts, allocate((16 * shards,), np.dtype(np.intc))]
    # From one shard to the next, only the lines, the scratch buffer and the last view move on.
    moves = (0, lines[:blocks].size, 0, room, 0, 0, 0, 0, 16)
    block.steps.append(Foreign(routines.driver().address, views, "fft", node.site, cycles // shards, shards, moves))
    return results


def _padded(shape: Shape, dtype: np.dtype) -> View:
    """Long rows lie an odd number of cache lines apart, so that a walk down a column spreads over the cache's sets."""
    strides, stride, line = [], 1, _MARGIN // dtype.itemsize
    for length in reversed(shape):
        if stride > 8 * line:
            stride = (-(-stride // line) | 1) * line
        strides.append(stride)
        stride *= length
    return allocate(shape, dtype, tuple(reversed(strides)))


def _lines(source: View, target: View, axis: int) -> np.ndarray:
    """For each block, and for the source and the target, the offset of each lane's line."""
    lanes, others = lanes_of(target.dtype), [other for other in range(len(source.shape)) if other != axis]
    lengths = [source.shape[other] for other in others]
    contiguous = (at for view in (source, target) for at, other in enumerate(others) if view.strides[other] == 1)
    inner = next((at for at in contiguous if lengths[at] >= lanes), None)
    places = np.indices(lengths, sparse=True)
    starts = [
        sum((at * view.strides[other] for at, other in zip(places, others, strict=True))) for view in (source, target)
    ]
    both = np.stack([np.broadcast_to(each, lengths) for each in starts]).astype(np.int64)
    runs = both.reshape(2, 1, -1) if inner is None else np.moveaxis(both, inner + 1, -1).reshape(2, -1, lengths[inner])
    # A run's last block overlaps the one before. Both then store the same values.
    count = runs.shape[-1]
    picks = np.minimum(np.arange(0, count, lanes), count - lanes)[:, None] + np.arange(lanes)
    return np.moveaxis(runs[:, :, np.maximum(picks, 0)], 0, 2).reshape(-1, 2, lanes)


class _Plan:
    """The stages that take one block of lines from the source, through the scratch buffer, to the target.

    Slots count the scratch buffer's vectors, and a complex point takes two. Arrays are numbered: 0 and 1 are the
    source's real and imaginary parts, 2 and 3 the target's. Side 0 is the source, and side 1 the target.
    """

    def __init__(self, dtype: np.dtype, lines: np.ndarray, strides: tuple[int, int]) -> None:
        self.dtype, self.lines, self.strides = dtype, lines, strides
        self.vector = lanes_of(dtype) * dtype.itemsize
        self.numbers: list[np.ndarray] = []
        self._stages: list[list[Any]] = []

    def complex_to_complex(self, length: int, scale: float, inverse: bool) -> None:
        """With its two parts exchanged before and after, a transform is its inverse."""
        reads, writes = (self._is_across(side) and len(radices_of(length)) > 1 for side in range(2))
        for part in range(0 if reads else 2):
            self._copy(part, 2 * np.arange(length) + (part ^ inverse))
        order = self._transform(length, inverse if reads else None, 2 + inverse if writes else None, scale)
        for part in range(0 if writes else 2):
            self._copy(2 + part, order + (part ^ inverse), scale)

    def real_to_complex(self, half: int, scale: float) -> None:
        self._copy(0, np.arange(2 * half))
        order, k = np.append(self._transform(half), 2 * half), np.arange(half // 2 + 1)
        own, other, target = order[k], order[-k % half], order[half - k]
        self._mirror([own, own + 1, other, other + 1, own, own + 1, target, target + 1], -1j * roots(k, 2 * half))
        for part in range(2):
            self._copy(2 + part, order + part, scale / 2)

    def complex_to_real(self, half: int, scale: float) -> None:
        for part in range(2):
            self._copy(part, 2 * np.arange(half + 1) + part)
        k = np.arange(half // 2 + 1)
        own, other = 2 * k, 2 * (half - k)
        own_y, other_y = (np.where(k, each + 1, _ZEROS) for each in (own, other))  # The two ends count as real.
        self._mirror([own, own_y, other, other_y, own + 1, own, other + 1, other], 1j * roots(-k, 2 * half))
        self._copy(2, (self._transform(half)[:, None] + [1, 0]).ravel(), scale)

    def words(self, blocks: int) -> np.ndarray:
        """The counts, the stages, and then the tables that stand among their arguments."""
        words = np.zeros(3 + STAGE_WORDS * len(self._stages), np.int64)
        words[:3], tables = (len(self._stages), blocks, lanes_of(self.dtype)), [words]
        for number, stage in enumerate(self._stages):
            for at, argument in enumerate(stage, 3 + STAGE_WORDS * number):
                words[at] = sum(map(len, tables)) if np.ndim(argument) else argument
                tables += [argument] if np.ndim(argument) else []
        return np.concatenate(tables)

    def _transform(
        self, length: int, source: int | None = None, target: int | None = None, scale: float = 1
    ) -> np.ndarray:
        """Gives the slot in which each frequency ends. The real parts may come straight from, or go to, an array."""
        span, order = length, np.zeros(1, np.int64)
        for radix in radices_of(length):
            groups, span = length // span, span // radix
            if span == 1 and target is not None:
                rows, factor = np.argsort(order), self._held(np.array(scale, float))
                self._add(routines.butterflies, (radix, True, True), target, groups, rows, factor, self.strides[1])
            else:
                factors = self._held(roots(np.outer(np.arange(span), np.arange(1, radix)), span * radix))
                options = (radix, span == 1, groups == 1 and source is not None)
                self._add(routines.butterflies, options, source or 0, groups, span, factors, self.strides[0])
            order = np.add.outer(2 * span * np.arange(radix), order).ravel()
        return order

    def _is_across(self, side: int) -> bool:
        """Whether each block's lines lie side by side, so that one vector holds a point of each."""
        return bool(np.all(np.diff(self.lines[:, side]) == 1))

    def _mirror(self, slots: list[np.ndarray], factors: np.ndarray) -> None:
        self._add(
            routines.mirrored, (), 0, len(factors), np.stack(slots, -1).ravel() * self.vector, self._held(factors)
        )

    def _copy(self, array: int, slots: np.ndarray, scale: float = 1) -> None:
        side = array // 2
        is_across, stride = self._is_across(side), self.strides[side]
        layout = "across" if is_across else "along" if stride == 1 and len(slots) >= lanes_of(self.dtype) else "neither"
        self._add(
            routines.copied,
            (layout, bool(side)),
            array,
            len(slots),
            stride,
            slots * self.vector,
            self._held(np.array(scale, float)),
        )

    def _held(self, values: np.ndarray) -> int:
        """Add them to the table of numbers, and give their place in it."""
        start = sum(map(len, self.numbers))
        self.numbers.append(values.ravel().view(float))
        return start

    def _add(self, define: Callable[..., None], options: tuple, array: int, *arguments: Any) -> None:
        self._stages.append([routines.stage_routine(define, self.dtype, *options).address, array, *arguments])
