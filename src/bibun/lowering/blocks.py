"""Blocks of steps under construction, and the values that lie in memory as they grow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from bibun.lowering.indices import address, identity, through
from bibun.lowering.memory import Buffer, Launch, Step, View, allocate, dense_strides
from bibun.lowering.nest import Operation, Plan, Port, Sketch, Store
from bibun.ops.primitive import Shape
from bibun.ops.shaping import reshape, transpose
from bibun.tape.tape import Node, Site, Tape


class Device(Protocol):
    def is_native(self, node: Node, tape: Tape) -> bool:
        """Whether the node can be part of a loop nest."""

    def plan(self, sketch: Sketch) -> Plan: ...


@dataclass(eq=False)
class Block:
    """Steps that run in order: the whole program, a loop's body or a branch."""

    device: Device
    steps: list[Step] = field(default_factory=list)
    repeats: float = 1
    """About how often it runs in one call."""
    library: "Callable[[Node, Sequence[Held], Block], View | None] | None" = None
    """Adds the steps of a node that is no loop nest, if the device has a library for it, and gives its result."""
    threads: int = 1
    """Among how many threads its nests may be divided."""

    def nested(self, repeats: float = 1) -> "Block":
        return Block(self.device, [], self.repeats * repeats, self.library, self.threads)

    def copy(self, source: View, target: View, site: Site | None = None, *, in_pieces: bool = False) -> None:
        """Each part copies one entry of the first axis, if the views are `in_pieces`."""
        if source == target or 0 in target.shape:
            return
        index = identity(target.shape)
        ports = tuple(
            Port(view.shape, view.dtype, index, view.strides, spacing=view.buffer.spacing) for view in (source, target)
        )
        lengths = tuple(n for n in target.shape if n != 1)
        sketch = Sketch(
            lengths,
            (),
            (Operation("load", (), source.dtype, 0),),
            (Store(0, 1),),
            ports,
            shared=0 if in_pieces else None,
        )
        plan = self.device.plan(sketch)
        target.buffer.spacing = plan.spacings[1] if plan.spacings else None
        self.steps.append(Launch(plan.kernel, [source, target], site))

    def copied(
        self, source: View, strides: Shape | None = None, site: Site | None = None, *, in_pieces: bool = False
    ) -> View:
        target = allocate(source.shape, source.dtype, strides)
        self.copy(source, target, site, in_pieces=in_pieces)
        return target


class Held:
    """A value in memory, with the copies of it in other layouts."""

    def __init__(
        self, view: View, block: Block, copies: dict[Shape, View] | None = None, *, in_pieces: bool = False
    ) -> None:
        self.view, self.buffer, self.shape, self.copies = view, view.buffer, view.shape, copies or {}
        self.in_pieces = in_pieces
        """The first axis has an entry for each part."""
        self._per_part: dict[tuple[int | None, int], Held] = {}
        self.block = block
        """Where it was computed. Copies are made there too, and so stay out of the loops that only read it."""

    def laid_out(self, strides: Shape, site: Site | None) -> View:
        if strides != self.view.strides and strides not in self.copies:
            self.copies[strides] = self.block.copied(self.view, strides, site, in_pieces=self.in_pieces)
        return self.copies.get(strides, self.view)

    def reshaped(self, shape: Shape, site: Site | None) -> "Held":
        view = self.view.reshaped(shape) or self.laid_out(dense_strides(self.view.shape), site).reshaped(shape)
        assert view is not None
        return Held(view, self.block, in_pieces=self.in_pieces)

    def per_part(self, axis: int | None, parts: int) -> "Held":
        """With an entry for each part: its share of `axis`, or else the whole. Copies of that are private."""
        if (axis, parts) not in self._per_part:
            view = self.view
            repeated = view._replace(shape=(parts, *view.shape), strides=(0, *view.strides))
            pieces = repeated if axis is None else view.in_pieces(axis, parts)
            self._per_part[axis, parts] = Held(pieces, self.block, in_pieces=True)
        return self._per_part[axis, parts]

    def viewed(self, node: Node) -> "Held":
        """The result of a node that is a view of this value."""
        source, shape = self.view, node.type.shape
        if node.primitive is reshape:
            return self.reshaped(shape, node.site)
        own = identity(shape)
        index = through(node, source.shape, own)
        assert index is not None
        offset, moves = address(index, source.strides, len(shape))
        strides = tuple(moves[at.steps[0][0]] if at.steps else 0 for at in own)
        return Held(View(source.buffer, source.dtype, shape, strides, source.offset + offset), self.block)


class InPieces(Held):
    """A value of which each part along `axis` lies by itself, as one entry of `pieces`.

    Were the parts interleaved, each core's prefetcher would keep taking lines away from the others.
    """

    def __init__(self, pieces: Held, axis: int) -> None:
        self.pieces, self.axis, self.block, self.buffer, self.copies = pieces, axis, pieces.block, pieces.buffer, {}
        self.parts, *shape = pieces.view.shape
        shape[axis] *= self.parts
        self.shape, self.in_pieces = tuple(shape), False
        self._per_part = {(axis, self.parts): pieces}
        self._whole: View | None = None

    @property
    def view(self) -> View:  # type: ignore[override]
        """A copy of the value in one piece."""
        if self._whole is None:
            pieces = self.pieces.view
            order = sorted(range(len(self.shape)), key=lambda axis: (axis != self.axis, -pieces.strides[axis + 1]))
            self._whole = allocate(self.shape, pieces.dtype, dense_strides(self.shape, order))
            self.block.copy(pieces, self._whole.in_pieces(self.axis, self.parts), in_pieces=True)
        return self._whole

    def viewed(self, node: Node) -> Held:
        shape, pieces = list(node.type.shape), self.pieces.view
        if node.primitive is transpose:
            axes = (0, *(axis + 1 for axis in node.params["axes"]))
            turned = pieces._replace(
                shape=tuple(pieces.shape[n] for n in axes), strides=tuple(pieces.strides[n] for n in axes)
            )
            return InPieces(Held(turned, self.block, in_pieces=True), node.params["axes"].index(self.axis))
        for axis, n in enumerate(shape if node.primitive is reshape else ()):
            if n % self.parts == 0 and math.prod(shape[:axis]) == math.prod(self.shape[: self.axis]):
                shape[axis] //= self.parts
                return InPieces(self.pieces.reshaped((self.parts, *shape), node.site), axis)
        return super().viewed(node)


def constant_view(value: np.ndarray) -> View:
    return View(
        Buffer(contents=np.require(value, requirements=["C", "A"])),
        value.dtype,
        value.shape,
        dense_strides(value.shape),
    )
