"""Composes a program from a seed: some state, one function, and a script of calls with changes between them.

The files in `fragments/` hold the material. A fragment has this form:

    == its_name
    statements at the top level of the module
    -- body
    statements inside the function
    -- changes
    one line for each change that the script may make between calls

A body may use the arguments `x` and `z` (arrays of three floats), `k` (an int) and `r` (a float). It adds numbers to
the array `y`, and appends anything else to the list `out`; both are returned. The arithmetic has few forms so that
programs share kernels. Some programs pass a fragment's state as further arguments. These marks are replaced:

    $                   a suffix that is unique to this use of the fragment
    <<a || b>>          one of the alternatives
    FLOAT, INT, ARRAY   a small value; an INT is 0, 1 or 2
    ...                 on a line of its own, other fragments
    MORE                the further arguments, in a call of `step`
"""

import itertools
import random
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

_IMPORTS = {
    **{
        name: f"import {name}"
        for name in re.findall(
            r"\w+",
            """abc bisect collections contextlib contextvars copy dataclasses enum fractions functools heapq inspect io
            itertools json logging math operator os pickle queue random re statistics sys threading types typing
            warnings weakref""",
        )
    },
    "futures": "from concurrent import futures",
    "np": "import numpy as np",
    "pd": "import pandas as pd",
    **{name: f"from scipy import {name}" for name in ("interpolate", "sparse", "spatial", "special", "stats")},
    "bb": "import bibun as bb",
    **{name: f"from bibun import {name}" for name in ("data", "nn", "optim")},
}
_COMMON_STATE = """\
U, V, BASE = np.array([1.0, 2.0, 3.0]), np.array([0.5, -1.0, 2.0]), np.arange(6.0)
history, results = [], []
"""
_FUNCTION = """\
y, out = x * r, []
...
return y, out
"""
_ENTRIES = [
    "@compiled\ndef step(x, z, k, r, MORE):\n    ...",
    "@compiled\ndef step(x, z, k=0, r=0.5, *, unused=None, MORE):\n    ...",
    "class Trainer:\n    @compiled\n    def step(self, x, z, k, r, MORE):\n        ...\nstep = Trainer().step",
    "class Step:\n    def __call__(self, x, z, k, r, MORE):\n        ...\nstep = compiled(Step())",
    "def general(unused, x, z, k, r, MORE):\n    ...\nstep = compiled(functools.partial(general, None))",
]
_ARRAY_ARGUMENTS = ["U", "U", "V", "V", "U.copy()", "BASE[:3]", "BASE[1:4]", "BASE[3:]", "BASE[::2]"]
_ARGUMENTS = {"x": _ARRAY_ARGUMENTS, "z": _ARRAY_ARGUMENTS, "k": ["0", "1", "2", "3"], "r": ["0.5", "2.0", "-1.0"]}
_CALLS = [
    *["results.append(step({x}, {z}, {k}, {r}, MORE))"] * 18,
    "results.append(step({x}, {z}, r={r}, k={k}, MORE))",
    "with futures.ThreadPoolExecutor(1) as pool: results.append(pool.submit(step, {x}, {z}, {k}, {r}, MORE).result())",
]
_COMMON_CHANGES = [
    "U[INT] = FLOAT",
    "V *= -1.0",
    "BASE += FLOAT",
    "U = ARRAY",
    "U = results[-1][0]",
    "results[-1][0][INT] = FLOAT",
    "results[-1][1].append(None)",
    "history.append(FLOAT)",
    "history.clear()",
]
# Sums and products of these are exact, so that rounding rarely reaches a branch or printed text.
_VALUES = {
    "FLOAT": ["0.5", "2.0", "3.0", "-1.5"],
    "INT": ["0", "1", "2"],
    "ARRAY": ["np.array([2.0, 0.5, 1.0])", "np.array([-1.0, 4.0, 0.25])", "np.ones(3)", "np.arange(3.0)"],
}
_SLOT = re.compile(r"^( *)\.\.\.$", re.MULTILINE)
_DEPTH = 3


@dataclass(frozen=True)
class Fragment:
    name: str
    theme: str
    state: str
    body: str
    changes: tuple[str, ...]


def _read_fragments() -> Iterator[Fragment]:
    for path in sorted(Path(__file__).with_name("fragments").glob("*.txt")):
        for text in re.split(r"^== ", path.read_text(), flags=re.MULTILINE)[1:]:
            name, _, text = text.partition("\n")
            state, _, text = text.partition("-- body\n")
            body, _, changes = text.partition("-- changes\n")
            yield Fragment(name, path.stem, state.strip(), body.strip(), tuple(changes.strip().splitlines()))


FRAGMENTS = {each.name: each for each in _read_fragments()}
_NESTING = [each for each in FRAGMENTS.values() if each.theme == "nesting"]


@dataclass(frozen=True)
class Part:
    """One use of a fragment."""

    number: int
    name: str
    state: str
    body: str
    parent: int | None
    """The number of the part whose slot holds it."""
    arguments: tuple[str, ...]
    """The names in its state that the function gets as arguments, instead of reading them as globals."""


@dataclass(frozen=True)
class Call:
    changes: tuple[str, ...]
    statement: str


@dataclass(frozen=True)
class Program:
    """Its source needs two names from outside: `compiled`, a decorator, and `FOLDER`, the path of an empty folder."""

    entry: str
    parts: tuple[Part, ...]
    calls: tuple[Call, ...]

    @property
    def module(self) -> str:
        state = [self._nest(part.state, part.number) for part in self.parts if part.state]
        entry = self.entry.replace(", MORE", "".join(f", {name}" for name in self._arguments))
        text = "\n".join([_COMMON_STATE, *state, "", _fill(entry, self._nest(_FUNCTION.strip(), None))])
        used = set(re.findall(r"(?<![\w.])(\w+)\.", text + self.script))
        return "\n".join([*(line for name, line in _IMPORTS.items() if name in used), "", text])

    @property
    def script(self) -> str:
        return "\n".join(
            self.with_arguments(line)
            for number, call in enumerate(self.calls, 1)
            for line in (*call.changes, f"{call.statement}  # Call {number}.")
        )

    @property
    def source(self) -> str:
        return f"{self.module}\n\n{self.script}\n"

    @property
    def _arguments(self) -> list[str]:
        return [name for part in self.parts for name in part.arguments]

    def with_arguments(self, statement: str) -> str:
        return statement.replace(", MORE", "".join(f", {name}={name}" for name in self._arguments))

    def _nest(self, text: str, parent: int | None) -> str:
        if not _SLOT.search(text):
            return text
        inner = [self._nest(part.body, part.number) for part in self.parts if part.parent == parent]
        return _fill(text, "\n".join(inner) or "pass")

    def reductions(self) -> Iterator["Program"]:
        """The programs that have one part, call or change fewer."""
        for gone in self.parts:
            kept = [part for part in self.parts if part is not gone]
            parts = [replace(part, parent=gone.parent) if part.parent == gone.number else part for part in kept]
            its_names = re.compile(rf"\w_{gone.number}\b")
            calls = [
                replace(call, changes=tuple(line for line in call.changes if not its_names.search(line)))
                for call in self.calls
            ]
            yield replace(self, parts=tuple(parts), calls=tuple(calls))
        for at in reversed(range(len(self.calls))):
            before, call, after = self.calls[:at], self.calls[at], self.calls[at + 1 :]
            yield replace(self, calls=before + after)
            for changes in itertools.combinations(call.changes, len(call.changes) - 1) if call.changes else ():
                yield replace(self, calls=(*before, replace(call, changes=changes), *after))


def _fill(text: str, inner: str) -> str:
    return _SLOT.sub(lambda slot: textwrap.indent(inner, slot[1]), text)


def _render(text: str, number: int, rng: random.Random) -> str:
    text = re.sub(r"<<(.*?)>>", lambda found: rng.choice(found[1].split(" || ")), text)
    text = re.sub(r"\b(FLOAT|INT|ARRAY)\b", lambda found: rng.choice(_VALUES[found[1]]), text)
    return text.replace("$", f"_{number}")


def _possible_arguments(state: str, body: str) -> tuple[str, ...]:
    def names(pattern: str, text: str) -> set[str]:
        return set(re.findall(r"\w+_\d+\b", " ".join(re.findall(pattern, text, re.MULTILINE))))

    assigned, declared_global = names(r"^(\w[\w, ]*) = ", state), names(r"global (.*)", body)
    return tuple(sorted((assigned & names(".+", body)) - declared_global))


def _add_part(parts: list[Part], fragment: Fragment, parent: int | None, depth: int, rng: random.Random) -> None:
    number = len(parts) + 1
    state, body = _render(fragment.state, number, rng), _render(fragment.body, number, rng)
    arguments = _possible_arguments(state, body) if rng.random() < 0.3 else ()
    parts.append(Part(number, fragment.name, state, body, parent, arguments))
    if depth < _DEPTH and _SLOT.search(f"{state}\n{body}"):
        for _ in range(rng.choice([1, 1, 2] if fragment.theme == "nesting" else [0, 1])):
            _add_part(parts, _pick(rng), number, depth + 1, rng)


def _pick(rng: random.Random) -> Fragment:
    return rng.choice(_NESTING if rng.random() < 0.2 else list(FRAGMENTS.values()))


def _script(parts: list[Part], rng: random.Random) -> Iterator[Call]:
    """Most calls repeat the arguments and much of the state: a stale trace shows only where it is used again."""
    changes = [(line, part.number) for part in parts for line in FRAGMENTS[part.name].changes]
    arguments = {name: rng.choice(values) for name, values in _ARGUMENTS.items()}
    yield Call((), _CALLS[0].format(**arguments))
    for _ in range(rng.randint(3, 7)):
        chosen = [
            rng.choice(changes) if changes and rng.random() < 0.85 else (rng.choice(_COMMON_CHANGES), 0)
            for _ in range(rng.choice([0, 0, 1, 1, 1, 2]))
        ]
        arguments |= {name: rng.choice(values) for name, values in _ARGUMENTS.items() if rng.random() < 0.1}
        yield Call(tuple(_render(*each, rng) for each in chosen), rng.choice(_CALLS).format(**arguments))


def write(seed: int, only: str | None = None) -> Program:
    """With `only`, the program is the fragment of that name alone."""
    rng, parts = random.Random(seed), list[Part]()
    if only:
        _add_part(parts, FRAGMENTS[only], None, _DEPTH, rng)
    else:
        for _ in range(rng.choice([1, 2, 2, 3])):
            _add_part(parts, _pick(rng), None, 0, rng)
    return Program(rng.choice(_ENTRIES), tuple(parts), tuple(_script(parts, rng)))
