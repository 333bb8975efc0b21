"""Turns Python into guards, tapes and effects. Each part imports only those above it here.

    origins      whose code a function is
    heap         memory as the traced code sees it: guarded reads, twins, and writes that wait
    assumptions  what a trace may be wrong about, and how it is then made again
    interpreter  runs bytecode over a heap
    bodies       traces the body of a loop or branch over a nested heap; `forms` has what must agree between its steps
    flow         makes Python's own loops and branches into such bodies
    extents      arrays and lists whose lengths are known only at run time
    segments     what is kept of a trace: a guard, a tape, and generated Python for the effects
    recording    records one call, and ends a segment at each cut
    pure         records one tape and runs nothing, for export

To learn how it works, read `heap/overlay.py`, `interpreter/frames.py`, `interpreter/calls.py` and `recording.py`. None
of the ideas there needs `bodies`, `flow` or `extents`.

The interpreter is one object, whose class is built up a file at a time, from `Operands` to `Interpreter`. `flow` and
`extents` go on from there to `Listing`, and override what native loops do otherwise.
"""
