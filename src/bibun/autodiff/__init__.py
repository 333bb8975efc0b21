"""Automatic differentiation. It builds on `ops/primitive.py` and `ops/slopes.py`, which give each operation its rules.

Three files are reverse mode. Read them in this order:

    graph         a node for each operation, which keeps what the operation's rule will read
    variable      the array type that records those nodes as NumPy code runs
    backward      the chain rule, applied to the nodes from the last to the first

Then `transforms/`: `reverse` is the same as a function of a function, `dual` is forward mode, and `batched` is `vmap`.
`nesting` lets each run inside the others. `control/` has loops and branches, and `custom/` has users' own rules.

Each other file is one special case, to be read when it is met:

    accumulation  adding what the walk finds to `grad`, and clearing it
    multiple      operations with several results
    usage         elements that a selection left out, whose slopes may be infinite
    storage       keeping saved values out of reach of users' writes
    writes        in-place operations
    slices        speed: gradients of slices, at a cost that depends on the slice alone
    shortcuts     speed: `Variable.apply` unrolled for elementwise operations
    pending       under `compile`: a `grad` that is computed only if it is read
    presence      under `compile`: a `grad` that a branch may leave None
"""
