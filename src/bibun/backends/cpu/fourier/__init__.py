"""Fourier transforms in native code.

routines     the machine code: it takes one vector's worth of lines at a time through a plan's stages, in cache
plans        the tables that those routines follow for given arrays
composites   any other transform in terms of those that a plan can do well
"""
