"""Turns `loop_vjp` into a forward sweep that pushes residuals on a stack, and a backward sweep that pops them.

    building     builds tapes with loops in them, node by node
    normal_form  leaves one kind of loop to reverse: carries and constants, with no slices or stacks
    sums         the gradient of a value as it adds up, in place and with its mask
    adjoints     the backward pass over one tape
    residuals    which values the backward sweep stores, and which it computes again
    stack        push and pop
    plans        the two sweeps of a tape
    nested       those of a loop and of a branch
    checkpoints  those of the outermost loop, in bounded memory

`lowering/reversal.py` puts them on the tape.
"""
