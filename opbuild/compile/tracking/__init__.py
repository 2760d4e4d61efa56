"""Finds out what a build looked for, and whether any of it changed meanwhile."""
