"""Traced arrays, the flat list of operations that they record, and the passes that simplify it."""
