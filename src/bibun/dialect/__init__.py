"""What users' code may do with bibun's arrays, beyond what NumPy dispatches by itself.

One table serves eager transforms and `compile`:

    table      the replacement of each callee, by its identity
    arrays     NumPy's rows
    scalars    the rows of `math` and the builtins; `complex_scalars` has those of `cmath` and `complex`
    classes    the row of `isinstance`
    examples   refuses a draw that `vmap` would share among its examples

The rest is for eager transforms, which do not interpret:

    eager      calls a user's function, and those that it calls, with their callees looked up
    bytecode   inserts that look-up
    makers     the rows of `np.zeros` and the like
    promotion  the arrays that those give, which are plain until a transform's value is written into them
    scopes     the transform to which such an array belongs
    draws      rewinds the generators that a trial run has used
"""

from bibun.dialect import arrays, complex_scalars  # noqa: F401
from bibun.dialect.classes import plain_class
from bibun.dialect.draws import noting_draws
from bibun.dialect.eager import active, call
from bibun.dialect.examples import call_for_examples
from bibun.dialect.promotion import promotable
from bibun.dialect.scalars import nan_outside_domains
from bibun.dialect.table import gives_number, register, replacement

__all__ = [
    "active",
    "call",
    "call_for_examples",
    "gives_number",
    "nan_outside_domains",
    "noting_draws",
    "plain_class",
    "promotable",
    "register",
    "replacement",
]
