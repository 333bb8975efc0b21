"""The backward pass of a compiled call, as a primitive in its caller's graph.

It is traced straight after the forward pass, on the same tape, which is then cut in two. The forward half also returns
the values that the backward half reads, so the gradient is at the values that were used.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import chain, compress
from types import MethodType
from typing import Any

import numpy as np

from bibun.autodiff import paths
from bibun.autodiff.backward import backpropagate
from bibun.autodiff.graph import Node, ancestors, picked
from bibun.autodiff.variable import Variable
from bibun.backends.guards import same
from bibun.backends.interface import Executable
from bibun.backends.selection import backend
from bibun.capture.heap.layouts import Layout
from bibun.capture.heap.values import ATOMS
from bibun.capture.segments.shared_plans import SharedPlan
from bibun.ops import path_conditions
from bibun.ops.devices import DeviceArray
from bibun.ops.primitive import ArrayType, Primitive, Shape, Value, Wrapper, type_of
from bibun.ops.shaping import broadcast, reshape, transpose
from bibun.ops.sizes import Lengths, substituted
from bibun.tape.masks import marked, read_marks, unmarked
from bibun.tape.rewriting import Rewriter, prune, rewrite
from bibun.tape.tape import Marker, Tape, argument, constant, is_effectful
from bibun.tape.tape import Node as Step
from bibun.tape.tracing import Trace

_FREE = (constant, broadcast, reshape, transpose)
_ZEROS = Marker("zeros")


class _Retained(Primitive):
    """The part of a result's gradient that comes from the call's other results. Only `retain_grad` sees it."""

    name = "compiled"

    def vjp(self, *_: Any) -> Sequence[Value]:
        return [None]


_RETAINED = _Retained()


class Backward(Primitive):
    """Maps the gradients of `results` to those of `leaves`, and to those of the results that others depend on."""

    name = "compiled"
    multiple = True

    def __init__(self, trace: Trace, results: Sequence[Variable], leaves: dict[Node, Variable]) -> None:
        self.types, start = tuple(map(type_of, results)), len(trace.nodes)
        roots: list[Any] = [each._node for each in results]
        seeds = [trace.argument(ArrayType(root.shape, root.dtype)) for root in roots]
        conditions = list(map(paths.conditions, roots))
        with np.errstate(all="ignore"):
            walk = backpropagate([(root, seed, read_marks(seed)) for root, seed in zip(roots, seeds, strict=True)])
            inner = set(ancestors(parent for root in roots for parent in root.parents if parent)) if roots[1:] else ()
            seed_of = {root: seed for root, seed in zip(roots, seeds, strict=True) if root in inner}
            leaves = leaves | {root: result for root, result in zip(roots, results, strict=True) if root in seed_of}
            reached = [
                (node, x - seed_of[node] if node in seed_of else x, mask) for node, x, mask in walk if node in leaves
            ]
            found = [(leaves[node], trace.index_of(marked(x, mask) if mask else x)) for node, x, mask in reached]
        self._bypasses = _bypassed(results) if roots[1:] else {}
        self._conditions: dict[int, list[int]] = {}
        """For the leaves that a branch may leave out, by position: the nodes that say which results reached them."""
        for at, (node, gradient, _) in enumerate(reached if any(conditions) else ()):
            flags = [each.get(node, False) for each in conditions]
            path_conditions.vouch(gradient, reduce(path_conditions.either, flags))
            if any(flag is not True for flag in flags):
                self._conditions[at] = [trace.index_of(np.bool_(x) if type(x) is bool else x) for x in flags]
        self._marks = [mask is not None for _, _, mask in reached]
        self.leaves = [leaf for leaf, _ in found]
        self._leaf_types = [type_of(leaf) for leaf in self.leaves]
        self._seeds, self._gradients = [seed.index for seed in seeds], [index for _, index in found]

        steps = list(trace.nodes)
        live = {*self._gradients, *chain(*self._conditions.values())}
        live.update(index for index in range(start, len(steps)) if is_effectful(steps[index]))
        self.saved: list[int] = []
        """The nodes of the forward pass that the backward pass reads."""
        for index, step in reversed(list(enumerate(steps))):
            # A user's rule may read state that the forward pass did not.
            is_forward = index < start or (step.primitive is argument and index not in self._seeds)
            if index in live and (not is_forward or step.primitive in _FREE):
                live.update(step.operands)
            elif is_forward:
                kind = step.type._replace(weak=False) if index in live else step.type
                steps[index] = Step(argument, (), {}, kind)
                self.saved += [index] * (index in live)
        self._steps = steps
        self._compiled: dict[tuple[bool, ...], tuple[Any, list[bool]]] = {}
        self._lengths: Lengths | None = None

    def share(self, lengths: Lengths) -> None:
        """For a trace whose shapes hold sizes. It has to be known now that the tape can be padded."""
        self._lengths, given = lengths, (True,) * len(self._seeds)
        self._compiled[given] = self._compile(given)

    def attach(
        self, results: Sequence[Variable], parents: list[Any], saved: tuple, reads: tuple, lengths: Shape = ()
    ) -> None:
        """Give the results of one call their creator. Among the `parents`, a result stands for its inner gradient."""
        for at, result in enumerate(parents):
            if isinstance(result, Variable):
                result._own(Node(_RETAINED, {}, [None], [None]))
                parents[at] = result._node
        types = tuple(self._leaf_types), self.types
        if self._lengths is not None:
            types = substituted(types, self._lengths.unknowns(lengths))
        node = Node(self, {"saved": saved, "state": reads and _RulesState(reads), "lengths": lengths}, parents, *types)
        for index, result in enumerate(results):
            result._own(picked(node, index))
        for index, others in self._bypasses.items():
            results[index]._node.bypasses = [weakref.ref(results[at]) for at in others]  # type: ignore[union-attr]

    def masked_vjp(
        self, gradient: list[Value], masks: Any, wanted: Any, operands: Any, result: Any, params: Any
    ) -> tuple[list[Value], list[Any]]:
        saved = params["saved"]
        if params["state"]:
            params["state"].check()
        if any(isinstance(each, Wrapper) and not isinstance(each, DeviceArray) for each in (*gradient, *operands)):
            raise RuntimeError(
                "backward(create_graph=True) cannot pass through the result of a compiled function. Take the "
                "derivative inside the compiled function, or use bb.grad, which differentiates its body."
            )
        given = tuple(each is not None for each in gradient)
        if given not in self._compiled:
            self._compiled[given] = self._compile(given)
        executable, reached = self._compiled[given]
        seeds = [marked(each, mask) for each, mask in zip(gradient, masks, strict=True) if each is not None]
        if any(isinstance(each, DeviceArray) for each in (*saved, *seeds)):
            pulled = iter(executable.tape.replay([*saved, *seeds]))
        else:
            inputs = [*saved, *(np.require(each, None, ["C", "A"]) for each in seeds)]
            pulled = iter(executable(params["lengths"], inputs) if params["lengths"] else executable(inputs))
        found = [next(pulled) if flag else None for flag in reached]
        for at in self._conditions:
            is_reached = [next(pulled) for _ in seeds]
            found[at] = found[at] if any(is_reached) else None
        return list(map(unmarked, found)), [
            read_marks(x) if flag else None for x, flag in zip(found, self._marks, strict=True)
        ]

    def _compile(self, given: tuple[bool, ...]) -> tuple[Executable | SharedPlan, list[bool]]:
        """Leave out what follows only from unused results: it is zero, even where a slope is infinite."""
        seeds = [index for index, flag in zip(self._seeds, given, strict=True) if flag]
        used, unused, steps = set(seeds), set(self._seeds) - set(seeds), list(self._steps)
        for index in range(self._seeds[0], len(steps)):
            step = steps[index]
            if not used.isdisjoint(step.operands):
                used.add(index)
            elif index in unused or not unused.isdisjoint(step.operands):
                unused.add(index)
                if not step.primitive.multiple and step.type.dtype.kind in "fc":
                    steps[index] = Step(_ZEROS, (), {"type": step.type}, step.type)
        reached = [index not in unused for index in self._gradients]
        flags = [index for each in self._conditions.values() for index in compress(each, given)]
        outputs = (*(index for index in self._gradients if index not in unused), *flags)
        tape = rewrite(prune(Tape(tuple(steps), (*self.saved, *seeds), outputs)), [_spread_zero])
        if self._lengths is None:
            return backend()(tape), reached
        return SharedPlan(tape, [Layout(kind, copyable=True) for kind in tape.input_types], self._lengths), reached


def _bypassed(results: Sequence[Variable]) -> dict[int, set[int]]:
    """By position, the other results whose gradients the walk from a result would pass by."""
    roots: list[Any] = [each._node for each in results]
    positions, found = {id(x): at for at, x in enumerate(results)}, dict[Node, set[int]]()
    for node in sorted(ancestors(roots), key=lambda node: -node.order):
        found[node] = {positions[key] for each in node.bypasses if (key := id(each())) in positions}
        found[node].update(*(found[parent] for parent in node.parents if parent))
    return {at: found[root] for at, root in enumerate(roots) if found[root]}


def _spread_zero(new: Rewriter, step: Step) -> int | None:
    if step.primitive is not _ZEROS:
        return None
    return new.insert(Step(broadcast, (new.constant(0, step.type.dtype),), {"shape": step.type.shape}, step.type))


class _RulesState:
    """What users' rules read, as it was after a call. They were traced with that, so it has to stay."""

    def __init__(self, reads: Sequence[tuple[str, Callable[..., Any], tuple]]) -> None:
        self._reads, self._values = reads, [_observed(*read[1:]) for read in reads]

    def check(self) -> None:
        for (path, function, operands), then in zip(self._reads, self._values, strict=True):
            if len(now := _observed(function, operands)) != len(then) or not all(map(_is_unchanged, now, then)):
                raise RuntimeError(
                    f"a derivative rule reads {path}, which has changed since the compiled call that backward() is "
                    "passing through. Call backward() before changing it, or in the compiled function."
                )


def _observed(function: Callable[..., Any], operands: tuple) -> tuple[Any, ...]:
    try:
        value = function(*operands)
    except Exception as error:
        return (type(error),)
    value = value._value if isinstance(value, Variable) else value
    if isinstance(value, np.ndarray):
        return str(value.dtype), *value.shape, value.tobytes()
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    return value if type(value) is tuple else (value,)


def _is_unchanged(now: Any, then: Any) -> bool:
    return now is then or (type(then) in ATOMS and same(now, then))
