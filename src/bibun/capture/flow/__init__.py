"""Turns the loops and branches of users' Python into `scan`, `while` and `cond`.

    graph      a function's loops, the order in which its paths meet, and its live variables
    iterators  iterators that can be forked, and stepped by an integer that is known only at run time
    frames     a frame that hands its loops and branches to the machine, and runs from one point to another
    merging    one value for the values of two paths
    overlaps   the arrays that may be one array at run time, though the tape has two
    branches   traces both sides of a branch
    loops      traces a loop's body

Each is tried on a nested heap. If that fails nothing has happened, and the loop is unrolled or the branch is a cut.
"""
