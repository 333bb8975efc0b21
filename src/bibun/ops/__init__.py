"""The primitives, and NumPy's functions in terms of them.

Any NumPy program comes down to a few primitives. If each knows its own derivative, the chain rule gives the program's.
Read these in order, and then `autodiff`, which applies that rule:

    primitive     what a primitive declares: its value, `jvp` for forward mode and `vjp` for reverse mode
    elementwise   most of the primitives, each one line with its slope
    slopes        how one slope serves both modes
    shaping       linear maps, whose `vjp` is their transpose; a sum is the transpose of a broadcast
    contraction   the one product, whose derivatives are products again
    cotangents    the masks and sparse gradients that reverse mode passes from rule to rule
    array         how `x @ w` and `np.sin(x)` reach a primitive, by way of `registry`
    levels        whose turn it is where interpretations nest, as in a gradient of a gradient

The other primitives follow the same pattern: `windows`, `gathering`, `extrema`, `sequences`, `cones`, `special` and
`factorings`. `functions/` writes the rest of NumPy over them, and so needs no rules; `operands` prepares its arguments,
and `views` gives it in-place writes. The remaining files hold state and modes that several layers above share.
"""
