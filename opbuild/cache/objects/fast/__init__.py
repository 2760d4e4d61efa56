"""Compiles sources that include torch more quickly, with a precompiled header and, on request, lighter headers."""
