"""Memory as the interpreter sees it. Every read and write of a dict, list, cell or slot goes through a heap.

An object that the traced code made itself is private, and is read and written directly. Any other is shared: what is
read from it is adopted, and what is written to it is kept aside. A place is a reading function, an owner and a key.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.backends.guards import attribute
from bibun.capture.heap.identities import Identities
from bibun.capture.heap.layouts import owner_of, region_in, region_of_parts
from bibun.capture.heap.values import Symbol, is_users_variable
from bibun.dialect.promotion import component_of
from bibun.ops import levels
from bibun.ops.calling import calling_through
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.recording import recording
from bibun.ops.views import Mutable, family, view
from bibun.ops.windows import window
from bibun.tape.tracing import refuse

Reader = Callable[[Any, Any], Any]
Read = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function that only reads, and its operands."""


class Effect(NamedTuple):
    """A call that changes its first argument."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Heap:
    """The real memory, in which everything counts as private. It lies under a body that is traced outside `compile`."""

    version = 0
    """Changes whenever another array may have come to own an array's memory."""

    def __init__(self) -> None:
        self.definitions: dict[Any, Heap] = {}
        """Each class that the traced code has defined, with its methods, and the heap in which it did."""
        self.handed_out: dict[int, Any] = {}
        """By id, the gradients that the traced code has read, and may still hold."""
        self.identities = Identities()

    def is_shared(self, value: Any) -> bool:
        return False

    def pin(self, value: Any) -> Any:
        """Take in an object that existed before the call, and that no guard has read."""
        return value

    def is_pinned(self, value: Any) -> bool:
        """Whether it is known by its identity, rather than by what it holds."""
        return True

    def reach(self, value: Any, holder: "Heap") -> Any:
        """What stands here for a value that this heap, or one under it, holds."""
        return value

    def is_leaf(self, value: Any) -> bool:
        """Whether it is a Variable that has a gradient of its own, which a copy of it would not get."""
        return is_users_variable(value) and value.requires_grad and value.creator is None

    def real_type(self, array: Any) -> type | None:
        """The class of the array that a twin stands for."""
        return None

    def get(self, read: Reader, owner: Any, key: Any) -> Any:
        return read(owner, key)

    def set(self, read: Reader, owner: Any, key: Any, effect: Effect) -> None:
        """Have the place hold the last of the effect's arguments."""
        effect.function(*effect.arguments)

    def change(self, effect: Effect) -> None:
        """Make any other change, which cannot fail and has no result."""
        effect.function(*effect.arguments)

    def query(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Call a function that only reads its operands, and that gives the same for as long as they do not change."""
        return function(*operands)

    def keys(self, owner: Any, listed: Callable[[Any], tuple]) -> list[Any]:
        """What a dict or a set yields."""
        return list(listed(owner))

    def has_writes(self, owner: Any) -> bool:
        return False

    def appended(self, owner: Any) -> list[Any]:
        """The items that have been appended to a shared list, unless it has been changed in another way too."""
        return []

    def take_back(self, owner: Any) -> Any:
        """Pop the last of those."""
        raise NotImplementedError

    def flush(self, owner: Any) -> None:
        """Make the effects so far real, because the code reads an object that they change."""
        raise NotImplementedError

    def mark(self) -> Callable[[], Any]:
        """A function that drops the effects recorded from now on, and gives an object that they changed, or None."""
        return lambda: None

    def fix(self, symbol: Symbol) -> Any:
        """The symbol's value, which the trace may then depend on."""
        raise NotImplementedError

    def lift(self, symbol: Symbol, as_float: bool = False) -> Value:
        """The number as an input of the tape."""
        raise NotImplementedError

    def path(self, value: Any) -> str:
        return f"a {type(value).__name__}"

    def name(self, value: Any, path: str) -> None:
        """Say what the user calls a cell."""

    def outside(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function for real, in the middle of a trace."""
        with levels.outside(), recording(None), calling_through(None):
            return function(*args)

    def can_slice(self, array: Any) -> bool:
        """Whether it is the twin of an ndarray that is still as it was, so that a guard can take a view of that."""
        return False

    def check_writeable(self, array: Any) -> None:
        """Raise now, if the code could catch it, what a write into a read-only array would."""

    def is_observed(self) -> bool:
        """Whether it lies under `compile`, rather than under a body that is traced for one use."""
        return False

    def can_cut(self) -> bool:
        return False

    def cut(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run all that has been recorded, make a call for real, and adopt its result."""
        raise NotImplementedError

    def current(self, array: Any) -> Any:
        """What stands for an array now: itself, unless its memory has been promoted."""
        return array

    def promote(self, array: Any, like: Wrapper) -> Any:
        """Give a private array, and all its views, the kind of `like`, so that such values can be written into it."""
        return array


class Write(NamedTuple):
    read: Reader
    position: int
    """Of its effect."""


class Overlay(Heap):
    """A heap that keeps its writes to shared objects to itself, as effects to be repeated in order."""

    def __init__(self) -> None:
        super().__init__()
        self._promoted: dict[int, tuple[Any, Value]] = {}
        self.reads: list[Read] | None = None
        """Where set, collects each read of a shared object."""
        self.forget()

    def forget(self) -> None:
        self.version += 1
        self.effects: dict[int, Effect] = {}
        """In order, by rising positions."""
        self.written: dict[int, dict[Any, Write]] = {}
        """By the owner's id, and then by the key."""
        self._changed: dict[int, list[int]] = {}
        """By an object's id, the positions of the changes to it that reads cannot see through."""
        self._loaded: dict[tuple[int, Any], Any] = {}

    def load(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Apply a reading function to what lies below this heap, and adopt the result."""
        raise NotImplementedError

    def load_place(self, read: Reader, owner: Any, key: Any) -> Any:
        return self.load(read, (owner, key))

    def get(self, read: Reader, owner: Any, key: Any) -> Any:
        if not self.is_shared(owner):  # A body takes it for shared, and so may pass a symbol down.
            return read(owner, self.fix(key) if type(key) is Symbol else key)
        self._before_reading(read, owner, key)
        if id(owner) in self.written:
            key = self.fix(key) if type(key) is Symbol else key
            if key in self.written[id(owner)]:
                return self.effects[self.written[id(owner)][key].position].arguments[-1]
        if (place := (id(owner), key)) not in self._loaded:
            self._loaded[place] = self.load_place(read, owner, key)
        return self._loaded[place]

    def set(self, read: Reader, owner: Any, key: Any, effect: Effect) -> None:
        if not self.is_shared(owner):
            effect.function(*effect.arguments)
        elif id(owner) in self._changed:
            self.change(effect)
        elif (write := self.written.get(id(owner), {}).get(key)) is not None:
            self.effects[write.position] = effect
        elif self._loaded.get((id(owner), key), effect) is not effect.arguments[-1]:  # `a += b` stores `a` again.
            self.written.setdefault(id(owner), {})[key] = Write(read, self.add_effect(effect))

    def change(self, effect: Effect) -> None:
        if not self.is_shared(owner := effect.arguments[0]):
            effect.function(*effect.arguments)
        else:
            self._changed.setdefault(id(owner), []).append(self.add_effect(effect))

    def add_effect(self, effect: Effect) -> int:
        """Every change to a shared object comes through here. Give its position."""
        self.effects[position := next(reversed(self.effects), 0) + 1] = effect
        return position

    def appended(self, owner: Any) -> list[Any]:
        changes = [self.effects[position] for position in self._changed.get(id(owner), ())]
        return [each.arguments[1] for each in changes] if all(each.function is list.append for each in changes) else []

    def take_back(self, owner: Any) -> Any:
        effect = self.effects.pop(self._changed[id(owner)].pop())
        if not self._changed[id(owner)]:
            del self._changed[id(owner)]
        return effect.arguments[1]

    def query(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not any(type(each) is Symbol or self.is_shared(each) for each in operands):
            return function(*operands)
        self._before_reading(function, *operands)
        return self.load(function, operands)

    def _before_reading(self, function: Callable[..., Any], *operands: Any) -> None:
        for each in operands:
            if id(each) in self._changed:
                self.flush(each)
        if self.reads is not None:
            self.reads.append((function, operands))

    def keys(self, owner: Any, listed: Callable[[Any], tuple]) -> list[Any]:
        if not self.is_shared(owner):
            return list(listed(owner))
        self._before_reading(listed, owner)
        found = self.load_keys(owner, listed)
        if id(owner) in self.written:
            found = list(dict.fromkeys([*found, *self.written[id(owner)]]))
        return found

    def load_keys(self, owner: Any, listed: Callable[[Any], tuple]) -> list[Any]:
        raise NotImplementedError

    def has_writes(self, owner: Any) -> bool:
        return id(owner) in self.written or id(owner) in self._changed

    def is_changed(self, owner: Any) -> bool:
        """Whether reading it would need a cut."""
        return id(owner) in self._changed

    def current(self, array: Any) -> Any:
        if not self._promoted:
            return array
        if id(array) not in self._promoted:
            if isinstance(array, np.ndarray):
                if (owner := owner_of(array)) is array or id(owner) not in self._promoted:
                    return array
                order = np.argsort(owner.strides, kind="stable")[::-1].tolist()
                flat = self.current(owner).transpose(order).reshape(-1)
                if part := array.dtype != owner.dtype and component_of(array, owner):
                    found = getattr(view(window, flat, region=region_of_parts(owner, array)), part)
                else:
                    found = view(window, flat, region=region_in(owner, array) or _refuse_view())
            elif isinstance(array, Mutable) and (origin := getattr(array, "_origin", None)) is not None:
                family(array)  # Reshapes that NumPy would have copied stop being views.
                if array._origin is None or (parent := self.current(origin.parent)) is origin.parent:
                    return array
                found = view(origin.primitive, parent, **origin.params)
            else:
                return array
            self._promoted[id(array)] = (array, found)
        return self.current(self._promoted[id(array)][1])

    def owns(self, array: Any) -> bool:
        """Whether no code outside the trace could miss a write into the array."""
        return not self.is_shared(array)

    def promote(self, array: Any, like: Wrapper) -> Any:
        owner = owner_of(array) if isinstance(array, np.ndarray) else family(array)[0]
        if not self.owns(owner) or isinstance(owner, Variable):
            return array
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            return np.array(array, like=like)  # type: ignore[call-overload]
        self.version += 1
        self._promoted[id(owner)] = (owner, np.array(owner, like=like))  # type: ignore[call-overload]
        return self.current(array)

    def mark(self) -> Callable[[], Any]:
        effects, changed = dict(self.effects), {owner: list(each) for owner, each in self._changed.items()}
        written = {owner: dict(writes) for owner, writes in self.written.items()}
        reads, count = [] if self.reads is None else self.reads, len(self.reads or ())

        def drop() -> Any:
            new = [each for position, each in self.effects.items() if each is not effects.get(position)]
            self.effects, self._changed, self.written, reads[count:] = effects, changed, written, []
            return new[0].arguments[0] if new else None

        return drop


def place_path(read: Reader, owner: str, key: Any) -> str:
    """How the user would write a place, given the path of its owner. That of a module's globals is empty."""
    if read is attribute:
        return owner if key == "cell_contents" else f"{owner}.{key}"
    if type(key) is str and (not owner or owner.endswith(".__dict__")):
        return owner.removesuffix("__dict__") + key
    return f"{owner}[{repr(key) if type(key) in (int, str) else '...'}]"


def _refuse_view() -> NoReturn:
    refuse("an array is written into while another views its memory as a different dtype.", "Copy one of the two.")
