"""Nested tuples, named tuples, lists, dicts, dataclasses and None, taken apart into their leaves and rebuilt."""

import dataclasses
import functools
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple


class Structure(NamedTuple):
    """A tree without its leaves. It is hashable. A dict's order is part of it, since code can observe that."""

    kind: Any
    """The container's type, or None for a leaf."""
    keys: tuple[Any, ...] = ()
    """A dict's keys, or the names of a dataclass's children."""
    children: tuple["Structure", ...] = ()
    size: int = 1
    """How many leaves it has."""
    factory: Any = None
    """A defaultdict's."""
    settings: tuple[tuple[str, Any], ...] = ()
    """The attributes of a dataclass that are not data, such as a name or a function, with their values."""

    def __str__(self) -> str:
        return repr(unflatten(self, ["*"] * self.size)).replace("'*'", "*")


LEAF = Structure(None)
_NONE = Structure(type(None), size=0)
_DICTS = (dict, OrderedDict, defaultdict)
_DEEPEST = 200


def flatten(tree: Any, *, hold_integers: bool = False) -> tuple[list[Any], Structure]:
    """The leaves, in order, and what `unflatten` needs to rebuild the tree. None is a container that holds nothing.

    With `hold_integers`, a dataclass's fields that are declared as `int` or `bool` are settings too, and not leaves.
    """
    leaves: list[Any] = []
    return leaves, _describe(tree, leaves, (), hold_integers)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    leaves = list(leaves)
    if len(leaves) != structure.size:
        raise ValueError(f"the structure {structure} has {structure.size} leaves, but {len(leaves)} were given.")
    return _build(structure, iter(leaves))


def flatten_like(structure: Structure, tree: Any, name: str = "the value") -> list[Any]:
    """What `tree` holds at each leaf of `structure`. Dicts match by key, and a list may stand for a tuple."""
    if structure.kind is None:
        return [tree]
    items = _matching_items(structure, tree)
    if items is None:
        raise ValueError(f"{name} has the structure {flatten(tree)[1]} where {structure} is needed.")
    for field, setting in structure.settings:
        if (given := getattr(tree, field, None)) is not None and given is not setting and given != setting:
            raise ValueError(f"{name} has {field}={given!r} where it must stay {setting!r}, as it is not an array.")
    pairs = zip(structure.children, items, strict=True)
    return [leaf for child, item in pairs for leaf in flatten_like(child, item, name)]


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree like `tree`, of `function` applied to each leaf and to what the `others` hold in the same place."""
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves, *(flatten_like(structure, other) for other in others)))


def spread_prefix(prefix: Any, structure: Structure, name: str) -> list[Any]:
    """One entry of `prefix` for each leaf of `structure`. An entry, even None, stands for all the leaves below it."""
    if prefix is None or not _is_container(prefix):
        return [prefix] * structure.size
    items = _matching_items(structure, prefix)
    if items is None:
        raise ValueError(f"{name} has the entry {prefix!r}, which does not match the structure {structure}.")
    pairs = zip(structure.children, items, strict=True)
    return [entry for child, item in pairs for entry in spread_prefix(item, child, name)]


def paths(structure: Structure, root: str = "") -> list[str]:
    """For each leaf, the expression that reaches it from `root`, such as `params['w'][0]`."""
    if structure.kind is None:
        return [root]
    if hasattr(structure.kind, "_fields") or _is_dataclass(structure.kind):
        steps = [f".{field}" for field in getattr(structure.kind, "_fields", structure.keys)]
    else:
        steps = [f"[{key!r}]" for key in structure.keys or range(len(structure.children))]
    return [path for step, child in zip(steps, structure.children, strict=True) for path in paths(child, root + step)]


def items_of(tree: Any) -> Iterable[Any]:
    """What lies directly in a container, settings included. A leaf holds nothing."""
    if not _is_container(tree):
        return ()
    return (
        _attributes(tree).values() if _is_dataclass(type(tree)) else tree.values() if isinstance(tree, dict) else tree
    )


def _is_container(x: Any) -> bool:
    kind = type(x)
    if kind is tuple or kind is list or kind in _DICTS:
        return True
    return hasattr(kind, "_make") if isinstance(x, tuple) else _is_dataclass(kind)


def _is_dataclass(kind: type) -> bool:
    return hasattr(kind, "__dataclass_fields__")


def _attributes(instance: Any) -> dict[str, Any]:
    """The fields, and what `__post_init__` has added. A cached property is left to be computed from the new values."""
    kind = type(instance)
    names = [field.name for field in dataclasses.fields(kind) if hasattr(instance, field.name)]
    for name in getattr(instance, "__dict__", ()):
        if name not in names and not isinstance(getattr(kind, name, None), functools.cached_property):
            names.append(name)
    return {name: getattr(instance, name) for name in names}


def _describe_dataclass(tree: Any, leaves: list[Any], within: tuple[Any, ...], hold_integers: bool) -> Structure:
    start, children, settings = len(leaves), {}, []
    for name, value in _attributes(tree).items():
        found: list[Any] = []
        child = _describe(value, found, within, hold_integers)
        is_static, takes_integers = declaration(tree.__class__, name)
        # An integer in a field that is declared as a float is data, so that `grad` can refuse it rather than skip it.
        integers_count = not (hold_integers and takes_integers)
        if not is_static and (not found or any(_is_data(leaf, integers_count) for leaf in found)):
            children[name] = child
            leaves += found
        else:
            settings.append((name, value))
    return Structure(type(tree), tuple(children), tuple(children.values()), len(leaves) - start, None, tuple(settings))


@functools.lru_cache(maxsize=1024)
def declaration(kind: Any, name: str) -> tuple[bool, bool]:
    """Whether a dataclass declares an attribute as static, and whether as made of integers. It reads only the class."""
    if (field := kind.__dataclass_fields__.get(name)) is None:
        return False, True
    return bool(field.metadata.get("static")), re.search(r"\b(int|bool)\b", str(field.type)) is not None


def _is_data(leaf: Any, integers_count: bool) -> bool:
    if isinstance(leaf, str | type):
        return False
    return integers_count if isinstance(leaf, int) else isinstance(leaf, float | complex) or hasattr(leaf, "__array__")


def _describe(tree: Any, leaves: list[Any], within: tuple[Any, ...], hold_integers: bool) -> Structure:
    if tree is None:
        return _NONE
    if not _is_container(tree) or (
        (is_dataclass := _is_dataclass(type(tree))) and any(tree is outer for outer in within)
    ):
        leaves.append(tree)
        return LEAF
    if len(within) == _DEEPEST:
        raise ValueError(f"a {type(tree).__name__} contains itself, or is nested over {_DEEPEST} deep; flatten it.")
    within = (*within, tree)
    if is_dataclass:
        return _describe_dataclass(tree, leaves, within, hold_integers)
    start, is_dict = len(leaves), isinstance(tree, dict)
    children = tuple([_describe(item, leaves, within, hold_integers) for item in (tree.values() if is_dict else tree)])
    keys = tuple(tree) if is_dict else ()
    return Structure(type(tree), keys, children, len(leaves) - start, getattr(tree, "default_factory", None))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    kind = structure.kind
    if kind is None:
        return next(leaves)
    if kind is type(None):
        return None
    items = [_build(child, leaves) for child in structure.children]
    if kind in _DICTS:
        pairs = zip(structure.keys, items, strict=True)
        return defaultdict(structure.factory, pairs) if kind is defaultdict else kind(pairs)
    if _is_dataclass(kind):
        instance = object.__new__(kind)  # Its `__post_init__` may check or convert values that are now derivatives.
        for name, value in (*zip(structure.keys, items, strict=True), *structure.settings):
            object.__setattr__(instance, name, value)
        return instance
    return kind(items) if kind is tuple or kind is list else kind._make(items)


def _matching_items(structure: Structure, tree: Any) -> Sequence[Any] | None:
    """The items of `tree` in the order of the structure's children, or None if the two differ at the top."""
    if structure.kind is None or structure.kind is type(None):
        return [] if tree is None and structure.kind is not None else None
    if _is_dataclass(structure.kind):
        fits = type(tree) is structure.kind and all(hasattr(tree, name) for name in structure.keys)
        return [getattr(tree, name) for name in structure.keys] if fits else None
    if structure.kind in _DICTS:
        fits = isinstance(tree, dict) and tree.keys() == set(structure.keys)
        return [tree[key] for key in structure.keys] if fits else None
    return tree if isinstance(tree, tuple | list) and len(tree) == len(structure.children) else None
