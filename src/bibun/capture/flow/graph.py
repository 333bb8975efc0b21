"""A function's control-flow graph: its loops, an order in which paths meet, and the variables that are live."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from bibun.capture.interpreter.bytecode import JUMPS, Decoded

RAISING = -1
"""The rank of code from which the only way out is an exception."""
_ENDS = ("return_value", "raise_varargs", "reraise")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_SEE_ALL_LOCALS = {"locals", "vars", "eval", "exec"}
_USES = ("load_fast", "load_fast_and_clear", "delete_fast", "make_cell", "load_deref", "store_deref", "delete_deref")


class Loop(NamedTuple):
    body: frozenset[int]
    stored: frozenset[int]
    """The variables that it binds."""
    is_innermost: bool


class Flow:
    """Positions are those of instructions. A loop is known by its latch, the `repeat_loop` that its back edges go to.

    The variable after the last stands for what a generator has yielded so far.
    """

    def __init__(self, decoded: Decoded) -> None:
        self.instructions, self.total = decoded.instructions, len(decoded.names)
        self.cells = _own_cells(decoded)
        """The cells that only comprehensions read, and that can therefore be taken for plain variables."""
        places = range(len(self.instructions))
        self._normal = [self._successors(at) for at in places]
        caught = (next(decoded.handlers(at), None) for at in places)
        self._edges = [[*each, x.target] if x else each for each, x in zip(self._normal, caught, strict=True)]
        self.loops = self._find_loops()
        returns = [at for at in places if self.instructions[at][0] == "return_value"]
        self.end = min(returns, default=len(places))
        """Every `return` counts as this one."""
        self.ranks = self._rank(returns)
        """No path goes to a lower rank, except round a loop. So paths meet if the lowest always runs first."""
        self.live = self._liveness(decoded.code)
        """For each position, a bit set of the variables that may yet be read."""

    def latch_around(self, position: int) -> int | None:
        latches = (latch for latch, loop in self.loops.items() if position in loop.body)
        return min(latches, key=self.ranks.__getitem__, default=None)

    def iterator_depth(self, latch: int) -> int:
        """How far down the stack a `for` loop has its iterator. For any other, 0."""
        is_for = latch in self.loops and self.instructions[latch + 2][0].startswith("for_iter")
        return self.instructions[latch + 1][1] if is_for else 0

    def _successors(self, at: int) -> list[int]:
        name, target = self.instructions[at]
        if name in _ENDS:
            return []
        if name in JUMPS:
            return [target] if name == "jump" else [at + 1, target]
        return [at + 1 + (name == "enter_loop")]

    def _find_loops(self) -> dict[int, Loop]:
        before = _reversed(self._edges)
        bodies = {}
        for latch in (at for at, (name, _) in enumerate(self.instructions) if name == "repeat_loop"):
            body = _reachable([latch], lambda at, header=latch + 1: [] if at == header else before[at])  # type: ignore[misc]
            if latch + 1 in body and 0 not in body:  # Otherwise it only jumps back from a handler.
                bodies[latch] = frozenset(body)
        return {
            latch: Loop(body, frozenset(self._stores(body)), len(body & bodies.keys()) == 1)
            for latch, body in bodies.items()
        }

    def _stores(self, positions: Iterable[int]) -> list[int]:
        found = [self.instructions[at] for at in positions]
        stored = [
            index for name, index in found if name == "store_fast" or (name == "store_deref" and index in self.cells)
        ]
        return stored + [self.total] * any(name == "yield_value" for name, _ in found)

    def _rank(self, returns: list[int]) -> list[int]:
        """Reverse postorder, with each loop's body together and its latch last."""
        order, seen, stack = dict[int, int](), {0}, [(0, iter(reversed(self._edges[0])))]
        while stack:
            if (after := next((each for each in stack[-1][1] if each not in seen), None)) is None:
                order[stack.pop()[0]] = -len(order)
            else:
                seen.add(after)
                stack.append((after, iter(reversed(self._edges[after]))))

        def key(at: int) -> list[int]:
            headers = sorted(order[latch + 1] for latch, loop in self.loops.items() if at in loop.body)
            return [*headers, 1 if at in self.loops else order[at]]

        ranks = [RAISING] * len(self.instructions)
        goals = [
            at
            for at, (name, _) in enumerate(self.instructions)
            if name in ("return_value", "repeat_loop", "yield_value")
        ]
        going_on = _reachable(goals, _reversed(self._normal).__getitem__)
        for rank, at in enumerate(sorted(going_on & order.keys(), key=key)):
            ranks[at] = rank
        for at in returns:
            ranks[at] = len(ranks)
        return ranks

    def _liveness(self, code: types.CodeType) -> list[int]:
        always = 1 << self.total
        if not _SEE_ALL_LOCALS.isdisjoint(code.co_names):
            always = -1
        elif "super" in code.co_names:
            always |= (1 << self.total) - (1 << self.total - len(code.co_freevars)) | 1
        live, is_changed = [always] * len(self.instructions), True
        while is_changed:
            is_changed = False
            for at in reversed(range(len(live))):
                name, index = self.instructions[at]
                found = functools.reduce(int.__or__, (live[each] for each in self._edges[at]), always)
                if name == "store_fast" or (name == "store_deref" and index in self.cells):
                    found = found & ~(1 << index) | always
                elif name in _USES:
                    found |= 1 << index
                live[at], is_changed = found, is_changed or found != live[at]
        return live


@functools.lru_cache(maxsize=4096)
def flow_of(decoded: Decoded) -> Flow:
    return Flow(decoded)


def _own_cells(decoded: Decoded) -> frozenset[int]:
    others = {name for inner in _inner_code(decoded.code) for name in _kept_names(inner)}
    saved = {index for name, index in decoded.instructions if name in ("load_fast_and_clear", "delete_deref")}
    return frozenset(decoded.names.index(name) for name in decoded.code.co_cellvars if name not in others) - saved


def _kept_names(code: types.CodeType) -> Sequence[str]:
    """The free variables that an inner function may keep, or bind."""
    if code.co_name not in _COMPREHENSIONS:
        return code.co_freevars
    decoded = Decoded(code)
    bound = [decoded.names[index] for name, index in decoded.instructions if name == "store_deref"]
    return bound + [name for inner in _inner_code(code) for name in _kept_names(inner)]


def _inner_code(code: types.CodeType) -> list[types.CodeType]:
    return [each for each in code.co_consts if isinstance(each, types.CodeType)]


def _reversed(edges: Sequence[Sequence[int]]) -> list[list[int]]:
    before: list[list[int]] = [[] for _ in edges]
    for at, targets in enumerate(edges):
        for target in targets:
            before[target].append(at)
    return before


def _reachable(starts: Iterable[int], edges: Callable[[int], Iterable[int]]) -> set[int]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        new = set(edges(waiting.pop())) - found
        found |= new
        waiting += new
    return found
