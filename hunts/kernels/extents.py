"""Seeded Python loops over slices and masks whose lengths are known only at run time, between guard pages.

Their index checks are removed where bounds prove them, and their buffers are sized by those bounds.
"""

import copy
from unittest import mock

import numpy as np

import bibun as bb
from bibun.capture.segments import plans
from hunts.kernels.fences import Fences

_SLICES = [":i", "i:", ":i + 1", "i + 1:", "i::2", "i::-1", ":i:-1", "-i:", "i - 2:i + 3", ":2 * i"]
_SLICES += ["starts[i]:starts[i + 1]", "starts[i]:", ":starts[-1 - i]:3"]
_MASKS = ["x > m[i, 0]", "m[i] > -9", "m[i] > 9", "m[:, i] < x"]
_STATEMENTS = [
    "total += np.sum(m[i, {s}] * x[{s}])",
    "total += m[{s}, i] @ x[{s}]",
    "total += np.sum(np.tanh(m[{s}, {t}]))",
    "total += np.sum(m[{s}, {t}] @ x[{t}])",
    "total += np.linalg.norm(x[{s}] + 2)",
    "total += np.max(x[i:]) + np.argmin(m[: i + 1, i])",
    "total += np.sum(x[picks[{s}]])",
    "total += np.sum(np.sin(x[{m}]))",
    "total += np.sum(m[i][np.nonzero({m})[0]])",
    "x[{s}] = np.sin(m[i, {s}])",
    "x[{s}] += 0.1 * x[i]",
    "m[{s}, i] *= 0.9",
    "m[{s}, {t}] -= 0.01 * np.outer(x[{s}], x[{t}])",
    "x[{m}] = 0.5 * x[{m}] - 0.1",
    "m[i, {m}] = np.tanh(total)",
]


def _program(rng):
    def statement():
        return rng.choice(_STATEMENTS).format(s=rng.choice(_SLICES), t=rng.choice(_SLICES), m=rng.choice(_MASKS))

    body = "".join(f"        {statement()}\n" for _ in range(rng.integers(1, 4)))
    head = "def run(x, m, starts, picks):\n    total = 0 * x[0]\n    for i in range(len(x)):\n"
    exec(f"{head}{body}    return total", scope := {"np": np})
    return scope["run"]


def _fenced(fences, **options):
    """A back end that runs on copies of its arguments, and keeps those and all its own buffers between fences."""

    def make(*arguments):
        executable = fences.executable(*arguments, **options)

        def run(*given, run=executable.run):
            copies = [fences.copy(x) if isinstance(x, np.ndarray) else x for x in given]
            outcome = run(*copies)
            for x, changed in zip(given, copies, strict=True):
                if isinstance(x, np.ndarray) and x.flags.writeable:
                    x[...] = changed
            return outcome

        executable.run = run
        return executable

    return make


def check_extents(seed, **options):
    """Returns the `Executable`."""
    rng = np.random.default_rng(seed)
    function, size = _program(rng), int(rng.choice([15, 16, 17, 31, 33, 64]))
    starts = np.sort(np.append(rng.integers(0, size + 1, size - 1), [0, size]))
    given = [rng.uniform(-1, 1, size), rng.uniform(-1, 1, (size, size)), starts, rng.integers(-size, size, size)]
    wanted = [function(*(changed := copy.deepcopy(given))), *changed]
    for fences in map(Fences, (False, True)):
        with mock.patch.object(plans, "backend", return_value=_fenced(fences, **options)):
            found = [(compiled := bb.compile(function))(*(changed := copy.deepcopy(given))), *changed]
        assert fences.intact(), "memory beside a buffer was written"
        for got, expected in zip(found, wanted, strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-9)
    (segment,) = compiled.last_path
    assert not segment.structure.unrolled, segment.structure.unrolled
    return compiled.executables[0]
