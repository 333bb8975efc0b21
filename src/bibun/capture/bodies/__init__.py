"""Traces the body of a loop, or the sides of a branch, with the state that they write made into carries.

nesting  the body's heap
slots    the attributes, items and gradients that it rebinds
aliases  where it gives one array two names
tracer   traces it until the carry stops growing
"""

from bibun.capture.bodies.tracer import Job, Recording, record_body

__all__ = ["Job", "Recording", "record_body"]
