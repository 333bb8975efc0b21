"""Runs the tests on other systems and Pythons, from an x86-64 Debian machine. See docs/platforms.md."""
