"""Writes a function `run` from a seed. It takes two vectors, a matrix, integers, a count, a float and two lists.

Names are used again for the same kind of value, so that they come to share arrays, and may be unbound or out of range.
"""

import random

SIZE = 10
_PRELUDE = """
class Box:
    def push(self, value):
        if value > 0:
            self.level = 0.5 * self.level + value
            self.hits += 1
        return self.level

def clamp(value, top):
    if value > top:
        return top
    if value < -top:
        return -top
    return value

def first_above(values, level):
    for at, value in enumerate(values):
        if value > level:
            return at
    return 0

def nudge(values, at):
    values[at] *= 0.75
    return values

def index_above(values, level):
    for at, value in enumerate(values):
        if value > level:
            return at

def run(a, b, m, k, n, r, grid, rows):
    p = None
    s, t, c, d, found = 0.25, a[0], 0, 3, False
    u, v, w = a * 0.5, np.zeros(SIZE), b
    box, items, vectors = Box(), [0.5], [b * 1.0]
    box.level, box.hits, box.u = 0.0, 0, b + 1.0
"""
_RESULTS = ["s", "t", "c", "d", "found", "u", "v", "w", "box.level", "box.hits", "box.u", "np.array(items)"]
_RESULTS += ["np.stack(vectors)", "len(items)", "p", "items"]

_GRAMMAR = {
    "F": [
        *("s", "t", "r", "box.level", "0.37", "V[I]", "V[I]", "m[I, I]", "m[I][I]", "items[-1]", "(I * 0.1)"),
        *("np.sin(F)", "math.cos(F)", "(F + F)", "(0.5 * F - F)", "(F * np.tanh(F))", "abs(F + 0.01)"),
        *("max(F, F + 0.013)", "min(F, 0.61, F + 0.017)", "(F if C else F)", "clamp(F, 0.83)", "box.push(F)"),
        *(
            "V[S].sum()",
            "sum(V[S])",
            "np.dot(V[:(j := J)], V[:j])",
            "np.sum(V[M] ** 2)",
            "np.linalg.norm(m[S, I] + 0.1)",
        ),
        *("V[J:].max()", "V[:J + 1].mean()", "m[S, S].sum()", "sum(V[q] * F for q in range(J))", "sum(items) / 9"),
        *("sum([x * x for x in V if x > 0.11])", "vectors[-1][I]", "TABLE[J]", "np.sum(m[M] * V)", "V[J:].var()"),
        *("grid[J][1]", "rows[J][I]", "(0.3 if p is None else p)", "max(0, F + 0.013)"),
    ],
    "J": ["@", "@", "@", "2", "c % SIZE", "k[@]", "(@ + d) % SIZE"],
    "I": [
        *["J"] * 8,
        "-1",
        "J - 1",
        "SIZE - 1 - (J)",
        "first_above(V, F)",
        "int(abs(F) * 7.3) % SIZE",
        "np.argmax(V[J:])",
    ],
    "S": [":J", "J:", "J:J", "J:J + 3", "J - 2:J + 1", "J::-1", "J::2", "-(J):", "max(0, J - 2):J"],
    "M": ["V > 0.07", "V < F + 0.003", "k > J", "np.nonzero(V > 0.07)[0]"],
    "C": [
        *("F > 0.21", "F < F + 0.019", "J % 2 == 0", "J < J", "found", "not found", "(C and C)", "(C or C)", "not (C)"),
        *("-0.3 < F < 0.7", "any(x > 0.93 for x in V)", "all(V[q] < 1.1 for q in range(J))", "(V > 0.93).any()"),
        *("len(V[M]) > 3", "c > 4", "r > 0", "J in (1, 4)"),
    ],
    "V": ["a", "b", "u", "u", "v", "v", "w", "box.u", "m[J]", "m[:, J]"],
    "A": [
        "np.sin(V)",
        "V * 0.5 + np.tanh(F)",
        "0.5 * (V + V[::-1])",
        "V.copy()",
        "np.tanh(m @ V)",
        "np.full(SIZE, 0.2)",
    ],
    "N": ["u", "v", "w", "box.u"],
    "X": ["s", "t", "s", "t", "box.level"],
    "R": [
        *("range(SIZE)", "range(SIZE)", "range(1, SIZE)", "range(n)", "range(J)", "range(J, SIZE)", "range(3)"),
        *("range(SIZE - 1, J, -1)", "reversed(range(J))", "range(0, SIZE, k[0] % 3 + 1)", "k", "(1, 7)", "k[S]"),
        "np.flatnonzero(V > 0.07)",
    ],
}
_STATEMENTS = [
    *("X = np.tanh(F)", "X = np.tanh(F)", "X += 0.1 * np.sin(F)", "s, t = t, np.sin(F)", "c += 1", "d = J"),
    *("V[I] = np.sin(F)", "V[I] += 0.1 * np.cos(F)", "m[I, I] *= 0.9", "found = bool(C)", "found = True"),
    *("N = A", "N = A", "N = A", "N *= 0.9", "N[1:-1] = 0.5 * (V[2:] + V[:-2])", "items.append(np.sin(F))"),
    *("V[S] *= 0.9", "V[S] = np.sin(F)", "j = J; V[:j] = np.sin(V[:j])", "V[M] = 0.3", "m[S, S] += 0.01 * np.sin(F)"),
    *("mask = V > 0.07; u[mask] = np.sin(v[mask])", "vectors.append(np.cos(V))", "z = np.sin(F); t = z * 0.5"),
    *("X = 0", "p = np.sin(F)", "p = None", "p = index_above(V, 0.57)", "grid[J][J % 2] = np.sin(F)", "rows[J] *= 0.9"),
]
_TRAPS = [
    *("u, v = v, u", "u, v = v, u", "u, v, w = v, w, u", "N = V", "N = V", "N = nudge(V, I)", "N = V if C else A"),
    *("vectors.append(V)", "box.u, v = v, box.u", "z = F", "t = np.sin(z)", "assert F < 2.5, f'at {J}'"),
    *("V[J + 1] = 0.1", "c = c * 3 + 1", "t = 1 / (J - 7)", "t = math.sqrt(F + 1.5)", "items[0] = np.sin(F)"),
    *("t = items[J % len(items)]", "row = m[J]; row[I] = 0.2; t = m[I, I]", "w = A; w[I] = 0.1; u = w"),
    *("N = rows[J]", "rows[J] = A", "items.append(1)", "t = 1 / s", "grid[0], grid[J] = grid[J], grid[0]"),
]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.traps = self.random.choice([0, 0, 0.15, 0.4])
        self.left, self.names = self.random.randint(3, 12), 0

    def expand(self, text, counters, depth=0):
        """Replace each capital that stands alone by one of its rules, and `@` by a loop's counter."""
        found = []
        for at, letter in enumerate(text):
            is_alone = not (text[at - 1 : at].isalnum() or text[at + 1 : at + 2].isalnum())
            if letter == "@" and " @ " not in text:
                letter = self.random.choice(counters or ["n % SIZE", "4"])
            elif letter in _GRAMMAR and is_alone:
                rules = _GRAMMAR[letter]
                letter = self.expand(
                    self.random.choice(rules if depth < 2 else rules[: 3 + (letter == "F") * 4]), counters, depth + 1
                )
                letter = f"({letter})" if " " in letter and text[at] in "IJ" else letter
            found.append(letter)
        return "".join(found)

    def block(self, counters, depth, in_loop):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            self.left -= 1
            chance = self.random.random() if self.left > 0 and depth < 4 else 1
            if chance < (0.25 if in_loop else 0.7) and len(counters) < 3:
                lines += self.loop(counters, depth)
            elif chance < 0.5 or (chance < 0.8 and not in_loop):
                lines += self.branch(counters, depth, in_loop)
            else:
                lines.append(
                    self.expand(
                        self.random.choice(_TRAPS if self.random.random() < self.traps else _STATEMENTS), counters
                    )
                )
        return lines

    def branch(self, counters, depth, in_loop):
        lines = []
        for head in ["if C:", *self.random.choice([[], [], ["else:"], ["elif C:"], ["elif C:", "else:"]])]:
            body = self.block(counters, depth + 1, in_loop)
            if self.random.random() < 0.35:
                body.append(self.random.choice(["break", "continue"] * 3 * in_loop + ["return RESULTS"]))
            lines += [self.expand(head, counters), *_indented(body)]
        return lines

    def loop(self, counters, depth):
        self.names += 1
        name = f"i{self.names}"
        heads = [[f"for {name} in R:"]] * 5 + [[f"for {name}, t in enumerate(V):"], [f"for {name}, s in zip(k, V):"]]
        heads += [[f"for {name}, v in enumerate(rows):"]]
        heads += [[f"{name} = -1", f"while {name} < SIZE - 1{test}:", f"    {name} += 1"] for test in ("", " and (C)")]
        heads += [[f"{name} = J", "while True:", f"    {name} -= 1", f"    if {name} < 0:", "        break"]]
        lines = [self.expand(line, counters) for line in self.random.choice(heads)]
        lines += _indented(self.block([*counters, name], depth + 1, True))
        return lines + (["else:", *_indented(self.block(counters, 4, False))] if self.random.random() < 0.1 else [])

    def program(self):
        lines = [*self.loop([], 0), *self.block([], 0, False), "return RESULTS"]
        results = ", ".join(self.random.sample(_RESULTS, self.random.randint(2, 7)))
        return _PRELUDE + "\n".join(_indented(lines)).replace("RESULTS", results) + "\n"


def _indented(lines):
    return ["    " + line for line in lines]


def write(seed):
    return Writer(seed).program()
