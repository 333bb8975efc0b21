"""One trace of a function, as a generated Python function that checks, runs and rebuilds."""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

import numpy as np

from bibun.autodiff.graph import Node
from bibun.autodiff.variable import Variable
from bibun.compiler.calls.deferring import Factors
from bibun.compiler.calls.guards import Guards
from bibun.compiler.calls.inputs import Inputs, supplied_slots
from bibun.compiler.calls.layouts import Layout, run_adapted, span
from bibun.compiler.calls.outputs import Outputs
from bibun.compiler.calls.source import Source
from bibun.compiler.cpu import runtime
from bibun.compiler.cpu.executable import Executable
from bibun.compiler.state import stand_ins
from bibun.compiler.state.caches import watching_caches
from bibun.compiler.state.forbidden import watching_files_and_dates, watching_global_generators
from bibun.compiler.state.reach import Reach
from bibun.compiler.state.slots import MISSING, Slot
from bibun.compiler.state.stand_ins import Scene, is_grad, standing_in
from bibun.ops import levels
from bibun.ops.primitive import ArrayType
from bibun.tape.rewriting import prune
from bibun.tape.tape import Site, Tape, subtapes
from bibun.tape.tracing import GENERATED, CompileError, Traced, is_users, refusals, tracing, user_site

MISS: Any = object()
"""What `Program.attempt` returns when the program does not fit the call."""

_buffers: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()
"""Each Variable's gradient buffer, which all programs share."""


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


class Plan:
    """A tape with the layouts of its inputs. It is compiled when first run."""

    def __init__(self, tape: Tape, layouts: Sequence[Layout]) -> None:
        self.tape, self.layouts = tape, layouts
        self.key = (_fingerprint(tape), [(*layout[:3], layout.on_card) for layout in layouts])
        self.on_card = any(layout.on_card for layout in layouts)

    @functools.cached_property
    def executable(self) -> Any:
        written = [position for position, layout in enumerate(self.layouts) if layout.written]
        if self.on_card:
            from bibun.compiler.cuda.executable import CudaExecutable

            on_host = [position for position, layout in enumerate(self.layouts) if not layout.on_card]
            return CudaExecutable(self.tape, dict(enumerate(written)), on_host)
        strides = {position: each.strides for position, each in enumerate(self.layouts) if each.strides is not None}
        return Executable(self.tape, dict(enumerate(written)), strides)


class Program:
    """Made by tracing what `reach` has as its third root, on the `args` and `kwargs` that are its first two."""

    plan: Plan

    def __init__(self, reach: Reach, policy: Policy) -> None:
        self._source = Source()
        _check_arguments(reach)
        scene, inputs, outputs, rebound = self._trace(reach, policy, joined=[])
        if joined := inputs.conflicts():
            for group in joined:
                if span(group) is None:
                    scene.refuse(
                        inputs.path(group[0]),
                        f"{' and '.join(map(inputs.path, group))} share memory that is written, but not a dtype and "
                        "alignment. Copy one of them.",
                    )
            self._source = Source()
            scene, inputs, outputs, rebound = self._trace(reach, policy, joined)
        guards = Guards(self._source, scene, inputs, {slot for slot, _ in rebound}, policy.replaced)
        self.assumptions, self._watched = guards.assumptions, guards.watches.rows()
        self.text = self._write(guards, inputs, outputs, has_effects=bool(rebound))
        self.is_setup = any(_is_setup(*effect) for effect in rebound) and not any(map(subtapes, self.plan.tape.nodes))
        """It makes state that was not there, so the next call will need another trace."""

    def link(self, plans: Sequence[Plan], miss: Callable[..., Any]) -> None:
        """Make `call`, which hands a call that does not fit to `miss`, and `attempt`, which returns MISS."""
        layouts, watched = self.plan.layouts, self._watched
        self.plan = plan = next((each for each in plans if each.key == self.plan.key), self.plan)
        namespace = self._source.namespace
        del self._source
        exec(compile(self.text, GENERATED, "exec"), namespace)
        self.call = call = namespace.pop("call")
        names = tuple("give_up" if name == "miss" else name for name in call.__code__.co_names)
        self.attempt = types.FunctionType(call.__code__.replace(co_names=names), namespace)
        running = weakref.ref(call)

        def retry(*arrays: Any) -> Any:
            def run(*adapted: Any) -> Any:
                names = running().__globals__  # type: ignore[union-attr]
                if names["run"] is not plan.executable.run:
                    names |= {"run": plan.executable.run, "changed": runtime.watcher(watched)}
                return plan.executable.run(*adapted)

            return run(*arrays) if plan.on_card else run_adapted(run, layouts, arrays)

        namespace |= _HELPERS | _array_helpers(plan) | {"retry": retry, "miss": miss}

    def _trace(
        self, reach: Reach, policy: Policy, joined: list[list[np.ndarray]]
    ) -> tuple[Scene, Inputs, Outputs, list[tuple[Slot, Any]]]:
        with tracing(under_variables=True) as trace:
            inputs = Inputs(trace, reach, policy.numbers, joined)
            with standing_in(reach, inputs.stand_ins, lifting=policy.lifting) as scene:
                computed = {id(each) for each in reach.variables if each.creator is not None}
                nodes = [_start_graph(variable) for variable in reach.variables]
                result = _run(scene)
                rebound = scene.rebound(constants=policy.constants)
                switches = self._gradient_switches(scene, nodes, computed, rebound)
                outputs = Outputs(self._source, scene, inputs, result, rebound)
                outputs.lines[:0] = switches
            if (array := inputs.unseen_write()) is not None:
                scene.refuse(
                    inputs.path(array),
                    f"Python reads the contents of {inputs.path(array)}, which the function also changes, so they "
                    "would be stale. Keep them as arrays, with np.where or bb.cond for a branch.",
                )
            used = {operand for node in trace.nodes for operand in node.operands}
            inputs.touch(used.union(index for _, index in outputs.arrays()))
        return scene, inputs, outputs, rebound

    def _gradient_switches(
        self, scene: Scene, nodes: list[Node | None], computed: set[int], rebound: list[tuple[Slot, Any]]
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
                lines.append(f"{self._source.name(variable)}.requires_grad = {variable.requires_grad}")
        return lines

    def _defer(self, tape: Tape, guards: Guards, outputs: Outputs) -> list[str]:
        """Have the tape return the factors of some gradients instead. Gives the slots that will hold those."""
        factors, slots = Factors(tape), []
        for name, index, variable in list(outputs.gradients):
            if id(variable) in guards.pinned and (deferred := factors.defer(index)):
                self._source.namespace[name] = deferred
                outputs.gradients = [each for each in outputs.gradients if each[0] != name]
                slots.append(f"{self._source.name(variable)}._grad")
        outputs.kept = [(self._source.constant(buffer), index) for index, buffer in factors.buffers.items()]
        return slots

    def _write(self, guards: Guards, inputs: Inputs, outputs: Outputs, has_effects: bool) -> str:
        source, nodes = self._source, inputs.trace.nodes
        listed = inputs.listed(source)
        starts = tuple(each.stand_in.start for each in listed)
        whole = Tape(tuple(nodes[: outputs.forward_length]), starts, ())
        deferred = [] if any(each.layout.on_card for each in listed) else self._defer(whole, guards, outputs)
        results = [each.stand_in.index for each in listed if each.layout.written]
        results += [index for _, index in outputs.arrays()]
        self.plan = Plan(prune(Tape(whole.nodes, starts, tuple(results))), [each.layout for each in listed])

        def empty(kind: ArrayType) -> str:
            return f"empty({kind.shape}, {source.constant(kind.dtype)})"

        body = [f"{name} = {empty(nodes[index].type)}" for name, index in outputs.fresh]
        for name, index, variable in outputs.gradients:
            kind = nodes[index].type
            if id(variable) in guards.pinned:
                buffer = _array_helpers(self.plan)["empty"](*kind[:2])
                source.namespace[name] = _buffers.setdefault((id(variable), kind, type(buffer)), buffer)
            else:
                body.append(f"if type({name} := {source.name(variable)}._grad) is not ndarray: {name} = {empty(kind)}")
        arrays = [each.expression for each in listed] + [name for name, _ in outputs.arrays()]
        passed = ", ".join(arrays)
        running = f"if run({passed}) is not None and retry({passed}) is not None: break"
        if deferred:  # A call that fails has overwritten some of the factors.
            body += ["try:", f"  {running}", "except BaseException:", f"  {' = '.join(deferred)} = None", "  raise"]
        else:
            body.append(running)
        if has_effects:
            # Another thread's trace would take these writes for its own function's.
            body.append("if scenes: wait()")
        mode = f"if innermost() or paused() {'<' if levels.paused() >= 0 else '>='} 0: break"
        watched = ["if changed():", *(f"  {line}" for line in guards.watched_lines)] * bool(guards.watched_lines)
        return "\n".join(
            [
                "def call(*args, **kwargs):\n  while True:\n    try:",
                *(f"      {line}" for line in (mode, *watched, *guards.lines)),
                "    except Exception: break",
                *(f"    {line}" for line in (*body, *outputs.lines, f"return {outputs.result}")),
                "  return miss(args, kwargs)",
            ]
        )


def _array_helpers(plan: Plan) -> dict[str, Any]:
    """What the generated function makes its results with."""
    if not plan.on_card:
        return {"empty": np.empty, "ndarray": np.ndarray}
    from bibun.compiler.cuda import arrays

    return {"empty": arrays.empty, "ndarray": arrays.CudaArray}


def _wait() -> None:
    with stand_ins.lock:
        pass


_HELPERS = {
    "asarray": np.asarray,
    "new": object.__new__,
    "innermost": levels.innermost,
    "paused": levels.paused,
    "scenes": stand_ins.scenes,
    "wait": _wait,
    "give_up": lambda args, kwargs: MISS,
    # Until `retry` has compiled the plan.
    "run": lambda *arrays: NotImplemented,
    "changed": lambda: True,
}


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


def _is_setup(slot: Slot, new: Any) -> bool:
    return not is_grad(slot) and (slot.value is None or slot.value is MISSING) and new is not None


def _fingerprint(value: Any) -> Any:
    """Something that is equal for tapes that compute the same thing in the same way."""
    if isinstance(value, Tape):
        nodes = [
            (*node[:2], node.type, [*node.params], [*map(_fingerprint, node.params.values())]) for node in value.nodes
        ]
        return nodes, value.inputs, value.outputs
    if isinstance(value, tuple):
        return [*map(_fingerprint, value)]
    return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value
