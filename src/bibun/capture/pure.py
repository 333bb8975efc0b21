"""Records a function as one tape and runs nothing, for programs that are to work without Python."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.capture.assumptions import Hints
from bibun.capture.flow.overlaps import refuse_stale_reads
from bibun.capture.heap.guards import History, Source, refuse_to_replay
from bibun.capture.heap.overlay import Effect
from bibun.capture.heap.values import Surrogate, Symbol
from bibun.capture.interpreter.frames import Abort
from bibun.capture.interpreter.python_numbers import holds_huge
from bibun.capture.interpreter.tracebacks import users_part
from bibun.capture.recording import MOST_RESTARTS, Recorder, Restart
from bibun.ops.primitive import ArrayType, type_of
from bibun.ops.random import Generator
from bibun.ops.sizes import COINCIDENCE, Lengths, NeedsSize
from bibun.tape.rewriting import prune
from bibun.tape.tape import Site, Tape
from bibun.tape.tracing import CompileError, Trace, Traced, tracing, user_site
from bibun.trees import flatten, paths

_EVAL = "For a model with dropout or batch normalization, call model.eval() first."


class Pure(NamedTuple):
    tape: Tape
    """It takes the arrays that were given, and then the `state`."""
    state: list[tuple[str, Any]]
    """The path and the value of each other array or number that it reads."""
    names: list[str]
    """Those of its outputs."""
    lengths: Lengths
    """One unknown for each group. It is still open, so later passes may add conditions."""


def record_pure(function: Callable[..., Any], arrays: Sequence[np.ndarray], groups: Sequence[Sequence[int]]) -> Pure:
    """Trace a function of distinct arrays. Those in a group share a free first axis.

    A cut or an effect raises `CompileError`, and code that needs the length of a free axis raises `NeedsSize`.
    """
    hints = Hints(may_slice=False, may_share=False)
    for _ in range(MOST_RESTARTS):
        try:
            with tracing(under_variables=True) as trace:
                return _PureRecording(trace, hints, arrays, groups).run(function, tuple(arrays), {})
        except Restart as restart:
            hints = restart.hints
        except BaseException as error:
            raise error.with_traceback(users_part(error.__traceback__))  # noqa: B904 - it is the same error.
    refuse_to_replay()


class _LocatedLengths(Lengths):
    """Its failures name the user's line."""

    def fail(self, reason: str) -> NoReturn:
        site = user_site()
        super().fail(reason if reason == COINCIDENCE or site is None or str(site) in reason else f"{reason} ({site})")


class _NoTree:
    """Nothing is kept, so nothing is ever seen to vary."""

    def __init__(self) -> None:
        self.history = History()


class _PureRecording(Recorder):
    def __init__(self, trace: Trace, hints: Hints, arrays: Sequence[Any], groups: Sequence[Sequence[int]]) -> None:
        super().__init__(trace, _NoTree(), [], [], hints)  # type: ignore[arg-type]
        self._given = {id(array): array for array in arrays}
        self._effect_sites: dict[int, Site | None] = {}
        self._sizes: dict[int, Any] = {}
        self.shapes.lengths = _LocatedLengths(self.shapes.lengths.traced)
        for group in groups:
            size = self.shapes.lengths.new(len(arrays[group[0]]))
            self._sizes |= {id(arrays[at]): size for at in group}

    def run(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        lengths = self.shapes.lengths
        try:
            found = super().run(function, args, kwargs)
        except Exception:
            if lengths.failure is None:
                raise
        if lengths.failure is not None:
            raise NeedsSize(lengths.failure)
        lengths.is_open = True
        return found

    def type_of_array(self, source: Source) -> ArrayType:
        kind = super().type_of_array(source)
        if id(source.value) in self._sizes:
            return self.shapes.given(source, kind, (self._sizes[id(source.value)], *kind.shape[1:]))
        return kind

    def may_be_exact(self, error: BaseException) -> bool:
        return False

    def add_effect(self, effect: Effect) -> Any:
        self._effect_sites[id(effect.arguments[0])] = user_site()
        return super().add_effect(effect)

    def cut(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> NoReturn:
        if (error := self.interpreter.failure or self.interpreter.raised_by_user) is not None and function is tuple:
            raise Abort(error)  # It only asks for the effects to be made before that error leaves.
        name = self.interpreter.name_of(function)
        problem = {"item": "a choice or a number that depends on the data", "tuple": "a read of changed state"}.get(
            name.rpartition(".")[2], f"the call of {name}"
        )
        raise Abort(
            CompileError(
                f"{problem} needs Python, so it cannot be exported. Make it outside the function, or write it with "
                "NumPy's functions, bb.cond and bb.while_loop.",
                user_site(),
            )
        )

    def _output(self, name: str, value: Any) -> int:
        """Its node. A number whose type depends on the path taken comes in the widest of those types."""
        value = value.value if type(value) is Symbol else value._value if isinstance(value, Variable) else value
        is_array = isinstance(value, Traced | np.ndarray | np.generic | int | float | complex)
        if not is_array or isinstance(value, Surrogate) or type_of(value).dtype.kind not in "biufc":
            raise CompileError(f"{name} cannot be exported: it is no array of numbers, or the data decide its shape.")
        dtype = type_of(value).dtype
        index = self.trace.index_of(self.current(value), dtype)
        if dtype.kind == "c":
            sites = (self.trace.nodes[at].site for at in sorted(self.trace.ancestors([index]), reverse=True))
            message = "a complex result cannot be exported. Return its .real and its .imag."
            raise CompileError(message, next(filter(None, sites), None))
        return index

    def finish(self, result: Any) -> Pure:
        trace, interpreter = self.trace, self.interpreter
        self._refuse_effects()
        leaves, structure = flatten(result)
        if not (names := paths(structure, "output")):
            raise ValueError("the function returns no array, so there is nothing to export.")
        outputs = list(map(self._output, names, leaves))
        if interpreter.structure.is_native and not self.hints.has_huge and holds_huge(trace.nodes):
            raise Abort(Restart(self.hints._replace(has_huge=True)))
        if self.shapes and interpreter.has_caught:
            self.shapes.lengths.fail("the code handles an exception")
        sources = {each.start: each.source for each in self.arrays} | self.constants
        given = {id(source.value): node for node, source in sources.items() if id(source.value) in self._given}
        state = {node: source for node, source in sources.items() if id(source.value) not in self._given}
        tape = prune(Tape(tuple(trace.nodes), (*(given[key] for key in self._given), *state), tuple(outputs)))
        refuse_stale_reads(tape)
        return Pure(tape, [(_as_written(each.path), each.value) for each in state.values()], names, self.shapes.lengths)

    def _refuse_effects(self) -> None:
        for array in self.arrays:
            if array.twin.index == array.start:
                continue
            source, site = array.source, self.trace.nodes[array.twin.index].site
            if id(source.value) in self._given:
                raise CompileError("a write into an argument cannot be exported. Copy it, and return the copy.", site)
            if any(
                isinstance(each.value, Generator) and each.value.counter is source.value for each in self.guards.sources
            ):
                raise CompileError(f"a random draw cannot be exported. Pass the numbers as an argument. {_EVAL}", site)
            _refuse_write(source.path, site)
        for effect in self.effects.values():
            owner, *rest = effect.arguments
            path = self.path(owner)
            is_namespace = not path or path.endswith(("__dict__", "__globals__"))
            _refuse_write(rest[0] if is_namespace and rest else path, self._effect_sites.get(id(owner)))
        for state in self.variables:
            if state.has_new_grad:
                raise CompileError(
                    f"the write to {_as_written(self.path(state.twin))}.grad cannot be exported. Use bb.grad.",
                    None if state.twin._grad is None else self._site_of(state.twin._grad),
                )
            if state.twin._value is not state.data or state.twin._node is not state.node:
                _refuse_write(self.path(state.twin), self._site_of(state.twin))

    def _site_of(self, variable: Any) -> Site | None:
        return self.trace.nodes[self.trace.index_of(variable._value)].site


def _as_written(path: str) -> str:
    """A function that is read from a cell has its globals read through that."""
    return re.sub(r"^.*__globals__\['(\w+)'\]", r"\1", path).removeprefix("function.")


def _refuse_write(path: str, site: Site | None) -> NoReturn:
    raise CompileError(
        f"the write to {_as_written(path)} cannot be exported. Return the new value instead. {_EVAL}", site
    )
