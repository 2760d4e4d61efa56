"""Tells whether torch itself, rather than a setup script, has called a GPU query such as `is_available`."""

import sys


def is_asked_by_torch() -> bool:
    """Return whether the function that calls this one was itself called by a module of torch."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("torch.")
