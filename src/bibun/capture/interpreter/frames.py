"""Runs the instructions of one function call, as CPython does: over a stack, local variables and a table of handlers.

An instruction leaves shared objects to the machine, whose reads and writes go through the heap.
"""

import builtins
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bibun.backends.guards import MISSING, attribute, entry
from bibun.capture.heap.overlay import Effect
from bibun.capture.interpreter.bytecode import NULL, Decoded, Handler
from bibun.capture.interpreter.operands import NO_KEYWORDS
from bibun.capture.interpreter.operators import Operators
from bibun.ops.sizes import NeedsSize
from bibun.tape.tracing import CompileError

_CONTENTS = "cell_contents"
_FUNCTION_ATTRIBUTES = {1: "__defaults__", 2: "__kwdefaults__", 16: "__annotate__"}
_MATCHES_SELF = 1 << 22  # _Py_TPFLAGS_MATCH_SELF


class Abort(BaseException):
    """Ends the trace with `error`, which the traced code did not raise at this point and must not catch."""

    def __init__(self, error: Any) -> None:
        self.error = error


class Machine(Operators):
    """What the frames of one interpreter share."""

    def __init__(self, heap: Any) -> None:
        super().__init__(heap)
        self.frames: list[Frame] = []
        self.handled: list[Any] = []
        """The exceptions whose handlers are running."""
        self.unwound: tuple[Any, list[tuple[Any, int]]] = (None, [])
        """The latest exception, and the code and line of each frame of the user's that it has left."""
        self.raised_by_user: BaseException | None = None
        self.makers: dict[int, tuple[Any, Any]] = {}
        """By its id, each iterator or other object in C that an instruction made, and that instruction."""
        self.real_calls: frozenset[Any] = frozenset()
        """The instructions that have to call at a cut, since what they made could not be rebuilt for the caller."""
        self.abandoned: list[Callable[[], None]] = []
        """For each generator that has been dropped halfway, a function that closes it."""

    @property
    def failure(self) -> BaseException | None:
        """The refusal for which handlers are now cleaning up."""
        found = next((frame.failure for frame in self.frames if frame.failure is not None), None)
        return found.error if isinstance(found, Abort) else found

    def frame_type(self, is_library: bool) -> "type[Frame]":
        return Frame

    def call_unpacking(self, function: Any, args: Any, kwargs: Any) -> Any:
        named = NO_KEYWORDS if kwargs is NULL else self.entries(kwargs)
        return self.call(function, self.items(args) if type(args) is tuple else list(self.iterate(args)), named)

    def pairs(self, mapping: Any) -> Iterator[tuple[Any, Any]]:
        if type(mapping) is dict:
            return iter(self.entries(mapping).items())
        keys = self.iterate(self.call(self.get_attribute(mapping, "keys"), ()))
        return ((self.key(key), self.get_item(mapping, key)) for key in keys)


@functools.lru_cache(maxsize=4096)
def program_of(code: types.CodeType) -> Decoded | None:
    """None for code that cannot be interpreted, such as a coroutine's."""
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE):
        return None
    try:
        return Decoded(code)
    except (KeyError, IndexError):
        return None


@functools.lru_cache(maxsize=4096)
def _methods(kind: type, decoded: Decoded) -> Sequence[tuple[Any, Any]]:
    methods = _instructions_of(kind)
    return [(methods[name], argument) for name, argument in decoded.instructions]


@functools.cache
def _instructions_of(kind: type) -> dict[str, Any]:
    return {name: method for base in reversed(kind.__mro__) for name, method in vars(base).items()}


def is_expression(code: types.CodeType) -> bool:
    """Whether it can be interpreted, and binds no name outside itself."""
    program = program_of(code)
    return program is not None and all(name != "store_name" for name, _ in program.instructions)


class Frame:
    """Each method after `run` is an instruction. One that returns True leaves the frame, with the top of its stack."""

    def __init__(
        self,
        machine: Machine,
        code: types.CodeType,
        namespace: dict[str, Any],
        is_library: bool,
        cells: Sequence[Any] = (),
    ) -> None:
        self.machine, self.code, self.globals, self.is_library = machine, code, namespace, is_library
        self.decoded: Decoded = program_of(code)  # type: ignore[assignment]
        self._program = _methods(type(self), self.decoded)  # type: ignore[arg-type]
        self._is_bibuns = is_library and namespace["__name__"].startswith("bibun")
        self.locals: list[Any] = [*[NULL] * (len(self.decoded.names) - len(cells)), *cells]
        self.stack: list[Any] = []
        self.namespace: dict[str, Any] = {}
        """Of a class's body."""
        self.position = 0
        """Of the next instruction."""
        self.is_finished = self.is_delegating = False
        self.failure: BaseException | None = None
        """A refusal that is passing through. It runs `finally` and `__exit__`, but no handler can stop it."""
        self.thrown: BaseException | None = None
        """What the generator that this one delegates to is to be thrown."""
        self._handled: list[Any] = []
        """The exceptions whose handlers a generator was in when it yielded."""

    @property
    def line(self) -> int:
        return self.decoded.line(self.position - 1)

    def handlers(self) -> Iterator[Handler]:
        return self.decoded.handlers(self.position - 1)

    def discards_result(self) -> bool:
        """Of the call that it is making."""
        return self.decoded.instructions[self.position][0] == "pop"

    def run(self, error: BaseException | None = None) -> Any:
        """Go on to the next `return` or `yield`, after raising `error` if there is one."""
        machine, program, abandoned = self.machine, self._program, self.machine.abandoned
        outer, depth = (machine.in_library, machine.in_bibun), len(machine.handled)
        machine.in_library, machine.in_bibun = self.is_library, self._is_bibuns
        machine.frames.append(self)
        machine.handled += self._handled
        try:
            while True:
                try:
                    if error is not None:
                        raise error
                    while True:
                        instruction, argument = program[self.position]
                        self.position += 1
                        is_leaving = instruction(self, argument)
                        while abandoned:
                            abandoned.pop(0)()
                        if is_leaving:
                            break
                    if self.failure is None:
                        return self.stack.pop()
                    self.position, error = len(program) + 1, self.failure  # Past every handler, so that it leaves.
                except BaseException as raised:
                    error = None
                    if not self._unwind(raised):
                        raise
        finally:
            error = None
            machine.frames.pop()
            machine.in_library, machine.in_bibun = outer
            self._handled, machine.handled[depth:] = machine.handled[depth:], []

    def _unwind(self, error: BaseException) -> bool:
        """Go to the handler for an exception, if there is one. A refusal runs only those that clean up."""
        machine = self.machine
        is_failure = not self.is_library and isinstance(error, Abort | CompileError | NeedsSize)
        if machine.unwound[0] is not error:
            machine.unwound = (error, [])
            if machine.handled and not is_failure and not any(each is error for each in machine.handled):
                error.__context__ = error.__context__ or machine.handled[-1]
        seen = machine.unwound[1]
        if not self.is_library and not (seen and seen[-1][0] is self) and self.position <= len(self._program):
            seen.append((self, self.line))
        handler = next(self.handlers(), None)
        if handler is None:
            self.is_finished, self.stack[:], self.locals[:] = True, [], []
            return False
        self.failure = error if is_failure else self.failure
        self.stack[handler.depth :] = [0] * handler.lasti + [error]
        self.position = handler.target
        if is_failure and handler.kind == "except":
            self.push_exc_info(None)
            self.position += 1  # Raise it again from inside the handler, as when no clause matches.
            return self._unwind(error)
        machine.has_caught |= handler.kind == "except" and not self.is_library
        return True

    # The stack and local variables.

    def constant(self, value: Any) -> None:
        self.stack.append(value)

    def pop(self, _: None) -> None:
        self.stack.pop()

    def copy(self, depth: int) -> None:
        self.stack.append(self.stack[-depth])

    def swap(self, depth: int) -> None:
        stack = self.stack
        stack[-1], stack[-depth] = stack[-depth], stack[-1]

    def _take(self, count: int) -> list[Any]:
        if not count:
            return []
        taken, self.stack[-count:] = self.stack[-count:], []
        return taken

    def load_fast(self, index: int) -> None:
        if (value := self.locals[index]) is NULL:
            raise UnboundLocalError(f"cannot access local variable {self.decoded.names[index]!r}: it has no value")
        self.stack.append(value)

    def load_fast_and_clear(self, index: int) -> None:
        self.stack.append(self.locals[index])
        self.locals[index] = NULL

    def store_fast(self, index: int) -> None:
        self.locals[index] = self.stack.pop()

    def delete_fast(self, index: int) -> None:
        self.load_fast(index)
        self.stack.pop()
        self.locals[index] = NULL

    def make_cell(self, index: int) -> None:
        value = self.locals[index]
        self.locals[index] = types.CellType() if value is NULL else types.CellType(value)

    def load_deref(self, index: int) -> None:
        heap, cell, name = self.machine.heap, self.locals[index], self.decoded.names[index]
        heap.name(cell, name)
        if (value := heap.get(attribute, cell, _CONTENTS)) is MISSING:
            raise NameError(f"cannot access free variable {name!r}: it has no value")
        self.stack.append(value)

    def store_deref(self, index: int) -> None:
        cell = self.locals[index]
        self.machine.heap.name(cell, self.decoded.names[index])
        self.machine.heap.set(attribute, cell, _CONTENTS, Effect(setattr, (cell, _CONTENTS, self.stack.pop())))

    def delete_deref(self, index: int) -> None:
        self.machine.heap.change(Effect(delattr, (self.locals[index], _CONTENTS)))

    def load_global(self, name: str) -> None:
        machine = self.machine
        if (value := machine.get_global(self.globals, name)) is MISSING:
            found = self.globals.get("__builtins__", builtins)
            value = machine.get_global(found if type(found) is dict else vars(found), name)
        if value is MISSING:
            raise NameError(f"name {name!r} is not defined", name=name)
        self.stack.append(value)

    def store_global(self, name: str) -> None:
        self.machine.set_entry(self.machine.heap.pin(self.globals), name, self.stack.pop())

    def delete_global(self, name: str) -> None:
        self.machine.set_entry(self.machine.heap.pin(self.globals), name, MISSING)

    def load_name(self, name: str) -> None:
        if name in self.namespace:
            self.stack.append(self.namespace[name])
        elif name in self.code.co_freevars:
            self.load_deref(self.decoded.names.index(name))
        else:
            self.load_global(name)

    def store_name(self, name: str) -> None:
        self.namespace[name] = self.stack.pop()

    def load_locals(self, _: None) -> None:
        self.stack.append(self.namespace)

    def import_name(self, name: str) -> None:
        """An import has its effect only once, so it is made at once."""
        level, names = self._take(2)
        self.stack.append(self.machine.heap.outside(__import__, name, self.globals, None, names, level))
        if not level and not self.is_library:
            self.machine.heap.get(entry, self.machine.heap.pin(sys.modules), name)

    def import_from(self, name: str) -> None:
        try:
            self.stack.append(self.machine.get_attribute(self.stack[-1], name))
        except AttributeError:
            raise ImportError(f"cannot import name {name!r} from {self.stack[-1].__name__!r}") from None

    # Attributes, items and operators.

    def load_attr(self, name: str) -> None:
        self.stack[-1] = self.machine.get_attribute(self.stack[-1], name)

    def store_attr(self, name: str) -> None:
        value, owner = self._take(2)
        self.machine.set_attribute(owner, name, value)

    def delete_attr(self, name: str) -> None:
        self.machine.set_attribute(self.stack.pop(), name, MISSING)

    def get_item(self, _: None) -> None:
        self.stack.append(self.machine.get_item(*self._take(2)))

    def set_item(self, _: None) -> None:
        value, container, key = self._take(3)
        self.machine.set_item(container, key, value)

    def binary(self, function: Any) -> None:
        right = self.stack.pop()
        self.stack[-1] = self.machine.binary(function, self.stack[-1], right)

    def apply(self, operation: tuple[Any, int]) -> None:
        self.stack.append(self.machine.call(operation[0], self._take(operation[1])))

    def to_bool(self, _: None) -> None:
        self.stack[-1] = self.machine.truth(self.stack[-1])

    def is_op(self, negated: int) -> None:
        self.stack.append(self.machine.is_same(*self._take(2)) != negated)

    def contains_op(self, negated: int) -> None:
        self.stack.append(self.machine.contains(self.stack.pop(), self.stack.pop()) != negated)

    # Containers.

    def build_tuple(self, count: int) -> None:
        self.stack.append(tuple(self._take(count)))

    def build_list(self, count: int) -> None:
        self.stack.append(self._take(count))

    def build_set(self, count: int) -> None:
        self.stack.append(set(map(self.machine.key, self._take(count))))

    def build_slice(self, count: int) -> None:
        self.stack.append(slice(*self._take(count)))

    def build_map(self, count: int) -> None:
        items = self._take(2 * count)
        self.stack.append(dict(zip(map(self.machine.key, items[::2]), items[1::2], strict=True)))

    def build_const_key_map(self, count: int) -> None:
        keys = self.stack.pop()
        self.stack.append(dict(zip(keys, self._take(count), strict=True)))

    def build_string(self, count: int) -> None:
        self.stack.append(functools.reduce(functools.partial(self.machine.binary, operator.add), self._take(count), ""))

    def _fill(self, depth: int, method: Any, *args: Any) -> None:
        """The container is shared where a loop or branch is traced inside a display or a comprehension."""
        self.machine.heap.change(Effect(method, (self.stack[-depth], *args)))

    def list_append(self, depth: int) -> None:
        item = self.stack.pop()
        self.machine.call(list.append, (self.stack[-depth], item))

    def list_extend(self, depth: int) -> None:
        items = self.stack.pop()
        self.machine.call(list.extend, (self.stack[-depth], items))

    def set_add(self, depth: int) -> None:
        self._fill(depth, set.add, self.machine.key(self.stack.pop()))

    def set_update(self, depth: int) -> None:
        self._fill(depth, set.update, list(map(self.machine.key, self.machine.iterate(self.stack.pop()))))

    def map_add(self, depth: int) -> None:
        key, value = self._take(2)
        self._fill(depth, dict.__setitem__, self.machine.key(key), value)

    def dict_update(self, depth: int) -> None:
        self._fill(depth, dict.update, list(self.machine.pairs(self.stack.pop())))

    def dict_merge(self, depth: int) -> None:
        for key, value in self.machine.pairs(self.stack.pop()):
            if key in self.stack[-depth]:
                raise TypeError(f"got multiple values for keyword argument {key!r}")
            self._fill(depth, dict.__setitem__, key, value)

    def unpack_sequence(self, count: int) -> None:
        items = [item for _, item in zip(range(count + 1), self.machine.iterate(self.stack.pop()), strict=False)]
        if len(items) != count:
            problem = "too many values" if len(items) > count else "not enough values"
            raise ValueError(f"{problem} to unpack (expected {count}{f', got {len(items)}' * (len(items) < count)})")
        self.stack += reversed(items)

    def unpack_ex(self, counts: int) -> None:
        items, before, after = list(self.machine.iterate(self.stack.pop())), counts & 255, counts >> 8
        if (end := len(items) - after) < before:
            raise ValueError(f"not enough values to unpack (expected at least {before + after}, got {len(items)})")
        self.stack += reversed([*items[:before], items[before:end], *items[end:]])

    # Jumps and loops.

    def jump(self, target: int) -> None:
        self.position = target

    def jump_if_true(self, target: int) -> None:
        if self.machine.truth(self.stack.pop()):
            self.position = target

    def jump_if_false(self, target: int) -> None:
        if not self.machine.truth(self.stack.pop()):
            self.position = target

    def enter_loop(self, _: None) -> None:
        pass

    repeat_loop = enter_loop

    def get_iter(self, _: None) -> None:
        self._call(iter, [self.stack.pop()], NO_KEYWORDS)

    def for_iter(self, target: int) -> None:
        try:
            self.stack[-1] = self.machine.next(self.stack[-1])
        except StopIteration:
            self.position = target

    def for_iter_and_end(self, target: int) -> None:
        self.for_iter(target)
        if self.position == target:
            del self.stack[-2:]

    # Calls and functions.

    def call(self, count: int, names: Sequence[str] = ()) -> None:
        function, *args = [each for each in self._take(count + 2) if each is not NULL]
        if names:
            self._call(function, args[: -len(names)], dict(zip(names, args[-len(names) :], strict=True)))
        else:
            self._call(function, args, NO_KEYWORDS)

    def call_kw(self, count: int) -> None:
        self.call(count, self.stack.pop())

    def _call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        machine, here = self.machine, (self.code, self.position)
        if machine.real_calls and here in machine.real_calls:
            self.stack.append(machine.unknown(function, args, kwargs))
            return
        self.stack.append(result := machine.call(function, args, kwargs))
        if not self.is_library and (function is builtins.__build_class__ or hasattr(type(result), "__next__")):
            machine.makers[id(result)] = (type(result), here)

    def call_unpacking(self, _: None) -> None:
        first, second, args, kwargs = self._take(4)
        self.stack.append(self.machine.call_unpacking(second if first is NULL else first, args, kwargs))

    def make_function(self, _: None) -> None:
        code = self.stack.pop()
        cells = tuple(types.CellType() for _ in code.co_freevars)
        self.stack.append(types.FunctionType(code, self.globals, None, None, cells))

    def set_function_attribute(self, flag: int) -> None:
        value, function = self._take(2)
        if flag == 8:  # A closure cannot be assigned. It is set before any other attribute.
            function = types.FunctionType(function.__code__, self.globals, None, None, value)
        elif flag == 4:
            function.__annotations__ = dict(zip(value[::2], value[1::2], strict=True))
        else:
            setattr(function, _FUNCTION_ATTRIBUTES[flag], value)
        self.stack.append(function)

    def return_value(self, _: None) -> bool:
        self.is_finished, self.locals[:] = True, []
        return True

    def yield_value(self, _: None) -> bool:
        return True

    def send(self, target: int) -> None:
        value, delegate = self._take(2)
        error, self.thrown, self.is_delegating, machine = self.thrown, None, False, self.machine
        try:
            if error is not None and not hasattr(type(delegate), "throw"):
                raise error
            if error is None and value is None:
                self.stack.append(machine.next(delegate))
            else:
                method = machine.get_attribute(delegate, "send" if error is None else "throw")
                self.stack.append(machine.call(method, [value if error is None else error]))
            self.is_delegating = True
        except StopIteration as stop:
            self.stack.append(machine.get_attribute(stop, "value"))
            self.position = target

    def send_and_end(self, target: int) -> None:
        self.send(target)
        if self.position == target:
            del self.stack[-2]

    # Exceptions and context managers.

    def raise_varargs(self, count: int) -> None:
        machine = self.machine
        given = [machine.call(each, ()) if isinstance(each, type) else each for each in self._take(count)]
        if not given and not machine.handled:
            raise RuntimeError("No active exception to reraise")
        error = given[0] if given else machine.handled[-1]
        if not self.is_library:
            machine.raised_by_user = error
        if count == 2:
            raise error from given[1]
        raise error

    def reraise(self, _: None) -> None:
        raise self.stack.pop()

    def push_exc_info(self, _: None) -> None:
        self.machine.handled.append(self.stack[-1])
        self.stack.insert(-1, None)

    def pop_except(self, _: None) -> None:
        self.stack.pop()
        self.machine.handled.pop()

    def check_exc_match(self, _: None) -> None:
        kinds = self.machine.prepare(self.stack.pop(), lift=False, for_engine=True)
        self.stack.append(isinstance(self.stack[-1], kinds))

    def load_special(self, name: str) -> None:
        if (method := self.machine.special(self.stack[-1], name)) is MISSING:
            kind = self.machine.type_of(self.stack[-1]).__name__
            raise TypeError(f"{kind!r} object does not support the context manager protocol")
        self.stack[-1] = method

    def before_with(self, _: None) -> None:
        self.copy(1)
        self.load_special("__enter__")
        enter = self.stack.pop()
        self.load_special("__exit__")
        self.stack.append(self.machine.call(enter, ()))

    def with_except_start(self, _: None) -> None:
        error, leave = self.stack[-1], self.stack[-5 if self.stack[-4] is NULL else -4]
        swallows = self.machine.call(leave, (type(error), error, None))
        self.stack.append(self.failure is None and swallows)

    # Pattern matching.

    def match_flag(self, flag: int) -> None:
        self.stack.append(bool(self.machine.type_of(self.stack[-1]).__flags__ & flag))

    def match_keys(self, _: None) -> None:
        machine, (subject, keys) = self.machine, self.stack[-2:]
        absent = type("Absent", (), {})
        found = tuple(machine.call(machine.get_attribute(subject, "get"), (key, absent)) for key in keys)
        self.stack.append(None if any(each is absent for each in found) else found)

    def match_class(self, count: int) -> None:
        machine, (subject, kind, names) = self.machine, self._take(3)
        self.stack.append(None)
        if machine.call(isinstance, (subject, kind)):
            is_whole = count and kind.__flags__ & _MATCHES_SELF and not hasattr(kind, "__match_args__")
            named = [] if is_whole or not count else list(kind.__match_args__[:count])
            try:
                self.stack[-1] = (
                    *[subject] * bool(is_whole),
                    *(machine.get_attribute(subject, x) for x in (*named, *names)),
                )
            except AttributeError:
                return
