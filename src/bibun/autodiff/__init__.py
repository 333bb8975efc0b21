"""Automatic differentiation, over the rules that `ops/primitive.py` declares for each operation.

Reverse mode records a graph as the code runs, and then applies the chain rule backwards. For `y = np.sin(x) * x`:

    running     a = sin(x)   node 1 keeps x          y = a * x   node 2 keeps a and x
    backward    y starts with the gradient 1
                node 2, the latest, gives 1 * x to a, and 1 * a to x
                node 1 gives x * cos(x) to x, whose gradient is the sum of its two parts

The rules are written in NumPy's functions. Run on Variables, they are recorded in turn, which gives every order.

Three files are that. Read them in this order:

    graph       a node for each operation, which keeps what the operation's rule will read
    variable    the array type that records those nodes; `arithmetic` only makes four of its operators faster
    backward    the chain rule, applied to the nodes from the last to the first

`reverse` is the same as a function of a function. `dual` is forward mode, which carries a tangent beside each value and
needs no graph, and `batched` is `vmap`. `nesting` lets each run inside the others, `boundaries` prepares what enters
and leaves them, and `stopping` takes the derivatives off a value.

Two files keep zero times infinity from becoming NaN where the derivative is plainly zero:

    activity    elements that do not depend on what is differentiated
    paths       nodes behind a branch that was not taken, where that is known only at run time
"""
