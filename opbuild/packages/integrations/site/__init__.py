"""Holds the modules that every Python of a hooked command can import by their bare names."""
