"""Checks and models that read a finished trace."""

from collections.abc import Callable

from .._errors import Site

Report = Callable[[str, str, Site], None]
"""Reports a hazard: its rule, its message and its place."""
