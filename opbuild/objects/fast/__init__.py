"""Compiles faster, with trimmed and precompiled headers of torch's."""
