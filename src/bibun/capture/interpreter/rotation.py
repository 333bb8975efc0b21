"""Loop rotation: a `while` that tests at its top becomes a test in front, and a loop that tests at its end.

Its body then needs no branch around it, and what leaves the loop is what it carries.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

_IN_NO_TEST = ("store", "delete", "set_item", "return", "raise", "reraise", "yield", "send", "for_iter", "load_special")


class Placed(NamedTuple):
    """An instruction, whose argument is a place if it jumps. A copy has a place between those of two originals."""

    place: float
    offset: int
    """That of the operation which it comes from."""
    name: str
    argument: Any


def rotated(code: list[Placed], jumps: Collection[str], handler_at: Callable[[int], Any]) -> list[Placed]:
    heads = {each.argument for each in code if each.name in jumps and each.argument <= each.place}
    for head in sorted(heads):
        back = [each for each in code if each.name in jumps and each.argument == head <= each.place]
        test = _test([each for each in code if head <= each.place < back[0].place], back[-1].place, heads, jumps)
        if test and back[-1].name == "jump" and len({handler_at(each.offset) for each in (*test, back[-1])}) == 1:
            code = _with_test_at(code, test, back, jumps)
    return code


def _test(loop: Sequence[Placed], end: float, heads: Collection[float], jumps: Collection[str]) -> Sequence[Placed]:
    """The longest start of a loop that ends in a choice to leave it, and that otherwise leads only to the rest."""
    length, reach = 0, 0.0
    for at, each in enumerate(loop[:-1]):
        if each.name.startswith(_IN_NO_TEST) or (each.place > loop[0].place and each.place in heads):
            break
        if each.name in jumps and each.argument <= end:
            reach = max(reach, each.argument)
        elif each.name in jumps and each.place < (after := loop[at + 1].place) and reach <= after not in heads:
            length = at + 1
    return loop[:length]


def _with_test_at(
    code: list[Placed], test: Sequence[Placed], back: list[Placed], jumps: Collection[str]
) -> list[Placed]:
    """The last jump back becomes a copy of the test, and the others go to that."""
    last, first = back[-1], test[0].place
    body = next(each.place for each in code if each.place > test[-1].place)

    def moved(place: float) -> float:
        return (
            last.place + (place - first) / (body - first)
            if place <= test[-1].place
            else place
            if place > last.place
            else body
        )

    copy = [
        x._replace(place=moved(x.place), argument=moved(x.argument) if x.name in jumps else x.argument) for x in test
    ]
    copy.append(last._replace(place=last.place + 1, argument=body))
    return [
        new
        for each in code
        for new in (copy if each is last else [each._replace(argument=last.place) if each in back else each])
    ]
