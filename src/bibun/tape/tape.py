"""A program as a flat list of nodes, each of which refers to earlier ones by index."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bibun.ops.primitive import ArrayType, Primitive, Value, snapshot


class Marker(Primitive):
    """A kind of node that computes nothing."""

    def __init__(self, name: str) -> None:
        self.name = name


argument = Marker("argument")
constant = Marker("constant")
"""Its `value` parameter is an ndarray that nobody changes."""
pick = Marker("pick")
"""Result number `index` of a node that has several."""


class Site(NamedTuple):
    """The line of the user's code that made a node."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


class PairSite(Site):
    """That of a node which computes one part of a complex value. Its twin, for the other part, lies close by."""

    __slots__ = ()


class Node(NamedTuple):
    primitive: Primitive
    operands: tuple[int, ...]
    params: dict[str, Any]
    """Loops and branches keep their own tapes here."""
    type: Any
    """An `ArrayType`, or a tuple of them where the primitive has several results."""
    site: Site | None = None

    def renumbered(self, moved: Sequence[int] | Mapping[int, int]) -> "Node":
        """For a tape on which each node has moved to `moved[index]`."""
        operands = tuple(map(moved.__getitem__, self.operands))
        return self if operands == self.operands else Node(self.primitive, operands, *self[2:])


@dataclass(frozen=True, eq=False)
class Tape:
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    _uses: dict[int, list[int]] = field(default_factory=dict, init=False, repr=False)

    @property
    def input_types(self) -> list[ArrayType]:
        return [self.nodes[index].type for index in self.inputs]

    @property
    def output_types(self) -> list[ArrayType]:
        return [self.nodes[index].type for index in self.outputs]

    def last_uses(self) -> dict[int, list[int]]:
        """For a node, the nodes whose values nothing needs after it."""
        # Python 3.11's cached_property takes a lock, which a fork could leave held.
        if not self._uses:
            last = {operand: index for index, node in enumerate(self.nodes) for operand in node.operands}
            uses: dict[int, list[int]] = {}
            for operand in last.keys() - self.outputs:
                uses.setdefault(last[operand], []).append(operand)
            object.__setattr__(self, "_uses", uses)
        return self._uses

    def replay(self, arguments: Sequence[Value]) -> list[Value]:
        """Apply the nodes in turn. The arguments may be wrappers, which is how a tape is differentiated or inlined."""
        values: dict[int, Value] = dict(zip(self.inputs, arguments, strict=True))
        last_uses = self.last_uses()
        for index, (primitive, operands, params, _, _) in enumerate(self.nodes):
            if primitive is constant:
                values[index] = params["value"]
            elif primitive is pick:
                values[index] = values[operands[0]][params["index"]]
            elif primitive is not argument:
                values[index] = primitive(*[values[operand] for operand in operands], **params)
            for finished in last_uses.get(index, ()):
                del values[finished]
        return [snapshot(values[index]) for index in self.outputs]

    def listing(self, names: Mapping[int, str]) -> str:
        """A numbered line for each node, with its type. `names` are those of some arguments, by index."""
        lines = []
        for index, node in enumerate(self.nodes):
            kind = ", ".join(map(str, node.type if node.primitive.multiple else [node.type]))
            shown = [names[index]] if index in names else [f"%{operand}" for operand in node.operands]
            shown += [f"{name}={_brief(value)}" for name, value in node.params.items()]
            lines.append(f"%{index}: {kind} = {node.primitive}({', '.join(shown)})")
        return "\n".join([*lines, "return " + ", ".join(f"%{index}" for index in self.outputs)])

    def __str__(self) -> str:
        return self.listing({})


def _brief(value: Any) -> str:
    if isinstance(value, Tape):
        return "{\n    " + str(value).replace("\n", "\n    ") + "\n}"
    return "..." if getattr(value, "size", 1) > 8 else " ".join(str(value).split())


def is_effectful(node: Node) -> bool:
    """Whether the node, or any node on a tape that it owns, may raise or print."""
    if node.primitive.effectful or not node.params:
        return node.primitive.effectful
    return any(any(map(is_effectful, tape.nodes)) for tape in subtapes(node))


def acts(node: Node) -> bool:
    """Whether it has an effect other than raising, so that running it twice is not the same as running it once."""
    if node.primitive.effectful and not node.primitive.only_raises:
        return True
    return bool(node.params) and any(any(map(acts, tape.nodes)) for tape in subtapes(node))


def subtapes(node: Node) -> list[Tape]:
    return [value for value in node.params.values() if type(value) is Tape] if node.params else []
