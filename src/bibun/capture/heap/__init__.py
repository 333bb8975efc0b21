"""Memory as the traced code sees it.

values      the kinds of value that the interpreter tells apart
unions      numbers whose type depends on the path taken
identities  the integers that tell arrays apart at run time
overlay     reads and writes of places, with the writes to shared objects kept aside
guards      the reads that a trace made, as rows that can be checked again
inputs      the heap under `compile`, where each read adds to the guard and each array gets a twin
ownership   the arrays that have been through a cut, and that nothing outside the call holds
twins       the twin of a Variable
shapes      the arguments whose lengths a trace leaves open
layouts     strides and overlap
"""

from bibun.capture.heap.overlay import Heap

__all__ = ["Heap"]
