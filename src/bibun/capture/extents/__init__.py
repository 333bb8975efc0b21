"""Arrays whose lengths are known only at run time, such as `a[i, :j]` and `x[mask]`.

A tape's shapes are fixed, so these never reach it. Each is a rule for one element, and becomes a native loop where it
is summed or stored. Any other use needs the lengths themselves, and so makes a cut.

    lengths    a length with its bound, and loops over such lengths
    ragged     the array, with its arithmetic and its writes
    indexing   slices, masks and integer arrays
    functions  NumPy's functions
    machine    where the interpreter hands over to these

A list that a native loop appends to or indexes is rows of arrays, with room to spare.

    items           the type of a list's items
    lists           the rows
    copies          notices where copies in the rows could be told from the arrays themselves
    converting      makes a list into rows when a loop needs that
    list_functions  `sum`, `np.stack` and the like, of rows
    listing         where the interpreter hands over to these
"""
