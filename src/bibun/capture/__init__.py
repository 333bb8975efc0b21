"""Turns Python into guards, tapes and effects."""
