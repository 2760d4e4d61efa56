"""Typed bindings of the two kernel libraries."""
