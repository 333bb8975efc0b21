"""`formula`: a graph or a tape as an expression."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from bibun.tape.tape import argument, constant
from bibun.viz import expressions
from bibun.viz.expressions import Expression
from bibun.viz.notation import printable
from bibun.viz.program import Program, Step, program_of

# A longer part gets a name and a line of its own. That keeps lines readable, and the work linear in a deep graph.
_LONGEST_PART = 100


class Formula(str):
    """The text of an expression. A notebook shows its `latex` instead."""

    latex: str

    def _repr_latex_(self) -> str:
        return rf"$\displaystyle {self.latex}$"


class _Names:
    """Gives each value a name of its own: the user's where that is free, else one with a number."""

    def __init__(self, steps: list[Step]) -> None:
        self.reserved = {self._wanted(step) for step in steps}
        self.given: set[str] = set()
        self.counters: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def give(self, step: Step, stem: str) -> Expression:
        name = self._wanted(step)
        if not name or name in self.given:
            stem = f"{name}_" if name else stem
            name = next(each for count in self.counters[stem] if (each := f"{stem}{count}") not in self.reserved)
        self.given.add(name)
        return expressions.symbol(name)

    @staticmethod
    def _wanted(step: Step) -> str:
        return printable(step.name).strip() if step.name else ""


def formula(variable: Any) -> Formula:
    """The expression that made a Variable, or that a Tape computes, such as `(a + b) * c`.

    Parts that are used twice are named on lines of their own, before the last. Unnamed inputs are x1, x2 and so on,
    and constant arrays c1, c2 and so on.
    """
    steps, outputs = program = _without_identities(program_of(variable))
    uses, names = _count_uses(program), _Names(steps)
    done: dict[int, Expression] = {}
    definitions: list[tuple[Expression, Expression]] = []
    for index, step in enumerate(steps):
        if step.primitive is argument:
            done[index] = names.give(step, "x")
        elif not uses[index]:
            continue
        elif step.primitive is constant:
            is_number = step.value is not None and step.type is not None and not step.type.shape and not step.name
            done[index] = expressions.number(step.value) if is_number else names.give(step, "c")
        else:
            first = steps[step.operands[0]].type if step.operands else None
            part = expressions.apply(step, [done[each] for each in step.operands], first.shape if first else ())
            if uses[index] > 1 or (len(part.text.source) > _LONGEST_PART and index not in outputs):
                definitions.append((names.give(step, "t"), part))
                part = definitions[-1][0]
            done[index] = part
    lines = [f"{name.text.source} = {part.text.source}" for name, part in definitions]
    result = Formula("\n".join([*lines, ", ".join(done[index].text.source for index in outputs)]))
    result.latex = r",\quad ".join(done[index].latex.source for index in outputs)
    if definitions:
        rows = [f"{name.latex.source} &= {part.latex.source}" for name, part in definitions]
        result.latex = r"\begin{aligned} " + r" \\ ".join([*rows, f"& {result.latex}"]) + r" \end{aligned}"
    return result


def _without_identities(program: Program) -> Program:
    """Look through copies and checks, which change no value."""
    source = list(range(len(program.steps)))
    for index, step in enumerate(program.steps):
        step.operands = [source[operand] for operand in step.operands]
        first = program.steps[step.operands[0]].type if step.operands else None
        copies = step.primitive.name == "cast" and first is not None and (first.weak or first == step.type)
        if copies or step.primitive.name == "check_index":
            source[index] = step.operands[0]
    return Program(program.steps, [source[index] for index in program.outputs])


def _count_uses(program: Program) -> Counter[int]:
    uses = Counter(program.outputs)
    for index in reversed(range(len(program.steps))):
        if uses[index]:
            uses.update(program.steps[index].operands)
    return uses
