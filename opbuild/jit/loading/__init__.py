"""Finds a stored entry and opens it. This is all of a warm load, which runs no compiler and takes no build lock."""
