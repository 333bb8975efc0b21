"""Writes a program from a seed. Each statement is run on plain arrays as it is written, to learn its result's shape.

A program defines `model`, which computes; `step`, which calls it and may train; `arguments`; and `CHANGES`, the
statements to run between calls. A name's letter tells its kind: x is an argument, w a parameter, m other state, a an
argument of an inner function, t a new value, and v a value that may share memory with another.
"""

import contextlib
import itertools
import math
import random
import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from hunts.programs.expressions import COMMON, KEYS, OPERAND, PARTIAL, REGISTERED, VIEWS
from hunts.programs.running import LAYOUTS, surroundings
from tests.ops.samples import INTEGERS, SHAPES

Shape = tuple[int, ...]
_TIES = [0.0, -0.0, 1.0, 1.0, -1.0, 0.5, 2.0]
_EXTREMES = [*_TIES, math.inf, -math.inf, math.nan]
_MOST_FUNCTIONS = 3
"""Small programs are quick to run, and to read when they fail."""
_HOMES = ["{}", "{}", "box.{}", "table['{}']"]
_OPTIMIZERS = ["SGD({}, 0.1, momentum=0.9, weight_decay=0.1)", "SGD({}, 0.1)", "AdamW({}, 0.1)", "RMSprop({}, 0.01)"]


class Program(NamedTuple):
    source: str
    smooth: bool
    """All is float64, with no special values, and `model` stops no gradient: differences can check it."""
    backward_outside: bool


class UnfitError(Exception):
    """NumPy rejects the statement, or it gives nothing to go on with."""


@dataclass
class Block:
    """The body of a function."""

    visible: list[str]
    own: list[str] = field(default_factory=list)
    """The names that it may write into."""
    lines: list[str] = field(default_factory=list)
    depth: int = 0
    transformed: bool = False


class Writer:
    def __init__(self, seed: int) -> None:
        self.random = rng = random.Random(seed)
        self.smooth = rng.random() < 0.4
        self.specials = [] if self.smooth else rng.choice([[], _TIES, _TIES, _EXTREMES])
        self.dtypes = ["float64"] if self.smooth else rng.choice([["float64"], ["float32"], ["float32", "float64"]])
        self.sizes = {size: size if rng.random() < 0.7 else rng.choice([0, 1, 1, 2, 4, 7, 9, 17]) for size in (2, 3, 5)}
        self.training = rng.choice(["", "", "", "outside", "backward", "optimizer", "optimizer", "scan"])
        self.numbers, self.scope = itertools.count(), surroundings(plain=True)
        self.setup = ["box, table = Box(), {}", "rate, flag = 0.75, True"]
        exec("\n".join(self.setup), self.scope)
        self.functions = 0
        self.inputs: list[str] = []
        self.origins: dict[str, set[str]] = {}

    def program(self) -> Program:
        block = Block([])
        self.fill(block, self.random.randint(1, 3))
        results = block.visible[-2:] or [self.new_input(())]
        results = [name if self.value(name).dtype.kind == "f" else f"({name} * 0.5)" for name in results]
        changes = [self.change() for _ in range(2)]
        names = "".join(f"{name}, " for name in self.inputs if name[0] == "x")
        parameters = f"[{', '.join(name for name in self.inputs if name[0] == 'w')}]"
        model = _function(f"model({names})", block.lines, f"[{', '.join(results)}]")
        ending = [f"arguments, parameters = lambda: [{names}], lambda: {parameters}", *self.step(names, parameters)]
        source = "\n".join([*self.setup, *model, *ending, f"CHANGES = {changes!r}"])
        # A function of values as small as np.spacing's can be a staircase that is finer than any difference.
        return Program(source, self.smooth and "np.spacing" not in source, self.training == "outside")

    def step(self, names: str, parameters: str) -> list[str]:
        lines, before = [f"results = model({names})"], []
        if self.training not in ("", "outside") and parameters != "[]":
            lines.append("backward(total(*results))")
            if self.training != "backward":
                before = ["optimizer = bb.optim." + self.random.choice(_OPTIMIZERS).format(parameters)]
                lines = ["optimizer.zero_grad()", *lines, "optimizer.step()"]
            if self.training == "scan":
                lines = _function("once(carry, _)", lines, "carry, [bare(y) for y in results]")
                lines.append("results = bb.scan(once, None, length=2)[1]")
        return [*before, *_function(f"step({names})", lines, "results")]

    def change(self) -> str:
        name = self.random.choice(self.inputs or [self.new_input(())])
        old = self.value(name)
        if old.dtype.kind != "f":
            return f"{name} = {name} + {name}.dtype.type({self.random.choice([1, 1, 9])})"
        new, target = self.literal(old.shape, old.dtype.name), f"{name}.data" if name[0] == "w" else name
        choices = [f"{target}[...] = {new}", f"{target} = {new}", "rate *= -1.5", "flag = not flag", "pass"]
        if name[0] == "w":
            choices += [f"{name}.grad = None", f"{name}.requires_grad = False", f"{name} = bb.Parameter({new})"]
        elif twins := [x for x in self.inputs if x[0] != "w" and self.value(x).shape == old.shape and x != name]:
            choices.append(f"{name} = {self.random.choice(twins)}")
        return self.random.choice(choices)

    # Values

    def value(self, text: str) -> np.ndarray:
        return np.asarray(eval(text, self.scope))

    def name(self, letter: str) -> str:
        return f"{letter}{next(self.numbers)}"

    def literal(self, shape: Shape, dtype: str, positive: bool = False) -> str:
        rng = self.random
        values = [
            rng.choice(self.specials)
            if self.specials and rng.random() < 0.3
            else round(rng.uniform(0.1, 0.9), 5) * (1 if positive else rng.choice([-1, 1]))
            for _ in range(math.prod(shape))
        ]
        return f"data({values}, {shape}, {dtype!r}, {rng.choice(['plain'] * 4 + list(LAYOUTS))!r})"

    def declare(self, letter: str, text: str) -> str:
        name = self.random.choice(_HOMES if letter == "m" else ["{}"]).format(self.name(letter))
        self.setup.append(f"{name} = bb.Parameter({text})" if letter == "w" else f"{name} = {text}")
        exec(self.setup[-1], self.scope)
        self.inputs.append(name)
        return name

    def new_input(self, shape: Shape, positive: bool = False) -> str:
        letter = self.random.choice(("wwwx" if self.training else "xxxw") + ("" if self.smooth else "mm"))
        return self.declare(letter, self.literal(shape, self.random.choice(self.dtypes), positive))

    def recent(self, block: Block) -> str:
        """A value, most often the last one."""
        if not block.visible:
            return self.new_input(self.random.choice([(), (self.sizes[5],), (self.sizes[3], self.sizes[5])]))
        return block.visible[-1] if self.random.random() < 0.7 else self.random.choice(block.visible)

    def fitted(self, name: str, shape: Shape | None = None, dtype: Any = None) -> str:
        """An expression for the value in that shape and dtype, or else in its own shape and some float dtype."""
        found = self.value(name)
        if shape is not None and found.shape != shape:
            name = name if shape and found.size else f"np.sum({name})"
            name = f"np.resize({name}, {shape})" if shape else name
        if dtype is None:
            dtype = found.dtype if found.dtype.name in ("float32", "float64") else self.dtypes[0]
        return name if self.value(name).dtype == dtype else f"{name}.astype({np.dtype(dtype).name!r})"

    def operand(self, block: Block, sample: str, chained: bool) -> str:
        if sample in INTEGERS:
            x = INTEGERS[sample]
            return self.declare(self.random.choice("xm"), f"data({x.tolist()}, {x.shape}, {x.dtype.name!r})")
        shape, positive = tuple(self.sizes.get(size, size) for size in SHAPES[sample]), "p" in sample.lower()
        alike = [x for x in (*block.visible, *self.inputs) if self.value(x).shape == shape]
        if chained and block.visible:
            name = self.recent(block)
        elif alike and self.random.random() < 0.5:
            name = self.random.choice(alike)
        elif not shape and self.random.random() < 0.3:
            return "rate"
        else:
            return self.new_input(shape, positive)
        keeps_dtype = not self.smooth and self.random.random() < 0.3
        text = self.fitted(name, shape, self.value(name).dtype if keeps_dtype else None)
        return f"(0.5 + 0.4 * np.sin({text}))" if positive and self.smooth else text

    # Statements

    def fill(self, block: Block, count: int) -> None:
        kinds = [self.registered] * 8 + [self.common] * 4 + [self.view, self.write, self.write, self.python]
        kinds += [] if self.smooth or block.transformed else [self.write_state]
        nested = [self.derivative] * 3 + [self.vmap, self.checkpoint, self.scan, self.cond, self.while_loop]
        kinds += nested * (self.functions < _MOST_FUNCTIONS)
        for _ in range(count * 4):
            draft = replace(block, visible=[*block.visible], own=[*block.own], lines=[])
            with contextlib.suppress(UnfitError):
                self.random.choice(kinds)(draft)
                block.visible, block.own = draft.visible, draft.own
                block.lines += draft.lines
                if not (count := count - 1):
                    return

    def run(self, block: Block, *lines: str) -> None:
        try:
            exec("\n".join(lines), self.scope)
        except Exception as error:
            raise UnfitError from error
        block.lines += lines

    def assign(self, block: Block, text: str) -> str:
        self.run(Block([]), f"found = {text}")
        found = self.scope["found"]
        if isinstance(found, tuple | list) and (parts := self.scope["leaves"](found)):
            at = self.random.randrange(len(parts))
            text, found = f"leaves({text})[{at}]", parts[at]
        if not isinstance(found, np.ndarray | np.generic) or found.dtype.kind not in "fiub" or found.size > 2000:
            raise UnfitError
        if self.smooth and found.dtype.kind == "f" and found.dtype != np.float64:
            raise UnfitError
        used = [x for x in (*block.visible, *self.inputs) if re.search(rf"{re.escape(x)}(?!\d)", text)]
        shared = [x for x in used if found is self.value(x) or np.may_share_memory(found, self.value(x))]
        name = self.name("v" if shared else "t")
        self.scope[name], self.origins[name] = found, {name} if "bb." in text else {name, *used}
        block.lines.append(f"{name} = {text}")
        block.visible.append(name)
        if all(x in block.own or (x[0] == "x" and not block.depth) for x in shared) and found.size:
            block.own.append(name)
        return name

    def expression(self, block: Block, template: str) -> None:
        if self.specials is _EXTREMES and re.search(r"la\.(svd|pinv|lstsq)\(|polyfit", template):
            raise UnfitError  # NumPy's own singular vectors may never come from a matrix with an infinity.
        samples = list(dict.fromkeys(filter(None, OPERAND.findall(template))))
        chained = self.random.choice([x for x in samples if x in SHAPES] or [None])
        operands = {sample: self.operand(block, sample, sample == chained) for sample in samples}
        if self.smooth and "la." in template:  # Factors have no derivative where rows repeat.
            for sample in filter(SHAPES.__contains__, samples):
                operands[sample] = (
                    f"({operands[sample]} + {self.literal(self.value(operands[sample]).shape, 'float64')})"
                )
        if PARTIAL in template:
            operands = {sample: f"abs({text})" for sample, text in operands.items()}
        self.assign(block, OPERAND.sub(lambda match: operands.get(match[1], match[0]), template))

    def registered(self, block: Block) -> None:
        self.expression(block, self.random.choice(REGISTERED))

    def common(self, block: Block) -> None:
        self.expression(block, self.random.choice(COMMON))

    def view(self, block: Block) -> None:
        self.assign(block, self.random.choice(VIEWS).format(self.recent(block)))

    def python(self, block: Block) -> None:
        self.assign(
            block, self.random.choice(["{0} * rate", "{0} * 2 if flag else {0} - 1"]).format(self.recent(block))
        )

    def write(self, block: Block) -> None:
        """Into a value or a view of it. What is written comes from what it came from, so it can hold a gradient."""
        if not block.own or self.random.random() < 0.5:
            self.view(block)
        if not block.own:
            raise UnfitError
        target = block.own[-1]
        place = (
            f"{target}[{self.random.choice(KEYS)}]"
            if self.value(target).ndim and self.random.random() < 0.8
            else target
        )
        self.run(Block([]), place)
        source = self.fitted(self.random.choice(sorted(self.origins[target])), self.value(place).shape)
        forms = ["{0} += {1}", "{0} *= {1}", "{0} -= np.sin({1})", *["{0} = {1}"] * (place != target) * 2]
        if self.value(target).dtype.kind != "f":
            raise UnfitError
        self.run(block, self.random.choice(forms).format(place, source))

    def write_state(self, block: Block) -> None:
        name = self.recent(block)
        found = self.value(name)
        fits = [x for x in self.inputs if x[0] != "w" and self.value(x).dtype.kind == "f"]
        state = self.random.choice([*fits, None]) or self.declare("m", self.literal(found.shape, self.dtypes[0]))
        new = f"bare({self.fitted(name, self.value(state).shape, self.value(state).dtype)})"
        forms = ["{0}[...] = {1}", "{0}[...] += {1}", "np.multiply({0}, {1}, out={0})"]
        forms += ["{0} = {0} * 0.5 + {1}"] * (not state.isidentifier() and self.value(state).ndim > 0)
        self.run(block, self.random.choice(forms).format(state, new))

    # Inner functions

    def inner(self, block: Block, *examples: str, transformed: bool = False) -> tuple[Block, list[str]]:
        """The body of a function that takes such values, and its arguments' names."""
        self.functions += 1
        names = [self.name("a") for _ in examples]
        for name, example in zip(names, examples, strict=True):
            self.run(Block([]), f"{name} = ({example}).copy()")
        body = Block([*block.visible, *names], depth=block.depth + 1, transformed=transformed or block.transformed)
        self.fill(body, self.random.choice([1, 1, 2]))
        return body, names

    def define(self, block: Block, body: Block, names: list[str], result: str) -> str:
        name = self.name("f")
        self.run(block, *_function(f"{name}({', '.join(names)})", body.lines, result))
        return name

    def transformed(self, block: Block, example: str, form: str = "{}") -> tuple[str, np.ndarray]:
        body, names = self.inner(block, example, transformed=True)
        result = form.format(self.fitted(body.visible[-1]))
        return self.define(block, body, names, result), self.value(result)

    def derivative(self, block: Block) -> None:
        x = self.fitted(self.recent(block))
        kind = self.random.choice(["grad", "grad", "grad", "jvp", "jvp", "vjp", "jacobian", "hessian"])
        if kind in ("jacobian", "hessian") and self.value(x).size > 15:
            raise UnfitError
        f, y = self.transformed(block, x, "total({})" if kind in ("grad", "hessian") else "{}")
        if kind == "jvp":
            self.assign(block, f"bb.jvp({f}, ({x},), ({self.assign(block, f'np.cos({x})')},))[1]")
        elif kind == "vjp":
            self.assign(block, f"bb.vjp({f}, {x})[1]({self.fitted(self.recent(block), y.shape, y.dtype)})[0]")
        else:
            self.assign(block, f"bb.{kind}({f})({x})")

    def rows(self, block: Block) -> str:
        name = self.recent(block)
        return name if self.value(name).ndim and self.value(name).size else self.fitted(name, (3,))

    def vmap(self, block: Block) -> None:
        xs = self.rows(block)
        axis = self.random.randrange(self.value(xs).ndim)
        self.assign(block, f"bb.vmap({self.transformed(block, f'np.take({xs}, 0, {axis})')[0]}, {axis})({xs})")

    def checkpoint(self, block: Block) -> None:
        x = self.fitted(self.recent(block))
        self.assign(block, f"bb.checkpoint({self.transformed(block, x, '{} * 1')[0]})({x})")

    def like(self, body: Block, model: str) -> str:
        return self.fitted(body.visible[-1], self.value(model).shape, self.value(model).dtype)

    def scan(self, block: Block) -> None:
        start, xs = self.fitted(self.recent(block)), self.rows(block)
        body, names = self.inner(block, start, f"{xs}[0]")
        result = f"{names[0]} * 0.5 + {self.like(body, start)}, {self.recent(body)}"
        f = self.define(block, body, names, result)
        self.assign(block, f"bb.scan({f}, {start}, {xs}[:4], reverse={self.random.random() < 0.3})")

    def while_loop(self, block: Block) -> None:
        """Reverse mode raises on reaching one, so it is drawn only where there may be none."""
        if self.training or self.smooth:
            raise UnfitError
        start = self.fitted(self.recent(block))
        body, (name,) = self.inner(block, start)
        body.lines.insert(0, f"count, {name} = both")
        f = self.define(block, body, ["both"], f"count + 1, {self.like(body, start)}")
        test = "lambda both: (both[0] < 3) & (np.sum(both[1]) < 1)"
        self.assign(block, f"bb.while_loop({test}, {f}, (0, {start}))[1]")

    def cond(self, block: Block) -> None:
        x, branches = self.fitted(self.recent(block)), []
        for _ in range(2):
            body, names = self.inner(block, x)
            branches.append(self.define(block, body, names, self.like(body, x)))
        self.assign(block, f"bb.cond(np.sum({self.recent(block)}) > 0.05, {', '.join(branches)}, {x})")


def _function(head: str, lines: list[str], result: str) -> list[str]:
    return [f"def {head}:", *(f"    {line}" for line in (*lines, f"return {result}"))]


def write(seed: int) -> Program:
    return Writer(seed).program()
