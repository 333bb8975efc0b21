"""`scan`, `while_loop` and `cond`, as users call them."""
