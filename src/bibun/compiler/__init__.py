"""The compiler: from a Python function to one native call."""
