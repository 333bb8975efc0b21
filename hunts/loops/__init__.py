"""Random programs of plain Python loops, branches, lists and run-time extents, run eagerly and compiled."""
