"""The native guard sees each kind of change, and agrees with its definition in Python."""

import functools

import numpy as np
import pytest

import bibun as bb
from bibun.backends.guards import evaluate


class Settings:
    def __init__(self, scale):
        self.scale, self.note = scale, "unused"


class Doubled(Settings):
    scale = property(lambda self: 2 * vars(self)["scale"])


def program():
    settings, weights, offset, steps = Settings(1000), {"a": 2, "b": 3}, 5, [1, 2]

    def bend(x):
        return x + 1

    def f(x):
        for weight in weights.values():
            x = x * weight + offset
        return bend(x) * settings.scale * len(steps) + steps[1]

    def move(value):
        nonlocal offset
        offset = value

    changes = {
        "attribute": lambda: setattr(settings, "scale", 7),
        "namespace": lambda: setattr(settings, "__dict__", {"scale": 7, "note": ""}),
        "class": lambda: setattr(settings, "__class__", Doubled),
        "item": lambda: weights.update(a=4),
        "new item": lambda: weights.update(c=4),
        "order": lambda: weights.update(a=weights.pop("a")),
        "list item": lambda: steps.__setitem__(1, 3),
        "length": lambda: steps.append(1),
        "cell": lambda: move(6),
        "code": lambda: setattr(bend, "__code__", (lambda x: x - 1).__code__),
    }
    return f, settings, changes


@pytest.mark.parametrize("change", program()[2])
def test_each_kind_of_change_is_seen(change):
    f, _, changes = program()
    compiled, x = bb.compile(f), np.ones(2)
    before = [compiled(x) for _ in range(3)][-1]
    (segment,) = compiled.last_path
    guards = segment.guard, functools.partial(evaluate, segment.rows)
    native, defined = (guard((x,), {}) for guard in guards)
    assert len(native) == len(defined) == len(segment.paths)
    changes[change]()
    assert [guard((x,), {}) for guard in guards] == [None, None]
    assert compiled(x).tolist() == f(x).tolist() != before.tolist()


def test_an_equal_value_or_an_unread_one_needs_no_new_trace():
    f, settings, _ = program()
    compiled, x = bb.compile(f), np.ones(2)
    compiled(x)
    settings.scale, settings.note = int("1000"), "changed"
    assert compiled(x).tolist() == f(x).tolist()
    assert len(compiled._tree.roots) == 1
