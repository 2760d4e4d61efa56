"""Holds the hooks for setup scripts that look at a caller's frame."""
