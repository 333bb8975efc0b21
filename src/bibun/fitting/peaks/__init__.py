"""Finds the peaks in a spectrum, and separates those that overlap."""
