"""Blocks of steps under construction, and the values that have been materialized in memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from bibun.lowering.indices import address, identity, loops_of, through
from bibun.lowering.memory import Buffer, Launch, Partition, Shortfall, Step, View, allocate, dense_strides
from bibun.lowering.nest import BufferAccess, LoopNest, Operation, Schedule, Store
from bibun.ops.primitive import Shape
from bibun.ops.shaping import reshape, transpose
from bibun.tape.tape import Node, Site, Tape


class Scheduler(Protocol):
    @property
    def blocks_sums(self) -> bool:
        """Whether its kernels cut a product's long sums into blocks themselves."""

    def is_native(self, node: Node, tape: Tape) -> bool:
        """Whether the node can be part of a loop nest."""

    def schedule(self, nest: LoopNest) -> Schedule: ...


@dataclass(eq=False)
class Block:
    """Steps that run in order: the whole program, a loop's body or a branch."""

    scheduler: Scheduler
    steps: list[Step] = field(default_factory=list)
    repeats: float = 1
    """About how often it runs in one call."""
    library: "Callable[[Node, Sequence[Materialized], Block], Sequence[View] | None] | None" = None
    """Adds the steps of a node that is no loop nest, if the device has a library for it, and gives its results."""
    threads: int = 1
    """The most threads that its nests may be sharded over."""
    prepare: Callable[[Tape], Tape] = lambda tape: tape
    """The device's own rewriting of each tape that is lowered."""

    def nested(self, repeats: float = 1) -> "Block":
        return Block(self.scheduler, [], self.repeats * repeats, self.library, self.threads, self.prepare)

    def copy(self, source: View, target: View, site: Site | None = None, like: "Materialized | None" = None) -> None:
        """If the views are `like` a sharded value, each shard copies one entry of their first axis."""
        if source == target or 0 in target.shape:
            return
        index = identity(target.shape)
        accesses = tuple(
            BufferAccess(view.shape, view.dtype, index, view.strides, shard_stride=view.buffer.shard_stride)
            for view in (source, target)
        )
        lengths, short = tuple(n for n in target.shape if n != 1), like.shortfall if like else None
        nest = LoopNest(
            lengths,
            (),
            (Operation("load", (), source.dtype, 0),),
            (Store(0, 1),),
            accesses,
            shard_loop=0 if like and like.is_sharded else None,
            shortfall=short and short._replace(place=loops_of((index[short.place],))[0]),
        )
        schedule = self.scheduler.schedule(nest)
        target.buffer.shard_stride = schedule.shard_strides[1] if schedule.shard_strides else None
        self.steps.append(Launch(schedule.kernel, [source, target], site))

    def copy_all(self, sources: Sequence[View], targets: Sequence[View]) -> None:
        """Copy as if at once: a target may be another's source."""
        pending = [(source, target) for source, target in zip(sources, targets, strict=True) if source != target]
        changing = {target.buffer for _, target in pending}
        for source, target in [(self.copied(s) if s.buffer in changing else s, t) for s, t in pending]:
            self.copy(source, target)

    def copied(
        self, source: View, strides: Shape | None = None, site: Site | None = None, like: "Materialized | None" = None
    ) -> View:
        target = allocate(source.shape, source.dtype, strides)
        self.copy(source, target, site, like)
        return target


class Materialized:
    """A value in memory, with the copies of it in other layouts."""

    shortfall: Shortfall | None = None

    def __init__(
        self, view: View, block: Block, copies: dict[Shape, View] | None = None, *, is_sharded: bool = False
    ) -> None:
        self.view, self.buffer, self.shape, self.copies = view, view.buffer, view.shape, copies or {}
        self.is_sharded = is_sharded
        """The first axis indexes the shards."""
        self._per_shard: dict[tuple[int | None, Partition], Materialized] = {}
        self.block = block
        """Where it was computed. Copies are made there too, and so stay out of the loops that only read it."""

    def laid_out(self, strides: Shape, site: Site | None) -> View:
        if strides != self.view.strides and strides not in self.copies:
            self.copies[strides] = self.block.copied(self.view, strides, site, like=self)
        return self.copies.get(strides, self.view)

    def reshaped(self, shape: Shape, site: Site | None) -> "Materialized":
        view = self.view.reshaped(shape) or self.laid_out(dense_strides(self.view.shape), site).reshaped(shape)
        assert view is not None
        return Materialized(view, self.block, is_sharded=self.is_sharded)

    def per_shard(self, axis: int | None, partition: Partition) -> "Materialized":
        """With a first axis over shards: each is a slice of `axis`, or without one a replica of the whole."""
        if (axis, partition) not in self._per_shard:
            view = self.view
            repeated = view._replace(shape=(partition.shards, *view.shape), strides=(0, *view.strides))
            stacked = Materialized(
                repeated if axis is None else view.sharded(axis, partition), self.block, is_sharded=True
            )
            stacked.shortfall = None if axis is None else partition.shortfall(1 + axis, view.shape[axis])
            self._per_shard[axis, partition] = stacked
        return self._per_shard[axis, partition]

    def viewed(self, node: Node) -> "Materialized":
        """The result of a node that is a view of this value."""
        source, shape = self.view, node.type.shape
        if node.primitive is reshape:
            return self.reshaped(shape, node.site)
        own = identity(shape)
        index = through(node, source.shape, own)
        assert index is not None
        offset, loop_strides = address(index, source.strides, len(shape))
        strides = tuple(loop_strides[at.steps[0][0]] if at.steps else 0 for at in own)
        return Materialized(View(source.buffer, source.dtype, shape, strides, source.offset + offset), self.block)


class Sharded(Materialized):
    """A value whose shards along `axis` each lie in memory of their own, as one entry of `stacked`.

    Were the shards interleaved, each core's prefetcher would keep taking lines away from the others.
    """

    def __init__(self, stacked: Materialized, axis: int, partition: Partition) -> None:
        self.stacked, self.axis, self.block, self.buffer, self.copies = stacked, axis, stacked.block, stacked.buffer, {}
        _, *shape = stacked.view.shape
        shape[axis] = shape[axis] // partition.own * partition.whole
        self.shape, self.is_sharded, self.partition = tuple(shape), False, partition
        stacked.shortfall = partition.shortfall(1 + axis, shape[axis])
        self._per_shard = {(axis, partition): stacked}
        self._whole: View | None = None

    @property
    def view(self) -> View:  # type: ignore[override]
        """The whole value in one array: an all-gather, made on first use."""
        if self._whole is None:
            stacked = self.stacked.view
            order = sorted(range(len(self.shape)), key=lambda axis: (axis != self.axis, -stacked.strides[axis + 1]))
            self._whole = allocate(self.shape, stacked.dtype, dense_strides(self.shape, order))
            self.block.copy(stacked, self._whole.sharded(self.axis, self.partition), like=self.stacked)
        return self._whole

    def viewed(self, node: Node) -> Materialized:
        shape, stacked = list(node.type.shape), self.stacked.view
        if node.primitive is transpose:
            axes = (0, *(axis + 1 for axis in node.params["axes"]))
            turned = stacked._replace(
                shape=tuple(stacked.shape[n] for n in axes), strides=tuple(stacked.strides[n] for n in axes)
            )
            axis = node.params["axes"].index(self.axis)
            return Sharded(Materialized(turned, self.block, is_sharded=True), axis, self.partition)
        for axis, n in enumerate(shape if node.primitive is reshape else ()):
            if self.partition.fits(n) and math.prod(shape[:axis]) == math.prod(self.shape[: self.axis]):
                shape[axis] = self.partition.share(n)
                return Sharded(self.stacked.reshaped((stacked.shape[0], *shape), node.site), axis, self.partition)
        return super().viewed(node)


def constant_view(value: np.ndarray) -> View:
    return View(
        Buffer(contents=np.require(value, requirements=["C", "A"])),
        value.dtype,
        value.shape,
        dense_strides(value.shape),
    )
