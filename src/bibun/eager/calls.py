"""The primitive that stands for one traced call in an eager graph, and the two ways in which its tapes run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.backends.cpu.executable import CpuExecutable
from bibun.backends.cpu.workspace import shared_workspace
from bibun.backends.selection import has_native_code
from bibun.control import tapes
from bibun.control.scan_reverse import with_gradients
from bibun.lowering.expand import drop_barriers
from bibun.ops.contraction import contract
from bibun.ops.cotangents import Mask
from bibun.ops.primitive import PLAIN, ArrayType, Params, Primitive, Value, zeros
from bibun.tape.masks import is_used, marked, unmarked
from bibun.tape.rewriting import rewrite
from bibun.tape.simplify import simplify
from bibun.tape.tape import Tape, argument, constant, subtapes
from bibun.tape.tracing import tracing

Runner = Callable[..., Sequence[Any]]


def trace_call(name: str, function: Callable[..., Any], operands: Sequence[Value], native: bool) -> "Call | bool":
    """False if the call is better left as it is. That includes a call that raises, which then does so as usual."""
    if not all(x.dtype.char in "fd?bBhHiIlLqQ" and x.dtype.isnative and x.size for x in operands):
        return False
    try:
        with tracing() as trace:
            arrays = [trace.argument(ArrayType(x.shape, x.dtype)) for x in operands]
            result = function(*arrays)
            tape = simplify(trace.finish(result if isinstance(result, tuple) else [result]))
    except (ValueError, TypeError, IndexError):
        return False
    native = native and has_native_code()
    writes = [array.index for array in arrays] != trace.inputs
    if writes or (not native and any(node.primitive.multiple for node in tape.nodes)):
        return False
    return Call(name, tape, isinstance(result, tuple), native)


def trace_update(function: Callable[..., None], arrays: Sequence[np.ndarray]) -> Callable[..., Any]:
    """An executable's `run`, which writes where the function does. Without native code, one that fits nothing."""
    if not has_native_code():
        return lambda *arrays: NotImplemented
    with tracing() as trace:
        traced = [trace.argument(ArrayType(x.shape, x.dtype)) for x in arrays]
        function(*traced)
        written = [position for position, x in enumerate(traced) if x.index != trace.inputs[position]]
        tape = trace.finish([traced[position] for position in written])
    return _executable(tape, dict(enumerate(written))).run


class Call(Primitive):
    """Its parameter `saved` is an empty list, which `evaluate` fills for the backward pass."""

    def __init__(self, name: str, tape: Tape, multiple: bool, native: bool) -> None:
        self.name, self.tape, self.multiple, self.native = name, tape, multiple, native
        primitives = {node.primitive for each in (tape, *_inner(tape)) for node in each.nodes}
        self.selects = any(primitive.selects for primitive in primitives)
        self._has_slopes = any(callable(slope) for each in primitives for slope in getattr(each, "slopes", ()))
        self._floats = [kind.dtype.kind in "fc" for kind in tape.input_types]
        self._reads = (*[True] * len(tape.inputs), False)
        self._all_used = [None] * len(tape.inputs)
        self._mask_readers = [
            functools.partial(_used, at) if is_float and _reaches_unmixed(tape, at) else None
            for at, is_float in enumerate(self._floats)
        ]
        self._joint = rewrite(self._with_gradients(tuple(self._floats), exact=False), [drop_barriers])
        results, gradients = self._joint.outputs[: len(tape.outputs)], self._joint.outputs[len(tape.outputs) :]
        # Kernels compute again what they need: that costs less than keeping it.
        forward = set() if native else tapes.ancestors(self._joint, results)
        held = {index for index in forward if _is_new(self._joint, index)}
        self._saved = sorted(held & tapes.ancestors(self._joint, gradients, held))
        starts = self._joint.inputs[: len(tape.inputs)]
        seeded = tapes.dependents(self._joint, [index not in starts for index in self._joint.inputs])
        checks = [index for index in tapes.effects(self._joint) if index not in seeded]
        self._forward = self._runner(tapes.section(self._joint, starts, [*results, *self._saved], checks))
        self._gradients = tapes.scattered(self._floats, gradients)
        self._backward: dict[tuple[bool, ...], Runner] = {}
        self._exact: dict[tuple[bool, ...], Tape] = {}

    def evaluate(self, *arrays: Value, saved: list[Value]) -> Any:
        values = self._forward(*arrays)
        count = len(self.tape.outputs)
        saved += values[count:]
        return tuple(values[:count]) if self.multiple else values[0]

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return self._reads

    def masked_vjp(
        self, gradient: Any, mask: Any, wanted: Any, operands: Sequence[Value], result: Any, params: Params
    ) -> tuple[Sequence[Value], Sequence[Any]]:
        saved = params["saved"]
        if mask is None and not self.selects and type(gradient) in PLAIN and PLAIN.issuperset(map(type, operands)):
            backward = self._backward.get(wanted) or self._make_backward(wanted)
            return backward(*operands, gradient, *saved), self._all_used
        if self.multiple:
            seeds = [zeros(kind) if x is None else x for x, kind in zip(gradient, self.tape.output_types, strict=True)]
            masks = [Mask(lambda: np.False_) if x is None else each for x, each in zip(gradient, mask, strict=True)]
        else:
            seeds, masks = [gradient], [mask]
        is_selected = mask is not None and any(masks)
        if PLAIN.issuperset(map(type, (*seeds, *operands))):
            pulled = (self._backward.get(wanted) or self._make_backward(wanted))(*operands, *seeds, *saved)
            # The quick pass does not know which results are unused, which matters only if a slope is not finite.
            if not (is_selected and self._has_slopes) or all(x is None or np.isfinite(x).all() for x in pulled):
                if not (is_selected or self.selects):
                    return pulled, self._all_used
                exact = Mask(lambda: self._exactly(wanted, operands, seeds, masks))
                return pulled, [read and Mask(read, exact) for read in self._mask_readers]
        pulled = self._exactly(wanted, operands, seeds, masks)
        return list(map(unmarked, pulled)), [None if x is None else Mask(functools.partial(is_used, x)) for x in pulled]

    def _exactly(self, wanted: tuple[bool, ...], operands: Sequence[Value], seeds: list, masks: list) -> list[Value]:
        """The gradients, `marked`, by replaying the primitives. They can be differentiated in turn."""
        if wanted not in self._exact:
            joint = self._with_gradients(wanted, exact=True)
            self._exact[wanted] = tapes.section(joint, joint.inputs, joint.outputs[len(seeds) :])
        return tapes.scattered(wanted, self._exact[wanted].replay([*operands, *map(marked, seeds, masks)]))

    def _with_gradients(self, wanted: tuple[bool, ...], *, exact: bool) -> Tape:
        def finish(_: bool, gradients: list[Value], masks: list[Any]) -> list[Value]:
            return list(map(marked, gradients, masks)) if exact else gradients

        return with_gradients(self.tape, wanted, [True] * len(self.tape.outputs), [exact], finish)

    def _make_backward(self, wanted: tuple[bool, ...]) -> Runner:
        outputs = [index for index, flag in zip(self._gradients, wanted, strict=True) if flag]
        self._backward[wanted] = self._runner(
            tapes.section(self._joint, [*self._joint.inputs, *self._saved], outputs), wanted
        )
        return self._backward[wanted]

    def _runner(self, tape: Tape, places: Sequence[bool] | None = None) -> Runner:
        """It gives the tape's results at the flagged `places`, and None at the others."""
        return (_natively if self.native else _through_numpy)(tape, places or [True] * len(tape.outputs))


def _executable(tape: Tape, writes: dict[int, int] | None = None) -> Any:
    # These are kept for good, one for each layer and shape, so memory of their own would pile up.
    return CpuExecutable(tape, writes, workspace=shared_workspace)


def _natively(tape: Tape, places: Sequence[bool]) -> Runner:
    executable = _executable(tape)

    def run(*arrays: Value) -> list[Value]:
        results = [np.empty(kind.shape, kind.dtype) for kind in executable.result_types]
        if executable.run(*arrays, *results) is NotImplemented:
            results = executable([np.require(x, None, ["C", "A", "E"]) for x in arrays])
        # NumPy gives scalars, and so does a small call.
        return tapes.scattered(places, [x if x.ndim else x[()] for x in results])

    return run


def _through_numpy(tape: Tape, places: Sequence[bool]) -> Runner:
    """The tape as one Python function. Its results are never its arguments or constants, nor views of them."""
    names: dict[str, Any] = {"array": np.array}
    lines = [f"def run({', '.join(f'v{index}' for index in tape.inputs)}):"]
    for index, (primitive, operands, params, _, _) in enumerate(tape.nodes):
        if primitive is constant:
            names[f"v{index}"] = params["value"]
        elif primitive is not argument:
            names[f"f{index}"] = primitive.specialised(*(tape.nodes[each].type for each in operands), **params)
            lines.append(f"  v{index} = f{index}({', '.join(f'v{operand}' for operand in operands)})")
    results = [f"v{index}" if _is_new(tape, index, or_view=True) else f"array(v{index})" for index in tape.outputs]
    exec("\n".join([*lines, f"  return [{', '.join(map(str, tapes.scattered(places, results)))}]"]), names)
    return names["run"]


def _is_new(tape: Tape, index: int, *, or_view: bool = False) -> bool:
    node = tape.nodes[index]
    while or_view and node.primitive.views:
        node = tape.nodes[node.operands[0]]
    return node.primitive not in (argument, constant) and not node.primitive.views


def _reaches_unmixed(tape: Tape, position: int) -> bool:
    """Whether an input reaches a result other than through a contraction, which uses every element."""
    products = [index for index, node in enumerate(tape.nodes) if node.primitive is contract]
    return tape.inputs[position] in tapes.ancestors(tape, tape.outputs, products)


def _inner(tape: Tape) -> list[Tape]:
    return [each for node in tape.nodes for each in subtapes(node)]


def _used(position: int, gradients: list[Value]) -> Value:
    return is_used(gradients[position])
