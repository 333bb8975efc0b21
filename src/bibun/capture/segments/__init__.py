"""What is kept of a trace, and run by later calls.

    segment    a guard, a tape and effects, and then the result or a cut
    observer   where the engine has an operation cut out of the tape
    outputs    the Python that repeats the effects and builds the results, written through `code_text`
    linking    the tape, and the function that runs it and then that Python
    plans      a tape's native code; `shared_plans` serves many lengths with one
    gradients  joins results to the caller's graph, through `backward`
    deferring  gradients that are kept as their factors

`recording.py` puts them together.
"""

from bibun.capture.segments.segment import Cut

__all__ = ["Cut"]
