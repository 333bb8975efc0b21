"""Automatic differentiation, over the rules that `ops/primitive.py` declares for each operation.

Three files are reverse mode. Read them in this order:

    graph       a node for each operation, which keeps what the operation's rule will read
    variable    the array type that records those nodes as NumPy code runs
    backward    the chain rule, applied to the nodes from the last to the first

`reverse` is the same as a function of a function, `dual` is forward mode, and `batched` is `vmap`. `nesting` lets each
run inside the others, and `boundaries` prepares what enters and leaves them.

Two files keep zero times infinity from becoming NaN where the derivative is plainly zero:

    activity    elements that do not depend on what is differentiated
    paths       nodes behind a branch that was not taken, where that is known only at run time
"""
