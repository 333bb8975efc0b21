"""Curve fitting and peak separation."""
