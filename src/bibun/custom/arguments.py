"""The inputs or the outputs of a `Function`: a tuple of trees, of which only the arrays are operands."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value
from bibun.trees import Structure, flatten, flatten_like, unflatten

_ARRAY = object()


class Form(NamedTuple):
    structure: Structure
    leaves: list[Any]
    """A marker for each array, and anything else as it is."""

    @property
    def array_count(self) -> int:
        return sum(leaf is _ARRAY for leaf in self.leaves)

    def filled(self, arrays: Iterable[Value]) -> tuple[Any, ...]:
        remaining = iter(arrays)
        return unflatten(self.structure, [next(remaining) if leaf is _ARRAY else leaf for leaf in self.leaves])

    def gradients_in(self, returned: Any, rule: str) -> list[Value]:
        """One for each array, from what a `backward` gave for these inputs. None stands for a tree of zeros too."""
        inputs = self.structure.children
        parts = list(returned) if _is_sequence(returned) and not self._is_only_input(returned) else [returned]
        if len(parts) != len(inputs) or (returned is None and len(inputs) == 1):
            raise ValueError(
                f"{rule} must return one gradient for each of its {len(inputs)} inputs, but it returned "
                f"{'None' if returned is None else len(parts)}. In a tuple, None stands for a gradient of zero."
            )
        found: list[Value] = []
        for position, (tree, part) in enumerate(zip(inputs, parts, strict=True)):
            found += [None] * tree.size if part is None else flatten_like(tree, part, f"{rule}'s gradient {position}")
        return [gradient for gradient, leaf in zip(found, self.leaves, strict=True) if leaf is _ARRAY]

    def _is_only_input(self, returned: Sequence[Any]) -> bool:
        """Whether a sequence is the gradient of the one input, itself a sequence, and not a tuple around that."""
        first, *others = self.structure.children
        if others or not issubclass(first.kind or object, tuple | list):
            return False
        return len(returned) != 1 or not (returned[0] is None or _is_sequence(returned[0]))


def take_operands(items: Iterable[Any]) -> tuple[Form, list[Any]]:
    """The arrays and numbers, as they are. A list that holds only numbers is one array, as it is to NumPy."""
    trees = tuple([array_operand(item) if _is_sequence(item) and _is_numbers(item) else item for item in items])
    leaves, structure = flatten(trees, hold_integers=True)
    arrays = list(filter(_is_operand, leaves))
    return Form(structure, [_ARRAY if _is_operand(leaf) else leaf for leaf in leaves]), arrays


def _is_operand(leaf: Any) -> bool:
    return isinstance(leaf, float | int | complex | range) or hasattr(type(leaf), "__array__")


def _is_sequence(x: Any) -> bool:
    return isinstance(x, tuple | list)


def _is_numbers(x: Any) -> bool:
    return all(map(_is_numbers, x)) if type(x) in (tuple, list) else type(x) in (float, int, bool, complex)
