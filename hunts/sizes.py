"""Calls random programs, and their gradients, with arrays whose lengths keep changing, eagerly and compiled."""

import contextlib
import copy
import random
import sys
import types
import warnings
from unittest import mock

import numpy as np

import bibun as bb
from bibun.capture.segments import shared_plans
from hunts.programs.checks import Verdict
from hunts.workers import main

_LENGTHS = ["len({a})", "{a}.shape[-1]", "len({a}) // 2", "len({a}) - {k}", "len({b}) % 3 + 1", "{k}", "2 * len({b})"]
_BOUNDS = ["", "", "{k}", "-{k}", "{n}", "-({n})"]
_STATEMENTS = [
    *("{v} = {a} * {b}", "{v} = np.sin({a}) + {b}.mean()", "{v} = {a} / ({n} + 0.5)", "{v} = np.log(1 + {a} ** 2)"),
    *("{v} = {a}[{s}] * 1", "{v} = {a}[..., {s}] * 1", "{v} = {a}[{s}, {s}] * 1", "{v} = {a}[{n} - 1] * 1"),
    *("{v} = {a}.{reduction}({axis})", "{v} = {a} - {a}.{reduction}({axis}, keepdims=True)", "{v} = {a}.T * 1"),
    *("{v} = {a} @ {b}", "{v} = {a}.T @ {b}", "{v} = np.multiply.outer({a}[{s}], {b}.sum({axis}))"),
    *("{v} = {a}.ravel() * 1", "{v} = {a}.reshape({n}, -1) * 1", "{v} = {a}.reshape(-1, {n}) * 1"),
    *("{v} = {a}.reshape({a}.shape[::-1]) * 1", "{v} = np.stack([{a}, {b}], {axis})", "{v} = np.pad({a}, ({k}, 1))"),
    *("{v} = np.concatenate([{a}, {b}, {a}], {axis})", "{v} = np.roll({a}, {k}, {axis})", "{v} = np.diff({a})"),
    *("{v} = np.cumsum({a}, {axis})", "{v} = np.sort({a}, {axis})", "{v} = np.repeat({a}, {k}, {axis})"),
    *("{v} = np.tile({a}, {k})", "{v} = np.tril({a}, {k})", "{v} = np.where({a} > 0, np.sqrt(abs({a}) + 1), {b})"),
    *("{v} = {a}[np.arange({n}) % len({a})]", "{v} = {a}[np.argmax({a}, 0)]", "{v} = {a}[{a} > 0].sum() + {b}"),
    *("{v} = np.ones(({n}, {k})) * {a}.sum()", "{v} = np.convolve({a}, {b}[:3], 'valid')", "{v} = np.flip({a}) * 1"),
    "{v} = {a}.copy(); {v}[{s}] = {b}.sum()",
    "{v} = {a}.copy(); {v}[{s}] += {b}[{s}]",
    "{v} = {a}.copy(); {v}[..., {s}] *= 3",
    "{v} = {a}.copy(); {v}[np.arange({n}) % 3] = {b}.max()",
    "{v} = {a} * 1 if {n} > 9 else {a} / 2",
    "{v} = bb.scan(lambda c, row: (np.tanh(c + row), c), {a}[0] * 1, {a}, reverse={k} > 1)[{k} % 2]",
    "{v} = {a}.copy()\n    for i in range(1, {n}):\n        {v}[i] += np.sin({v}[i - 1]) * {b}.mean()",
    "{v} = {b} * 0\n    for row in {a}:\n        {v} = np.tanh({v} + row.sum()) if row.sum() > 0 else {v} / 2",
    "{v} = []\n    for i in range({n}):\n        {v}.append(np.cos({a} * i))\n    {v} = np.stack({v})",
]
_CALLS, _MOST_ELEMENTS = 9, 20_000


@contextlib.contextmanager
def poisoned_padding():
    """The padding of arguments is NaN, or an index that is out of bounds, so that any use of it shows."""

    def poison(shape, dtype):
        return np.full(shape, np.nan if dtype.kind in "fc" else 100, dtype)

    with mock.patch.object(shared_plans, "np", types.SimpleNamespace(**vars(np) | {"zeros": poison})):
        yield


def leaves(x):
    if isinstance(x, tuple | list):
        return [leaf for each in x for leaf in leaves(each)]
    return [] if x is None else [np.array(x.data if isinstance(x, bb.Variable) else x)]


def _calls(seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.permutation(np.arange(7, 40))[:_CALLS], rng.permutation(np.arange(7, 40))[:_CALLS]
    shapes = [
        [(n,), (n, m), (m, 3), (2, n)] for n, m in zip(rows, [columns, rows + 1, [4] * _CALLS][seed % 3], strict=True)
    ]
    return [[rng.standard_normal(shape) for shape in each] for each in shapes]


def _statement(rng, names):
    def fields():
        named = {"a": rng.choice(names[-3:] if rng.random() < 0.6 else names), "b": rng.choice(names)}
        return named | {
            "k": rng.randint(1, 3),
            "axis": rng.choice([0, -1]),
            "reduction": rng.choice(["sum", "max", "std"]),
        }

    chosen = fields()
    length = f"({rng.choice(_LENGTHS).format(**chosen)})"
    part = ":".join([rng.choice(_BOUNDS), rng.choice(_BOUNDS), rng.choice(["", "", "", "2", "-1", "-2"])])
    return rng.choice(_STATEMENTS).format(v=f"x{len(names)}", n=length, s=part.format(n=length, **chosen), **chosen)


def _defined(source):
    exec(source, namespace := {"np": np, "bb": bb})
    return namespace["program"]


def source_of(seed):
    """Statements are drawn until enough of them run for every call."""
    rng, calls, lines = random.Random(seed), _calls(seed), []
    names, wanted, source = [f"x{at}" for at in range(4)], rng.randint(2, 5), ""
    while len(lines) < wanted:
        more = [*lines, _statement(rng, names)]
        results = "".join(f"x{4 + at}, " for at in range(len(more)))
        text = "\n    ".join(["def program(x0, x1, x2, x3):", *more, f"return {results}"])
        with contextlib.suppress(Exception):
            last = [np.asarray(_defined(text)(*call)[-1]) for call in calls]
            if all(x.size <= _MOST_ELEMENTS and np.isfinite(x).all() for x in last):
                lines, source = more, text
                names.append(f"x{len(names)}")
    return source


def examine(seed):
    with warnings.catch_warnings(action="ignore"), poisoned_padding():
        program, outcomes = _defined(source := source_of(seed)), []
        slope = bb.grad(lambda *xs: sum(np.sin(y).sum() for y in program(*xs)), (0, 1, 2, 3))
        for name, function in (("value", program), ("gradient", slope)):
            compiled = bb.compile(function)
            for call in _calls(seed):
                try:
                    wanted, found = (leaves(each(*copy.deepcopy(call))) for each in (function, compiled))
                    for a, b in zip(wanted, found, strict=True):
                        scale = np.abs(a[np.isfinite(a)]).max(initial=1)
                        np.testing.assert_allclose(b, a, rtol=1e-6, atol=1e-8 * scale, strict=True)
                except Exception as error:
                    return Verdict(["FAULT"], f"the {name}, for shapes {[x.shape for x in call]}: {error!r}\n{source}")
            is_shared = any(isinstance(each.plan, shared_plans.SharedPlan) for each in compiled._tree.roots)
            outcomes.append(f"{name}s {'that shared code' if is_shared else 'traced for each shape'}")
    return Verdict(outcomes)


if __name__ == "__main__":
    sys.exit(main("hunts.sizes", __doc__, examine, source_of, 2_000))
