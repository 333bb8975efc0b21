"""The frame of a user's function, which hands its loops and branches to the machine."""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bibun.backends.guards import MISSING, attribute
from bibun.capture.assumptions import Absent
from bibun.capture.flow.graph import flow_of
from bibun.capture.flow.iterators import Cursor, indexed
from bibun.capture.flow.merging import Maybe, Optional, entering
from bibun.capture.heap.overlay import Effect
from bibun.capture.interpreter.bytecode import NULL
from bibun.capture.interpreter.frames import Abort, Frame
from bibun.ops.gathering import require
from bibun.tape.tracing import CompileError, refuse

PEELED = 2
"""How many of a loop's steps may run apart from it, to settle the types of its variables."""


class Path(NamedTuple):
    """One way through a frame, as far as it has got."""

    position: int
    values: Sequence[Any]
    """The live variables, with a cell's contents in place of a cell of its own, and then the stack."""
    flag: Any = True
    """Whether the call takes this way. One of the paths that wait side by side is taken."""


class Fold(NamedTuple):
    """What a builtin such as `sum` does with a generator's items, done inside the generator's own loop."""

    step: Callable[[Any, Any], Any]
    until: bool | None = None
    """It ends once its total has this truth."""


class UsersFrame(Frame):
    """A copy of it runs one side of a branch or one step of a loop, and stops at the first position of rank `stop`."""

    machine: Any

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.flow = flow_of(self.decoded)
        self.stop = len(self._program)
        self.waiting: list[Path] = []
        """Where a copy has stopped, if that is in several places."""
        self.failures: dict[int, int] = {}
        """By its latch, how often a running loop has failed to become native."""
        self.fold: Fold | None = None
        self.is_copy = False
        self.awaited: types.CodeType | None = None
        """The code of the function that it is calling, which may then return an `Optional`."""
        self._tested: tuple[Any, Optional, bool] | None = None
        """The result of the latest `is None` on an `Optional`, that, and whether the result is true for a value."""

    # Paths.

    def path(self, position: int, flag: Any = True) -> Path:
        """The frame's state, were it at `position`."""
        flow, values = self.flow, []
        position = flow.end if flow.ranks[position] == len(flow.ranks) else position
        for index, value in enumerate(self.locals):
            if not flow.live[position] >> index & 1:
                value = NULL
            elif index in flow.cells and value is not NULL:
                value = (
                    NULL if (found := self.machine.heap.get(attribute, value, "cell_contents")) is MISSING else found
                )
            values.append(value)
        stack = [None if self._has_left(x, at, position) else x for at, x in enumerate(self.stack)]
        return Path(position, [*values, *stack], flag)

    def live_variables(self) -> list[Any]:
        return [x for at, x in enumerate(self.locals) if self.flow.live[self.position] >> at & 1]

    def _has_left(self, value: Any, at: int, position: int) -> bool:
        """Whether it is the iterator of a loop that has been left, and is only waiting to be popped."""
        if type(value) is not Cursor or value.loop is None or (value.loop[0], value.loop[2]) != (self.code, at):
            return False
        return position not in self.flow.loops[value.loop[1]].body

    def restore(self, path: Path) -> None:
        heap, count = self.machine.heap, len(self.locals)
        for index, value in enumerate(path.values[:count]):
            if index not in self.flow.cells:
                self.locals[index] = value
            elif (cell := self.locals[index]) is NULL:
                self.locals[index] = types.CellType(*[value] * (value is not NULL))
            elif value is not NULL:
                heap.set(attribute, cell, "cell_contents", Effect(setattr, (cell, "cell_contents", value)))
            elif heap.get(attribute, cell, "cell_contents") is not MISSING:
                heap.change(Effect(delattr, (cell, "cell_contents")))
        self.stack[:] = [x.fork() if type(x) is Cursor else x for x in path.values[count:]]
        self.position = path.position

    def hand_over_iterators(self) -> None:
        self.stack[:] = [x.hand_over() if type(x) is Cursor else x for x in self.stack]

    def follow(self, path: Path, stop: int) -> list[Path]:
        """Run a path in a copy of this frame, for one instruction at least."""
        copy = UsersFrame(self.machine, self.code, self.globals, False)
        copy.locals, copy.is_copy = [NULL] * len(self.locals), True
        copy.stop, copy.failures, copy.fold = max(stop, 0), self.failures, self.fold
        copy._program = _Bounded(self._program, self.flow.ranks, copy.stop)  # type: ignore[assignment]
        copy.restore(path)
        copy.run()
        return copy.waiting or [copy.path(copy.position)]

    def go_on(self, paths: list[Path]) -> bool:
        """Continue with what the paths merge into. Returns True if they have all stopped."""
        paths = self.machine.converge(self, paths)
        if len(paths) == 1:
            self.restore(paths[0])
            return False
        self.waiting = paths
        self.stack.append(None)
        return True

    def halt(self, _: None) -> bool:
        self.position -= 1
        self.stack.append(None)
        return True

    def _unwind(self, error: BaseException) -> bool:
        """The exception may come of a value's being traced, so no handler of the user's must take it for real."""
        is_real = self.machine.nesting == 0 or isinstance(error, Abort | CompileError)
        if not is_real and any(handler.kind == "except" for handler in self.handlers()):
            raise CompileError(f"the code handles an exception: {error!r}.", self.machine.site())
        return super()._unwind(error)

    # Branches.

    def to_bool(self, _: None) -> None:
        self.stack[-1] = self.machine.condition(self.stack[-1])

    def contains_op(self, negated: int) -> None:
        found = self.machine.holds(self.stack.pop(), self.stack.pop())
        self.stack.append(self.machine.negated(found) if negated else found)

    def jump_if_true(self, target: int) -> Any:
        return self._branch(self.stack.pop(), target, self.position)

    def jump_if_false(self, target: int) -> Any:
        return self._branch(self.stack.pop(), self.position, target)

    def _branch(self, value: Any, when_true: int, when_false: int) -> bool:
        if type(chosen := self.machine.condition(value)) is bool or when_true == when_false:
            self.position = when_true if chosen is True else when_false
            return False
        self.hand_over_iterators()
        paths = [self.path(when_true, chosen), self.path(when_false, self.machine.negated(chosen))]
        if self._tested is not None and self._tested[0] is value:  # Each side knows which it has.
            (_, tested, is_given), self._tested = self._tested, None
            for path, known in zip(paths, (tested.value, None)[:: 1 if is_given else -1], strict=True):
                path.values[:] = [known if x is tested else x for x in path.values]  # type: ignore[index]
        return self.go_on(paths)

    def is_op(self, negated: int) -> None:
        if type(tested := self.stack[-2]) is not Optional:
            return super().is_op(negated)
        self.stack[-2:] = [
            self.machine.condition(tested.is_given) if negated else self.machine.negated(tested.is_given)
        ]
        self._tested = self.stack[-1], tested, bool(negated)

    # Variables that only some paths have bound, or have left None.

    def load_fast(self, index: int) -> None:
        super().load_fast(index)
        if type(self.stack[-1]) in (Maybe, Optional):
            self.locals[index] = self._loaded("load_fast", index)

    def load_deref(self, index: int) -> None:
        super().load_deref(index)
        if type(self.stack[-1]) in (Maybe, Optional):
            self._loaded("load_deref", index)

    def _loaded(self, instruction: str, index: int) -> Any:
        heap, value = self.machine.heap, self.stack[-1]
        value = entering(heap, value) if heap.is_shared(value) else value
        if type(value) is Maybe:
            name = self.decoded.names[index]
            problem = f"cannot access local variable {name!r} where it is not associated with a value"
            require(value.is_given, problem, UnboundLocalError)
            value = value.value
        is_running = self.decoded.instructions[self.position - 1] == (instruction, index)  # `locals()` loads them too.
        self.stack[-1] = value if is_running and self.takes_optional(self.position) else self._decided(value)
        return self.stack[-1]

    def takes_optional(self, position: int) -> bool:
        """Whether the instruction there only passes on the top of the stack, or tests it."""
        name, argument = self.decoded.instructions[position]
        if name == "jump":
            return self.takes_optional(argument)
        if name == "constant":
            return argument is None and self.decoded.instructions[position + 1][0] == "is_op"
        return name in ("store_fast", "return_value", "pop", "to_bool", "jump_if_true", "jump_if_false")

    def unpacks(self) -> bool:
        """Whether it binds the items of the result that it is waiting for to variables, or returns that."""
        (name, count), *stores = self.decoded.instructions[self.position :]
        return name == "return_value" or (
            name == "unpack_sequence" and all(x == "store_fast" for x, _ in stores[:count])
        )

    def _decided(self, value: Any) -> Any:
        """Where no cut can tell, a value that is about to be used is taken not to be None."""
        if type(value) is not Optional:
            return value
        if self.machine.heap.can_cut():
            return value.value if self.machine.truth(value.is_given) else None
        require(value.is_given, f"{self.machine.site()}: a value is None, which a native loop cannot pass on.", Absent)
        return value.value

    def _call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        callee = function.__func__ if type(function) is types.MethodType else function
        self.awaited = callee.__code__ if type(callee) is types.FunctionType else None
        try:
            super()._call(function, args, kwargs)
        finally:
            self.awaited = None

    # Loops.

    def get_iter(self, _: None) -> None:
        value = self.stack[-1]
        is_plain = type(value) is Cursor or (self.code, self.position) in self.machine.real_calls
        if is_plain or not self.machine.is_structuring or (sequence := indexed(self.machine, value)) is None:
            super().get_iter(None)
        else:
            self.stack[-1] = cursor = Cursor(sequence)
            self.machine.makers[id(cursor)] = (Cursor, (self.code, self.position))

    def enter_loop(self, _: None) -> Any:
        self.failures[latch := self.position] = 0
        if (depth := self.flow.iterator_depth(latch)) and type(cursor := self.stack[-depth]) is Cursor:
            cursor.loop = (self.code, latch, len(self.stack) - depth)
        self.position += 1
        return self.repeat_loop(None)

    def repeat_loop(self, _: None) -> Any:
        latch = self.position - 1
        if latch in self.flow.loops and self.failures.get(latch, 0) <= PEELED:
            return (paths := self.machine.loop(self, latch)) is not None and self.go_on(paths)
        return False

    def for_iter(self, target: int, ends: int = 0) -> Any:
        cursor = self.stack[-1]
        # Past its first steps, a loop that is not native needs its length itself.
        if type(cursor) is Cursor and cursor.offset <= PEELED + 1 and type(more := cursor.has_next()) is not bool:
            del self.stack[-1]
            self.hand_over_iterators()
            going = self.path(self.position - 2, more)
            at = max(at for at, x in enumerate(going.values) if type(x) is Cursor)
            going.values[at] = cursor.fork(ahead=1)  # type: ignore[index]
            self.stack[len(self.stack) - ends // 2 :] = [None] * (not ends)
            return self.go_on([going, self.path(target, self.machine.negated(more))])
        try:
            self.stack[-1] = self.machine.next(cursor)
        except StopIteration:
            self.position = target
            del self.stack[len(self.stack) - ends :]
        return False

    def for_iter_and_end(self, target: int) -> Any:
        return self.for_iter(target, 2)

    # Generators.

    def yield_value(self, _: None) -> Any:
        if self.fold is None:
            if self.is_copy:
                refuse("the code yields.", "")
            return True
        total = self.locals[-1] = self.fold.step(self.locals[-1], self.stack[-1])
        self.stack[-1] = None
        if self.fold.until is None or (
            type(chosen := self.machine.condition(total)) is bool and chosen != self.fold.until
        ):
            return False
        ends = chosen if self.fold.until or type(chosen) is bool else self.machine.negated(chosen)
        ended = Path(self.flow.end, [*[NULL] * (len(self.locals) - 1), self.fold.until, None], ends)
        if type(chosen) is bool:
            return self.go_on([ended._replace(flag=True)])
        self.hand_over_iterators()
        self.locals[-1] = not self.fold.until
        return self.go_on([self.path(self.position, self.machine.negated(ends)), ended])

    def return_value(self, _: None) -> bool:
        if self.fold is not None:
            self.stack[-1] = self.locals[-1]
        result, callers = self.stack[-1], self.machine.frames[:-1]
        is_root = not callers and self.machine.root is self.code
        caller = callers[-1] if callers and getattr(callers[-1], "awaited", None) is self.code else None
        if type(result) is Optional and not (is_root or (caller and caller.takes_optional(caller.position))):
            self.stack[-1] = self._decided(result)
        elif type(result) is tuple and Optional in map(type, result) and not (is_root or (caller and caller.unpacks())):
            self.stack[-1] = tuple(map(self._decided, result))
        return super().return_value(None)


class _Bounded:
    """A program that halts at each position of rank `stop` or more, except the first that it is asked for."""

    def __init__(self, program: Sequence[Any], ranks: Sequence[int], stop: int) -> None:
        self._program, self._ranks, self._stop, self._has_begun = program, ranks, stop, False

    def __len__(self) -> int:
        return len(self._program)

    def __getitem__(self, position: int) -> Any:
        if self._has_begun and self._ranks[position] >= self._stop:
            return UsersFrame.halt, None
        self._has_begun = True
        return self._program[position]
