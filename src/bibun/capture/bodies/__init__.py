"""Traces the body of a loop, or the sides of a branch, with the state that they write made into carries.

    nesting     the body's heap
    slots       the attributes, items and gradients that it rebinds
    aliases     where it gives one array two names
    identities  which array a result is, where only the run can tell
    jobs        what the tracer is given, and what it gives back
    arguments   the inputs of the body's trace
    tracer      traces it until the carry stops growing

`flow/loops.py` and `transforms/control.py` show them in use.
"""

from bibun.capture.bodies.jobs import Findings, Job, Recording
from bibun.capture.bodies.tracer import record_body

__all__ = ["Findings", "Job", "Recording", "record_body"]
