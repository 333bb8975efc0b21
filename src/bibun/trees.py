"""Nested tuples, named tuples, lists, dicts and None, taken apart into their leaves and put together again."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple


class Structure(NamedTuple):
    """A tree without its leaves. It is hashable. A dict's order is part of it, since code can observe that."""

    kind: Any
    """The container's type, or None for a leaf."""
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()
    size: int = 1
    """How many leaves it has."""
    factory: Any = None
    """A defaultdict's."""

    def __str__(self) -> str:
        return repr(unflatten(self, ["*"] * self.size)).replace("'*'", "*")


LEAF = Structure(None)
_NONE = Structure(type(None), size=0)
_DICTS = (dict, OrderedDict, defaultdict)
_DEEPEST = 200


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves, in order, and what `unflatten` needs to rebuild the tree. None is a container that holds nothing."""
    leaves: list[Any] = []
    return leaves, _describe(tree, leaves, 0)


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
    if hasattr(structure.kind, "_fields"):
        steps = [f".{field}" for field in structure.kind._fields]
    else:
        steps = [f"[{key!r}]" for key in structure.keys or range(len(structure.children))]
    return [path for step, child in zip(steps, structure.children, strict=True) for path in paths(child, root + step)]


def _is_container(x: Any) -> bool:
    kind = type(x)
    return kind is tuple or kind is list or kind in _DICTS or (isinstance(x, tuple) and hasattr(kind, "_make"))


def _describe(tree: Any, leaves: list[Any], depth: int) -> Structure:
    if tree is None:
        return _NONE
    if not _is_container(tree):
        leaves.append(tree)
        return LEAF
    if depth == _DEEPEST:
        raise ValueError(f"a {type(tree).__name__} contains itself, or is nested over {_DEEPEST} deep; flatten it.")
    start, is_dict = len(leaves), isinstance(tree, dict)
    children = tuple([_describe(item, leaves, depth + 1) for item in (tree.values() if is_dict else tree)])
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
    return kind(items) if kind is tuple or kind is list else kind._make(items)


def _matching_items(structure: Structure, tree: Any) -> Sequence[Any] | None:
    """The items of `tree` in the order of the structure's children, or None if the two differ at the top."""
    if structure.kind is None or structure.kind is type(None):
        return [] if tree is None and structure.kind is not None else None
    if structure.kind in _DICTS:
        fits = isinstance(tree, dict) and tree.keys() == set(structure.keys)
        return [tree[key] for key in structure.keys] if fits else None
    return tree if isinstance(tree, tuple | list) and len(tree) == len(structure.children) else None
