"""Finds a stored entry and opens it. This is the whole warm path: it runs no tool, takes no lock and writes nothing."""
