"""Quicker ways to the same object file: trimmed and precompiled headers of torch's."""
