"""Sphinx's settings, for `make docs`."""

import re

import bibun

project = "bibun"
release = bibun.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3  # Links to sections then work as they do on GitHub.
default_role = "code"  # Docstrings mark code with single backticks.
maximum_signature_line_length = 100
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # Most arguments take any kind of array, so their types say only Any.
autodoc_inherit_docstrings = False


def allow_plurals(app, what, name, target, options, lines):
    """reStructuredText ends code only at the end of a word, so `Variable`s needs an invisible space."""
    lines[:] = [re.sub(r"(`[^`]+`)(\w?)", lambda code: code[1] + (code[2] and rf"\ {code[2]}"), line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", allow_plurals)
