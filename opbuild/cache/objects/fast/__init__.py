"""Compiles a source on torch's headers more quickly: with a precompiled header, and if asked with lighter headers."""
