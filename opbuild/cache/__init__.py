"""Remembers earlier work: what a command read, the objects that it made, and the finished entries."""
