"""What reads the running frame or its context: `super`, `locals`, `eval` and context variables."""

import contextvars
import types
from typing import Any

from bibun.backends.guards import MISSING
from bibun.capture.heap.overlay import Effect
from bibun.capture.interpreter.bytecode import NULL
from bibun.capture.interpreter.frames import Frame, Machine, is_expression
from bibun.capture.interpreter.models.objects import attribute_or
from bibun.capture.interpreter.models.registry import models
from bibun.capture.origins import is_in_engine

models(globals)(lambda machine: machine.heap.pin(machine.frames[-1].globals))


def _setting(variable: Any, _: None) -> Any:
    return variable.get(MISSING)


@models(contextvars.ContextVar.get)
def _get_setting(machine: Machine, variable: Any, *default: Any) -> Any:
    """The engine's settings are those of the trace itself. Any other is state."""
    if is_in_engine(machine.frames[-1].globals):
        return variable.get(*default)
    if (value := machine.heap.get(_setting, variable, None)) is not MISSING:
        return value
    return default[0] if default else machine.heap.pin(contextvars.Context().run(variable.get))


@models(contextvars.ContextVar.set)
def _set_setting(machine: Machine, variable: Any, value: Any) -> Any:
    if is_in_engine(machine.frames[-1].globals):
        return variable.set(value)
    if not machine.frames[-1].discards_result():  # Only the real call can make a token.
        return machine.unknown(contextvars.ContextVar.set, (variable, value))
    return machine.heap.set(_setting, variable, None, Effect(contextvars.ContextVar.set, (variable, value)))


@models(contextvars.ContextVar.reset)
def _reset_setting(machine: Machine, variable: Any, token: Any) -> Any:
    if is_in_engine(machine.frames[-1].globals):
        return variable.reset(token)
    return machine.unknown(contextvars.ContextVar.reset, (variable, token))


@models(super)
def _super(machine: Machine, *args: Any) -> Any:
    if not args:
        frame = machine.frames[-1]
        frame.load_deref(frame.decoded.names.index("__class__"))
        (frame.load_deref if frame.decoded.names[0] in frame.code.co_cellvars else frame.load_fast)(0)
        args = frame.stack.pop(-2), frame.stack.pop()
    return super(*args)


@models(locals)
def _locals(machine: Machine) -> dict[str, Any]:
    frame, found = machine.frames[-1], {}
    for index, name in enumerate(frame.decoded.names):
        try:
            (frame.load_deref if name in frame.code.co_cellvars + frame.code.co_freevars else frame.load_fast)(index)
        except NameError:
            continue
        found[name] = frame.stack.pop()
    return found


@models(dir)
def _names(machine: Machine, *args: Any) -> Any:
    return machine.unknown(dir, args) if args else sorted(_locals(machine))


@models(vars)
def _vars(machine: Machine, *args: Any) -> Any:
    if not args:
        return _locals(machine)
    if (found := attribute_or(machine, args[0], "__dict__", NULL)) is NULL:
        raise TypeError("vars() argument must have __dict__ attribute")
    return found


@models(eval)
def _evaluate(machine: Machine, code: Any, namespace: Any = None, names: Any = None) -> Any:
    if namespace is None:
        namespace, names = machine.call(globals, ()), _locals(machine) if names is None else names
    if type(code := machine.fix(code)) is str:
        code = compile(code.lstrip(" \t"), "<string>", "eval")
    if type(code) is not types.CodeType or code.co_name != "<module>" or not is_expression(code):
        return machine.unknown(eval, (code, namespace, names))
    if not machine.heap.is_shared(namespace):
        machine.private_globals[id(namespace)] = namespace
    frame = Frame(machine, code, namespace, is_library=False)
    frame.namespace = {} if names is None or names is namespace else dict(machine.pairs(names))
    return frame.run()


@models(exec)
def _execute(machine: Machine, code: Any, *scopes: Any) -> Any:
    return machine.unknown(exec, (code, *(scopes or (machine.call(globals, ()), _locals(machine)))))
