"""One trace of a function, as a generated Python function that checks, runs and rebuilds."""

import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.backends.cpu import runtime
from bibun.backends.selection import has_native_code
from bibun.capture.calls.deferring import Factors
from bibun.capture.calls.guards import Guards
from bibun.capture.calls.inputs import Inputs
from bibun.capture.calls.layouts import run_adapted
from bibun.capture.calls.outputs import Outputs
from bibun.capture.calls.plans import Plan
from bibun.capture.calls.recording import Policy, record_call
from bibun.capture.state import stand_ins
from bibun.capture.state.reach import Reach
from bibun.capture.state.slots import MISSING, Slot
from bibun.capture.state.stand_ins import is_grad
from bibun.ops import levels
from bibun.ops.primitive import ArrayType
from bibun.tape.rewriting import prune
from bibun.tape.tape import Tape, subtapes
from bibun.tape.tracing import GENERATED

MISS: Any = object()
"""What `Program.attempt` returns when the program does not fit the call."""

_buffers: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()
"""Each Variable's gradient buffer, which all programs share."""


class Program:
    """Traces the call that `reach` starts from. `link` then makes the function."""

    plan: Plan

    def __init__(self, reach: Reach, policy: Policy) -> None:
        self._source, scene, inputs, outputs, rebound = record_call(reach, policy)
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
                    names["run"] = plan.executable.run
                    if has_native_code():
                        names["changed"] = runtime.watcher(watched)
                return plan.executable.run(*adapted)

            return run(*arrays) if plan.on_card else run_adapted(run, layouts, arrays)

        namespace |= _HELPERS | _array_helpers(plan) | {"retry": retry, "miss": miss}

    def _defer(self, tape: Tape, guards: Guards, outputs: Outputs) -> None:
        """Have the tape return the factors of some gradients instead."""
        factors = Factors(tape)
        for name, index, variable in list(outputs.gradients):
            if id(variable) in guards.pinned and (deferred := factors.defer(index)):
                self._source.namespace[name] = deferred
                outputs.gradients = [each for each in outputs.gradients if each[0] != name]
        outputs.kept = [(self._source.constant(buffer), index) for index, buffer in factors.buffers.items()]

    def _write(self, guards: Guards, inputs: Inputs, outputs: Outputs, has_effects: bool) -> str:
        source, nodes = self._source, inputs.trace.nodes
        listed = inputs.listed(source)
        starts = tuple(each.stand_in.start for each in listed)
        whole = Tape(tuple(nodes[: outputs.forward_length]), starts, ())
        trained = ", ".join(source.name(variable) for _, _, variable in outputs.gradients)
        if not any(each.layout.on_card for each in listed):
            self._defer(whole, guards, outputs)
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
        if trained:
            body += ["try:", f"  {running}", "except BaseException:", f"  drop_buffers({trained})", "  raise"]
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
    from bibun.backends.cuda import arrays

    return {"empty": arrays.empty, "ndarray": arrays.CudaArray}


def _drop_buffers(*variables: Variable) -> None:
    """A call that fails has overwritten some gradients' buffers and factors, and left others as they were."""
    for variable in variables:
        if not isinstance(variable._grad, Variable):
            variable._grad = None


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
    "drop_buffers": _drop_buffers,
    "give_up": lambda args, kwargs: MISS,
    # Until `retry` has compiled the plan.
    "run": lambda *arrays: NotImplemented,
    "changed": lambda: True,
}


def _is_setup(slot: Slot, new: Any) -> bool:
    return not is_grad(slot) and (slot.value is None or slot.value is MISSING) and new is not None
