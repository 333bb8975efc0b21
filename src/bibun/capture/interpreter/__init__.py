"""Runs Python's bytecode over a heap. Its class is built up in this order:

    operands    what native code may be given
    attributes  Python's rules for attributes
    operators   and for operators, items, truth and iteration; `python_numbers` has where a tape's numbers differ
    frames      the instructions, which `bytecode` and `rotation` make the same on every Python; `generators`
    following   entering a function
    calls       whether a call is followed, modelled, run natively or a cut

`calls` hands on to `models` for builtins, `array_calls` for NumPy, `libraries` for SciPy and `caches` for
`functools.cache`. `tracebacks` shows the user's lines in errors.
"""

from bibun.capture.interpreter.calls import running_interpreter

__all__ = ["running_interpreter"]
