"""The methods of built-in containers. Each reads no more of a shared one than it must, and changes it by an effect."""

import collections
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bibun.backends.guards import MISSING, attribute, entry
from bibun.capture.heap.overlay import Effect
from bibun.capture.heap.values import Symbol, builtin_base, is_varying
from bibun.capture.interpreter.frames import Machine
from bibun.capture.interpreter.operands import SEQUENCES, VIEWS, item_reader, referent, view_name
from bibun.capture.interpreter.operators import sliced

_MODELS: dict[tuple[type, str], Callable[..., Any]] = {}
_SETS = (set, frozenset)
_ONLY_READ = {
    *("__lt__", "__le__", "__gt__", "__ge__", "__repr__", "__hash__", "__and__", "__or__", "__sub__", "__xor__"),
    *("__rand__", "__ror__", "__rsub__", "__rxor__", "union", "intersection", "difference", "symmetric_difference"),
    *("issubset", "issuperset", "isdisjoint", "copy", "__eq__", "__ne__"),
}
_ONLY_MOVE = {"pop", "popleft", "popitem", "__delitem__", "__imul__", "move_to_end", "remove"}
"""On a private container these run natively, as they look at no item but a key."""


def call_method(machine: Machine, method: Any, owner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`method` is written in C, and belongs to a tuple, list, deque, dict, set, mapping proxy or view."""
    base, name = method.__objclass__, method.__name__
    if base is types.MappingProxyType:
        return machine.call(machine.get_attribute(machine.heap.query(referent, owner), name), args, kwargs)
    if issubclass(base, VIEWS):
        return _call_view_method(machine, method, owner, args)
    if model := _MODELS.get((base, name)) or _MODELS.get((base.__base__, name)):
        return model(machine, owner, *args, **kwargs)
    if method is list.pop and not args and machine.heap.appended(owner):
        return machine.heap.take_back(owner)
    if name in _ONLY_READ and type(owner) is base:
        return machine.pure(method, (owner, *args), kwargs)
    if name in _ONLY_MOVE and not machine.heap.is_shared(owner):
        return method(
            owner,
            *(
                x if type(x) is slice else machine.key(x)
                for x in machine.prepare(tuple(args), lift=False, for_engine=True)
            ),
            **kwargs,
        )
    return machine.unknown(method, (owner, *args), kwargs)


def _models(bases: Any, *names: str) -> Callable[[Any], Any]:
    def register(model: Any) -> Any:
        _MODELS.update(dict.fromkeys(itertools.product(bases, names), model))
        return model

    return register


def _change(machine: Machine, owner: Any, name: str, *args: Any) -> None:
    machine.heap.change(Effect(getattr(builtin_base(owner), name), (owner, *args)))


def _changes(bases: Any, names: str, convert: Callable[..., tuple]) -> None:
    """Declare methods that return nothing and cannot fail, so that they need not read the container."""
    for name in names.split():

        def model(machine: Machine, owner: Any, *args: Any, name: str = name) -> Any:
            _change(machine, owner, name, *convert(machine, owner, *args))
            return owner if name.startswith("__i") else None

        _models(bases, name)(model)


def _stored_key(machine: Machine, owner: Any, key: Any) -> Any:
    """A key that differs on every call, such as a step's number, is stored without being looked at."""
    is_blind = is_varying(key) and machine.heap.is_shared(owner)
    return key if is_blind else machine.key(key)


def _sought_key(machine: Machine, owner: Any, key: Any) -> Any:
    return key if type(key) is Symbol and machine.heap.is_shared(owner) else machine.key(key)


_GROWING = (list, collections.deque)
_changes(_GROWING, "append appendleft", lambda machine, owner, item: (item,))
_changes(_GROWING, "extend extendleft __iadd__", lambda machine, owner, items: (list(machine.iterate(items)),))
_changes([list], "insert", lambda machine, owner, at, item: (operator.index(machine.fix(at)), item))
_changes(_GROWING, "reverse rotate", lambda machine, owner, *count: tuple(map(machine.fix, count)))
_changes((*_GROWING, set, dict), "clear", lambda machine, owner: ())
_changes([set], "add discard", lambda machine, owner, key: (_stored_key(machine, owner, key),))
_changes(
    [set],
    "update __ior__ difference_update __isub__ intersection_update __iand__",
    lambda machine, owner, *groups: tuple(set(map(machine.key, machine.iterate(each))) for each in groups),
)
_models((*SEQUENCES, *_SETS, dict), "__len__")(Machine.length)


def _size(machine: Machine, owner: Any) -> int:
    return machine.fix(machine.length(owner))


def _while_steady(machine: Machine, owner: Any, items: Iterable[Any]) -> Iterator[Any]:
    """Python refuses to go on through a dict, a set or a deque that has changed its size. Libraries never try."""

    def checked(size: int) -> Iterator[Any]:
        for item in items:
            yield item
            if _size(machine, owner) != size:
                raise RuntimeError(f"{type(owner).__name__} changed size during iteration")

    return iter(items) if machine.in_library else checked(_size(machine, owner))


# Sequences.


@_models(_GROWING, "__init__")
def _start_sequence(machine: Machine, owner: Any, iterable: Any = (), *args: Any, **kwargs: Any) -> None:
    more = [machine.fix(each) for each in (*args, *kwargs.values())]
    _change(machine, owner, "__init__", list(machine.iterate(iterable)), *more)


@_models(SEQUENCES, "__getitem__")
def _get_item(machine: Machine, owner: Any, index: Any) -> Any:
    if type(index) is int and index < 0 and len(appended := machine.heap.appended(owner)) >= -index:
        return appended[index]
    if type(index) is not slice:
        return machine.item(owner, index if type(index) is Symbol else _position(machine, index))
    part, base = machine.prepare(index, lift=False), builtin_base(owner)
    if not machine.heap.is_shared(owner) or base is collections.deque:
        return base.__getitem__(owner, part)
    if is_varying(length := machine.length(owner)) and type(owner) is base and not machine.heap.has_writes(owner):
        return base(machine.items(machine.heap.query(sliced, owner, part.start, part.stop, part.step)))
    return base(machine.item(owner, at) for at in range(machine.fix(length))[part])


def _fits(index: Any, length: int) -> bool:
    return type(index) is int and -length <= index < length


def _position(machine: Machine, index: Any) -> int:
    return index if type(index) is int else machine.fix(machine.call(operator.index, (index,)))


@_models(_GROWING, "__setitem__")
def _set_item(machine: Machine, owner: Any, index: Any, value: Any) -> None:
    method = builtin_base(owner).__setitem__
    if is_varying(index) and machine.heap.is_shared(owner) and machine.heap.query(_fits, index, machine.length(owner)):
        _change(machine, owner, "__setitem__", index, value)
    elif type(index) is not slice:
        at = range(_size(machine, owner))[_position(machine, index)]
        machine.heap.set(item_reader(owner), owner, at, Effect(method, (owner, at, value)))
    elif (part := machine.prepare(index, lift=False)).step is None and isinstance(owner, list):
        _change(machine, owner, "__setitem__", part, list(machine.iterate(value)))
    else:
        machine.unknown(method, (owner, part, value))


@_models(SEQUENCES, "__iter__")
def _iterate(machine: Machine, owner: Any) -> Iterator[Any]:
    """A list may change while it is gone through."""
    if isinstance(owner, tuple):
        return iter(machine.items(owner))
    if isinstance(owner, collections.deque):
        return _while_steady(machine, owner, (machine.item(owner, at) for at in range(_size(machine, owner))))
    return (
        machine.item(owner, at) for at in itertools.takewhile(lambda at: at < _size(machine, owner), itertools.count())
    )


@_models(_GROWING, "__reversed__")
def _reverse(machine: Machine, owner: Any) -> Iterator[Any]:
    positions = itertools.takewhile(lambda at: at < _size(machine, owner), reversed(range(_size(machine, owner))))
    return (machine.item(owner, at) for at in positions)


@_models([list], "copy")
def _copy(machine: Machine, owner: Any) -> list[Any]:
    return machine.items(owner)


@_models((tuple, list), "__add__")
def _join(machine: Machine, owner: Any, other: Any) -> Any:
    base = builtin_base(owner)
    return base(machine.items(owner) + machine.items(other)) if isinstance(other, base) else NotImplemented


@_models((tuple, list), "__mul__", "__rmul__")
def _repeat(machine: Machine, owner: Any, count: Any) -> Any:
    if not hasattr(machine.type_of(count), "__index__"):
        return NotImplemented
    return builtin_base(owner)(machine.items(owner)) * _position(machine, count)


@_models(SEQUENCES, "__contains__")
def _contains(machine: Machine, owner: Any, value: Any) -> bool:
    return any(machine.is_equal(item, value) for item in machine.items(owner))


@_models(SEQUENCES, "count")
def _count(machine: Machine, owner: Any, value: Any) -> int:
    return sum(machine.is_equal(item, value) for item in machine.items(owner))


@_models(SEQUENCES, "index")
def _index(machine: Machine, owner: Any, value: Any, start: Any = None, stop: Any = None) -> int:
    for at, item in list(enumerate(machine.items(owner)))[machine.fix(start) : machine.fix(stop)]:
        if machine.is_equal(item, value):
            return at
    raise ValueError(f"the value is not in the {builtin_base(owner).__name__}")


@_models(_GROWING, "remove")
def _remove(machine: Machine, owner: Any, value: Any) -> None:
    _change(machine, owner, "__delitem__", _index(machine, owner, value))


@_models([list], "sort")
def _sort(machine: Machine, owner: Any, **options: Any) -> None:
    _change(machine, owner, "__setitem__", slice(None), machine.call(sorted, (machine.items(owner),), options))


@_models((*SEQUENCES, dict), "__eq__")
def _equals(machine: Machine, owner: Any, other: Any) -> Any:
    if not isinstance(other, dict if isinstance(owner, dict) else builtin_base(owner)):
        return NotImplemented
    if _size(machine, owner) != _size(machine, other):
        return False
    if not isinstance(owner, dict):
        return all(map(machine.is_equal, machine.items(owner), machine.items(other)))
    ours, theirs = machine.entries(owner), machine.entries(other)
    if (
        isinstance(owner, collections.OrderedDict)
        and isinstance(other, collections.OrderedDict)
        and [*ours] != [*theirs]
    ):
        return False
    return all(key in theirs and machine.is_equal(value, theirs[key]) for key, value in ours.items())


@_models((*SEQUENCES, dict), "__ne__")
def _differs(machine: Machine, owner: Any, other: Any) -> Any:
    return equal if (equal := _equals(machine, owner, other)) is NotImplemented else not equal


# Sets and dicts.


@_models([set], "__init__")
def _start_set(machine: Machine, owner: Any, iterable: Any = ()) -> None:
    _change(machine, owner, "__init__", list(map(machine.key, machine.iterate(iterable))))


@_models((*_SETS, dict), "__iter__")
def _iterate_keys(machine: Machine, owner: Any) -> Iterator[Any]:
    if not machine.heap.is_shared(owner):
        return builtin_base(owner).__iter__(owner)
    return _while_steady(machine, owner, machine.members(owner))


@_models([dict], "__reversed__")
def _reverse_keys(machine: Machine, owner: Any) -> Iterator[Any]:
    return reversed(machine.members(owner))


@_models(_SETS, "__contains__")
def _has_member(machine: Machine, owner: Any, key: Any) -> bool:
    method, key = builtin_base(owner).__contains__, _sought_key(machine, owner, key)
    return machine.heap.query(method, owner, key) if machine.heap.is_shared(owner) else method(owner, key)


@_models([dict], "get")
def _get(machine: Machine, owner: Any, key: Any, default: Any = None) -> Any:
    return default if (found := machine.heap.get(entry, owner, _sought_key(machine, owner, key))) is MISSING else found


@_models([dict], "__contains__")
def _has_key(machine: Machine, owner: Any, key: Any) -> bool:
    return _get(machine, owner, key, MISSING) is not MISSING


@_models([dict], "__getitem__")
def _get_entry(machine: Machine, owner: Any, key: Any) -> Any:
    if (found := _get(machine, owner, key, MISSING)) is not MISSING:
        return found
    if (fallback := machine.special(owner, "__missing__")) is MISSING:
        raise KeyError(machine.fix(key))
    return machine.call(fallback, (key,))


@_models([collections.defaultdict], "__missing__")
def _make_entry(machine: Machine, owner: Any, key: Any) -> Any:
    if (factory := machine.heap.get(attribute, owner, "default_factory")) is None:
        raise KeyError(machine.fix(key))
    machine.set_item(owner, key, value := machine.call(factory, ()))
    return value


@_models([dict], "__setitem__")
def _set_entry(machine: Machine, owner: Any, key: Any, value: Any) -> None:
    if type(key := _stored_key(machine, owner, key)) is Symbol:
        _change(machine, owner, "__setitem__", key, value)
    else:
        machine.set_entry(owner, key, value, builtin_base(owner))


@_models([dict], "setdefault")
def _set_default(machine: Machine, owner: Any, key: Any, default: Any = None) -> Any:
    if (found := _get(machine, owner, key, MISSING)) is MISSING:
        _set_entry(machine, owner, key, found := default)
    return found


@_models([dict], "pop")
def _pop(machine: Machine, owner: Any, key: Any, default: Any = MISSING) -> Any:
    if (found := _get(machine, owner, key, MISSING)) is not MISSING:
        machine.set_entry(owner, _stored_key(machine, owner, key), MISSING, builtin_base(owner))
    elif (found := default) is MISSING:
        raise KeyError(machine.fix(key))
    return found


@_models([dict], "__delitem__")
def _delete_entry(machine: Machine, owner: Any, key: Any) -> None:
    _pop(machine, owner, key)


@_models([dict], "update", "__init__")
def _update(machine: Machine, owner: Any, other: Any = (), /, **named: Any) -> None:
    if machine.lookup(type(other), "keys") is not MISSING:
        pairs: Any = machine.pairs(other)
    else:
        pairs = (tuple(machine.iterate(pair)) for pair in machine.iterate(other))
    for key, value in itertools.chain(pairs, named.items()):
        _set_entry(machine, owner, key, value)


@_models([collections.defaultdict], "__init__")
def _start_default(machine: Machine, owner: Any, factory: Any = None, /, *args: Any, **named: Any) -> None:
    machine.set_plainly(owner, "default_factory", factory)
    _update(machine, owner, *args, **named)


@_models([dict], "__ior__")
def _merge_into(machine: Machine, owner: Any, other: Any) -> Any:
    _update(machine, owner, other)
    return owner


@_models([dict], "copy")
def _copy_dict(machine: Machine, owner: Any) -> Any:
    base = builtin_base(owner)
    factory = [machine.heap.get(attribute, owner, "default_factory")] if base is collections.defaultdict else []
    return machine.call(dict if base is dict else type(owner), (*factory, machine.entries(owner)))


@_models([dict], "__or__")
def _merge(machine: Machine, owner: Any, other: Any) -> Any:
    return _merge_into(machine, _copy_dict(machine, owner), other) if isinstance(other, dict) else NotImplemented


for _name in ("keys", "values", "items"):
    _models([dict], _name)(lambda machine, owner, name=_name: getattr(builtin_base(owner), name)(owner))


def _call_view_method(machine: Machine, method: Any, view: Any, args: Any) -> Any:
    """A view holds nothing of its own: each use of it reads its dict."""
    mapping, name, shown = machine.heap.query(referent, view), method.__name__, view_name(view)
    if name == "__len__":
        return machine.length(mapping)
    if name == "__contains__" and shown == "keys":
        return _has_key(machine, mapping, *args)
    if name not in ("__iter__", "__reversed__"):
        return machine.pure(method, (view, *args))
    if machine.in_library and not machine.heap.is_shared(mapping):  # A user's dict may yet escape, at a cut.
        return method(view)
    keys = machine.members(mapping)[:: 1 if name == "__iter__" else -1]
    pairs = ((key, _get_entry(machine, mapping, key)) for key in keys)
    found = keys if shown == "keys" else pairs if shown == "items" else (value for _, value in pairs)
    return _while_steady(machine, mapping, found)
