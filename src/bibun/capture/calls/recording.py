"""Runs a function on stand-ins, and refuses what a compiled call could not repeat."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.graph import Node
from bibun.autodiff.variable import Variable
from bibun.capture.calls.inputs import Inputs, supplied_slots
from bibun.capture.calls.layouts import span
from bibun.capture.calls.outputs import Outputs
from bibun.capture.calls.source import Source
from bibun.capture.state.caches import watching_caches
from bibun.capture.state.forbidden import watching_files_and_dates, watching_global_generators
from bibun.capture.state.reach import Reach
from bibun.capture.state.slots import Slot
from bibun.capture.state.stand_ins import Scene, is_grad, standing_in
from bibun.tape.tape import Site
from bibun.tape.tracing import CompileError, Traced, is_users, refusals, tracing, user_site


@dataclass(frozen=True)
class Policy:
    """What earlier traces of a function have shown."""

    numbers: Collection[Slot]
    """Slots whose numbers are to be run-time inputs."""
    replaced: Collection[str]
    """Paths at which new objects keep appearing."""
    constants: bool
    """The function may store constants, since it has been seen to store the same ones each time."""
    lifting: bool
    """It needs traced arrays from the NumPy functions that do not dispatch."""


class Recording(NamedTuple):
    source: Source
    scene: Scene
    inputs: Inputs
    outputs: Outputs
    rebound: list[tuple[Slot, Any]]
    """The slots that the function has set, with their new values."""


def record_call(reach: Reach, policy: Policy) -> Recording:
    """Trace what `reach` has as its third root, on the `args` and `kwargs` that are its first two."""
    _check_arguments(reach)
    recording = _record(reach, policy, joined=[])
    joined = recording.inputs.conflicts()
    for group in joined:
        if span(group) is None:
            paths = list(map(recording.inputs.path, group))
            recording.scene.refuse(
                paths[0],
                f"{' and '.join(paths)} share memory that is written, but not a dtype and alignment. Copy one of them.",
            )
    return _record(reach, policy, joined) if joined else recording


def _record(reach: Reach, policy: Policy, joined: list[list[np.ndarray]]) -> Recording:
    source = Source()
    with tracing(under_variables=True) as trace:
        inputs = Inputs(trace, reach, policy.numbers, joined)
        with standing_in(reach, inputs.stand_ins, lifting=policy.lifting) as scene:
            computed = {id(each) for each in reach.variables if each.creator is not None}
            nodes = [_start_graph(variable) for variable in reach.variables]
            result = _run(scene)
            rebound = scene.rebound(constants=policy.constants)
            switches = _gradient_switches(source, scene, nodes, computed, rebound)
            outputs = Outputs(source, scene, inputs, result, rebound)
            outputs.lines[:0] = switches
        if (array := inputs.unseen_write()) is not None:
            scene.refuse(
                inputs.path(array),
                f"Python reads the contents of {inputs.path(array)}, which the function also changes, so they "
                "would be stale. Keep them as arrays, with np.where or bb.cond for a branch.",
            )
        used = {operand for node in trace.nodes for operand in node.operands}
        inputs.touch(used.union(index for _, index in outputs.arrays()))
    trace.layouts.given.clear()  # With the stand-ins it makes a cycle, which would keep the arguments alive.
    return Recording(source, scene, inputs, outputs, rebound)


def _gradient_switches(
    source: Source, scene: Scene, nodes: list[Node | None], computed: set[int], rebound: list[tuple[Slot, Any]]
) -> list[str]:
    """Lines that repeat changes to `requires_grad`. No other change to an earlier Variable's graph can be."""
    lines = []
    reached = {id(slot.owner) for slot, new in rebound if is_grad(slot) and new is not None}
    for variable, node in zip(scene.reach.variables, nodes, strict=True):
        path = scene.reach.holders[id(variable)].path
        if id(variable) in reached and id(variable) in computed:
            scene.refuse(
                "backward",
                f"backward() reaches {path}, which was computed outside this call, and cannot go on into that "
                "graph. Use .detach() on it, or compute it inside the function.",
            )
        if variable.creator is not None:
            scene.refuse(
                path,
                f"{path} is changed in place by something that needs a gradient. Bind a new Variable "
                "(total = total + x), or write the value alone (total.data += x.data).",
            )
        if variable._node is not node:
            lines.append(f"{source.name(variable)}.requires_grad = {variable.requires_grad}")
    return lines


def _check_arguments(reach: Reach) -> None:
    for slot in supplied_slots(reach):
        if isinstance(slot.value, np.ndarray) and id(slot.value) not in reach.arrays:
            raise CompileError(
                f"{slot.path} is a {type(slot.value).__name__} of dtype "
                f"{slot.value.dtype}, but a compiled function takes plain arrays of real numbers. Convert it first, "
                "with np.asarray, .filled(value), .real or .astype(float).",
                user_site(),
                final=True,
            )


def _start_graph(variable: Variable) -> Node | None:
    """Make an earlier result a leaf, since the graph behind it is not part of the trace."""
    if variable.creator is not None:
        variable._own(Node(None, {}, ()))
    return variable._node


def _run(scene: Scene) -> Any:
    args, kwargs, function = scene.roots[:3]
    collected: list[CompileError] = []
    token = refusals.set(collected)
    try:
        with (
            watching_global_generators(scene.reach.imports, scene.reach.names, scene.refuse),
            watching_files_and_dates(scene.reach.users_names, scene.refuse),
            watching_caches(scene.reach.caches, scene.reach.anchors, scene.refuse),
        ):
            result = function(*args, **kwargs)
    except Exception as error:
        # NumPy turns some refusals into vaguer errors of its own.
        sites = [
            Site(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__) if is_users(frame)
        ]
        if collected and sites and not isinstance(error, CompileError) and collected[-1].site == sites[-1]:
            raise collected[-1] from None
        if (
            isinstance(error, AttributeError)
            and isinstance(error.obj, Traced)
            and hasattr(np.ndarray, error.name or "")
        ):
            raise CompileError(
                f"a traced array has no memory yet, and no .{error.name}. Do this outside the compiled function.",
                sites[-1] if sites else user_site(),
            ) from error
        raise
    finally:
        refusals.reset(token)
    for name in scene.reach.unimported.intersection(sys.modules):
        scene.refuse(name, f"the function imports {name} for the first time. Import it outside.")
    for refusal in collected:
        # A traceback starts at the frame that caught the error. Where that is bibun's, it found another way.
        if refusal.__traceback__ is not None and is_users(refusal.__traceback__.tb_frame):
            raise refusal
    return result
