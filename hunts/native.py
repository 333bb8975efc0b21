"""Checks that compiled code really is native. A comparison with eager code would also pass if Python did the work."""

from bibun.backends.cpu.lapack import ROUTINES
from bibun.backends.numpy import NumpyExecutable
from bibun.tape.tape import subtapes

MAY_CALL_BACK = {
    *(
        "sort",
        "argsort",
        "argpartition",
        "correlate",
        "binary_exponent",
        "ldexp",
        "logaddexp2",
        "gcd",
        "lcm",
        "spacing",
        "zeta",
    ),
    *("cofactors", "completion", "eig", "of_full_rank", "pinv", "qr", "svd"),
}
"""The primitives with no kernel. `contract` has none for booleans, nor has any for half precision."""


def assert_native(*executables, allowed=frozenset()):
    """There is an executable, and each leaves to Python only what has no kernel."""
    assert executables, "nothing was compiled"
    for executable in executables:
        assert not isinstance(executable, NumpyExecutable), "the tape ran through NumPy"
        nodes = [node for node in _nodes(executable.tape) if not node.primitive.multiple]
        if any(node.type.dtype.char == "e" for node in nodes):
            continue
        logical = {"contract" for node in nodes if node.primitive.name == "contract" and node.type.dtype == bool}
        has_empty = any(not node.type.size for node in nodes)
        empty = {primitive.name for primitive in ROUTINES if has_empty}
        unexpected = executable.callbacks - MAY_CALL_BACK - logical - empty - allowed
        assert not unexpected, f"{sorted(unexpected)} ran in Python, not in a kernel"


def _nodes(tape):
    for node in tape.nodes:
        yield node
        for inner in subtapes(node):
            yield from _nodes(inner)
